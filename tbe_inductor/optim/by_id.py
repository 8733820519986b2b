"""A keyed table's optimizer state by id, and not by row.

That is its form in a state dict, and in the optimizer from a load until the next step. So it does not matter whether
the model or the optimizer is loaded first, or how many rows the table has.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..keyed.id_index import FIELDS
from ..memory import reserved_zeros
from ..modules.keyed_table import KeyedTable
from ..ops import owners

FORMAT_VERSION = 1
_SUFFIX = "_by_id"


def table_of(weight: Tensor) -> KeyedTable | None:
    table = (owner := owners.of(weight)) and owner.module()
    return table if isinstance(table, KeyedTable) else None


def is_packed(state: Mapping[str, Any]) -> bool:
    return "ids" in state and "format_version" in state


def is_by_row(name: str, value: object) -> bool:
    return name != "step" and isinstance(value, Tensor) and value.dim() > 0


def packed(table: KeyedTable, state: Mapping[str, Any]) -> dict[str, Any]:
    entries = dict(state)  # which wakes sleeping rows
    by_row = {name: value for name, value in entries.items() if is_by_row(name, value)}
    if is_packed(entries) or not by_row:
        return entries
    index = table.id_index()
    rows = index.taken()
    # As four numbers of 16 bits, since torch casts all that it loads to the Parameter's dtype.
    ids = index.ids[rows][:, None].view(torch.int16).float()
    return {
        **{name: value for name, value in entries.items() if name not in by_row},
        **{name + _SUFFIX: value.index_select(0, rows) for name, value in by_row.items()},
        **{"ids": ids, "format_version": ids.new_tensor(FORMAT_VERSION)},
    }


def pack_state_dict(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for weight, key in zip(group["params"], saved["params"], strict=True):
            if key in state_dict["state"] and (table := table_of(weight)):
                state_dict["state"][key] = packed(table, state_dict["state"][key])


def check_state_dict(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        for weight, key in zip(group["params"], saved["params"], strict=False):
            state = state_dict["state"].get(key) or {}
            if table := table_of(weight):
                check(table, state)
            elif (owner := owners.of(weight)) and is_packed(state):
                raise CheckpointError(
                    f"The state dict is of a table with keys, and {owner.name!r} has none. Nothing was loaded."
                )


def check(table: KeyedTable, state: Mapping[str, Any], like: Mapping[str, Any] | None = None) -> None:
    """With `like`, it needs the entries that this has, of the same widths."""
    if flaw := _flaw(table, state, like):
        raise CheckpointError(
            f"The optimizer's state of table {table.name!r}, which has keys, {flaw}. Nothing was loaded."
        )


def _flaw(table: KeyedTable, state: Mapping[str, Any], like: Mapping[str, Any] | None) -> str:
    for name, own in (like or {}).items():
        found = state.get(name)
        if not isinstance(found, Tensor) or (found.dtype, found.dim(), found.shape[1:]) != (
            own.dtype,
            own.dim(),
            own.shape[1:],
        ):
            return f"needs {name!r} as {own.dtype} of width {tuple(own.shape[1:])}"
    by_row = {name: value for name, value in state.items() if is_by_row(name, value)}
    if not is_packed(state):
        return "is not stored by id. Give the state dict of an optimizer that trained such a table" * bool(by_row)
    if float(state["format_version"]) != FORMAT_VERSION:
        return f"has format_version {float(state['format_version']):g}, not {FORMAT_VERSION}. Upgrade tbe-inductor"
    ids = by_row.pop("ids", None)
    if ids is None or ids.dtype != torch.float32 or ids.shape[1:] != (4,):
        return "has damaged ids"
    if len(ids) > len(table.weight):
        return f"is for {len(ids)} ids, and the table has room for {len(table.weight)}. Give it more rows"
    shapes = (len(ids),), (len(ids), table.weight.shape[1])
    wrong = [name for name, value in by_row.items() if not name.endswith(_SUFFIX) or value.shape not in shapes]
    return f"needs {wrong} of shape {shapes[1]}" * bool(wrong)


@torch.inference_mode(False)
@torch.no_grad()
def unpack(table: KeyedTable, state: dict[str, Any], first_values: Mapping[str, float]) -> None:
    """In place. An id that the table no longer has loses its state, and one that had none starts afresh."""
    check(table, state)
    index = table.id_index()
    rows = index.find(state["ids"].to(torch.int16).view(torch.int64)[:, 0])
    is_held, entries = rows >= 0, {}
    for key, value in state.items():
        if (name := key.removesuffix(_SUFFIX)) != key:
            entries[name] = blank(table.weight, (len(table.weight), *value.shape[1:]), first_values.get(name, 0))
            entries[name][rows[is_held]] = value.to(entries[name])[is_held]
        elif key not in ("ids", "format_version"):
            entries[key] = value
    table.clear_vacant()
    state.clear()
    state.update(entries)


def copy_rows(state: Tensor, index: Tensor) -> Tensor:
    """A copy of a keyed table's state that starts from 0. It touches only the rows that have been used."""
    top, copy = int(index[FIELDS["top"]]), blank(state, tuple(state.shape))
    copy[:top] = state[:top]
    return copy


def first_stamps(weight: Tensor, index: Tensor, stamp: float) -> Tensor:
    """A row that has never been used has 0, so that waking the others leaves its memory alone."""
    stamps = blank(weight, (len(weight),))
    stamps[: int(index[FIELDS["top"]])] = stamp
    return stamps


def blank(weight: Tensor, shape: tuple[int, ...], value: float = 0) -> Tensor:
    """State for a keyed table. If it starts from 0, it takes memory only for the rows in use."""
    tensor = reserved_zeros(shape, torch.float32, weight.device)
    return tensor.fill_(value) if value else tensor
