"""Users' own optimizers."""

import pytest
import torch

import tbe_inductor as tbe
from examples.custom_optimizers import FTRL, CounterAdagrad, Lion
from tbe_inductor import errors

from ..rig import Rig


@pytest.mark.parametrize(
    ("cls", "options", "compiled"),
    [
        (Lion, {"betas": (0.9, 0.99), "weight_decay": 0.1}, False),
        (FTRL, {"beta": 1.0, "l1": 0.3, "l2": 0.1}, False),
        (CounterAdagrad, {"halflife": 3.0, "weight_decay": 0.1}, True),
    ],
)
def test_the_examples_match_the_oracle(device, compiled, cls, options):
    rig = Rig(device, compiled).attach(cls, **options)
    for _ in range(4):
        rig.train(rig.draw(shortest=1))


def optimizer_of(update, elementwise=(), rowwise=(), **defaults):
    class Custom(tbe.optim.FusedOptimizer):
        elementwise_state, rowwise_state = elementwise, rowwise

        def __init__(self, params, **options):
            super().__init__(params, {"lr": 0.5, **defaults}, **options)

    Custom.update = staticmethod(update)
    return Custom


OPERATIONS = [
    lambda w, g: torch.add(w, g, alpha=2) - torch.sub(1 - w, g, alpha=3) + torch.addcmul(w, g, g, value=2),
    lambda w, g: (
        torch.addcdiv(w, g, 2 + w.abs()) + (1 + g * g).rsqrt() + (3 + w.sin()).reciprocal() + g.cos() + w.erf()
    ),
    lambda w, g: w**3 + (1 + g.abs()) ** -1.5 + 2**g + w**5 + (g.abs() + 1) ** w + w.abs() ** 0.5,
    lambda w, g: g.exp() + w.exp2() + (2 + w.abs()).log() + (2 + g.abs()).log2() + (2 + g.abs()).log10(),
    lambda w, g: 1e4 * ((g * 1e-4).expm1() + (w * 1e-4).log1p() + (g * 1e-4).tanh()) + (30 * w).tanh() + g.sigmoid(),
    lambda w, g: w.floor() + g.ceil() + w.sign() + g.relu() + w.clamp(-0.2, 0.3) + g.clamp_min(w) + g.clamp_max(0.1),
    lambda w, g: torch.maximum(w, g) - torch.min(w, g) * 2 + torch.max(w, -g) + torch.lerp(w, g, 0.3),
    lambda w, g: torch.where((w > 0) & (g <= 0) | ~(w >= g), w, 0.5) + (w != g) + (w == w) * g.masked_fill(g < 0, 2),
    lambda w, g: w * g.sum() + g.mean(-1, keepdim=True) + (-w.abs() - 1).amax() + (g.abs() + 1).min() + w.dot(g),
    lambda w, g: g / w.norm() + g.norm(1) + torch.linalg.vector_norm(w, float("inf")) + (w > 1).any() + (g > -9).all(),
    lambda w, g: torch.ones_like(w).sum() + torch.full_like(g, 2) + torch.tensor(1.5) + (g > 0).float().mean() + len(w),
    lambda w, g: w.clone().mul_(2).add_(g).clamp_(min=0) + (g / 0).nan_to_num(0, 1, -1) + (w * g > 0).sum(),
    lambda w, g: g.var() + w.std() + g.var(correction=0) + w.round() + (3 * g).trunc() + g.isfinite() + w @ g,
]


@pytest.mark.parametrize("dim", [1, 13])
def test_every_operation_computes_what_torch_does(device, dim):
    operations = OPERATIONS[: None if dim > 1 else -1]  # one number has no variance

    def update(weight, grad, state, hyper):
        for i, operation in enumerate(operations):
            setattr(state, f"s{i}", operation(weight, grad))
        state.shared = hyper.lr.exp() * hyper.step + hyper.count if hyper.flag and hyper.mode == "on" else weight.sum()
        return weight

    bags = tbe.EmbeddingBags([tbe.Table(4, dim)], device=device)
    names = [f"s{i}" for i in range(len(operations))]
    optimizer = optimizer_of(update, names, ["shared"], flag=True, mode="on", count=3)(bags)
    weights, grads = bags.table_weights()[0].detach().normal_(), torch.randn(4, dim, device=device)
    bags(torch.arange(4, device=device), torch.arange(5, device=device)).backward(grads)
    optimizer.step()

    (state,) = optimizer.state.values()
    torch.testing.assert_close(state["shared"].cpu(), torch.tensor(0.5).exp().expand(4) + 3)
    for name, operation in zip(names, operations, strict=True):
        rows = [operation(w, g).expand(dim) for w, g in zip(weights.double().cpu(), grads.double().cpu(), strict=True)]
        torch.testing.assert_close(state[name].cpu(), torch.stack(rows).float(), rtol=2e-5, atol=2e-5, msg=name)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, g, s, h: w - g.cumsum(0), "uses cumsum"),
        (lambda w, g, s, h: w - g.sort().values, "uses sort"),
        (lambda w, g, s, h: w - g[0], "uses select"),
        (lambda w, g, s, h: w - torch.randn_like(g), "uses randn_like"),
        (lambda w, g, s, h: w - g.half(), "uses _to_copy"),
        (lambda w, g, s, h: w - g.long(), "uses _to_copy"),
        (lambda w, g, s, h: w - (g[:, None] * g).sum(0), "uses unsqueeze"),
        (lambda w, g, s, h: w - g.div(2, rounding_mode="floor"), "uses div"),
        (lambda w, g, s, h: w - g if g.sum() > 0 else w, "reads a tensor's value in Python"),
        (lambda w, g, s, h: w - g if h.lr > 0 else w, "reads a tensor's value in Python"),
        (lambda w, g, s, h: w - g * h.lr.item(), "reads a tensor's value in Python"),
        (lambda w, g, s, h: w - g * h.rate, "no attribute 'rate'"),
        (lambda w, g, s, h: None, "must return the row's new value"),
        (lambda w, g, s, h: setattr(s, "total", g) or w, "'total' is rowwise, but was given a value per element"),
        (lambda w, g, s, h: setattr(s, "typo", g) or w, r"left the state \['total', 'typo'\]"),
    ],
)
def test_what_cannot_be_traced_is_named(update, message):
    with pytest.raises(errors.RuleError, match=message):
        optimizer_of(update, rowwise=["total"])(Rig().module)


def test_an_update_that_works_in_place_gets_decoupled_decay_of_the_old_row():
    bags = tbe.EmbeddingBags([tbe.Table(1, 12)])
    optimizer_of(lambda w, g, s, h: w.sub_(g))(bags, weight_decay=0.5, weight_decay_mode="decoupled", in_backward=True)
    bags.table_weights()[0].data.fill_(4)
    bags(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()
    assert bags.table_weights()[0].tolist() == [[4 - 1 - 0.5 * 0.5 * 4] * 12]
