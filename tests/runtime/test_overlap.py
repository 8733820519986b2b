"""The update's sort, started at the lookup. In the interpreter all but the streams is the same."""

import gc
import weakref

import pytest
import torch

import tbe_inductor as tbe

from ..rig import Rig, assert_same_bits, snapshot


@pytest.fixture
def sorts(monkeypatch):
    """Whether each sort so far ran in a forward or in a backward."""
    seen, sort = [], torch.Tensor.sort

    def spy(*args, **kwargs):
        seen.append("forward" if torch._C._current_graph_task_id() == -1 else "backward")
        return sort(*args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "sort", spy)
    return seen


def trained_once(device, sorts, **options):
    rig = Rig(device, tables=[tbe.Table(9, 4)], **options).attach("SGD")
    rig.train(rig.draw(shortest=1))
    assert sorts == ["backward"]
    sorts.clear()
    return rig


def test_a_loop_sorts_in_its_forward_from_the_second_step_on(triton_device, compiled, sorts):
    rig = Rig(triton_device, compiled, tables=[tbe.Table(9, 4)]).attach("SGD")
    for B in (3, 4, 2):
        rig.train(rig.draw(B, shortest=1))
    assert sorts == ["backward", "forward", "forward"]


def test_weights_and_variable_batch_sizes_are_sorted_ahead_too(triton_device, sorts):
    rig = Rig(triton_device, tables=[tbe.Table(9, 4, pooling="mean")]).attach("SGD")
    for sizes in ([[1, 2]], [[2, 2]]):
        rig.train(rig.draw(weighted=True, batch_sizes=sizes, shortest=1))
    assert sorts == ["backward", "forward"]


def test_a_gradient_of_another_stride_is_sorted_again_and_the_forecast_rests(triton_device, sorts, monkeypatch):
    monkeypatch.setattr(tbe.runtime.backward, "_ALWAYS_COPIED", 0)
    rig = trained_once(triton_device, sorts)
    for _ in range(3):
        rig.train(rig.draw(), make_grad=lambda output: torch.randn_like(output.repeat(1, 2))[:, :4])
    assert sorts == ["forward", "backward", "backward", "forward"]


def test_the_sort_of_a_lookup_that_does_not_train_is_not_used(triton_device, sorts):
    rig = trained_once(triton_device, sorts)
    with torch.no_grad():
        for _ in range(2):
            rig.run(rig.draw())
    rig.train(rig.draw())
    assert sorts == ["forward", "backward"]


def test_an_update_of_other_ids_than_the_last_lookups_sorts_its_own(triton_device, sorts):
    rig = Rig(triton_device, tables=[tbe.Table(9, 4)]).attach("SGD", lr=1.0)
    weight = rig.module.table_weights()[0]
    early = rig.run(rig.call([1], [1]))
    rig.run(rig.call([2], [1])).backward(torch.ones_like(early))
    before = weight.clone()
    rig.run(rig.call([3], [1]))
    early.backward(torch.ones_like(early))
    assert sorts == ["backward", "forward", "backward"]
    assert (weight != before).any(1).nonzero().flatten().tolist() == [1]


def test_equal_modules_keep_their_own_forecasts(triton_device, sorts):
    rigs = [Rig(triton_device, tables=[tbe.Table(9, 4)] * 2).attach("SGD", only=["1"]) for _ in range(2)]
    for rig in rigs * 2:
        rig.module.tables["0"].requires_grad_(False)
        rig.train(rig.draw())
    assert sorts == ["backward", "backward", "forward", "forward"]


def test_a_bad_batch_that_was_sorted_ahead_changes_nothing(triton_device, sorts, monkeypatch):
    monkeypatch.setattr(tbe.runtime.faults, "is_asynchronous", lambda tensor: True)
    rig = trained_once(triton_device, sorts)
    before = snapshot(rig.module, rig.optimizer)
    rig.run(rig.call([1, 9], [2])).backward(torch.ones(1, 4, device=triton_device))
    assert sorts == ["forward"]
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    with pytest.raises(tbe.errors.IdError):
        tbe.check(rig.module)


@pytest.mark.parametrize("end", ["another lookup", "the module's"])
def test_a_batch_that_no_update_claims_is_let_go(triton_device, sorts, end):
    rig = trained_once(triton_device, sorts)
    with torch.no_grad():
        rig.run(call := rig.draw(shortest=1))
        ids = weakref.ref(call.indices.untyped_storage())
        del call
        assert ids() is not None
        if end == "another lookup":
            rig.run(rig.draw())
        else:
            del rig
    gc.collect()
    assert (ids(), sorts) == (None, ["forward"])
