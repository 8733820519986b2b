"""Row maps, which take a pruned table's ids to its stored rows.

An array has the row of every id. A hash map has `[slots, 2]` pairs of id and row, and is probed linearly. Both hold
unsigned numbers in int32, and -1 for a pruned id or a free slot.
"""

import torch
from torch import Tensor

from ..ops.decoding import unsigned
from ..spec import home_slot


def kind_of(row_map: Tensor | None) -> str:
    return "" if row_map is None else "hash" if row_map.dim() == 2 else "array"


def build(rows: int, ids: Tensor, stored: Tensor) -> Tensor:
    """The smaller of the two maps that take the distinct `ids` to `stored`, and the rest of `rows` ids to nothing."""
    slots = 2 * len(ids) + 1
    if 2 * slots >= rows:
        return ids.new_full((rows,), -1, dtype=torch.int32).index_put_((ids,), stored.int())
    # Inserted in the order of their home slots, a key takes its own or the one after the key before it.
    home, order = home_slot(ids, slots).sort(stable=True)
    rank = torch.arange(len(ids), device=ids.device)
    slot = (home - rank).cummax(0).values + rank
    wrapped = slot >= slots
    free = ids.new_ones(slots, dtype=torch.bool).index_fill_(0, slot[~wrapped], False)
    slot[wrapped] = free.nonzero()[: int(wrapped.sum()), 0]
    pairs = torch.stack([ids, stored], 1)[order].int()
    return pairs.new_full((slots, 2), -1).index_put_((slot,), pairs)


def flaw(row_map: Tensor, rows: int, stored_rows: int) -> str | None:
    """What is wrong with the numbers in a map, if anything."""
    for part in row_map.split(1 << 20):
        columns = [("row", part, stored_rows)]
        if row_map.dim() == 2:
            columns = [("id", part[:, 0], rows), ("row", part[:, 1], stored_rows)]
        for what, numbers, limit in columns:
            if (beyond := (numbers != -1) & (unsigned(numbers) >= limit)).any():
                return f"names {what} {int(numbers[beyond][0])}, where there are {limit}"
    return None
