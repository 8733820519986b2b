"""A base and its deltas equal a fresh copy."""

import copy
import functools
import pickle
import queue
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tbe_inductor as tbe
from tbe_inductor import errors
from tbe_inductor.modules import keyed_table

from ..rig import assert_same_bits, slow
from .rig import DIM, embeddings, read, through_a_file

IDS = torch.arange(-40, 120) << 33


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.genre = embeddings(40, ttl=3), tbe.Embeddings([tbe.Table(30, DIM)])
        self.item, self.twin = nn.Embedding(30, DIM), nn.Embedding(30, DIM)
        self.norm, self.head = nn.BatchNorm1d(DIM), nn.Linear(DIM, 30)
        self.twin.weight = self.head.weight = self.item.weight

    def forward(self, ids):
        small = (ids >> 33) % 30
        return self.head(self.norm(self.user(ids) + self.genre(small) + self.item(small) * self.twin(small)))


def trained():
    model = Model()
    optimizer = tbe.optimize(model, torch.optim.Adam(model.parameters(), 0.1))

    def step(number):
        optimizer.zero_grad()
        model(IDS[7 * number : 7 * number + 10]).square().mean().backward()
        optimizer.step()

    return model, step


pytestmark = pytest.mark.filterwarnings("ignore::tbe_inductor.SlowPathWarning")
KEEP = {"item": torch.arange(30) % 3 > 0}
COPIES = {
    "float": lambda model: copy.deepcopy(model).eval(),
    "fp32": lambda model: tbe.quantize(model, "fp32"),
    "int8": lambda model: tbe.quantize(model, "int8"),
    "pruned int4": lambda model: tbe.quantize(model, "int4", keep=KEEP),
}


@pytest.mark.parametrize("kind", ["float", "int8", slow("pruned int4")])
def test_a_base_and_its_deltas_equal_a_fresh_copy(kind):
    model, step = trained()
    stream, served = tbe.DeltaStream(model), COPIES[kind](Model())
    for number in range(10):
        step(number)
        if number == 5:  # behind any optimizer's back
            model.genre.tables["0"].weight.data[17, 3] += 1
        assert tbe.apply_delta(served, through_a_file(stream.next(full=number == 7)), grace=0)
        assert_same_bits(served(IDS).detach(), COPIES[kind](model)(IDS).detach())
    assert model.user.tables["user"].stats()["evicted"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [1, 3, 64])
def test_a_delta_holds_what_has_changed_and_no_more(device, dtype, dim):
    model = nn.Sequential(nn.Embedding(50, dim), nn.Linear(700, 2), nn.Linear(1, 1)).to(device, dtype)
    stream = tbe.DeltaStream(model)
    stream.next()
    assert sorted(stream.next()) == ["checksum", "format_version", "position"]
    bits = model[0].weight.data.view(torch.int16)
    bits[3, 0] ^= 1
    bits[49, -1] ^= -(2**15)
    model[0].weight.data[[7, 8]] = model[0].weight.data[[8, 7]]
    model[1].weight.data[1, -1] += 1
    delta = stream.next()
    assert delta["rows/0.weight/ids"].tolist() == [3, 7, 8, 49]
    assert [key for key in delta if key.startswith("whole/")] == ["whole/1.weight"]
    assert all(tensor.is_cpu for tensor in delta.values())


def test_a_pruned_row_is_skipped():
    model = nn.Embedding(30, DIM)
    stream, served = tbe.DeltaStream(model), tbe.quantize(model, "fp32", keep={"0": KEEP["item"]})
    nn.init.normal_(model.weight)
    tbe.apply_delta(served, stream.next())
    assert_same_bits(served.table_weights()[0], model.weight.detach().masked_fill(~KEEP["item"][:, None], 0))


def test_safetensors_takes_a_delta():
    safetensors = pytest.importorskip("safetensors.torch")
    model, step = trained()
    step(0)
    served = Model().eval()
    tbe.apply_delta(served, safetensors.load(safetensors.save(tbe.DeltaStream(torch.compile(model)).next())))
    assert_same_bits(served(IDS).detach(), model.eval()(IDS).detach())


def test_a_delta_out_of_turn_or_damaged_changes_nothing():
    model, step = trained()
    stream, other, served = tbe.DeltaStream(model), tbe.DeltaStream(model), tbe.quantize(model, "int8")
    deltas = [step(number) or stream.next() for number in range(3)]
    with pytest.raises(errors.CheckpointError, match="has had no delta"):
        tbe.apply_delta(served, deltas[1])
    tbe.apply_delta(served, deltas[0])
    before, values = copy.deepcopy(served.state_dict()), "rows/user.tables.user.weight/values"
    spoilt = [
        (deltas[2], "it is number 2, and the model needs 1"),
        (other.next() and other.next(), "follows another stream"),
        ({key: own for key, own in deltas[1].items() if key != "whole/head.bias"}, "checksum"),
        ({**deltas[1], values: deltas[1][values][:-1]}, "checksum"),
        ({**deltas[1], values: deltas[1][values].flip(0)}, "checksum"),
        ({**deltas[1], "format_version": torch.tensor(2)}, "format_version is 2"),
        (model.state_dict(), "not the whole of a dict"),
        (tbe.DeltaStream(nn.Embedding(2, 2)).next(), "only one of it and the model has the tables"),
    ]
    for delta, message in spoilt:
        with pytest.raises(errors.CheckpointError, match=message):
            tbe.apply_delta(served, delta)
    assert not tbe.apply_delta(served, deltas[0])
    assert_same_bits(served.state_dict(), before)
    assert [tbe.apply_delta(served, delta, grace=0) for delta in (*deltas, deltas[1])] == [False, True, True, False]
    served.load_state_dict(before)
    with pytest.raises(errors.CheckpointError, match="since it was made or loaded"):
        tbe.apply_delta(served, stream.next())
    assert tbe.apply_delta(served, other.next(full=True), grace=0)


