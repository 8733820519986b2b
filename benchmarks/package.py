"""Times AOT packages: of whole models against stock PyTorch's, and of a lookup alone. Also measures their memory."""

import argparse
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package, aoti_load_package

import tbe_inductor as tbe

from . import contenders, measure, models
from .contenders import Contender
from .workloads import STANDARD, Workload

_CPU = torch.device("cpu")
_SMALL_BATCHES = (1, 32)
_SERVED_BATCHES = (1, 64, 1024)


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Workload]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.package", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--workloads", nargs="*", choices=STANDARD, default=list(STANDARD))
    parser.add_argument("--max-rows", type=int, help="caps each table's rows, for a small machine")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=41, help="timed calls of each contender; more at small batches")
    parser.add_argument("--gigabytes", type=float, default=4, help="of the table whose memory is measured; 0 for none")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if min(args.threads, args.rounds, 1 if args.max_rows is None else args.max_rows) < 1 or args.gigabytes < 0:
        parser.error("--max-rows, --threads and --rounds must be 1 or more, and --gigabytes 0 or more")
    workloads = {name: STANDARD[name] for name in args.workloads}
    return args, {
        name: dataclasses.replace(workload, rows=[min(rows, args.max_rows or rows) for rows in workload.rows])
        for name, workload in workloads.items()
    }


def make_module(workload: Workload) -> tbe.EmbeddingBags:
    tables = [tbe.Table(rows, dim) for rows, dim in zip(workload.rows, workload.dims, strict=True)]
    return tbe.EmbeddingBags(tables).requires_grad_(False)


def build(module: nn.Module, workload: Workload, path: Path) -> None:
    """Packages `module` without its tables."""
    dynamic, options = {0: torch.export.Dim.DYNAMIC}, {"aot_inductor.package_constants_in_so": False}
    program = torch.export.export(module, workload.draw(torch.Generator()), dynamic_shapes=(dynamic, dynamic))
    aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def load(module: nn.Module, path: Path) -> Any:
    package = aoti_load_package(str(path))
    package.load_constants(module.state_dict(), check_full_update=True, user_managed=True)
    return package


def verify(name: str, output: Tensor, weights: list[Tensor], indices: Tensor, offsets: Tensor) -> None:
    """Compares a lookup with float64 arithmetic."""
    B, parts = (len(offsets) - 1) // len(weights), []
    for t, weight in enumerate(weights):
        bounds = offsets[t * B : (t + 1) * B + 1]
        rows = weight[indices[int(bounds[0]) : int(bounds[-1])]].double()
        parts.append(rows.new_zeros(B, rows.shape[1]).index_add_(0, torch.repeat_interleave(bounds.diff()), rows))
    expected = torch.cat(parts, dim=1)
    if output.shape != expected.shape or not (output - expected).norm() <= 1e-5 * expected.norm():
        raise SystemExit(f"{name} gives a wrong lookup.")


def race(runners: list[Contender], workload: Workload, rounds: int, generator: torch.Generator) -> dict[str, float]:
    """Each contender's median, in milliseconds."""
    for runner in runners:
        batch = workload.draw(generator)
        verify(runner.name, runner.lookup(runner.arguments(*batch)), list(runners[0].weights), *batch)

    def work(runner: Contender) -> Callable[[], Tensor]:
        return functools.partial(runner.forward, *runner.arguments(*workload.draw(generator)))

    with torch.no_grad():
        samples = measure.race([functools.partial(work, runner) for runner in runners], rounds, _CPU)
    return {runner.name: measure.milliseconds(own) for runner, own in zip(runners, samples, strict=True)}


def compare(name: str, workload: Workload, rounds: int, path: Path) -> list[dict[str, Any]]:
    module, generator, rows = make_module(workload), torch.Generator().manual_seed(0), []
    weights = module.table_weights()
    build(module, workload, path)
    torch.compiler.reset()
    forms = {"package": load(module, path), "compiled": torch.compile(module, fullgraph=True, dynamic=True)}
    ours = [Contender(form, True, "", weights, forward) for form, forward in forms.items()]
    for batch_size in (workload.batch_size, *_SMALL_BATCHES):
        sized = dataclasses.replace(workload, batch_size=batch_size)
        loop = contenders.loop(sized, contenders.Scenario(), _CPU)
        for theirs, own in zip(loop.weights, weights, strict=True):
            theirs.detach().copy_(own)
        times = race([*ours, loop], sized, rounds * (10 if batch_size in _SMALL_BATCHES else 1), generator)
        package, compiled, stock = times.values()
        print(
            f"{name:<9}{batch_size:>6}{package:>10.3f}{compiled:>10.3f}{stock:>10.3f}"
            f"{compiled / package:>12.2f}x{stock / package:>9.2f}x",
            flush=True,
        )
        rows.append({"workload": name, "batch_size": batch_size, "milliseconds": times})
    return rows


