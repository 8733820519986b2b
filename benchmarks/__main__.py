"""Times lookups and training steps against the fastest peer: FBGEMM, or a loop of sparse nn.EmbeddingBag."""

import argparse
import dataclasses
import gc
import statistics
from pathlib import Path
from typing import Any

import torch

from . import measure
from .contenders import SCENARIOS
from .run import Result, Run, speedup
from .workloads import EDGES, STANDARD, Workload

_WORKLOADS = STANDARD | EDGES


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Workload]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    parser.add_argument(
        "--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), help="edge shapes get the first only"
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=_positive, help="replaces each workload's")
    parser.add_argument("--threads", type=_positive, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=_positive, default=21, help="timed calls of each contender")
    parser.add_argument("--scaling", action="store_true", help="also time our step as tables and batch grow tenfold")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    own = parser.add_argument_group("your own workload, instead", "Give one value for all tables, or one for each.")
    own.add_argument("--rows", nargs="+", type=_positive)
    own.add_argument("--dims", nargs="+", type=_positive, default=[64])
    own.add_argument("--lengths", nargs="+", type=_positive, default=[20], help="ids in a bag")
    own.add_argument("--tables", type=_positive, default=1)
    own.add_argument("--zipf", type=float, help="exponent of the ids' power law, not 1; uniform ids by default")
    own.add_argument("--jagged", action="store_true", help="lengths from 0 to twice --lengths")
    args = parser.parse_args()

    workloads = {name: _WORKLOADS[name] for name in args.workloads}
    if args.rows:
        columns = [args.rows, args.dims, args.lengths]
        tables = max(args.tables, *map(len, columns))
        if any(len(column) not in (1, tables) for column in columns) or args.zipf == 1:
            parser.error(f"--rows, --dims and --lengths each take 1 or {tables} values, and --zipf cannot be 1")
        rows, dims, lengths = (column * (tables // len(column)) for column in columns)
        workloads = {"own": Workload(rows, dims, lengths, 2048, args.zipf, args.jagged)}
    return args, {n: dataclasses.replace(w, batch_size=args.batch_size or w.batch_size) for n, w in workloads.items()}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def _megabytes(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.1f} MB"


def print_results(title: str, results: list[Result]) -> None:
    print(f"\n{title}: {speedup(results):.2f}x the fastest peer")
    peer = min(result.milliseconds for result in results if not result.ours)
    for r in results:
        print(
            f"  {r.contender:<14}{r.milliseconds:9.3f} ms{peer / r.milliseconds:7.2f}x"
            f"{r.gigabytes_per_second:8.1f} GB/s   peak {_megabytes(r.peak_megabytes)}",
            flush=True,
        )


def compare(name: str, workload: Workload, scenario: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    if not SCENARIOS[scenario].pooled and len(set(workload.dims)) > 1:
        print(f"\n{name}, {scenario}: left out, as an unpooled lookup has one width")
        return []
    run = Run(workload, SCENARIOS[scenario], args.device)
    for note in run.add_peers():
        print(f"\n{name}, {scenario}: {note}")
    run.verify()
    rows = []
    for task in ("step",) if SCENARIOS[scenario].adam else ("lookup", "step"):
        results = run.time(task, args.rounds)
        print_results(f"{name}, {scenario} {task}", results)
        details = [dataclasses.asdict(result) for result in results]
        rows.append(
            {"workload": name, "task": f"{scenario} {task}", "speedup": speedup(results), "contenders": details}
        )
    return rows


def scaling(name: str, workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    """Our eager step's time and peak memory, as the tables and then the batch grow tenfold."""
    sizes = {
        "a tenth of the rows": dataclasses.replace(workload, rows=[-(-rows // 10) for rows in workload.rows]),
        "as it is": workload,
        "ten times the ids": dataclasses.replace(workload, batch_size=10 * workload.batch_size),
    }
    print(f"\n{name}, how our step scales")
    rows: dict[str, Any] = {"workload": name}
    for label, scaled in sizes.items():
        run = Run(scaled, SCENARIOS["float32"], args.device)
        del run.contenders[1:]
        (result,) = run.time("step", min(args.rounds, 5))
        print(f"  {label:<20}{result.milliseconds:9.3f} ms   peak {_megabytes(result.peak_megabytes)}")
        rows[label] = {"milliseconds": result.milliseconds, "peak_megabytes": result.peak_megabytes}
    return rows


def print_summary(rows: list[dict[str, Any]]) -> None:
    names = dict.fromkeys(row["workload"] for row in rows)
    print(f"\n{'Against the fastest peer':<26}" + "".join(f"{name:>11}" for name in [*names, "geomean"]))
    for task in dict.fromkeys(row["task"] for row in rows):
        ratios = {row["workload"]: row["speedup"] for row in rows if row["task"] == task}
        cells = [*map(ratios.get, names), statistics.geometric_mean(ratios.values())]
        print(f"{task:<26}" + "".join(f"{cell:10.2f}x" if cell else f"{'-':>11}" for cell in cells))


def main() -> None:
    args, workloads = parse_arguments()
    torch.set_num_threads(args.threads)
    hardware, bandwidth = measure.hardware(args.device), measure.streaming_bandwidth(args.device) / 1e9
    print(f"{hardware}; torch {torch.__version__}; streaming read {bandwidth:.1f} GB/s")

    rows, scales = [], []
    for name, workload in workloads.items():
        for scenario in args.scenarios[:1] if name in EDGES else args.scenarios:
            rows += compare(name, workload, scenario, args)
            gc.collect()  # tables and their optimizer hold each other
        if args.scaling and name not in EDGES:
            scales.append(scaling(name, workload, args))
            gc.collect()

    for is_edge in (False, True):
        if group := [row for row in rows if (row["workload"] in EDGES) == is_edge]:
            print_summary(group)
    measure.save(
        args.json, args.device, {"streaming_gigabytes_per_second": bandwidth, "results": rows, "scaling": scales}
    )


if __name__ == "__main__":
    main()
