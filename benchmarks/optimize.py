"""Times a loop of nn.EmbeddingBag and a torch optimizer with and without `tbe.optimize`, alone and in a DLRM."""

import argparse
import dataclasses
import functools
import gc
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tbe_inductor as tbe

from . import contenders, measure
from .contenders import LR, SCENARIOS
from .stock import DLRM, MLPS
from .workloads import STANDARD, Workload

optim = torch.optim


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable[..., optim.Optimizer]
    peer: Callable[..., optim.Optimizer]  # torch's fastest form that gives the same numbers
    sparse: bool  # whether that form takes sparse gradients
    rows: str = "all"
    ages: bool = False  # whether the cost of a step depends on the steps before it


CASES = {
    "Adam": Case(optim.Adam, functools.partial(optim.Adam, fused=True), sparse=False, ages=True),
    "AdamW": Case(optim.AdamW, functools.partial(optim.AdamW, fused=True), sparse=False),
    "SGD": Case(optim.SGD, optim.SGD, sparse=True),
    "Adagrad": Case(optim.Adagrad, optim.Adagrad, sparse=True),
    "Adam, touched": Case(optim.Adam, optim.SparseAdam, sparse=True, rows="touched"),
}


class Program:
    """A stock training loop. All instances start from the same weights, and draw the same batches."""

    def __init__(self, workload: Workload, device: torch.device, sparse: bool, mlps: Sequence[Any] = ()) -> None:
        torch.manual_seed(0)
        self.workload, self.device, self.generator = workload, device, torch.Generator().manual_seed(0)
        self.loop: Any = contenders.loop(workload, SCENARIOS["float32"], device)
        bags: Any = self.loop.forward
        for layer in bags.layers:
            layer.sparse = sparse
            layer.weight.detach().uniform_(-0.01, 0.01)
        self.model: nn.Module = DLRM(bags, workload, *mlps).to(device) if mlps else bags
        self.dense = [torch.rand(workload.batch_size, 13, device=device)] if mlps else []
        self.grad = torch.randn(workload.batch_size, 1 if mlps else sum(workload.dims), device=device)

    def train_with(self, make: Callable[..., optim.Optimizer], rows: str | None = None) -> "Program":
        self.optimizer = make(self.model.parameters(), lr=LR / 10)
        if rows:
            tbe.optimize(self.model, self.optimizer, rows=rows)
        return self

    def forms(self) -> dict[str, Callable[[], Callable[[], object]]]:
        """For a program with the line."""
        compiled = torch.compile(self.model, backend="tbe", fullgraph=True, dynamic=True)
        return {"tbe eager": self.work, "tbe compiled": functools.partial(self.work, compiled)}

    def work(self, forward: Callable[..., Tensor] | None = None) -> Callable[[], object]:
        """A step on a fresh batch."""
        batch = self.loop.arguments(*(tensor.to(self.device) for tensor in self.workload.draw(self.generator)))

        def step() -> None:
            (self.model if forward is None else forward)(*self.dense, *batch).backward(self.grad)
            self.optimizer.step()
            self.optimizer.zero_grad()

        return step


def verify(ours: Program, peer: Program, forms: Sequence[Callable[[], Callable[[], object]]]) -> None:
    """Takes one step in each form, and compares how the first rows of each table have moved."""
    before = [weight.detach()[:10_000].clone() for weight in peer.loop.weights]
    for form in forms:
        form()()
        peer.work()()
    for start, *weights in zip(before, ours.loop.weights, peer.loop.weights, strict=True):
        actual, expected = (weight.detach()[: len(start)] - start for weight in weights)
        if not (actual - expected).norm() <= 1e-2 * expected.norm():
            raise SystemExit("The loop with tbe.optimize() gives other numbers than the loop without.")


def race(ours: Program, peers: dict[str, Program], steps: int, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    forms = ours.forms()
    verify(ours, next(iter(peers.values())), list(forms.values()))
    for _ in range(steps):
        forms["tbe compiled"]()()
    entrants = {**forms, **{name: peer.work for name, peer in peers.items()}}
    samples = measure.race(list(entrants.values()), rounds, ours.device)
    times = dict(zip(entrants, map(measure.milliseconds, samples), strict=True))
    peaks = {name: measure.peak_bytes(entrant(), ours.device) for name, entrant in entrants.items()}
    return {
        "speedup": min(times[name] for name in peers) / min(times[name] for name in forms),
        "milliseconds": times,
        "peak_megabytes": {name: peak and peak / 1e6 for name, peak in peaks.items()},
        "table_megabytes": sum(weight.nbytes for weight in ours.loop.weights) / 1e6,
    }


def embeddings(workload: Workload, case: Case, args: argparse.Namespace) -> dict[str, Any]:
    ours = Program(workload, args.device, sparse=False).train_with(case.make, case.rows)
    peer = Program(workload, args.device, case.sparse).train_with(case.peer)
    rounds = args.rounds * (3 if case.sparse else 1)
    return race(ours, {"torch": peer}, args.steps if case.ages else 0, rounds)


def dlrm(args: argparse.Namespace) -> dict[str, Any]:
    build = functools.partial(Program, STANDARD["kaggle"], args.device, False, MLPS["kaggle"])
    peers = {"torch": build().train_with(optim.Adam), "torch, fused": build().train_with(CASES["Adam"].peer)}
    return race(build().train_with(optim.Adam, "all"), peers, args.steps, args.rounds)


def show(title: str, result: dict[str, Any]) -> None:
    peaks = result["peak_megabytes"]
    details = ", ".join(f"{k} {v:.1f} ms {peaks[k] or 0:.0f} MB" for k, v in result["milliseconds"].items())
    print(f"{title}: {result['speedup']:.2f}x  ({details})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimize", description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=STANDARD, default=list(STANDARD))
    parser.add_argument("--optimizers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300, help="that exact Adam takes before it is timed")
    parser.add_argument("--rounds", type=int, default=7, help="timed calls; thrice as many against sparse gradients")
    parser.add_argument("--no-dlrm", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    print(f"{measure.hardware(args.device)}; torch {torch.__version__}")
    results: dict[str, Any] = {}
    for case in args.optimizers if args.workloads else ():
        own = results[case] = {}
        for name in args.workloads:
            own[name] = embeddings(STANDARD[name], CASES[case], args)
            show(f"{case}, {name}", own[name])
            torch.compiler.reset()
            gc.collect()  # tables and their optimizer hold each other
        print(f"{case}, geometric mean: {statistics.geometric_mean(row['speedup'] for row in own.values()):.2f}x")
    if not args.no_dlrm:
        results["DLRM"] = dlrm(args)
        show("DLRM on kaggle, the whole step with Adam", results["DLRM"])
    measure.save(args.json, args.device, results)


if __name__ == "__main__":
    main()