@torch.no_grad()
def compare_model(name: str, args: argparse.Namespace, path: Path) -> list[dict[str, Any]]:
    """The peer of both our packages is stock PyTorch's, of the float model. Each holds its own tables."""
    torch.set_num_threads(args.threads)
    model, generator, rows = models.make_model(name).eval(), torch.Generator().manual_seed(0), []
    example, packages = model.draw(_SERVED_BATCHES[-1], generator), {}
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(example)
    for form, served in {"stock": model, "float": model, "int8": tbe.quantize(model, "int8")}.items():
        program = torch.export.export(served, example, dynamic_shapes=tuple(shapes))
        own = str(path.with_stem(form))
        aoti_compile_and_package(program if form == "stock" else tbe.fuse(program), package_path=own)
        packages[form] = aoti_load_package(own)
        for batch in (model.draw(batch_size, generator) for batch_size in _SERVED_BATCHES):
            if not torch.allclose(packages[form](*batch), served(*batch), rtol=1e-3, atol=1e-4):
                raise SystemExit(f"The {form} package of {name} gives other scores than its model.")

    def work(package: Any, batch_size: int) -> Callable[[], Tensor]:
        return functools.partial(package, *model.draw(batch_size, generator))

    for batch_size in _SERVED_BATCHES:
        entrants = [functools.partial(work, package, batch_size) for package in packages.values()]
        samples = measure.race(entrants, args.rounds * 10, _CPU)
        times = dict(zip(packages, map(measure.milliseconds, samples), strict=True))
        ratios = "".join(f"{times['stock'] / times[form]:>9.2f}x" for form in ("float", "int8"))
        print(f"{name:<11}{batch_size:>6}{''.join(f'{time:>10.3f}' for time in times.values())}{ratios}", flush=True)
        rows.append({"model": name, "batch_size": batch_size, "milliseconds": times})
    return rows


def memory_of(stage: str, gigabytes: float, path: Path) -> int | None:
    """How far this process's memory rises above its one table, in building the package or in loading and calling it."""
    workload = Workload([max(int(gigabytes * 1e9) // 512, 1)], [128], [20], 2048)
    module, batch = make_module(workload), workload.draw(torch.Generator())
    if stage == "build":
        return measure.peak_bytes(lambda: build(module, workload, path), _CPU)
    outputs = []
    peak = measure.peak_bytes(lambda: outputs.append(load(module, path)(*batch)), _CPU)
    verify("package", outputs[0], module.table_weights(), *batch)
    return peak


def timed(name: str, workload: Workload, args: argparse.Namespace, path: Path) -> list[dict[str, Any]]:
    torch.set_num_threads(args.threads)
    return compare(name, workload, args.rounds, path)


def main() -> None:
    args, workloads = parse_arguments()
    torch.set_num_threads(args.threads)
    results: dict[str, Any] = {"models": [], "results": []}
    print(f"{measure.hardware(_CPU)}; torch {torch.__version__}; milliseconds, and the package's speed-up")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.pt2")
        if args.models:
            print(f"{'':<11}{'B':>6}{'stock':>10}{'float':>10}{'int8':>10}{'float':>10}{'int8':>10}", flush=True)
        for name in args.models:
            results["models"] += measure.in_new_process(compare_model, name, args, path)
        if workloads:
            columns = f"{'package':>10}{'compiled':>10}{'nn loop':>10}{'on compiled':>13}{'on loop':>10}"
            print(f"{'':<9}{'B':>6}{columns}", flush=True)
        for name, workload in workloads.items():
            results["results"] += measure.in_new_process(timed, name, workload, args, path)
        if args.gigabytes:
            peaks = {
                stage: measure.in_new_process(memory_of, stage, args.gigabytes, path) for stage in ("build", "load")
            }
            results["memory"] = {"gigabytes": args.gigabytes, "package_bytes": path.stat().st_size, "peak_bytes": peaks}
            print(
                f"\nWith a table of {args.gigabytes:g} GB left out, the package is {path.stat().st_size / 1e6:.1f} MB"
            )
            for stage, peak in peaks.items():
                print(f"  {stage}: peak " + ("unknown" if peak is None else f"{peak / 1e6:.0f} MB above the table"))
    measure.save(args.json, _CPU, results)


if __name__ == "__main__":
    main()
