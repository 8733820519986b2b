"""State dicts of keyed tables and of their optimizers."""

import copy
import pickle
import random
from pathlib import Path

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import errors

from ..rig import assert_same_bits, slow
from .rig import DIM, Rig, embeddings, read, through_a_file

DATA = Path(__file__).parents[1] / "data"
IDS = list(range(-50, 200))


def train(rig, steps):
    for step in steps:
        ids = random.Random(step).choices(IDS[5 * step : 5 * step + 25], k=20)
        rig.run(torch.tensor(ids), torch.randn(20, DIM, generator=torch.Generator().manual_seed(step)))


@pytest.mark.parametrize("optimizer", ["ours", "adam", slow("adagrad"), slow("adamw"), slow("rmsprop"), slow("sgd")])
def test_a_resumed_run_has_the_same_bits(optimizer):
    results = []
    for resumes in (False, True):
        torch.manual_seed(0)
        rig = Rig(optimizer=optimizer, rows=50, admit=2, evict="lfu", ttl=9)
        train(rig, range(12))
        rig.resume() if resumes else rig.optimizer.state_dict()
        train(rig, range(12, 24))
        results.append((rig.module.state_dict(), rig.optimizer.state_dict()["state"]))
    assert rig.table.stats()["evicted"]
    assert_same_bits(*results)


@pytest.mark.parametrize("optimizer", ["ours", "adam"])
@pytest.mark.parametrize("rows", [30, 100_000])
def test_a_checkpoint_loads_into_any_table_that_has_room(optimizer, rows):
    rig = Rig(optimizer=optimizer, rows=200, admit=2, evict=None)
    for _ in range(2):
        rig.step(list(range(100)))
    rig.table.remove(torch.arange(80))
    rig.oracle.remove(range(80))
    rig.step([85, 500])
    assert {len(own) for own in rig.optimizer.state_dict()["state"][0].values() if own.dim()} == {20}
    rig.rows = rig.oracle.rows = rows
    rig.resume(optimizer_first=True)
    rig.step([90, 500, 501, 85])
    rig.check_rows()
    assert 500 in rig.table.ids()


@pytest.mark.parametrize("optimizer", ["ours", "adam"])
def test_loading_only_the_model_gives_no_id_anothers_state(optimizer):
    rig, other = Rig(optimizer=optimizer), embeddings()
    rig.step([1, 2])
    before = rig.optimizer.state_dict()["state"][0]
    other(torch.tensor([3, 1]))
    rig.module.load_state_dict(other.state_dict())
    rig.run(torch.tensor([3, 1]), torch.zeros(2, DIM))
    name, decay = ("sum", 1) if optimizer == "ours" else ("exp_avg", 0.9)
    expected = torch.stack([torch.zeros(DIM), decay * before[f"{name}_by_id"][0]])
    torch.testing.assert_close(rig.optimizer.state[rig.table.weight][name][:2], expected)


def test_an_optimizer_may_be_loaded_before_it_is_taken():
    rig = Rig(optimizer="adam")
    rig.step([2**62 + 1, -5])
    rig.make = lambda module: tbe.optimize(module) or torch.optim.Adam(module.parameters())
    rig.resume()
    rig.step([7, 2**62 + 1])
    rig.check_rows()


