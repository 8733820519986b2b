"""How near a CPU's limits the kernels come, and the fixed costs of a call and of compiling."""

import argparse
import dataclasses
import functools
import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from tbe_inductor.runtime import loader, lookups

from . import contenders, measure
from .contenders import SCENARIOS
from .run import Run
from .workloads import EDGES, STANDARD, Workload

_CPU = torch.device("cpu")
_FLOAT32 = SCENARIOS["float32"]
_MODELS = ("ours", "stock loop", "no tables")


def bandwidth(rounds: int) -> dict[str, float]:
    """GB/s of `uniform`'s rows through the lookup and of a sum over 1 GiB, taking turns."""
    run, data = Run(STANDARD["uniform"], _FLOAT32, _CPU), torch.ones(2**28)
    samples = measure.race([functools.partial(run.work, run.contenders[0], "lookup"), lambda: data.sum], rounds, _CPU)
    lookup, stream = map(measure.milliseconds, samples)
    return {"lookup": 4 * run.workload.elements / lookup / 1e6, "streaming read": data.nbytes / stream / 1e6}


def second_thread(workload: Workload, rounds: int) -> dict[str, float]:
    """The time on one thread over that on two."""
    run, default = Run(workload, _FLOAT32, _CPU), torch.get_num_threads()

    def work(task: str, threads: int) -> Callable[[], object]:
        torch.set_num_threads(threads)
        return run.work(run.contenders[0], task)

    ratios = {}
    for task in ("lookup", "step"):
        one, two = measure.race([functools.partial(work, task, threads) for threads in (1, 2)], rounds, _CPU)
        ratios[task] = measure.milliseconds(one) / measure.milliseconds(two)
    torch.set_num_threads(default)
    return ratios


@torch.no_grad()
def call_microseconds(tables: int) -> float:
    """Of an eager call that is repeated, with a kernel that does nothing in place of the real one."""
    workload = Workload([1000] * tables, [16] * tables, [4] * tables, 64)
    module = contenders.ours(workload, _FLOAT32, _CPU)[0].forward
    call = functools.partial(module, *workload.draw(torch.Generator()))
    idle = mock.patch.object(loader, "load", return_value=lambda *_: None)
    with idle, mock.patch.dict(lookups.plan_cache, clear=True):
        return 1e3 * measure.milliseconds(measure.race([lambda: call], 20_000, _CPU)[0])


def first_step(model: str) -> float:
    """The seconds of a first, compiled, training step of `kaggle`'s 26 tables and a dense layer."""
    workload = dataclasses.replace(STANDARD["kaggle"], rows=[min(rows, 1000) for rows in STANDARD["kaggle"].rows])
    batch, width = workload.draw(torch.Generator()), sum(workload.dims)
    dense = nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, 1))
    tables: Any = nn.Identity()
    arguments: Any = [torch.rand(workload.batch_size, width, requires_grad=True)]
    if model != "no tables":
        own = (
            contenders.ours(workload, _FLOAT32, _CPU)[0]
            if model == "ours"
            else contenders.loop(workload, _FLOAT32, _CPU)
        )
        tables, arguments = own.forward, own.arguments(*batch)
    compiled = torch.compile(lambda *inputs: dense(tables(*inputs)).square().mean(), fullgraph=True)
    return measure.seconds(lambda: compiled(*arguments).backward(), _CPU)


def compilation(model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return {
            caches: measure.with_caches_in(folder, "benchmarks.costs", "--first-step", model)
            for caches in ("cold", "warm")
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="timed calls of each contender")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--first-step", choices=_MODELS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_step:
        print(first_step(args.first_step))
        return

    workloads = {**STANDARD, "one-table": EDGES["one-table"]}
    measurements: dict[str, Callable[[], dict[str, float]]] = {
        "GB/s on uniform": functools.partial(bandwidth, args.rounds),
        **{f"two threads on {name}": functools.partial(second_thread, w, args.rounds) for name, w in workloads.items()},
        "microseconds of a call, by tables": lambda: {str(tables): call_microseconds(tables) for tables in (1, 128)},
        **{f"seconds of a first step, {model}": functools.partial(compilation, model) for model in _MODELS},
    }
    print(f"{measure.hardware(_CPU)}; torch {torch.__version__}")
    results = {}
    for title, measurement in measurements.items():
        results[title] = measurement()
        print(f"{title:<40}" + ", ".join(f"{key}: {value:.2f}" for key, value in results[title].items()), flush=True)
        gc.collect()  # tables and their optimizer hold each other
    measure.save(args.json, _CPU, results)


if __name__ == "__main__":
    main()
