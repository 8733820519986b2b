"""Drawn streams of ids, capacities, optimizers, checkpoints and deltas, against a dict and stock PyTorch."""

import random

import pytest
import torch

import tbe_inductor as tbe

from ..rig import assert_same_bits, our_python, slow
from .rig import OPTIMIZERS, Rig, draw_ids, read, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore::tbe_inductor.errors.FullTableWarning")


def play(seed, device, optimizer, steps, most_rows):
    rng = random.Random(seed)
    keys = {"admit": rng.choice([1, 1, 2, 3]), "evict": rng.choice(["lru", "lru", "lfu", None])}
    rig = Rig(device, optimizer, rng.randint(1, most_rows), ttl=rng.choice([None, None, 1, 3, 33]), **keys)
    ids, stream = draw_ids(rng.randint(2, 3 * most_rows), seed), tbe.DeltaStream(rig.module)
    served = tbe.quantize(rig.module, "fp32")
    for _ in range(steps):
        rig.step([ids[int(len(ids) * rng.random() ** 2)] for _ in range(rng.randint(0, most_rows // 3))])
        event = rng.random()
        if event < 0.1:
            gone = rng.sample(ids, 2)
            rig.table.remove(torch.tensor(gone))
            rig.oracle.remove(gone)
        elif event < 0.2 and not rig.oracle.removed:
            rig.resume(optimizer_first=rng.random() < 0.5)
            stream = tbe.DeltaStream(rig.module)
        elif event < 0.4:
            assert tbe.apply_delta(served, through_a_file(stream.next()), grace=0)
            assert_same_bits(read(served, ids), read(rig.module, ids))
            assert served.tables["user"].ids().tolist() == sorted(rig.oracle.row)
    rig.check_rows()
    return rig


@pytest.mark.parametrize("optimizer", [name if name in ("ours", "adam") else slow(name) for name in OPTIMIZERS])
def test_drawn_streams(fast_device, optimizer):
    rigs = [play(seed, fast_device, optimizer, 40, 300 if seed % 3 else 30) for seed in range(12)]
    assert sum(rig.oracle.evicted for rig in rigs) > 100
    assert sum(rig.oracle.refused for rig in rigs) > 10


@pytest.mark.parametrize("seed", list(map(slow, range(1, 12))))
def test_drawn_streams_on_triton(triton_device, seed):
    play(seed, triton_device, "ours", 8, 24)


def churn(rig, steps=8, count=9):
    ids = draw_ids(200)
    for step in range(steps):
        rig.step(random.Random(step).choices(ids[4 * step : 4 * step + 14], k=count + step % 3))
    assert rig.oracle.evicted
    rig.check_rows()


@pytest.mark.parametrize("keys", [slow({}), {"evict": "lfu", "admit": 2, "ttl": 4}], ids=["lru", "all"])
def test_ids_come_and_go(device, keys):
    churn(Rig(device, rows=16, **keys), steps=6)


def test_a_batch_of_several_tiles_fills_a_table(device):
    rig, ids = Rig(device, rows=200, evict="lfu"), draw_ids(400)
    rig.step(random.choices(ids[:150], k=170))
    rig.step(random.Random(0).choices(ids, k=300))
    assert rig.oracle.refused
    assert rig.oracle.evicted


def test_a_compiled_module_is_not_compiled_again_as_it_fills(fast_device):
    rig = Rig(fast_device, rows=16)
    rig.forward = torch.compile(rig.module, fullgraph=True, dynamic=True)
    rig.step([5, 6, 7])
    with torch.compiler.set_stance("fail_on_recompile"):
        churn(rig)


@pytest.mark.parametrize(
    ("optimizer", "backend"),
    [("adam", "inductor"), slow("ours", "inductor"), slow("adagrad", "inductor"), slow("ours", "aot_eager")],
)
def test_a_whole_step_is_one_graph(fast_device, optimizer, backend):
    rig = Rig(fast_device, optimizer, rows=16)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        rig.run = torch.compile(rig.run, fullgraph=True, dynamic=True, backend=backend)
        for ids in ([5, 6, 7], [5, 8], [9, 5, 3]):
            rig.step(ids)
        with torch.compiler.set_stance("fail_on_recompile"):
            churn(rig)
            with our_python() as called:
                rig.run(torch.tensor([1, 2, 3], device=fast_device), torch.ones(3, 4, device=fast_device))
    assert backend != "inductor" or not {"map_eagerly", "_run", "_step"} & set(called)


@pytest.mark.parametrize("optimizer", [slow("ours"), slow("adam")])
def test_a_whole_step_follows_a_checkpoint_that_is_loaded_between_calls(optimizer):
    rig = Rig(optimizer=optimizer, rows=16)
    rig.build = lambda: None
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        rig.run = torch.compile(rig.run, fullgraph=True, dynamic=True)
        churn(rig)
        rig.resume()
        churn(rig)
