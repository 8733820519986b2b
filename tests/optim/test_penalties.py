"""Penalties and indexing under `tbe.optimize`: torch's numbers, from a gradient that stays small."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tbe_inductor as tbe
from tbe_inductor.ops import penalty
from tbe_inductor.ops.held import is_small

from ..rig import slow
from .test_optimize import OPTIMIZERS, Model, draw

pytestmark = pytest.mark.filterwarnings("error::tbe_inductor.SlowPathWarning")
IDS = torch.tensor([[1, 7], [-2, 1]])
SPELLINGS = {
    "scaled squares": lambda w: torch.sum(0.1 * torch.square(w)),
    "power": lambda w: (w**2).sum() / 10,
    "product": lambda w: (w * w).mean(),
    "by row": lambda w: w.pow(2).sum(1).mean() * torch.tensor(0.3),
    "norm": lambda w: w.norm(),
    "squared norm": lambda w: 0.1 * torch.norm(w, 2) ** 2,
    "norms of rows": lambda w: w.norm(p=2, dim=1).pow(2).sum() / 10,
    "linalg": lambda w: torch.linalg.norm(w) + torch.linalg.vector_norm(w, ord=1) / 10,
    "absolute": lambda w: torch.sum(0.1 * torch.abs(w)),
    "elastic net": lambda w: torch.sum(0.1 * w.abs() + 0.2 * w**2 + w.square() / 7) / 2,
    "by keyword": lambda w: torch.sum(input=torch.square(input=w)) / 10,
    "indexed": lambda w: w[IDS.to(w.device)].sin().sum() + w[IDS[0].to(w.device), :].sum(),
    "selected": lambda w: torch.index_select(w, 0, IDS[0].to(w.device)).square().sum(),
    "functional": lambda w: (F.embedding(IDS[0].to(w.device), w) * F.embedding_bag(IDS[:1].to(w.device), w)).sum(),
    "flat": lambda w: w.view(-1).norm(1) / 10 + torch.linalg.norm(w.flatten(), 2) + w.reshape(120).pow(2).mean(),
    "some columns": lambda w: w[IDS.to(w.device), 1:3].view(-1).sin().sum(),
    "counted": lambda w: (squares := w**2).sum() / squares.numel(),
}
COMPILED_SPELLINGS = {
    "scaled first": lambda w: (0.05 * w * w).sum() + (w / 4).square().mean(),
    "joined": lambda w: joined(w).norm(1) / 10 + joined(w).norm() + joined(w).pow(2).mean() + joined(w).abs().mean(),
}
EAGER_SPELLINGS = {
    "listed": lambda w: w[[3, -1, 3]].sin().sum() + w[IDS.numpy()].cos().sum(),
}
NEAR_MISSES = {
    "scaled norm": lambda w: (w * -0.1).abs().sum(),
    "square of a net": lambda w: (w.abs() + w**2).square().sum() / 100,
    "elements": lambda w: w.view(-1)[:5].sum() + w[[1, 2], [0, 3]].sum(),
    "cube": lambda w: (w**3).sum() / 10,
    "largest square": lambda w: (w**2).max(),
    "sum of norms": lambda w: w.norm(dim=1).sum(),
    "square of sums": lambda w: w.abs().sum(1).square().sum() / 100,
    "spectral": lambda w: torch.linalg.norm(w, 2),
    "by column": lambda w: (w.square() * torch.arange(4)).sum() / 10,
    "written": lambda w: w.square().mul_(0.1).sum(),
    "masked": lambda w: w[torch.arange(len(w)) < 3].sum(),
    "checkpointed": lambda w: checkpoint(torch.sin, w**2, use_reentrant=True).sum(),
}


def joined(w):
    return torch.cat([w.view(-1), w.new_zeros(3), w[IDS.to(w.device)].sum((0, 1)), w.flatten()])


def both(program, name="Adam", device="cpu", tolerance=2e-4):
    """Runs `program(model, optimizer, line)` without the line and with it, and compares all that it can see."""
    results, start = [], Model().to(device)
    for line in (False, True):
        model = copy.deepcopy(start)
        optimizer = OPTIMIZERS[name](model.parameters())
        seen = program(model, tbe.optimize(model, optimizer) if line else optimizer, line)
        results.append((seen or [], model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)


def loop(use, before_step=lambda model: (), after_step=lambda model: (), backend=None, stays_small=True, steps=4):
    def program(model, optimizer, line):
        def loss(ids):
            return model(ids) + use(model.item.weight)

        run, seen = torch.compile(loss, backend=backend, fullgraph=True, dynamic=True) if line and backend else loss, []
        for step in range(steps):
            optimizer.zero_grad()
            (value := run(draw(step, model.head.weight.device))).backward()
            seen += [value.detach(), *before_step(model)]
            if line and (step or backend):
                assert is_small(model.item.weight.grad) == stays_small
            optimizer.step()
            seen += after_step(model)
        return seen

    return program


def clip(model):
    return [nn.utils.clip_grad_norm_(model.parameters(), 0.3)]


@pytest.mark.parametrize("spelling", SPELLINGS | EAGER_SPELLINGS)
def test_a_spelling_keeps_the_gradient_small_under_clipping(spelling):
    both(loop((SPELLINGS | EAGER_SPELLINGS)[spelling], clip))


def all_spellings(w):
    return sum(use(w) for use in SPELLINGS.values())


def test_both_back_ends(triton_device):
    both(loop(all_spellings, clip, steps=2), device=triton_device)


@pytest.mark.parametrize("backend", ["tbe", slow("inductor")])
def test_compiled(backend):
    spellings = list((SPELLINGS | COMPILED_SPELLINGS).values())
    both(loop(lambda w: sum(use(w) for use in spellings), clip, backend=backend))


@pytest.mark.parametrize("spelling", NEAR_MISSES)
def test_a_near_miss_is_right_and_its_line_is_named_once(spelling):
    with pytest.warns(tbe.SlowPathWarning, match=rf"Table 'item'.* used by `\w+` at {__file__}:") as caught:
        both(loop(NEAR_MISSES[spelling], stays_small=False))
    assert [own.filename for own in caught if own.category is tbe.SlowPathWarning] == [__file__]


@pytest.mark.parametrize("name", [name if name in ("SGD", "Adam", "AdamW") else slow(name) for name in OPTIMIZERS])
@pytest.mark.parametrize("spelling", ["linalg", "norm"])
def test_the_gradient_can_be_read_after_the_step(name, spelling):
    both(loop(SPELLINGS[spelling], after_step=lambda model: [model.item.weight.grad + 0]), name)


def test_what_the_program_keeps_or_changes_stays_right():
    def program(model, optimizer, line):
        weight, kept = model.item.weight, []
        for step in range(8):
            if step != 3:  # which adds to the gradient of the step before
                optimizer.zero_grad()
            (model(draw(step)) + (squares := weight**2).mean()).backward()
            kept += [squares, weight.grad.clone()] if step < 3 else []
            if step == 5:
                weight.data.mul_(0.5)
            optimizer.step()
            if step == 6:
                optimizer.step()
        return [own.detach() + 0 for own in kept]

    with pytest.warns(tbe.SlowPathWarning):
        both(program)


def test_a_watched_weight_can_be_compiled():
    def program(model, optimizer, line):
        loop(SPELLINGS["power"])(model, optimizer, line)
        loop(SPELLINGS["power"], backend="aot_eager")(model, optimizer, line)
        assert (type(model.item.weight) is not nn.Parameter) == line
        return [torch.compile(lambda w: 1 - w + 2**w, backend="eager", fullgraph=True)(model.item.weight).detach()]

    both(program)


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


@pytest.mark.parametrize("make", [lambda w, s: w * s, lambda w, s: w**2 * s, lambda w, s: (w.abs() * s).view(-1)])
def test_what_is_made_of_a_watched_weight_acts_as_the_tensor(make):
    def program(model, optimizer, line):
        loop(SPELLINGS["norm"])(model, optimizer, line)
        weight, learned, changed = model.item.weight, torch.tensor(3.0, requires_grad=True), torch.tensor(2.0)
        optimizer.zero_grad()
        Round.apply(make(weight, learned)).sum().backward()
        early, written, looked_at = (make(weight, changed) for _ in range(3))
        later = written * 3
        with torch.inference_mode():
            looked_at.max()
        looked_at.sin().sum().backward()
        changed.add_(1), written.zero_()
        return [learned.grad, weight.grad + 0, early.detach(), later.detach()]

    both(program)


class Marked(torch.Tensor):
    pass


def test_a_flat_view_of_a_watched_weight_can_go_anywhere():
    def program(model, optimizer, line):
        loop(SPELLINGS["flat"])(model, optimizer, line)
        weight = model.item.weight
        optimizer.zero_grad()
        torch.compile(lambda x: x.sin().sum(), backend="aot_eager", fullgraph=True)(weight.view(-1)).backward()
        flat = weight.view(-1)
        checkpoint(lambda x: x.square().mean() + x[:8].sum(), flat, use_reentrant=False).backward()
        flat.norm().backward()
        flat.data.mul_(0.5)
        torch.save([flat, weight**2], file := io.BytesIO())
        assert b"tbe_inductor" not in file.getvalue()
        one = torch.ones(()).as_subclass(Marked)
        assert {type(own + one) for own in (weight, flat, weight.ravel(), weight**2)} == {Marked}
        model.item(IDS[0].as_subclass(Marked)).sum().backward()
        torch.testing.assert_close(torch.autograd.grad(weight.sum() * one, weight)[0].min().item(), 1.0)
        seen = [weight.grad + 0, flat.norm().detach()]
        weight.data = torch.ones_like(weight)
        return [*seen, flat.norm().detach()]

    both(program)


def test_a_flat_view_that_is_kept_keeps_no_copy_of_the_table():
    model = Model()
    loop(SPELLINGS["flat"])(model, optimizer := tbe.optimize(model, OPTIMIZERS["Adam"](model.parameters())), True)
    flat = model.item.weight.view(-1)
    loop(SPELLINGS["flat"])(model, optimizer, True)
    optimizer.zero_grad()
    assert not penalty.bases_of([model.item.weight])
    assert torch.equal(flat, model.item.weight.detach().flatten())


@pytest.mark.parametrize("written", ["item.weight", "head.weight"])
@pytest.mark.parametrize("is_after_sum", [False, True])
def test_a_compiled_penalty_is_of_the_weights_as_they_were(written, is_after_sum):
    def program(model, optimizer, line):
        def loss():
            joined = torch.cat([own.view(-1) for own in model.parameters()])
            early = joined.norm() if is_after_sum else 0
            with torch.no_grad():
                weight.clamp_(-0.01, 0.01)
            return early if is_after_sum else joined.norm()

        weight = model.get_parameter(written)
        (value := (torch.compile(loss, backend="aot_eager", fullgraph=True) if line else loss)()).backward()
        return [value.detach(), *(own.grad + 0 for own in model.parameters())]

    both(program)


@pytest.mark.parametrize("make", [lambda w: w.view(-1), lambda w: w.abs()])
def test_the_gradient_of_a_penaltys_term_is_right_or_refused(make):
    def program(model, optimizer, line):
        loop(SPELLINGS["norm"])(model, optimizer, line)
        kept, passed_over = make(model.item.weight), make(model.item.weight)
        kept.retain_grad()
        loss = sum(own.square().sum() + own.sin().sum() for own in (kept, passed_over))
        for ask in (lambda own: torch.autograd.grad(loss, own), torch.Tensor.retain_grad) * line:
            with pytest.raises(tbe.errors.UsageError, match=r"call retain_grad\(\) on it as soon as"):
                ask(passed_over)
        return list(torch.autograd.grad(loss, [kept, model.item.weight]))

    both(program)


def test_a_scaler_unscales_a_penalty_and_sees_it_overflow():
    def program(model, optimizer, line):
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for step, factor in enumerate([0.1, 0.1, 1e38, 0.1]):
            optimizer.zero_grad()
            for micro_batch in (draw(step), draw(step + 9)):
                scaler.scale(model(micro_batch) + factor * model.item.weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return [scaler.get_scale()]

    both(program)


def test_a_whole_step_after_eager_ones():
    def program(model, optimizer, line):
        def step(ids):
            optimizer.zero_grad()
            (model(ids) + SPELLINGS["scaled squares"](model.item.weight)).backward()
            optimizer.step()

        compiled = torch.compile(step, backend="tbe", fullgraph=True) if line else step
        for turn in range(5):
            with torch._dynamo.config.patch(trace_autograd_ops=True):
                (step if turn < 2 else compiled)(draw(3 * turn))

    both(program)


def test_a_watched_weight_is_copied_saved_and_released_as_a_parameter():
    model = Model()
    loop(SPELLINGS["norm"])(model, tbe.optimize(model, OPTIMIZERS["Adam"](model.parameters())), True)
    torch.save([model, model.state_dict()], file := io.BytesIO())
    assert b"tbe_inductor" not in file.getvalue()
    assert repr(model.item.weight) == repr((twin := copy.deepcopy(model)).item.weight)
    tbe.release(model)
    assert type(model.item.weight) is type(twin.item.weight) is nn.Parameter


@pytest.mark.parametrize("spelling", ["norm", "indexed"])
def test_a_gradient_that_is_zeroed_in_place_becomes_small(spelling):
    def program(model, optimizer, line):
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            (model(draw(step)) + SPELLINGS[spelling](model.item.weight)).backward()
            assert is_small(model.item.weight.grad) == (line and step > 0)
            optimizer.step()

    both(program)


@pytest.mark.parametrize("is_after_step", [False, True])
def test_a_gradient_that_an_uncounted_write_has_spoilt_is_refused(is_after_step):
    model = Model()
    optimizer, alias = tbe.optimize(model, OPTIMIZERS["Adam"](model.parameters())), model.item.weight.data
    loop(SPELLINGS["norm"])(model, optimizer, True)
    if not is_after_step:
        optimizer.zero_grad()
        model.item.weight.norm().backward()
    before = alias.mul_(0.9).clone()
    with pytest.raises(tbe.errors.UsageError, match="the penalty's gradient is lost"):
        model.item.weight.grad + 0 if is_after_step else optimizer.step()
    assert torch.equal(alias, before)
