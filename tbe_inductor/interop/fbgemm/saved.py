"""Reads the state dict of FBGEMM's inference module.

It has the tables' layout and pruning. FBGEMM 1.9 leaves the rows out, as its `weights_dev`, `weights_host` and
`weights_uvm` are plain attributes; they are read if they have been added under those names.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError
from .base import starts
from .enums import EmbeddingLocation, SparseType

KEYS = """
    D_offsets rows_per_table weights_tys original_rows_per_table index_remappings_array index_remappings_array_offsets
    index_remapping_hash_table index_remapping_hash_table_offsets weights_dev weights_host weights_uvm
    bounds_check_warning table_wise_cache_miss cache_miss_counter cache_hash_size_cumsum cache_index_table_map
    lxu_cache_weights lxu_cache_state lxu_state lxu_cache_miss_timestamp
""".split()
_BUFFER_OF = {EmbeddingLocation.DEVICE: "weights_dev", EmbeddingLocation.HOST: "weights_host"}  # or "weights_uvm"
_CACHE_LINE = 128
NO_ROWS = (
    "FBGEMM's inference module leaves its rows out of its state dict. Add its weights_host, weights_dev and "
    "weights_uvm under those keys, or load with strict=False and pass its split_embedding_weights() to "
    "assign_embedding_weights"
)


def check_layout(state: Mapping[str, Tensor], specs: Sequence[Any], feature_table_map: Sequence[int]) -> None:
    features = [specs[table] for table in feature_table_map]
    for key, own in {
        "rows_per_table": [spec[1] for spec in features],
        "D_offsets": starts([spec[2] for spec in features]),
        "weights_tys": [SparseType[spec[3].name].as_int() for spec in features],
    }.items():
        if (found := _entry(state, key).tolist()) != own:
            raise refusal(f"its {key} is {found}, and this module's is {own}")


def remappings(
    state: Mapping[str, Tensor], specs: Sequence[Any], feature_table_map: Sequence[int], own_ids: Sequence[int | None]
) -> list[Tensor | None] | None:
    """Each table's `index_remapping`, or None if the module's own must stay. `own_ids` has the lengths of those."""
    ids = dict(zip(feature_table_map, _entry(state, "original_rows_per_table").tolist(), strict=False))
    if arrays := _pieces(state, "index_remappings_array", len(specs)):
        return [array if len(array) else None for array in arrays]
    if slots := _pieces(state, "index_remapping_hash_table", len(specs)):
        return [_from_slots(pairs, ids[table]) if len(pairs) else None for table, pairs in enumerate(slots)]
    if not ids or len(_entry(state, "index_remappings_array_offsets")):
        return [None] * len(specs)
    if not any(own_ids) or any((own_ids[table] or specs[table][1]) != count for table, count in ids.items()):
        raise refusal(
            "its tables were pruned with a hash map on a CPU, which FBGEMM does not save. Construct this module with "
            "the same index_remapping"
        )
    return None


def filled_buffers(state: Mapping[str, Tensor]) -> list[str]:
    """The keys that hold rows."""
    return [key for key in (*_BUFFER_OF.values(), "weights_uvm") if key in state and state[key].numel()]


def rows(
    state: Mapping[str, Tensor], specs: Sequence[Any], sizes: Sequence[int], alignment: int | None
) -> list[Tensor] | None:
    """Each table's rows, of `sizes` bytes without their padding, if the state dict has them."""
    if not (filled := filled_buffers(state)):
        return None
    found = {}
    keys = [filled[0] if len(filled) == 1 else _BUFFER_OF.get(spec[4], "weights_uvm") for spec in specs]
    for key in set(keys):
        flat, mine = _entry(state, key), [table for table, own in enumerate(keys) if own == key]
        step = alignment or (1 if key == "weights_host" else 16)
        strides = [sizes[table] + -sizes[table] % step for table in mine]
        tight = [specs[table][1] * stride for table, stride in zip(mine, strides, strict=True)]
        offsets = starts(tight if sum(tight) == flat.numel() else [size + -size % _CACHE_LINE for size in tight])
        if flat.dtype != torch.uint8 or flat.shape != (offsets[-1],):
            raise refusal(
                f"its {key} is {flat.dtype} {tuple(flat.shape)}, but these tables take {offsets[-1]} bytes with "
                f"row_alignment={step}"
            )
        for table, start, size, stride in zip(mine, offsets, tight, strides, strict=False):
            found[table] = flat[start : start + size].view(-1, stride)[:, : sizes[table]]
    return [found[table] for table in range(len(specs))]


def refusal(reason: str) -> CheckpointError:
    return CheckpointError(f"FBGEMM's state dict does not fit: {reason}. None of this module's tables was changed.")


def _entry(state: Mapping[str, Tensor], key: str) -> Tensor:
    if not isinstance(state.get(key), Tensor) or state[key].is_meta:
        raise refusal(f"it has no tensor with data at {key!r}")
    return state[key]


def _pieces(state: Mapping[str, Tensor], key: str, tables: int) -> list[Tensor]:
    whole, bounds = _entry(state, key), _entry(state, f"{key}_offsets").tolist()
    if not len(whole):
        return []
    if len(bounds) != tables + 1 or bounds[-1] != len(whole):
        raise refusal(f"its {key}_offsets are {bounds}, for {tables} tables and {len(whole)} entries")
    return list(whole.tensor_split(bounds[1:-1]))


def _from_slots(pairs: Tensor, count: int) -> Tensor:
    ids, stored = pairs[pairs[:, 0] >= 0].unbind(1)
    if len(ids) and int(ids.max()) >= count:
        raise refusal(f"its index_remapping_hash_table has the id {int(ids.max())}, in a table of {count}")
    return stored.new_full((count,), -1).index_put_((ids.long(),), stored)