def edited(state, key, value):
    return {**state, f"tables.user.{key}": value}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: edited(state, "format_version", torch.tensor(2)), "format_version 2"),
        (lambda state: edited(state, "weight", torch.zeros(3, 5)), r"needs its 'weight' .* \(3, 4\)"),
        (lambda state: edited(state, "ids", torch.tensor([1, 1, 2])), "damaged"),
        (lambda state: edited(state, "places", torch.tensor([0, 0, 1]).int()), "damaged"),
        (lambda state: edited(state, "ids", torch.arange(9)), "room for 8 ids, but the state dict holds 9"),
        (lambda _: tbe.Embeddings([tbe.Table(8, DIM, name="user")]).state_dict(), "lacks its"),
        (lambda _: tbe.quantize(embeddings(8), "int8").state_dict(), "quantised"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(spoil, message):
    source, module = embeddings(8), embeddings(8)
    source(torch.tensor([1, 2, 3]))
    module(torch.tensor([4]))
    before = module.state_dict()
    with pytest.raises(errors.CheckpointError, match=message):
        module.load_state_dict(spoil(source.state_dict()), strict=False)
    assert_same_bits(module.state_dict(), before)


@pytest.mark.parametrize("optimizer", ["ours", "adam"])
def test_optimizer_state_that_does_not_fit_changes_nothing(optimizer):
    large, rig = Rig(optimizer=optimizer), Rig(optimizer=optimizer, rows=4)
    large.step([1, 2, 3, 4, 5])
    rig.step([1])
    with pytest.raises(errors.CheckpointError, match="is for 5 ids, and the table has room for 4"):
        rig.optimizer.load_state_dict(large.optimizer.state_dict())
    rig.step([1])
    rig.check_rows()


def test_a_quantised_copy_loads_into_any_that_has_room():
    module = embeddings()
    module(torch.tensor(IDS[:9]))
    served, other = tbe.quantize(module, "int8"), tbe.quantize(embeddings(9), "int8")
    other.load_state_dict(through_a_file(served.state_dict()))
    assert_same_bits(read(other, IDS), read(served, IDS))
    torch.testing.assert_close(read(other, IDS), read(module, IDS), atol=1e-4, rtol=0)
    with pytest.raises(errors.CheckpointError, match="layout"):
        tbe.quantize(module, "fp16").load_state_dict(served.state_dict())
    served.update_rows("user", torch.tensor([-50]), torch.ones(1, DIM))
    assert read(served, [-50]).tolist() == [[1] * DIM]
    with pytest.raises(errors.IdError, match="has no row for it"):
        served.update_rows("user", torch.tensor([7]), torch.ones(1, DIM))


@pytest.mark.parametrize("optimizer", ["ours", "adam"])
def test_the_first_format_still_loads(optimizer):
    stored = torch.load(DATA / "keyed-v1.pt")[optimizer]
    rig = Rig(optimizer=optimizer, rows=50, admit=2, evict="lfu", ttl=9)
    rig.module.load_state_dict(stored["model"])
    rig.optimizer.load_state_dict(stored["optimizer"])
    served = tbe.quantize(embeddings(50), "int8")
    served.load_state_dict(stored["served"])
    torch.testing.assert_close(read(served, IDS), read(rig.module, IDS), atol=0.01, rtol=0)
    train(rig, range(12, 15))
    torch.testing.assert_close(read(rig.module, IDS), stored["three steps later"])


def test_the_first_exported_program_still_runs():
    program = torch.export.load(DATA / "keyed-program-v1.pt2").module()
    stored = torch.load(DATA / "keyed-v1.pt")["ours"]["model"]
    ids = torch.cat([stored["tables.user.ids"], torch.tensor([10**12])])
    assert_same_bits(program(ids), torch.cat([stored["tables.user.weight"], torch.zeros(1, DIM)]))


@pytest.mark.parametrize("keys", [tbe.Keys(), None])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_torchs_distributed_helpers_take_the_state_dict(keys, is_quantised):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    source, target = (torch.nn.Sequential(tbe.Embeddings([tbe.Table(30, DIM, keys=keys)])) for _ in range(2))
    source(ids := torch.tensor([3, 7]))
    source, target = (tbe.quantize(own, "int8") if is_quantised else own.eval() for own in (source, target))
    set_model_state_dict(target, get_model_state_dict(source))
    assert source(ids).all()
    assert_same_bits(target(ids), source(ids))


@pytest.mark.parametrize("way", ["tbe.optimize", "tbe.optim", "tbe.quantize"])
def test_a_model_is_left_as_it_is_by_a_checkpoint_that_its_last_table_refuses(way):
    def make(rows):
        return torch.nn.ModuleList([torch.nn.Linear(2, 2), embeddings(), embeddings(rows)])

    large, model = make(32), make(4)
    with torch.no_grad():
        large[1](torch.arange(3)), large[2](torch.arange(5))
    if way == "tbe.quantize":
        large, model = tbe.quantize(large, "int8"), tbe.quantize(model, "int8")
    else:
        (tbe.optimize if way == "tbe.optimize" else tbe.optim.SGD)(model)
    for own in (model, pickle.loads(pickle.dumps(model))):
        before = copy.deepcopy(own.state_dict())
        with pytest.raises(errors.CheckpointError, match="room for 4 ids"):
            own.load_state_dict(large.state_dict())
        torch.testing.assert_close(own.state_dict(), before, rtol=0, atol=0)
