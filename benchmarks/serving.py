"""Times int8 and int4 lookups on a CPU against torch's quantised ops and FBGEMM, and measures the cache's hit rate."""

import argparse
import collections
import dataclasses
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tbe_inductor as tbe

from . import measure
from .workloads import STANDARD, Workload

_CPU = torch.device("cpu")
_TORCH_NAMES = {"int8": "byte", "int4": "4bit"}


class Contender(NamedTuple):
    name: str
    ours: bool
    bind: Callable[[Tensor, Tensor], Callable[[], Tensor]]  # puts a batch into its own layout, which is not timed


def ours(bags: tbe.EmbeddingBags, dtype: str) -> list[Contender]:
    served = tbe.quantize(bags, dtype)
    modules = {"tbe eager": served, "tbe compiled": torch.compile(served, fullgraph=True, dynamic=True)}
    return [Contender(name, True, functools.partial(functools.partial, module)) for name, module in modules.items()]


def torch_loop(bags: tbe.EmbeddingBags, dtype: str) -> Contender:
    prefix = f"embedding_bag_{_TORCH_NAMES[dtype]}"
    tables = [getattr(torch.ops.quantized, f"{prefix}_prepack")(weight) for weight in bags.table_weights()]
    look_up = getattr(torch.ops.quantized, f"{prefix}_rowwise_offsets").default

    def bind(indices: Tensor, offsets: Tensor) -> Callable[[], Tensor]:
        B = (len(offsets) - 1) // len(tables)
        bounds = [offsets[t * B : (t + 1) * B + 1] for t in range(len(tables))]
        inputs = [(table, indices[b[0] : b[-1]], b - b[0]) for table, b in zip(tables, bounds, strict=True)]
        return lambda: torch.cat([look_up(*arguments, include_last_offset=True) for arguments in inputs], 1)

    return Contender("torch loop", False, bind)


def fbgemm(bags: tbe.EmbeddingBags, dtype: str) -> Contender | None:
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    except (ImportError, OSError) as error:
        print(f"FBGEMM is left out: {error}")
        return None
    tables, types = tbe.quantize(bags, dtype).tables, inference.SparseType
    specs = [(name, *t.spec[1:3], types(dtype), inference.EmbeddingLocation.HOST) for name, t in tables.items()]
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", output_dtype=types.FP32)
    module.initialize_weights()
    for (rows, _), table in zip(module.split_embedding_weights(False), tables.values(), strict=True):
        rows.copy_(table.weight)
    return Contender("FBGEMM", False, lambda indices, offsets: functools.partial(module, indices.int(), offsets.int()))


@torch.no_grad()
def compare(workload: Workload, dtype: str, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    generator = torch.Generator().manual_seed(0)
    bags = tbe.EmbeddingBags([tbe.Table(rows, dim) for rows, dim in zip(workload.rows, workload.dims, strict=True)])
    for weight in bags.table_weights():
        weight.uniform_(-1, 1, generator=generator)
    loop = torch_loop(bags, dtype)
    contenders = [*ours(bags, dtype), loop, *filter(None, [fbgemm(bags, dtype)])]

    # torch's 8-bit rows keep a float32 scale and bias, so each of a bag's rows may differ by float16's rounding.
    batch = workload.draw(generator)
    expected, tolerance = loop.bind(*batch)(), 2e-3 * int(batch[1].diff().max())
    for contender in contenders:
        if not torch.allclose(contender.bind(*batch)(), expected, rtol=0, atol=tolerance):
            raise SystemExit(f"{contender.name} does not give the {dtype} output of torch's ops.")

    def work(contender: Contender) -> Callable[[], Tensor]:
        return contender.bind(*workload.draw(generator))

    samples = measure.race([functools.partial(work, contender) for contender in contenders], rounds, _CPU)
    times = dict(zip(contenders, map(measure.milliseconds, samples), strict=True))
    peer, own = (min(time for c, time in times.items() if c.ours == side) for side in (False, True))
    return {"speedup": peer / own, "milliseconds": {contender.name: time for contender, time in times.items()}}


@torch.no_grad()
def hit_rates(workload: Workload, fraction: float, batches: int) -> tuple[float, float]:
    """Ours, and that of a fully associative LRU for each table, over the second half of `batches`."""
    tables = [tbe.Table(rows, 1, placement="cached") for rows in workload.rows]  # the width makes no difference
    bags, generator = tbe.EmbeddingBags(tables, cache=fraction), torch.Generator().manual_seed(0)
    ideals: list[collections.OrderedDict[int, None]] = [collections.OrderedDict() for _ in tables]
    hits, total = [], []
    for _ in range(batches):
        indices, offsets = workload.draw(generator)
        bags(indices, offsets)
        by_table = indices.split(offsets[:: workload.batch_size].diff().tolist())
        sizes = (round(fraction * rows) for rows in workload.rows)
        ideal = sum(map(_lru_hits, ideals, sizes, by_table))
        hits.append((bags.cache_stats()["hits"], ideal))
        total.append(len(indices))
    half = batches // 2
    ids = sum(total[half:])
    return (hits[-1][0] - hits[half - 1][0]) / ids, sum(ideal for _, ideal in hits[half:]) / ids


def _lru_hits(held: collections.OrderedDict[int, None], size: int, ids: Tensor) -> int:
    hits = 0
    for row in ids.tolist():
        hits += row in held
        held[row] = None
        held.move_to_end(row)
        if len(held) > size:
            held.popitem(last=False)
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STANDARD, default=list(STANDARD))
    parser.add_argument("--rounds", type=int, default=21, help="timed calls of each contender")
    parser.add_argument("--max-rows", type=int, help="caps every table, for a quick run")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if args.rounds < 1 or (args.max_rows is not None and args.max_rows < 1):
        parser.error("--rounds and --max-rows must be 1 or more")
    workloads = {
        name: dataclasses.replace(STANDARD[name], rows=[min(n, args.max_rows or n) for n in STANDARD[name].rows])
        for name in args.workloads
    }
    print(f"{measure.hardware(_CPU)}; torch {torch.__version__}")

    lookups, caches = [], []
    for dtype in _TORCH_NAMES:
        for name, workload in workloads.items():
            lookups.append(row := {"workload": name, "dtype": dtype, **compare(workload, dtype, args.rounds)})
            times = ", ".join(f"{contender} {time:.3f} ms" for contender, time in row["milliseconds"].items())
            print(f"{dtype} {name:<8}{row['speedup']:6.2f}x the fastest peer: {times}", flush=True)
        print(
            f"{dtype} geomean {statistics.geometric_mean(r['speedup'] for r in lookups if r['dtype'] == dtype):6.2f}x"
        )
    for fraction in (0.05, 0.2) if "zipf" in workloads else ():
        own, ideal = hit_rates(workloads["zipf"], fraction, 40)
        caches.append({"workload": "zipf", "cache": fraction, "hit_rate": own, "ideal_lru": ideal})
        print(f"zipf, cache={fraction}: hit rate {own:.2%}, ideal LRU {ideal:.2%}", flush=True)
    measure.save(args.json, _CPU, {"lookups": lookups, "caches": caches})


if __name__ == "__main__":
    main()
