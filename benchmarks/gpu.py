"""Runs the GPU tests, then the benchmark, then tuning, within ten minutes. Exits with 0 only if every target is met."""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import importlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tbe_inductor.launch import update
from tbe_inductor.runtime import loader
from tbe_inductor.templates import RowType, Variant, render_with

from . import measure
from .contenders import SCENARIOS
from .run import Run
from .workloads import STANDARD, Workload

ROOT = Path(__file__).parents[1]
# Seconds from the start by which each phase ends, so one that is early leaves its time to the next.
TESTS_END, BENCHMARK_END, TUNING_END = 230, 460, 570
WORKLOADS = {name: dataclasses.replace(workload, batch_size=16_384) for name, workload in STANDARD.items()}
TOYS = {"uniform": Workload([20], [8], [2], 2)}
# The constants of the generated source, and the task that each bears on.
CONSTANTS = {"IN_FLIGHT": "lookup", "BAGS": "lookup", "RUNS": "step", "DEPTH": "step", "SHORT": "step", "CHUNK": "step"}
# Those that a grid depends on too.
SHARED: dict[str, tuple[type, str]] = {"BAGS": (Variant, "bags_per_program"), "RUNS": (RowType, "runs_per_program")}
PEERS = {"nn loop": "loop", "FBGEMM": "FBGEMM"}
TRIALS = [(constant, factor) for constant in CONSTANTS for factor in (0.5, 2)]
# Each is met if all the cases of a test pass.
TESTED_TARGETS = {
    'the same results under mode="reduce-overhead"': "test_reduce_overhead_trains_as_eager_does",
    "  with tbe.optimize": "test_optimize_trains_as_torch_does",
    "  with a table that two lookups read": "test_a_table_that_two_lookups_read_trains_as_torch_does",
    "  with a lookup that feeds a cat": "test_a_lookup_that_feeds_a_cat_is_right_wherever_the_graph_is_cut",
    "  in a whole step": "test_a_whole_step_trains_as_torch_does",
    "a hundred repeats with hot rows give identical bits": "test_a_hundred_repeats_with_hot_rows_give_identical_bits",
}
FIRST_FILES = ("test_gpu.py", "test_cuda_graphs.py")  # which have those tests


def run_until(end: float, *arguments: str, **environment: str) -> tuple[int | None, str]:
    """A Python child's exit status, None if its time ran out, and its output."""
    if time.time() >= end:
        return None, ""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command, env = [sys.executable, "-u", *arguments], {**os.environ, **environment}
        child = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            status = child.wait(end - time.time())
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with the compilers that it started
            child.wait()
        log.seek(0)
        return status, log.read()


def run_tests(end: float, toy: bool) -> tuple[bool, dict[str, str]]:
    """Whether all ran and passed, and each one's outcome. A file is a process, as pytest-xdist may be missing."""
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if re.search("device|gpu", path.read_text("utf-8"))]
    files.sort(key=lambda path: (path.name not in FIRST_FILES, -path.stat().st_size))
    names = ["tests/templates/test_triton.py"] if toy else [str(path.relative_to(ROOT)) for path in files]
    options = ("-k", "finite and interpreter") if toy else ("-m", "gpu")

    def run(name: str) -> tuple[int | None, str]:
        limits = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "2"}
        return run_until(end, "-m", "pytest", "-v", "--tb=short", "--color=no", *options, name, **limits)

    passed, outcomes = True, {}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for name, (status, output) in zip(names, pool.map(run, names), strict=True):
            own = dict(re.findall(r"^(tests/\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", output, re.MULTILINE))
            outcomes.update(own)
            if status == 5:  # it has no GPU test, or was skipped whole
                continue
            passed &= status == 0
            counts = ", ".join(f"{count} {word.lower()}" for word, count in collections.Counter(own.values()).items())
            verdict = {0: "ok", 1: "FAILED", None: "CUT SHORT"}.get(status, "COULD NOT RUN")
            print(f"  {name:<44}{verdict:<15}{counts}", flush=True)
            if status or {"FAILED", "ERROR"} & set(own.values()):
                print(output[-2000:])
    return passed, outcomes


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, target = torch.rand(2, 2**29 if device.type == "cuda" else 64, device=device)
    samples = [measure.seconds(lambda: target.copy_(source), device) for _ in range(9)]
    return 2 * source.nbytes / statistics.median(samples)


