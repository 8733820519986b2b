"""What a state dict says of a keyed table's index. It lists the ids, and leaves the slots out."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import CheckpointError
from .id_index import IdIndex

FORMAT_VERSION = 1
_COUNTERS = ("seed", "clock", "admitted", "evicted", "refused", "step_admitted", "step_refused")
# `weight` and these have an entry for each id, in the order of the rows.
_BY_ID = {"ids": torch.int64, "places": torch.int32, "uses": torch.int32, "seen": torch.int32}
NAMES = ("format_version", "weight", *_BY_ID, "counters", "sketch")


def saved(index: IdIndex, weight: Tensor | None) -> dict[str, Tensor]:
    header, rows = index.header, index.taken()
    cells = index.sketch[: len(index.sketch) * bool(header.filled)].nonzero()[:, 0]
    counters = [*(getattr(header, name) for name in _COUNTERS), index.layout.cells]
    return {
        "format_version": torch.tensor(FORMAT_VERSION, device="cpu"),
        **({} if weight is None else {"weight": weight.detach().index_select(0, rows)}),
        **{"ids": index.ids[rows], "places": rows.int(), "uses": index.uses[rows], "seen": index.steps()[rows]},
        "counters": torch.tensor(counters, device="cpu"),
        "sketch": torch.stack([cells.int(), index.sketch[cells]], 1),
    }


def checked(name: str, weight: Tensor, state: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    """The table's part of `state`, if all of it fits."""

    def refuse(reason: str) -> NoReturn:
        raise CheckpointError(f"Table {name!r} has keys, and {reason}. None of this lookup's tables was changed.")

    found: dict[str, Any] = {key: state.get(prefix + key) for key in NAMES}
    if isinstance(version := found["format_version"], Tensor) and version.tolist() != FORMAT_VERSION:
        refuse(f"the state dict has format_version {version.tolist()}, not {FORMAT_VERSION}. Upgrade tbe-inductor")
    if lacking := [key for key, value in found.items() if not isinstance(value, Tensor) or value.is_meta]:
        refuse(f"the state dict lacks its {lacking}. Give that of a table with keys")
    count, stored = found["ids"].numel(), found["weight"]
    if stored.dim() == 2 and len(stored) > count and _are_within(found["places"], len(stored)):
        stored = found["weight"] = stored.detach()[found["places"].long()]  # `keep_vars=True` gives all of it
    if count > len(weight):
        refuse(f"room for {len(weight)} ids, but the state dict holds {count}. Give it more rows")
    if (stored.dtype == torch.uint8) != (weight.dtype == torch.uint8):
        refuse("only one of it and the state dict is quantised")
    expected = {key: (dtype, (count,)) for key, dtype in _BY_ID.items()}
    others: Any = {"weight": (stored.dtype, (count, weight.shape[1])), "counters": (torch.int64, (len(_COUNTERS) + 1,))}
    for key, layout in (expected | others | {"sketch": (torch.int32, (*found["sketch"].shape[:1], 2))}).items():
        if (own := (found[key].dtype, tuple(found[key].shape))) != layout:
            refuse(f"needs its {key!r} as {layout[0]} of shape {layout[1]}, not {own[0]} of shape {own[1]}")
    (_, clock, *counts, cells), places, seen = found["counters"].tolist(), found["places"], found["seen"]
    flaws = [
        len(found["ids"].unique()) != count,
        (places < 0).any() or (places[1:] <= places[:-1]).any(),
        (found["uses"] <= 0).any() or (seen < 0).any() or not 0 <= clock < 2**31 or (seen > clock).any(),
        min(counts) < 0 or not 0 <= cells <= 2**24 or cells & (cells - 1),
        not 0 <= cells <= 2**24 or ((found["sketch"][:, 0] < 0) | (found["sketch"][:, 0] >= cells)).any(),
    ]
    if any(flaws):
        refuse("the state dict is damaged: it lists an id or a row twice, or has counts that cannot be")
    return found


def _are_within(places: Tensor, rows: int) -> bool:
    return places.dim() == 1 and bool(((places >= 0) & (places < rows)).all())


@torch.inference_mode()
def restore(index: IdIndex, weight: Tensor, state: Mapping[str, Tensor]) -> None:
    """Each id gets the row that it had, unless the table is too small for that. The rounding of a row depends on it."""
    own = {key: value.to(weight.device) for key, value in state.items()}
    *counters, cells = state["counters"].tolist()
    rows = own["places"].long()
    if len(rows) and rows[-1] >= len(weight):
        rows = torch.arange(len(rows), device=rows.device)
    weight[: index.header.top] = 0
    index.clear(counters[0])
    index.set(**dict(zip(_COUNTERS, counters, strict=True)), warned=int(counters[_COUNTERS.index("refused")] > 0))
    weight[rows] = own["weight"].to(weight.dtype)
    index.link(own["ids"], rows, own["uses"], own["seen"])
    index.free_vacant()
    if index.layout.cells and len(own["sketch"]):
        _restore_sketch(index, cells, own["sketch"][:, 0].long(), own["sketch"][:, 1])


def _restore_sketch(index: IdIndex, cells: int, positions: Tensor, values: Tensor) -> None:
    """An id's cell is the low bits of its hash, so a sketch of another size is this one folded or repeated."""
    if cells == index.layout.cells:
        index.sketch[positions] = values
    else:
        counts = values.new_zeros(min(cells, index.layout.cells))
        counts.index_add_(0, positions % len(counts), values & 0xFF)
        index.sketch.view(-1, len(counts))[:] = counts.clamp(max=0xFF) * 0x101
    index.set(filled=int(index.sketch.count_nonzero()))
