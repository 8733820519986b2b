"""Draws the README's chart."""

import math

_COLOURS = "#56b4e9", "#e69f00", "#0072b2", "#d55e00", "#009e73"
_LEFT, _TOP, _BOTTOM, _GROUP, _BAR = 44, 72, 292, 140, 24  # pixels


def draw(series: dict[str, dict[str, float]]) -> str:
    """`series` has the speed-ups by title, and then by workload."""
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
        fill = f'fill="{_COLOURS[s]}"'
        shapes.append(f'<rect x="{_LEFT + _GROUP * s}" y="37" width="12" height="12" {fill}/>')
        shapes.append(text(_LEFT + _GROUP * s + 17, 48, title, "start"))
        for g, ratio in enumerate(own.values()):
            x = _LEFT + _GROUP * (g + 0.5) + _BAR * (s - len(series) / 2)
            shapes.append(f'<rect x="{x}" y="{y(ratio)}" width="{_BAR - 2}" height="{_BOTTOM - y(ratio):.1f}" {fill}/>')
            shapes.append(text(x + _BAR / 2 - 1, y(ratio) - 4, f"{ratio:.1f}", size=11))
    size = f'width="{right + 12}" height="{_BOTTOM + 32}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"><rect {size} fill="#fff"/>'
    return "\n".join([head, *shapes, "</svg>\n"])