def benchmark(workload: Workload, device: torch.device, rounds: int) -> dict[str, float]:
    """Milliseconds of each task: ours (the fastest form), the loop's, and FBGEMM's if it has kernels for the device."""
    run = Run(workload, SCENARIOS["float32"], device)
    if device.type != "cuda":
        del run.contenders[1:]
    print(*run.add_peers(), sep="\n")
    run.verify()
    figures = {}
    for task in ("lookup", "step"):
        results = run.time(task, rounds)
        figures[task] = min(result.milliseconds for result in results if result.ours)
        figures.update({f"{PEERS[r.contender]} {task}": r.milliseconds for r in results if not r.ours})
    return figures


@contextlib.contextmanager
def scaled(constant: str, factor: float) -> Iterator[list[int]]:
    """Kernels that are loaded meanwhile have `constant` multiplied by `factor`. Yields the values that it has taken."""
    values = []

    def scale(value: int) -> int:
        values.append(max(int(value * factor), 1))
        return values[-1]

    def render(source: Any) -> str:
        text, pattern = render_with(source, None), rf"\b({constant}(?:=| = tl\.constexpr\())(\d+)"
        return text if constant in SHARED else re.sub(pattern, lambda m: f"{m[1]}{scale(int(m[2]))}", text)

    with contextlib.ExitStack() as patches:
        patches.callback(loader.load.cache_clear)
        patches.enter_context(mock.patch.object(loader, "render", render))
        if constant in SHARED:
            usual = getattr(*SHARED[constant]).fget
            patches.enter_context(mock.patch.object(*SHARED[constant], property(lambda self: scale(usual(self)))))
        elif constant == "CHUNK":
            patches.enter_context(mock.patch.object(update, "CHUNK", scale(update.CHUNK)))
        loader.load.cache_clear()
        yield values
    if not values:
        raise SystemExit(f"No kernel with the constant {constant} was loaded.")


def tune(workload: Workload, device: torch.device, rounds: int, trials: list[tuple[str, float]]) -> Iterator[Any]:
    """Changes one constant at a time, on tables that are made for the purpose."""
    run = Run(workload, SCENARIOS["float32"], device)
    del run.contenders[1:]
    usual = {task: run.time(task, rounds)[0].milliseconds for task in {CONSTANTS[constant] for constant, _ in trials}}
    for constant, factor in trials:
        with scaled(constant, factor) as values:
            run.verify()
            (result,) = run.time(CONSTANTS[constant], rounds)
        yield {"constant": constant, "value": values[0], "speedup": usual[CONSTANTS[constant]] / result.milliseconds}


def measurements(benchmark_end: float, toy: bool) -> Iterator[dict[str, Any]]:
    device, workloads, rounds = (torch.device("cpu"), TOYS, 1) if toy else (torch.device("cuda"), WORKLOADS, 7)
    yield {"phase": "copy", "hardware": measure.hardware(device), "bandwidth": copy_bandwidth(device)}
    for name, workload in workloads.items():
        if time.time() < benchmark_end:
            yield {"phase": "benchmark", "workload": name, **benchmark(workload, device, rounds)}
            gc.collect()  # tables and their optimizer hold each other
    for name in list(workloads)[:2]:
        for trial in tune(workloads[name], device, rounds, TRIALS[:1] if toy else TRIALS):
            yield {"phase": "tuning", "workload": name, **trial}


def print_tuning(trials: list[dict[str, Any]], finished: bool) -> None:
    print(
        f"\nTuning, {len(trials)} trials{'' if finished else ', CUT SHORT'}. The best value tried, against the present:"
    )
    for name, constant in dict.fromkeys((trial["workload"], trial["constant"]) for trial in trials):
        own = [trial for trial in trials if (trial["workload"], trial["constant"]) == (name, constant)]
        best = max(own, key=lambda trial: trial["speedup"])
        print(f"  {name:<9}{constant} = {best['value']}: {best['speedup']:.2f}x on the {CONSTANTS[constant]}")


