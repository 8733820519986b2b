"""Tables keyed by raw ids, beside static tables and TorchRec's managed collisions; and deltas.

python -m benchmarks.keyed --json benchmarks/results/keyed.json
"""

import argparse
import functools
import gc
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tbe_inductor as tbe

from . import measure
from .workloads import STANDARD, Workload

CPU = torch.device("cpu")
Entrant = Callable[[], Callable[[], object]]


def hashed(ids: Tensor) -> Tensor:
    """One to one, and over all 64 bits."""
    return ids * 0x5851F42D4C957F2D + 0x14057B7EF767814F


def train(bags: nn.Module, optimizer: Any, grad: Tensor, ids: Tensor, offsets: Tensor) -> None:
    bags(ids, offsets).backward(grad)
    optimizer.step()


@torch.no_grad()
def fill(bags: tbe.EmbeddingBags, counts: list[int]) -> None:
    """Admits the hashes of the first `counts[t]` numbers to table t. Each call is one bag, so its output is small."""
    for t, count in enumerate(counts):
        for ids in torch.arange(count).split(1 << 17):
            bags(hashed(ids), (torch.arange(len(counts) + 1) > t) * len(ids))


def against_static(workload: Workload, rounds: int) -> dict[str, float]:
    """All ids have rows, in tables with room for an eighth more."""
    shapes, generator = list(zip(workload.rows, workload.dims, strict=True)), torch.Generator().manual_seed(0)
    static = tbe.EmbeddingBags([tbe.Table(rows, dim) for rows, dim in shapes])
    keyed = tbe.EmbeddingBags([tbe.Table(rows * 9 // 8 + 64, dim, keys=tbe.Keys()) for rows, dim in shapes])
    optimizers: Any = {bags: tbe.optim.RowwiseAdagrad(bags, lr=0.01) for bags in (static, keyed)}
    fill(keyed, workload.rows)
    grad = torch.randn(workload.batch_size, sum(workload.dims))

    def entrant(bags: nn.Module, mode: str) -> Callable[[], object]:
        ids, offsets = workload.draw(generator)
        batch = hashed(ids) if bags is keyed else ids, offsets
        bags.train(mode != "eval")
        if mode == "step":
            return functools.partial(train, bags, optimizers[bags], grad, *batch)
        return functools.partial(torch.no_grad()(bags), *batch)

    results: dict[str, float] = {}
    for mode in ("eval", "train", "step"):
        entrants = [functools.partial(entrant, bags, mode) for bags in (static, keyed)]
        theirs, ours = map(measure.milliseconds, measure.race(entrants, rounds, CPU))
        results |= {f"{mode}_static_ms": theirs, f"{mode}_keyed_ms": ours, f"{mode}_ratio": ours / theirs}
    tables: Any = keyed.tables.values()
    assert not any(table.stats()["evicted"] or table.stats()["refused"] for table in tables)
    return results


class Stream:
    """A tenth of each batch has never been seen. The rest follows a power law over half the table's ids."""

    def __init__(self, rows: int, count: int) -> None:
        self.known, self.next_id = Workload([rows // 2], [16], [1], count, zipf=1.05), rows
        self.generator, self.grad = torch.Generator().manual_seed(0), torch.randn(count, 16)

    def draw(self) -> tuple[Tensor, Tensor]:
        ids, offsets = self.known.draw(self.generator)
        new = ids[::10]
        new.copy_(torch.arange(self.next_id, self.next_id + len(new)))
        self.next_id += len(new)
        return hashed(ids), offsets


def our_churn(rows: int, count: int) -> tuple[Entrant, Any]:
    bags, stream = tbe.EmbeddingBags([tbe.Table(rows, 16, keys=tbe.Keys())]), Stream(rows, count)
    optimizer = tbe.optim.RowwiseAdagrad(bags, lr=0.01)
    table, offsets = bags.tables["0"], torch.arange(count + 1)
    for start in range(0, rows - count, count):
        train(bags, optimizer, stream.grad, hashed(torch.arange(start, start + count)), offsets)
    for _ in range(30):  # until new ids have taken the room that filling left
        train(bags, optimizer, stream.grad, *stream.draw())
    return lambda: functools.partial(train, bags, optimizer, stream.grad, *stream.draw()), table


def their_churn(rows: int, count: int) -> Entrant | None:
    """TorchRec's map, evicting at every tenth step, ahead of our static table. It is not charged for clearing rows."""
    try:
        from torchrec import JaggedTensor
        from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule
    except (ImportError, OSError):
        return None
    remap = MCHManagedCollisionModule(rows, CPU, LRU_EvictionPolicy(), 10)
    bags, stream = tbe.EmbeddingBags([tbe.Table(rows, 16)]), Stream(rows, count)
    optimizer = tbe.optim.RowwiseAdagrad(bags, lr=0.01)

    def step(ids: Tensor, offsets: Tensor) -> None:
        mapped = remap({"ids": JaggedTensor(ids, offsets=offsets)})["ids"].values()
        remap.evict()
        train(bags, optimizer, stream.grad, mapped, offsets)

    for start in range(0, -(-rows // (10 * count)) * 10 * count, count):
        step(hashed(torch.arange(start, start + count)), torch.arange(count + 1))
    return lambda: functools.partial(step, *stream.draw())


def mean_ms(samples: list[float]) -> float:
    """Not the median, which would leave out the steps that evict."""
    return 1e3 * statistics.mean(samples)


def against_managed_collisions(rows: int, count: int, rounds: int) -> dict[str, Any]:
    (ours, table), theirs = our_churn(rows, count), their_churn(rows, count)
    before = table.stats()
    times = list(map(mean_ms, measure.race([ours, theirs] if theirs else [ours], rounds, CPU)))
    results = {"rows": rows, "ids": count, "keyed_ms": times[0]}
    results |= {name: table.stats()[name] - before[name] for name in ("admitted", "evicted", "refused")}
    return results | ({"mch_ms": times[1], "speedup": times[1] / times[0]} if theirs else {})


def bytes_per_id(rows: int, held: int) -> float | None:
    """The peak, beyond rows and state, while a table takes `held` ids and is trained."""

    def work() -> object:
        bags = tbe.EmbeddingBags([tbe.Table(rows, 16, keys=tbe.Keys())])
        optimizer, offsets = tbe.optim.RowwiseAdagrad(bags, lr=0.01), torch.tensor([0, 4096])
        for start in range(0, held, 4096):
            train(bags, optimizer, torch.ones(1, 16), hashed(torch.arange(start, start + 4096)), offsets)
        return bags

    peak = measure.peak_bytes(work, CPU)
    return None if peak is None else peak / min(held, rows) - 17 * 4


def at_ten_times(rows: int, count: int, rounds: int) -> dict[str, Any]:
    small, large = map(mean_ms, measure.race([our_churn(k * rows, k * count)[0] for k in (1, 10)], rounds, CPU))
    return {"rows": rows, "ids": count, "step_ms": small, "step_ms_at_ten_times": large, "ratio": large / small}


def deltas(rows: int, rounds: int) -> dict[str, float]:
    """Each follows a change of one row in a hundred."""
    model = tbe.Embeddings([tbe.Table(rows, 64)])
    stream, weight, made = tbe.DeltaStream(model), model.table_weights()[0].data, []
    stream.next()

    def entrant() -> Callable[[], object]:
        weight[torch.randperm(rows)[: rows // 100]] += 1
        return lambda: made.append(sum(tensor.nbytes for tensor in stream.next().values()))

    delta, read = map(measure.milliseconds, measure.race([entrant, lambda: weight.sum], rounds, CPU))
    return {
        "bytes": weight.nbytes,
        "delta_ms": delta,
        "read_ms": read,
        "reads": delta / read,
        "share": max(made) / weight.nbytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="where to save the results")
    parser.add_argument("--only", help="run the measurements whose names have this in them")
    arguments = parser.parse_args()
    measurements: dict[str, Callable[[], Any]] = {
        "kaggle": lambda: against_static(STANDARD["kaggle"], 60),
        "zipf": lambda: against_static(STANDARD["zipf"], 20),
        "churn": lambda: against_managed_collisions(1_000_000, 53_248, 60),
        "memory": lambda: {
            "bytes_per_id_when_full": bytes_per_id(1_000_000, 1_500_000),
            "bytes_per_id_when_full_at_ten_times": bytes_per_id(10_000_000, 15_000_000),
            "bytes_per_id_at_a_tenth_full": bytes_per_id(30_000_000, 3_000_000),
        },
        "ten_times": lambda: at_ten_times(1_000_000, 20_000, 60),
        "delta": lambda: deltas(8_000_000, 5),
    }
    our_churn(10_000, 100)  # compiles the kernels, which is not to count as memory
    results = {}
    for name, run in measurements.items():
        if (arguments.only or "") in name:
            results[name] = run()
            print(name, *(f"\n  {key:<38}{value:>14,.3f}" for key, value in results[name].items() if value is not None))
            gc.collect()
    measure.save(arguments.json, CPU, results)


if __name__ == "__main__":
    main()
