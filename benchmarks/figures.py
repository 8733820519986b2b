"""Reruns every benchmark that the docs quote, on this machine, and rewrites their tables and the README's chart."""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import chart
from .workloads import STANDARD

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
RUNS = {
    "programs": "benchmarks.programs",
    "optimize": "benchmarks.optimize --workloads kaggle",
    "modules": f"benchmarks --scenarios float32 --workloads {' '.join(STANDARD)}",
    "stock": "benchmarks.stock --no-compile-time",
    "keyed": "benchmarks.keyed",
    "package": "benchmarks.package --workloads --gigabytes 0",
    "models": "benchmarks.models --tasks inference",
    "serving": "benchmarks.serving",
    "sharded": "benchmarks.sharded",
}
_PLACE = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
Ratios = Mapping[str, Mapping[str, float]]  # by row, then by workload


def stored(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}\N{MULTIPLICATION SIGN}"


def _with_means(ratios: Ratios) -> dict[str, dict[str, float]]:
    return {row: {**own, "Geometric mean": statistics.geometric_mean(own.values())} for row, own in ratios.items()}


def _by_workload(ratios: Ratios) -> str:
    rows = [[row, *map(_times, own.values())] for row, own in _with_means(ratios).items()]
    return _table(["", *(f"`{name}`" for name in STANDARD), "Geometric mean"], rows)


def _against_peers(times: Mapping[str, float], ours: str) -> float:
    return min(times[peer] for peer in ("nn loop", "torch loop", "FBGEMM") if peer in times) / times[ours]


def _stock_ratios() -> Ratios:
    results = stored("stock")
    rows = {
        "Lookup": ("lookup, no optimizer", "tbe loop"),
        "Lookup, under an optimizer of ours": ("lookup", "tbe loop"),
        "Step": ("step", "tbe loop"),
        "Step, as one graph": ("step", "tbe loop, one graph"),
    }
    return {
        row: {name: _against_peers(results[name][task]["milliseconds"], ours) for name in STANDARD}
        for row, (task, ours) in rows.items()
    }


def _module_ratios() -> Ratios:
    ratios: dict[str, dict[str, float]] = {}
    for result in stored("modules")["results"]:
        times = {own["contender"]: own["milliseconds"] for own in result["contenders"]}
        for ours in (name for name in times if name.startswith("tbe")):
            row = f"{result['task'].split()[-1].capitalize()}, {ours.removeprefix('tbe ')}"
            ratios.setdefault(row, {})[result["workload"]] = _against_peers(times, ours)
    return ratios


def _served_ratios() -> Ratios:
    ratios: dict[str, dict[str, float]] = {}
    for own in stored("serving")["lookups"]:
        ratios.setdefault(own["dtype"], {})[own["workload"]] = _against_peers(own["milliseconds"], "tbe eager")
    return ratios


def _machine() -> str:
    runs = list(map(stored, RUNS))
    hardware, torch, date, commit = (
        ", ".join(dict.fromkeys(run[key].split(",")[0] for run in runs))
        for key in ("hardware", "torch", "date", "commit")
    )
    threads = runs[0]["hardware"].partition(", ")[2]
    return f"Measured on {date} ({commit}): {hardware}, {threads}, torch {torch}.\n"


def _programs() -> str:
    rows = [
        [name, *(_number(own["milliseconds"][side]) for side in ("stock", "with the line")), _times(own["speedup"])]
        for name, own in stored("programs")["programs"].items()
    ]
    return _table(["Program", "Stock, ms", "With the line, ms", "Gain"], rows)


def _dlrm() -> str:
    result = stored("optimize")["DLRM"]
    names = {
        "torch": "Stock",
        "torch, fused": "Stock, `fused=True`",
        "tbe eager": "With the line",
        "tbe compiled": 'And `backend="tbe"`',
    }
    rows = {"Milliseconds": "milliseconds", "MB beyond tables and state": "peak_megabytes"}
    return _table(
        ["", *names.values()], [[row, *(_number(result[key][own]) for own in names)] for row, key in rows.items()]
    )


def _optimizers() -> str:
    results = {name: own["kaggle"] for name, own in stored("optimize").items() if "kaggle" in own}
    rows = [
        [name, *(_times(own["milliseconds"]["torch"] / own["milliseconds"][f"tbe {f}"]) for f in ("eager", "compiled"))]
        for name, own in results.items()
    ]
    return _table(["Optimizer", "Eager", '`backend="tbe"`'], rows)


