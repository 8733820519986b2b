"""The state dict of a quantised module. A table's part is checked whole, and without reading its rows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import meta
from ..errors import CheckpointError, Error
from ..spec import FORMATS, TableSpec
from . import pruning

FORMAT_VERSION = 1


def version() -> dict[str, Tensor]:
    return {"format_version": torch.tensor(FORMAT_VERSION, device="cpu")}


def header(table: TableSpec) -> dict[str, Tensor]:
    """What a table's bytes do not say. Rows of two formats can have one length."""
    layout = [list(FORMATS).index(table.format), table.rows, table.dim]
    return {**version(), "layout": torch.tensor(layout, device="cpu")}


def check_version(state: Mapping[str, Any], prefix: str) -> None:
    if (found := _numbers(state, prefix + "format_version")) != FORMAT_VERSION:
        raise refusal(
            f"its format_version is {found}, and this tbe-inductor reads {FORMAT_VERSION}. Upgrade tbe-inductor"
        )


def check_layout(table: TableSpec, state: Mapping[str, Any], prefix: str) -> None:
    if (layout := _numbers(state, prefix + "layout")) != (own := header(table)["layout"].tolist()):
        raise refusal(
            f"table {table.name!r} is {table.format} of {table.rows} x {table.dim}, so its layout is {own}, not "
            f"{layout}. That is (format, rows, dim), and the formats count from 0 in {', '.join(FORMATS)}"
        )


def check_table(table: TableSpec, state: Mapping[str, Any], prefix: str) -> None:
    """Refuses all that does not fit `table`. Its pruning is whatever the state dict says."""
    check_version(state, prefix)
    check_layout(table, state, prefix)
    weight = _tensor(state, prefix + "weight")
    row_map = _tensor(state, prefix + "row_map") if prefix + "row_map" in state else None
    table = table._replace(pruning=pruning.kind_of(row_map), placement="device")
    try:
        meta.check_table(table, weight, weight.device)
        if row_map is not None:
            meta.check_row_map(table, row_map, row_map.device)
    except Error as error:
        raise refusal(str(error).rstrip(".")) from error
    if row_map is not None and (flaw := pruning.flaw(row_map, table.rows, len(weight))):
        raise refusal(f"the row map of table {table.name!r} {flaw}. The file is damaged")


def refusal(reason: str) -> CheckpointError:
    return CheckpointError(f"The state dict does not fit: {reason}. None of this lookup's tables was changed.")


def _tensor(state: Mapping[str, Any], key: str) -> Tensor:
    found = state.get(key)
    if not isinstance(found, Tensor) or found.is_meta:
        raise refusal(f"it has no tensor with data at {key!r}. Give the state dict of a module from tbe.quantize")
    return found


def _numbers(state: Mapping[str, Any], key: str) -> Any:
    return _tensor(state, key).tolist()
