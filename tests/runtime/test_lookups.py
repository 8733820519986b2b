"""A call that is only compared with an earlier one must show all that a full check would."""

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor.runtime import lookups

from .. import oracle
from ..rig import Call, Rig, as_numpy, assert_close


def check(rig, call):
    assert_close(rig.run(call), oracle.lookup(*rig.terms(call)))


@pytest.fixture
def rig():
    rig = Rig()
    with torch.no_grad():
        check(rig, rig.draw())
        yield rig


def test_other_sizes_and_strides_are_only_compared(rig, monkeypatch):
    monkeypatch.setattr(lookups, "GuardedPlan", lambda *_: pytest.fail("it was checked in full"))
    for B in (0, 1, 40):
        call = rig.draw(B)
        check(rig, Call(call.indices.repeat_interleave(2)[::2], call.offsets))


def test_tied_tables_are_only_compared_too(monkeypatch):
    bags = tbe.EmbeddingBags([tbe.Table(5, 12), tbe.Table(5, 12)])
    bags.tables["1"].weight = weight = bags.tables["0"].weight
    batch = torch.tensor([1, 2]), torch.tensor([0, 1, 2])
    bags(*batch)
    with monkeypatch.context() as patch:
        patch.setattr(lookups, "GuardedPlan", lambda *_: pytest.fail("it was checked in full"))
        assert torch.equal(bags(*batch)[0], weight[1:3].flatten())
    weight.data = weight.data[:2]
    with pytest.raises(tbe.errors.ShapeError, match="'0' has shape"):
        bags(*batch)


def test_a_table_that_is_replaced_is_read_at_its_new_address(rig):
    weight = rig.module.tables["b"].weight
    weight.data = torch.randn_like(weight)
    rig.tables["b"].weight = as_numpy(weight)
    check(rig, rig.draw())
    weight.data = weight.data[:2]
    with pytest.raises(tbe.errors.ShapeError, match="'b' has shape"):
        rig.run(rig.draw())


def test_a_table_whose_module_is_replaced_is_read(rig):
    rig.module.tables["b"] = Rig().module.tables["b"]
    rig.tables["b"].weight = as_numpy(rig.module.tables["b"].weight)
    check(rig, rig.draw(shortest=1))


def test_a_bad_batch_is_still_refused(rig):
    call = rig.draw(shortest=1)
    with pytest.raises(tbe.errors.OffsetsError, match=r"needs T \* B \+ 1"):
        rig.run(Call(call.indices, call.offsets[1:]))
    with pytest.raises(tbe.errors.IdError, match="is 99"):
        rig.run(Call(call.indices.clone().fill_(99), call.offsets))
    check(rig, call := rig.draw(weighted=True, shortest=1))
    with pytest.raises(tbe.errors.ShapeError, match="one per id"):
        rig.run(Call(call.indices, call.offsets, call.weights[1:]))


def test_a_change_of_back_end_is_seen(rig, monkeypatch):
    monkeypatch.setenv("TBE_BACKEND", "no such")
    with pytest.raises(tbe.errors.SetupError, match="no such"):
        rig.run(rig.draw())


@pytest.mark.parametrize("dims", [(16, 32), (16, 1)], ids=["streamed", "sample by sample"])
def test_a_large_one_hot_output_has_each_row(dims):
    bags, B = tbe.EmbeddingBags([tbe.Table(99, dim) for dim in dims]), 4096 * torch.get_num_threads() + 3
    ids = torch.randint(99, (2, B))
    expected = torch.cat([table[own] for table, own in zip(bags.table_weights(), ids, strict=True)], 1)
    assert torch.equal(bags(ids.flatten(), torch.arange(2 * B + 1)), expected)
