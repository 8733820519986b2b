import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import errors

from ..rig import Rig, assert_same_bits, slow, snapshot

NAMES = [name for name in tbe.optim.__all__ if name != "FusedOptimizer"]


# A compiled graph holds the text that an eager call runs. test_properties.py compiles each optimizer.
@pytest.mark.parametrize(("name", "compiled"), [*((name, False) for name in NAMES), slow("PartialRowwiseAdam", True)])
def test_each_optimizer_under_both_decays_and_the_limits(device, compiled, name):
    """Two groups, so that one kernel holds both decay modes."""
    rig = Rig(device, compiled)
    common = {"lr": 0.1, "weight_decay": 0.05}
    groups = {
        "a": {"weight_decay_mode": "l2", "max_norm": 3.0},
        "b": {"weight_decay_mode": "decoupled", "max_gradient": 0.5},
    }
    rig.optimizers = [
        getattr(tbe.optim, name)([{"params": rig.module.tables[t], **g} for t, g in groups.items()], **common)
    ]
    rig.rules = {table: (name, {**common, **group}) for table, group in groups.items()}
    for _ in range(3):
        rig.train(rig.draw(shortest=1, weighted=True))

    # Zero rows and zero gradients, in every combination, on fresh state and used.
    for table, module in zip(rig.tables.values(), rig.module.tables.values(), strict=True):
        module.weight.data[::2] = 0
        table.weight[::2] = 0
    rig.train(rig.draw(shortest=3, weighted=True), make_grad=torch.zeros_like)
    rig.train(rig.draw(shortest=3, weighted=True))


@pytest.mark.parametrize("name", NAMES)
def test_defaults_and_zeros(triton_device, name):
    rig = Rig(triton_device, tables=[tbe.Table(3, 4)])
    rig.optimizers, rig.rules = (
        [getattr(tbe.optim, name)(rig.module, weight_decay=0.1)],
        {"0": (name, {"weight_decay": 0.1})},
    )
    rig.module.table_weights()[0].data[0] = 0
    rig.tables["0"].weight[0] = 0
    rig.train(rig.call([0, 1], [1, 1]), make_grad=torch.zeros_like)
    rig.train(rig.call([0, 1], [1, 1]))
    assert rig.module.table_weights()[0][0].all()  # a zero row has moved


def test_eps_zero_gives_no_nan(device):
    rig = Rig(device).attach(eps=0.0)
    before = snapshot(rig.module)
    (rig.run(rig.draw()).sum() * 0).backward()
    rig.optimizer.step()
    assert_same_bits(snapshot(rig.module), before)


def test_adagrad_and_adam_agree_with_torch_when_every_row_is_touched():
    for ours, stock in ((tbe.optim.Adagrad, torch.optim.Adagrad), (tbe.optim.Adam, torch.optim.AdamW)):
        bags = tbe.EmbeddingBags([tbe.Table(4, 12)])
        weight = torch.nn.Parameter(bags.table_weights()[0].detach().clone())
        options = {"lr": 0.1, "eps": 1e-8, "weight_decay": 0.1}
        fused, optimizer = ours(bags, **options), stock([weight], **options)
        for _ in range(5):
            weight.grad = torch.randn(4, 12)
            bags(torch.arange(4), torch.arange(5)).backward(weight.grad)
            fused.step(), optimizer.step()
        torch.testing.assert_close(bags.table_weights()[0], weight)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("SGD", {"momentum": 0.9}, TypeError, "SGD has no option 'momentum'"),
        ("Adam", {"amsgrad": True}, TypeError, "Adam has no option 'amsgrad'"),
        ("SGD", {"lr": -1}, ValueError, "lr must be a finite number, 0 or more"),
        ("SGD", {"lr": float("nan")}, ValueError, "lr must be"),
        ("SGD", {"lr": "0.1"}, TypeError, "lr must be"),
        ("SGD", {"lr": (0.1, 0.2)}, TypeError, "lr must be"),
        ("Adam", {"betas": (0.9, 1.0)}, ValueError, "betas must be"),
        ("Adam", {"betas": 0.9}, TypeError, "betas must be"),
        ("Adam", {"betas": (0.9,)}, TypeError, "betas must be"),
        ("SGD", {"max_norm": 0}, ValueError, "max_norm must be"),
        ("LARS", {"weight_decay_mode": "none"}, ValueError, "weight_decay_mode must be one of"),
    ],
)
def test_a_bad_option_is_refused_and_the_old_optimizer_stays(name, options, error, message):
    rig = Rig().attach()
    with pytest.raises(error, match=message) as caught:
        getattr(tbe.optim, name)(rig.module, **options)
    assert isinstance(caught.value, errors.Error)
    rig.train(rig.draw())


def test_no_public_optimizer_has_the_name_of_one_of_torchs():
    """PyKEEN cannot be imported if one has."""
    for cls in tbe.optim.FusedOptimizer.__subclasses__():
        assert not hasattr(torch.optim, cls.__name__) or "._" in cls.__module__ or "tbe_" not in cls.__module__
