"""Casts the columns of a matrix together, where a model casts each on its own for the ids of one table.

Inductor fuses such a cast into its own gather. For our kernel it would store each in a buffer of its own.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import fx

from . import nodes
from .effects import Effects, memory
from .features import Feature
from .sizes import constant

_CASTS = ("long", "int", *nodes.CASTS)
_VIEWS = (
    "getitem slice select narrow split split_with_sizes tensor_split chunk unbind "
    "view reshape flatten squeeze unsqueeze alias detach t transpose permute"
).split()
_MOST_GAP = 16  # of other columns, which are cast for nothing. About a cache line, which is read in any case.


class Stretch(NamedTuple):
    """Neighbouring columns of a matrix, cast."""

    matrix: fx.Node
    dtype: Any
    start: int
    end: int


def shared_casts(features: Iterable[Feature], effects: Effects) -> dict[Feature, tuple[Stretch, int]]:
    """For each feature whose ids are a cast column: the stretch that has them, and their column in it."""
    by_matrix: dict[tuple[fx.Node, Any], dict[int, list[Feature]]] = {}
    for feature in features:
        if (found := _cast_column(feature.ids)) and not effects.writers([feature.ids, found[0]]):
            key = found[0], nodes.example(feature.ids).dtype
            by_matrix.setdefault(key, {}).setdefault(found[1], []).append(feature)

    places = {}
    for (matrix, dtype), by_column in by_matrix.items():
        groups: list[list[int]] = []
        for column in sorted(by_column):
            if not groups or column - groups[-1][-1] > _MOST_GAP:
                groups.append([])
            groups[-1].append(column)
        for group in groups:
            stretch = Stretch(matrix, dtype, group[0], group[-1] + 1)
            places.update({feature: (stretch, column - group[0]) for column in group for feature in by_column[column]})
    return places


def _cast_column(ids: fx.Node) -> tuple[fx.Node, int] | None:
    """The matrix and the column that `ids` are a cast of, whether that comes before the slicing or after it."""
    cast = _base(ids)
    source: Any = cast.args[0] if nodes.name(cast) in _CASTS and cast.args else None
    before, after = nodes.tensor(source), nodes.tensor(cast)
    if before is None or after is None or before.device != after.device or before.dtype == after.dtype:
        return None
    if nodes.same(_steps(ids), _steps(cast)):
        matrix = _base(source)
        column = _column(source, matrix)
    else:
        matrix, column = source, _column(ids, cast)
    return None if column is None else (matrix, column)


def _base(node: fx.Node) -> fx.Node:
    """What the node is a view of."""
    while nodes.name(node) in _VIEWS and node.args and isinstance(source := node.args[0], fx.Node):
        if memory(node) != memory(source) or None in memory(source) or source.meta.get("tbe_resized"):
            break
        if nodes.name(node) == "view" and nodes.example(node).dtype != nodes.example(source).dtype:
            break
        node = source
    return node


def _column(view: fx.Node, matrix: fx.Node) -> int | None:
    """Which column of `matrix` a view of it is. Their examples' strides tell, whichever ops made the view."""
    part, whole = nodes.tensor(view), nodes.tensor(matrix)
    if part is None or whole is None or whole.dim() != 2 or not nodes.same(whole.stride(), (whole.shape[1], 1)):
        return None
    column = constant(part.storage_offset() - whole.storage_offset())
    down = () if nodes.same(whole.shape[0], 1) else (whole.shape[0], whole.stride(0))
    if column is None or not nodes.same(_steps(view), down) or not nodes.known_positive(whole.shape[1] - column):
        return None
    return column


def _steps(node: fx.Node) -> tuple[Any, ...]:
    """The size and the stride of each dimension that is not of size 1, one after another."""
    example = nodes.example(node)
    pairs = zip(example.shape, example.stride(), strict=True)
    return tuple(number for pair in pairs if not nodes.same(pair[0], 1) for number in pair)
