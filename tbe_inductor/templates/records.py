"""The rows of int64 that host and kernels exchange. Both back ends generate their declarations from these.

Sizes and addresses travel here and not in the text, so a kernel depends on the kinds of table, not on their number.
"""

from typing import NamedTuple


class FeatureRecord(NamedTuple):
    weights: int  # the table's address
    rows: int
    kind: int  # position in Variant.kinds; -1 leaves the feature alone
    column: int  # where the feature starts in a row of pooled output
    padding_idx: int  # the id that is left out of its bag; -1 if there is none
    untrained_idx: int  # the id whose row is never updated; -1 if there is none
    mean: int
    masked: int  # see TableSpec
    table: int  # position of its TableRecord
    id_stride: int  # how far apart its ids' rows lie in the output: D if unpooled, else 0
    stored_rows: int  # fewer than `rows` if the table is pruned
    row_map: int  # the address of the map from id to stored row; 0 if the table is not pruned
    map_slots: int  # how many (id, row) pairs that map has if it is hashed; 0 if it is an array


class TableRecord(NamedTuple):
    """What an update needs beyond the features. The addresses of the optimizer's state tensors follow it."""

    step: int  # the address of the table's update count
    seed: int
    first_row: int  # numbers the rows of all tables in one sequence, kind by kind


class Faults(NamedTuple):
    """What a kernel found wrong with its batch. All zero if nothing was."""

    bad_offsets: int  # nonzero if any
    offset_position: int
    offset_value: int
    offset_before: int
    offset_feature: int
    total_ids: int
    bad_ids: int  # how many
    id_position: int
    id_value: int
    id_feature: int
