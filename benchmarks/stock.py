"""Times unmodified PyTorch models under `backend="tbe"`: a loop of nn.EmbeddingBag, a DLRM, and a cold compilation."""

import argparse
import dataclasses
import gc
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import contenders, measure
from .contenders import LR, SCENARIOS, Contender
from .run import Run
from .workloads import STANDARD, Workload

# The bottom and top MLPs of DLRM, as published for each data set.
MLPS = {"kaggle": ([13, 512, 256, 64, 16], [512, 256, 1]), "mlperf": ([13, 512, 256, 128], [1024, 1024, 512, 256, 1])}
_FLOAT32 = SCENARIOS["float32"]
_MODULE = "our module"


def stock_loop(workload: Workload, device: torch.device, backend: str | None) -> Contender:
    """The peers' loop, with sparse SGD; or under our back end, with our rowwise Adagrad."""
    loop: Any = (
        contenders.batched_loop(workload, device)[0]
        if backend == "tbe"
        else contenders.loop(workload, _FLOAT32, device)
    )
    for weight in loop.weights:
        weight.detach().uniform_(-0.01, 0.01)
    forward = torch.compile(loop.forward, fullgraph=True) if backend == "inductor" else loop.forward
    return dataclasses.replace(loop, name=backend or "eager", forward=forward)


class DLRM(nn.Module):
    def __init__(self, embeddings: nn.Module, workload: Workload, bottom: list[int], top: list[int]) -> None:
        super().__init__()
        vectors = len(workload.rows) + 1
        self.embeddings, self.bottom = embeddings, mlp(bottom)
        self.top = mlp([bottom[-1] + vectors * (vectors - 1) // 2, *top])[:-1]
        rows, columns = torch.tril_indices(vectors, vectors, -1)
        self.pairs = nn.Buffer(rows * vectors + columns)

    def forward(self, dense: Tensor, *features: tuple[Tensor, ...]) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom, self.embeddings(*features)], dim=1).unflatten(1, (-1, bottom.shape[1]))
        return self.top(torch.cat([bottom, (vectors @ vectors.mT).flatten(1)[:, self.pairs]], dim=1))


def mlp(widths: Sequence[int]) -> Any:
    return nn.Sequential(*(m for sizes in itertools.pairwise(widths) for m in (nn.Linear(*sizes), nn.ReLU())))


@dataclasses.dataclass
class WholeModel(Contender):
    dense_optimizer: Any = None

    def step(self, arguments: Sequence[Any], grad: Tensor) -> None:
        super().step(arguments, grad[:, :1] / len(grad))
        self.dense_optimizer.step()
        self.dense_optimizer.zero_grad()


def in_dlrm(loop: Contender, name: str, workload: Workload, device: torch.device) -> Contender:
    embeddings: Any = getattr(loop.forward, "_orig_mod", loop.forward)
    model = DLRM(embeddings, workload, *MLPS[name]).to(device)
    dense = torch.rand(workload.batch_size, 13, device=device)
    return WholeModel(
        **{
            **vars(loop),
            "forward": model if loop.name == "eager" else torch.compile(model, backend=loop.name, fullgraph=True),
            "arguments": lambda *batch: (dense, *loop.arguments(*batch)),
        },
        dense_optimizer=torch.optim.SGD([*model.bottom.parameters(), *model.top.parameters()], lr=LR),
    )


def milliseconds(run: Run, task: str, rounds: int) -> dict[str, float]:
    return {result.contender: result.milliseconds for result in run.time(task, rounds)}


def lookups(run: Run, module: Contender, rounds: int) -> dict[str, dict[str, float]]:
    """The loop's while an optimizer of ours holds its tables, and as a plain model. Our module runs beside both."""
    loop: Any = run.contenders[0]
    run.contenders.append(dataclasses.replace(module, name=_MODULE))
    times = {"lookup": milliseconds(run, "lookup", rounds)}
    loop.optimizer.release()
    torch.compiler.reset()  # or each call would first try the guards of the graph before
    times["lookup, no optimizer"] = milliseconds(run, "lookup", rounds)
    return times


def compare(name: str, device: torch.device, rounds: int) -> dict[str, dict[str, Any]]:
    workload = STANDARD[name]
    run = Run(workload, _FLOAT32, device)
    module = run.contenders[0]
    run.contenders = contenders.batched_loop(workload, device)
    for weight in run.contenders[0].weights:
        weight.detach().uniform_(-0.01, 0.01)
    print(*run.add_peers(), sep="\n", end="")
    run.verify()
    times = {"step": milliseconds(run, "step", rounds), **lookups(run, module, rounds)}
    if name in MLPS:
        del module
        run.contenders.clear()
        loops = [stock_loop(workload, device, backend) for backend in ("tbe", None, "inductor")]
        run.contenders = [in_dlrm(loop, name, workload, device) for loop in loops]
        times["DLRM step"] = milliseconds(run, "step", rounds)
    results = {}
    for task, own in times.items():
        rivals = {key: time for key, time in own.items() if key != _MODULE}
        peer, ours = (min(t for key, t in rivals.items() if key.startswith("tbe") == side) for side in (False, True))
        results[task] = {"speedup": peer / ours, "milliseconds": own}
        details = "; ".join(f"{key} {time:.2f} ms" for key, time in own.items())
        print(f"{name}, {task}: {peer / ours:.2f}x the fastest peer  ({details})", flush=True)
    return results


def first_step(backend: str, device: torch.device) -> float:
    """The seconds that compiling and running a training step of `wide`, with its 128 tables, takes."""
    workload = STANDARD["wide"]
    loop = stock_loop(workload, device, backend)
    arguments = loop.arguments(*(tensor.to(device) for tensor in workload.draw(torch.Generator().manual_seed(0))))
    grad = torch.randn(workload.batch_size, sum(workload.dims), device=device)
    return measure.seconds(lambda: loop.step(arguments, grad), device)


def cold_compilation(backend: str, device: torch.device) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return measure.with_caches_in(empty, "benchmarks.stock", "--first-step", backend, "--device", str(device))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stock", description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=STANDARD, default=list(STANDARD))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=21, help="timed calls of each contender")
    parser.add_argument("--no-compile-time", action="store_true", help="leave the cold compilations out")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--first-step", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_step:
        return print(first_step(args.first_step, args.device))

    results: dict[str, Any] = {}
    print(f"{measure.hardware(args.device)}; torch {torch.__version__}")
    for name in args.workloads:
        results[name] = compare(name, args.device, args.rounds)
        gc.collect()  # tables and their optimizer hold each other
    if not args.no_compile_time:
        seconds = results["cold compilation"] = {b: cold_compilation(b, args.device) for b in ("tbe", "inductor")}
        print(f"128 tables, cold: {seconds['tbe']:.1f} s, and {seconds['inductor']:.1f} s under stock Inductor")
    measure.save(args.json, args.device, results)
    return None


if __name__ == "__main__":
    main()
