"""Draws the README's chart from the stored results."""

import argparse
import json
import math
import statistics
from pathlib import Path

from .workloads import STANDARD

RESULTS = Path(__file__).parent / "results"
CHART = Path(__file__).parents[1] / "docs" / "speed.svg"

_COLOURS = {
    "Stock loop: lookup": "#56b4e9",
    "Stock loop: step": "#e69f00",
    "Our module: lookup": "#0072b2",
    "Our module: step": "#d55e00",
    "int8 lookup": "#009e73",
}
_LEFT, _TOP, _BOTTOM, _GROUP, _BAR = 44, 72, 292, 140, 24  # pixels


def speedups() -> dict[str, dict[str, float]]:
    """By series, then by workload."""
    stock, own, served = (json.loads((RESULTS / f"{name}.json").read_text()) for name in ("stock", "cpu", "serving"))
    ratios = {(task, name): row["speedup"] for name in STANDARD for task, row in stock[name].items()}
    ratios |= {(row["task"], row["workload"]): row["speedup"] for row in own["results"]}
    ratios |= {(row["dtype"], row["workload"]): row["speedup"] for row in served["lookups"]}
    series = {}
    for title, task in zip(_COLOURS, ("lookup", "step", "float32 lookup", "float32 step", "int8"), strict=True):
        each = {name: ratios[task, name] for name in STANDARD}
        series[title] = {**each, "geometric mean": statistics.geometric_mean(each.values())}
    return series


def draw(series: dict[str, dict[str, float]]) -> str:
    groups = list(next(iter(series.values())))
    right, highest = _LEFT + _GROUP * len(groups), math.ceil(max(max(own.values()) for own in series.values()))

    def y(ratio: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * ratio / highest, 1)

    def text(x: float, y: float, words: str, anchor: str = "middle", size: int = 13) -> str:
        return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}">{words}</text>'

    shapes = [text(_LEFT, 22, "Speed on a CPU, as a multiple of the fastest peer's", "start", 16)]
    for tick in range(highest + 1):
        shapes.append(f'<path d="M{_LEFT} {y(tick)}H{right}" stroke="{"#222" if tick == 1 else "#ddd"}"/>')
        shapes.append(text(_LEFT - 8, y(tick) + 4, f"{tick}&#215;", "end"))
    shapes += [text(_LEFT + _GROUP * (g + 0.5), _BOTTOM + 20, name) for g, name in enumerate(groups)]
    for s, (title, own) in enumerate(series.items()):
        fill = f'fill="{_COLOURS[title]}"'
        shapes.append(f'<rect x="{_LEFT + _GROUP * s}" y="37" width="12" height="12" {fill}/>')
        shapes.append(text(_LEFT + _GROUP * s + 17, 48, title, "start"))
        for g, ratio in enumerate(own.values()):
            x = _LEFT + _GROUP * (g + 0.5) + _BAR * (s - len(series) / 2)
            shapes.append(f'<rect x="{x}" y="{y(ratio)}" width="{_BAR - 2}" height="{_BOTTOM - y(ratio):.1f}" {fill}/>')
            shapes.append(text(x + _BAR / 2 - 1, y(ratio) - 4, f"{ratio:.1f}", size=11))
    size = f'width="{right + 12}" height="{_BOTTOM + 32}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"><rect {size} fill="#fff"/>'
    return "\n".join([head, *shapes, "</svg>\n"])


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__).parse_args()
    CHART.write_text(draw(speedups()))