def test_a_delta_that_the_target_cannot_hold_changes_nothing():
    module = embeddings(8)
    module(torch.arange(5))
    served = tbe.quantize(embeddings(4), "int8")
    with pytest.raises(errors.CheckpointError, match="would hold 5 ids, and has room for 4"):
        tbe.apply_delta(served, tbe.DeltaStream(module).next())
    module.tables["user"].remove(torch.tensor([0]))
    module.tables["user"].weight.data[3, 1] = float("nan")
    with pytest.raises(errors.QuantizationError, match="nan"):
        tbe.apply_delta(served, tbe.DeltaStream(module).next())
    assert not len(served.tables["user"].ids())


def test_a_buffer_that_cannot_take_its_values_is_refused_before_any_write():
    model, served = (nn.Sequential(embeddings()) for _ in range(2))
    for own in (model, served.eval()):
        own.register_buffer("expanded", torch.ones(1, 2).expand(3, 2))
    stream = tbe.DeltaStream(model)
    assert tbe.apply_delta(served, stream.next())
    model(torch.tensor([5]))
    model.expanded = torch.zeros(3, 2)
    for buffer, flaw in ((served.expanded, "is expanded"), (torch.ones(3, 2).long(), "int64 cannot hold")):
        served.expanded = buffer
        with pytest.raises(errors.CheckpointError, match=flaw):
            tbe.apply_delta(served, stream.next(full=True))
    assert not len(served[0].tables["user"].ids())


def replacing(rows, rounds):
    """Deltas that each replace all ids of a full table. An id's row is filled with the id."""
    module = embeddings(rows)
    table, stream = module.tables["user"], tbe.DeltaStream(module)
    for start in range(1, rounds * rows, rows):
        table.reset_parameters()
        module(ids := torch.arange(start, start + rows))
        table.weight.data[:] = ids[:, None]
        yield stream.next()


def wait_by(monkeypatch, sleep):
    monkeypatch.setattr(keyed_table, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))


def test_a_row_waits_for_the_lookups_that_may_still_read_it(monkeypatch):
    first, second = replacing(4, 2)
    served, during = embeddings(4).eval(), []
    tbe.apply_delta(served, first)
    wait_by(monkeypatch, lambda seconds: during.append((seconds, served.tables["user"].weight[:, 0].tolist())))
    tbe.apply_delta(served, second, grace=3600)
    assert during == [(pytest.approx(3600, rel=0.1), [1, 2, 3, 4])]
    roomy = embeddings(8).eval()
    for delta in (first, second):
        tbe.apply_delta(roomy, delta, grace=60)
    assert len(during) == 1
    assert roomy.tables["user"].weight[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_lookup_on_another_thread_gives_no_id_anothers_row(monkeypatch, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    deltas, served, ids = list(replacing(3000, 6)), embeddings(3000).eval(), torch.arange(1, 18_001)
    done, requests = threading.Event(), queue.SimpleQueue()

    def serve():
        wrong = 0
        while not done.is_set():
            asked = None if requests.empty() else requests.get()
            values = read(served, ids)[:, 0]
            wrong += int(((values != ids) & (values != 0)).sum())
            if asked:
                asked.set_result(ids[values != 0].tolist())
        return wrong

    def next_lookup(*_):
        """The ids that have rows in a lookup that starts after this call, and so after all earlier ones have ended."""
        requests.put(asked := Future())
        return asked.result(timeout=300)

    wait_by(monkeypatch, next_lookup)
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve)
        try:
            for start, delta in zip(range(0, 18_000, 3000), deltas, strict=True):
                tbe.apply_delta(served, delta, grace=3600)
                assert next_lookup() == ids[start : start + 3000].tolist()
        finally:
            done.set()
    assert server.result() == 0


def test_the_first_format_still_applies():
    stored, served = torch.load(Path(__file__).parents[1] / "data" / "delta-v1.pt"), Model().eval()
    for delta in stored["deltas"]:
        assert tbe.apply_delta(served, delta, grace=0)
    torch.testing.assert_close(served(IDS), stored["output"])


def test_a_late_copy_of_an_earlier_streams_delta_changes_nothing():
    (model, step), served = trained(), Model()
    old = tbe.DeltaStream(model).next()
    with pytest.raises(errors.CheckpointError, match=r"Call eval\(\)"):
        tbe.apply_delta(served, old)
    assert tbe.apply_delta(served.eval(), old)
    step(0)
    assert tbe.apply_delta(served, tbe.DeltaStream(model).next())
    assert not tbe.apply_delta(served, old)
    assert_same_bits(served(IDS), model.eval()(IDS))


def test_a_stream_that_is_resumed_from_a_pickle_starts_anew():
    module = embeddings()
    stream, served = tbe.DeltaStream(module), tbe.quantize(module, "int8")
    tbe.apply_delta(served, stream.next())
    saved = pickle.dumps((module, stream))
    for id in (2, 3):
        module, stream = (module, stream) if id == 2 else pickle.loads(saved)
        module(torch.tensor([id]))
        assert tbe.apply_delta(served, stream.next(), grace=0)
        assert served.tables["user"].ids().tolist() == [id]
