import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import tbe_inductor as tbe
from tbe_inductor import errors

from ..rig import Rig, assert_same_bits, on_one_back_end, snapshot


@pytest.mark.slow
def test_one_module_with_two_optimizers(device, compiled):
    rig = Rig(device, compiled).attach("SGD", only=["a"], lr=0.3).attach("Adam", only=["b"], in_backward=True)
    rig.train(rig.draw())
    rig.train(rig.draw(), rig.draw())


@on_one_back_end
def test_groups_have_their_own_rates_and_can_be_added(device):
    rig = Rig(device).attach(only=["a"], lr=0.3)
    rig.optimizer.add_param_group({"params": [rig.module.tables["b"]], "lr": 0.01})
    rig.rules["b"] = ("RowwiseAdagrad", {"lr": 0.01})
    rig.train(rig.draw())


def test_a_scheduler_changes_rate_and_betas(compiled):
    rig = Rig(compiled=compiled).attach("Adam")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(rig.optimizer, 0.5, total_steps=10)
    for _ in range(4):
        rig.rules["a"][1].update({key: rig.optimizer.param_groups[0][key] for key in ("lr", "betas")})
        rig.train(rig.draw())
        scheduler.step()


def test_options_written_between_forward_and_backward_apply_to_that_update(compiled):
    rig = Rig(compiled=compiled).attach()

    def run(call):
        output = rig.run(call)
        for options in (rig.optimizer.param_groups[0], rig.rules["a"][1]):
            options.update(lr=0.7, max_norm=1.0)
        return [output]

    rig.train(rig.draw(), run=run)
    rig.train(rig.draw())


def test_a_bad_rate_written_to_a_group_changes_no_table():
    rig = Rig().attach(only=["a"], in_backward=True).attach(only=["b"], in_backward=True)
    before = snapshot(rig.module)
    rig.optimizer.param_groups[0]["lr"] = float("inf")
    with pytest.raises(errors.ConfigError, match="lr must be"):
        rig.run(rig.draw()).sum().backward()
    assert_same_bits(snapshot(rig.module), before)


@on_one_back_end
def test_a_table_can_be_frozen_and_thawed(device, compiled):
    rig = Rig(device, compiled).attach("Adam")
    for trained in (False, True, False, True):
        rig.module.tables["a"].weight.requires_grad = trained
        rig.train(rig.draw())
    assert [state["step"] for state in rig.optimizer.state.values()] == [2, 4]


def test_a_frozen_tables_ids_are_not_even_read_in_backward():
    rig = Rig().attach()
    rig.module.tables["a"].requires_grad_(False)
    call = rig.call([1, 2, 3], [1, 1, 1])
    output = rig.run(call)
    call.indices.numpy()[[0, 2]] = 10**9
    output.sum().backward()
    rig.optimizer.step()
    assert rig.optimizer.state[rig.module.tables["b"].weight]["step"] == 1
    rig.module.requires_grad_(False)
    assert not rig.run(rig.draw()).requires_grad


def test_a_newer_optimizer_replaces_an_older_one():
    rig = Rig().attach("Adam")
    old = rig.optimizers.pop()
    rig.attach("SGD").train(rig.draw())
    with pytest.raises(errors.UsageError, match=r"\['a', 'b'\] were released, or a newer optimizer"):
        old.step()


def test_tables_keep_their_optimizer_alive():
    rig = Rig()
    tbe.optim.SGD(rig.module, lr=0.1, in_backward=True)
    rig.rules = dict.fromkeys("ab", ("SGD", {"lr": 0.1}))
    gc.collect()
    rig.train(rig.draw())


def test_dense_parameters_are_those_that_no_fused_optimizer_owns():
    rig = Rig()
    model = nn.ModuleDict({"bags": rig.module, "top": nn.Linear(2, 2)})
    assert list(tbe.dense_parameters(model)) == list(model.parameters())
    optimizer = tbe.optim.SGD(model, exclude=[rig.module.tables["b"]])
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert list(map(id, tbe.dense_parameters(model))) == list(map(id, list(model.parameters())[1:]))


def test_step_runs_a_closure():
    rig = Rig().attach()
    with torch.no_grad():
        assert rig.optimizer.step(lambda: rig.backward(rig.draw()) or "loss") == "loss"
    rig.expect_update()


def test_a_whole_training_step_can_be_compiled():
    rigs = []
    for wrap in (lambda f: f, torch.compile):
        torch.manual_seed(0)
        rigs.append(rig := Rig().attach())

        def step(call, rig=rig):
            rig.optimizer.zero_grad()
            rig.module(call.indices, call.offsets).sum().backward()
            rig.optimizer.step()

        wrap(step)(rig.draw())
    assert_same_bits(*(snapshot(rig.module, rig.optimizer) for rig in rigs))


def test_state_that_was_replaced_is_used_or_refused():
    rig = Rig().attach()
    rig.train(rig.draw())
    state = rig.optimizer.state[rig.module.tables["a"].weight]
    state["sum"] = state["sum"].clone()
    rig.train(rig.draw())
    state["sum"] = torch.zeros(2)
    with pytest.raises(errors.ShapeError, match=r"state 'sum' of table 'a' must be .* shape \(23,\)"):
        rig.train(rig.draw())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (lambda bags: bags.parameters(), "takes modules, not Parameter"),
        (lambda bags: nn.Linear(2, 2), "found no table"),
        (lambda bags: [{"params": bags}, {"params": bags.tables["a"]}], r"\['a'\] are in two parameter groups"),
        (lambda bags: [{"params": bags, "in_backward": False}], "no option 'in_backward' here"),
        (lambda bags: [{"lr": 0.1}], "must be a dict whose"),
    ],
)
def test_bad_params_are_refused_and_take_no_table(params, message):
    bags = Rig().module
    with pytest.raises(tbe.Error, match=message):
        tbe.optim.SGD(params(bags))
    assert len(list(tbe.dense_parameters(bags))) == 2


def test_hooks_and_the_profiler_see_a_step():
    optimizer, seen = tbe.optim.SGD(tbe.EmbeddingBags([tbe.Table(5, 12)]), lr=0.1), []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
    assert seen == [optimizer] * 4
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_a_module_keeps_neither_a_released_optimizer_nor_a_replaced_table_alive():
    bags = tbe.EmbeddingBags([tbe.Table(5, 12)])
    optimizer, batch = tbe.optim.SGD(bags, lr=0.1), (torch.tensor([1]), torch.tensor([0, 1]))
    bags(*batch).sum().backward()
    optimizer.release()
    optimizer = weakref.ref(optimizer)
    gc.collect()
    assert optimizer() is None
    bags(*batch)
    weight = weakref.ref(bags.tables["0"].weight)
    bags.tables["0"].weight = torch.nn.Parameter(torch.zeros(5, 12))
    assert weight() is None
