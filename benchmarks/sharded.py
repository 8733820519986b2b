"""Times an SGD step of table-wise sharded embeddings under TorchRec, on our kernel and on FBGEMM's.

It starts two CPU ranks of one thread each, which share the workload's batch. A step takes as long as its slower rank.
"""

import argparse
import dataclasses
import datetime
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import measure
from .__main__ import _positive
from .contenders import LR
from .workloads import STANDARD, Workload

try:
    import torchrec
    from torchrec.distributed import embeddingbag, sharding_plan
    from torchrec.distributed.types import ShardingEnv
except (ImportError, OSError) as error:
    raise SystemExit(f"This needs TorchRec ({error}). `make benchmark-sharded` installs it.") from error

from tbe_inductor.interop.torchrec import EmbeddingBagCollectionSharder

RANKS, CPU = 2, torch.device("cpu")
SHARDERS = {"tbe": EmbeddingBagCollectionSharder, "FBGEMM": embeddingbag.EmbeddingBagCollectionSharder}


def shard(workload: Workload, sharder: Any) -> Any:
    tables = [
        torchrec.EmbeddingBagConfig(name=f"t{t}", num_embeddings=rows, embedding_dim=dim, feature_names=[f"f{t}"])
        for t, (rows, dim) in enumerate(zip(workload.rows, workload.dims, strict=True))
    ]
    # The heaviest table first, each to the rank that has read the fewest elements so far.
    costs, loads, styles = [n * dim for n, dim in zip(workload.lengths, workload.dims, strict=True)], [0] * RANKS, {}
    for t in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        rank = loads.index(min(loads))
        loads[rank] += costs[t]
        styles[f"t{t}"] = sharding_plan.table_wise(rank, compute_kernel="fused")
    module = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    plan = sharding_plan.construct_module_sharding_plan(module, styles, sharder, RANKS, RANKS, "cpu")
    return sharder.shard(module, plan, ShardingEnv.from_process_group(dist.group.WORLD), CPU)


class Rank:
    def __init__(self, workload: Workload) -> None:
        self.workload = dataclasses.replace(workload, batch_size=-(-workload.batch_size // RANKS))
        self.generator = torch.Generator().manual_seed(dist.get_rank())
        self.modules = {name: shard(workload, sharder({"learning_rate": LR})) for name, sharder in SHARDERS.items()}
        self.modules["FBGEMM"].load_state_dict(self.modules["tbe"].state_dict())
        self.grads: dict[torch.Size, Tensor] = {}

    def draw(self) -> Any:
        indices, offsets = self.workload.draw(self.generator)
        return torchrec.KeyedJaggedTensor(
            [f"f{t}" for t in range(len(self.workload.rows))], indices, None, offsets.diff()
        )

    def backward(self, output: Tensor) -> Tensor:
        if output.shape not in self.grads:
            self.grads[output.shape] = torch.randn(output.shape, generator=self.generator)
        output.backward(self.grads[output.shape])
        return output.detach()

    def with_collectives(self, module: Any, features: Any) -> Callable[[], Tensor]:
        return lambda: self.backward(module(features).values())

    def without_collectives(self, module: Any, features: Any) -> Callable[[], Tensor]:
        context = module.create_context()
        own = module.input_dist(context, features).wait().wait()
        own[0].offsets()  # computed on first use
        return lambda: self.backward(module.compute(context, own)[0])

    def verify(self) -> None:
        """Both kernels must give the same output, and make the same change to every table."""
        features, before = self.draw(), [weight.detach().clone() for weight in self.modules["tbe"].parameters()]
        outputs = [self.with_collectives(module, features)() for module in self.modules.values()]
        _compare("output", *outputs)
        for old, *new in zip(before, *(module.parameters() for module in self.modules.values()), strict=True):
            if old.numel():
                _compare("update", *(weight.detach() - old for weight in new))

    def time(self, prepare: Callable[[Any, Any], Callable[[], Tensor]], rounds: int) -> dict[str, float]:
        """Each kernel's median, in milliseconds."""

        def work(module: Any) -> Callable[[], Tensor]:
            prepared = prepare(module, self.draw())
            dist.barrier()
            return prepared

        samples = torch.tensor(measure.race([functools.partial(work, m) for m in self.modules.values()], rounds, CPU))
        dist.all_reduce(samples, dist.ReduceOp.MAX)
        return dict(zip(self.modules, map(measure.milliseconds, samples.tolist()), strict=True))


def _compare(what: str, ours: Tensor, theirs: Tensor) -> None:
    if not (error := float((ours - theirs).norm() / theirs.norm())) <= 1e-3:
        raise RuntimeError(f"The two kernels differ in their {what}: relative error {error:.2g}.")


def run(rank: int, directory: str, workload: Workload, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(f"{directory}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=10))
    own = Rank(workload)
    own.verify()
    results = []
    for task, prepare in (("with collectives", own.with_collectives), ("without collectives", own.without_collectives)):
        times = own.time(prepare, args.rounds)
        results.append({"task": task, "milliseconds": times, "speedup": times["FBGEMM"] / times["tbe"]})
    if rank == 0:
        report(results, workload, args)
    dist.destroy_process_group()


def report(results: list[dict[str, Any]], workload: Workload, args: argparse.Namespace) -> None:
    print(f"{RANKS} ranks on {measure.hardware(CPU)}; torch {torch.__version__}; {args.workload}")
    for result in results:
        times = "".join(f"{name:>8}{ms:9.3f} ms" for name, ms in result["milliseconds"].items())
        print(f"  step {result['task']:<20}{times}{result['speedup']:8.2f}x", flush=True)
    sizes = {"ranks": RANKS, "batch_size": workload.batch_size, "most_rows": max(workload.rows)}
    measure.save(args.json, CPU, {"workload": args.workload, **sizes, "results": results})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--workload", choices=STANDARD, default="mlperf")
    parser.add_argument("--batch-size", type=_positive, help="of both ranks together; replaces the workload's")
    parser.add_argument("--max-rows", type=_positive, help="shrinks the larger tables to this")
    parser.add_argument("--rounds", type=_positive, default=21, help="timed steps of each kernel")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    workload = STANDARD[args.workload]
    rows = [min(count, args.max_rows or count) for count in workload.rows]
    workload = dataclasses.replace(workload, rows=rows, batch_size=args.batch_size or workload.batch_size)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run, (directory, workload, args), RANKS)


if __name__ == "__main__":
    main()