def timed_targets(records: list[dict[str, Any]], workloads: dict[str, Workload]) -> Iterator[tuple[str, bool | None]]:
    """Each target with its figure, and whether it is met; None if any of its measurements is missing."""
    timed = {record["workload"]: record for record in records if record["phase"] == "benchmark"}
    target = "lookup at 80% of copy bandwidth on uniform"
    if "uniform" in timed:
        uniform = workloads["uniform"]
        moved = 4 * (uniform.elements + uniform.batch_size * sum(uniform.dims)) + 8 * uniform.most_ids
        share = moved / (timed["uniform"]["lookup"] / 1e3) / records[0]["bandwidth"]
        yield f"{target}: {share:.0%} of {records[0]['bandwidth'] / 1e9:.0f} GB/s", share >= 0.8
    else:
        yield target, None
    for task, goal, peer in (("lookup", 2, "the nn.EmbeddingBag loop"), ("step", 4, "that loop with sparse SGD")):
        ratios = [record[f"loop {task}"] / record[task] for record in timed.values()]
        mean = statistics.geometric_mean(ratios) if ratios else float("nan")
        figure = f"{mean:.2f}x over {len(ratios)} of {len(workloads)} workloads"
        yield f"{task} at {goal}x {peer}: {figure}", mean >= goal if len(ratios) == len(workloads) else None


def tested_targets(outcomes: dict[str, str]) -> Iterator[tuple[str, bool | None]]:
    """Each target, and whether it is met; None if its test was skipped or did not run."""
    for target, test in TESTED_TARGETS.items():
        own = {outcome for name, outcome in outcomes.items() if re.search(rf"::{test}(\[|$)", name)}
        yield target, False if own & {"FAILED", "ERROR"} else own == {"PASSED"} or None


def main() -> None:
    start, parser = time.time(), argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a dry run in Triton's interpreter; no target is judged")
    parser.add_argument("--json", type=Path, default=Path("gpu-results.json"), help="where to write the results")
    parser.add_argument("--measure-until", type=float, help=argparse.SUPPRESS)  # the child that measures
    args = parser.parse_args()
    if args.measure_until:
        for record in measurements(args.measure_until, args.toy):
            print(json.dumps(record))
        return
    if args.toy:
        os.environ.update(TBE_BACKEND="triton", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        raise SystemExit("No GPU was found, so nothing was run. --toy is a dry run, in Triton's interpreter.")

    print("Tests", flush=True)
    tests_passed, outcomes = run_tests(start + TESTS_END, args.toy)
    child = ["-m", "benchmarks.gpu", "--measure-until", str(start + BENCHMARK_END), *["--toy"] * args.toy]
    status, output = run_until(start + TUNING_END, *child)
    records = list(map(json.loads, re.findall(r'^\{"phase".*\}$', output, re.MULTILINE)))
    if status:
        print(f"\nMeasuring FAILED:\n{output[-3000:]}")
    print(f"\nMilliseconds on {records[0]['hardware'] if records else 'no device'}, torch {torch.__version__}")
    for record in records:
        if record["phase"] == "benchmark":
            cells = (f"{key} {value:.3f}" for key, value in record.items() if isinstance(value, float))
            print(f"  {record['workload']:<9}{', '.join(cells)}")
    print(*dict.fromkeys(re.findall("^FBGEMM is left out.*", output, re.MULTILINE)))
    print_tuning([record for record in records if record["phase"] == "tuning"], status == 0)

    targets = list(timed_targets(records, TOYS if args.toy else WORKLOADS))
    targets += tested_targets(outcomes)
    targets.append(("every GPU test ran and passed", tests_passed))
    print("\nTargets" + (", on toys in the interpreter, which says nothing of a GPU" if args.toy else ""))
    for target, met in targets:
        print(f"  {'NOT JUDGED' if met is None or args.toy else 'met' if met else 'MISSED':<12}{target}")
    versions = {module.__name__: module.__version__ for module in (torch, importlib.import_module("triton"))}
    results = {"format_version": 1, "toy": args.toy, **versions, "cuda": torch.version.cuda, "tests": outcomes}
    judged = {target: None if args.toy else met for target, met in targets}
    args.json.write_text(json.dumps({**results, "measurements": records, "targets": judged}, indent=1) + "\n")
    print(f"\nThe results are in {args.json}. Send it with a report: it has the card's name, and nothing of your data.")
    succeeded = tests_passed if args.toy else all(met for _, met in targets)
    sys.exit(0 if succeeded and not status else 1)


if __name__ == "__main__":
    main()
