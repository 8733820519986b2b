"""Reads the ways in which programs index a table by ids, for eager calls and for graphs alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Selection(NamedTuple):
    weight: Any
    ids: Any  # whatever stands in their place, which may be no ids at all
    is_subscript: bool  # whether ids may have any shape, and a negative one counts from the end
    columns: slice | None = None


def of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Selection | None:
    if name == "getitem":
        weight, index = args
        ids, *rest = index if type(index) is tuple and index else [index]
        if not rest or (len(rest) == 1 and rest[0] is Ellipsis):
            return Selection(weight, ids, True)
        if len(rest) == 1 and type(columns := rest[0]) is slice:
            is_whole = all(own is None for own in (columns.start, columns.stop, columns.step))
            return Selection(weight, ids, True, None if is_whole else columns)
    elif name == "index_select" and "out" not in kwargs:
        weight, dim, ids = *args, *(kwargs[key] for key in ("input", "dim", "index") if key in kwargs)
        if type(dim) is int and dim in (0, -2):
            return Selection(weight, ids, False)
    return None