def _served_models() -> str:
    rows = {own["model"]: [own["model"], _times(own["speedups"]["tbe"])] for own in stored("models")["results"]}
    for own in stored("package")["models"]:
        times = own["milliseconds"]
        rows[own["model"]] += [_times(times["stock"] / times[form]) for form in ("float", "int8")]
    sizes = dict.fromkeys(own["batch_size"] for own in stored("package")["models"])
    return _table(
        ["Model", "Compiled", *(f"{form}, B = {B:,}" for B in sizes for form in ("Float", "int8"))], rows.values()
    )


def _caches() -> str:
    rows = [
        [str(own["cache"]), f"{own['hit_rate']:.1%}", f"{own['ideal_lru']:.1%}"] for own in stored("serving")["caches"]
    ]
    return _table(["`cache`", "Hit rate", "That of an ideal LRU"], rows)


def _sharded() -> str:
    rows = [
        [f"A step {own['task']}", *map(_number, own["milliseconds"].values()), _times(own["speedup"])]
        for own in stored("sharded")["results"]
    ]
    return _table(["", "Our kernel, ms", "FBGEMM's, ms", "Gain"], rows)


def _keyed() -> str:
    run, rows = stored("keyed"), []
    for task, mode in {"lookup in `eval()`": "eval", "step": "step"}.items():
        for name in ("kaggle", "zipf"):
            rows.append([f"A {task} on `{name}`, over a static table's time", _times(run[name][f"{mode}_ratio"])])
    rows += [
        [
            "A step with a tenth new ids: the time of TorchRec's managed collisions over ours",
            _times(run["churn"]["speedup"]),
        ],
        ["That step with ten times the rows and ids, over its time", _times(run["ten_times"]["ratio"])],
        ["Bytes for each id of a full table, beyond rows and state", _number(run["memory"]["bytes_per_id_when_full"])],
        ["Making a delta after 1% of the rows changed, in reads of the table", _number(run["delta"]["reads"])],
        ["That delta's size, as a share of the table", f"{run['delta']['share']:.1%}"],
    ]
    return _table(["", "Measured"], rows)


def _raw_ids() -> str:
    printed = (RESULTS / "raw_ids.txt").read_text(encoding="utf-8")
    rows = [[name.capitalize(), f"{float(auc):.3f}"] for name, auc in re.findall(r"(?m)^(.*?) +AUC (.*)", printed)]
    return _table(["Served copy", "AUC"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "machine": _machine,
    "programs": _programs,
    "dlrm": _dlrm,
    "optimizers": _optimizers,
    "stock": lambda: _by_workload(_stock_ratios()),
    "modules": lambda: _by_workload(_module_ratios()),
    "quantised": lambda: _by_workload(_served_ratios()),
    "caches": _caches,
    "served": _served_models,
    "keyed": _keyed,
    "raw_ids": _raw_ids,
    "sharded": _sharded,
}


def files() -> dict[Path, str]:
    """What the chart and each page that has figures should hold."""
    stock, modules = _stock_ratios(), _module_ratios()
    series = {
        "Stock loop: lookup": stock["Lookup"],
        "Stock loop: step": stock["Step"],
        "Our module: lookup": modules["Lookup, eager"],
        "Our module: step": modules["Step, eager"],
        "int8 lookup": _served_ratios()["int8"],
    }
    pages = {
        page: _PLACE.sub(lambda found: found[1] + TABLES[found[2]]() + found[3], page.read_text(encoding="utf-8"))
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    }
    return {ROOT / "docs" / "speed.svg": chart.draw(_with_means(series)), **pages}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS), help="with none, it only rewrites")
    parser.add_argument("--ratings", type=Path, help="MovieLens's ratings.csv, to rerun examples/raw_ids.py too")
    args = parser.parse_args()
    if args.ratings:
        printed = subprocess.check_output([sys.executable, ROOT / "examples" / "raw_ids.py", "--data", args.ratings])
        (RESULTS / "raw_ids.txt").write_bytes(printed)
    for name in args.runs:
        command = [sys.executable, "-m", *RUNS[name].split(), "--json", str(RESULTS / f"{name}.json")]
        subprocess.run(command, cwd=ROOT, check=True)
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
