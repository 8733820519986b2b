"""The rows of int64 that host and kernels exchange. Both back ends generate their declarations from these.

Sizes and addresses travel here and not in the text, so a kernel depends on the types of row, not on their number.
"""

from typing import NamedTuple

WAYS = 32  # a warp compares a set's tags at once, and they fill one line of a GPU's cache


class FeatureRecord(NamedTuple):
    weights: int  # the table's address
    rows: int
    row_type: int  # position in Variant.row_types; -1 leaves the feature alone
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
    cache: int  # the address of the table's CacheRecord; 0 if it has none
    cache_number: int  # tells the launch's caches apart


class CacheRecord(NamedTuple):
    """A table's cache. Way w of set s has entry `s * WAYS + w` of `tags` and `ranks`, and copy `s * used_ways + w`."""

    sets: int
    used_ways: int  # of each set's WAYS
    row_bytes: int
    tags: int  # the address of the int32 stored row that each way holds, or -1
    ranks: int  # of each way's int64 claim to stay: when it was last used, or how often; 0 if it is free
    counts: int  # of each stored row's int32 number of uses; 0 under LRU
    copies: int  # of the rows
    clock: int  # advances at every admission
    hits: int
    misses: int
    evictions: int


class TableRecord(NamedTuple):
    """What an update needs beyond the features. The addresses of the optimizer's state tensors follow it."""

    step: int  # the address of the table's update count, or 0 if the kernel keeps none
    torch_step: int  # of the float32 count that a `torch.optim` optimizer keeps, or 0
    seed: int  # the address of its seed, if it is rounded stochastically
    first_hyper: int  # where its hyperparameters start, among those of the launch
    first_row: int  # numbers the rows of all tables in one sequence, type by type


class SweepRecord(NamedTuple):
    """A table of a sweep. The addresses of its state follow, and the last is that of its rows' stamps."""

    weights: int
    step: int  # these two as in a TableRecord
    torch_step: int
    rows: int
    first_hyper: int
    first_block: int  # numbers the blocks of rows of all tables in one sequence
    id_index: int  # the address of its index, if it has keys


class BlockRecord(NamedTuple):
    """With variable batch sizes: the bags of one feature and rank."""

    t: int
    feature_start: int  # the first bag of feature t
    start: int  # the block's first bag
    bags: int
    output_start: int  # where that bag lies in the output, or in its gradient
    output_stride: int


class PieceRecord(NamedTuple):
    """Ids that make one batch with others. Their tensors are read where they lie."""

    ids: int  # an address
    id_bytes: int
    id_stride: int  # in bytes
    id_count: int
    offsets: int  # an address; 0 if every bag has `length` ids
    offset_bytes: int
    offset_stride: int
    entries: int  # of those offsets: `bags`, or one more
    bags: int
    length: int


class BoundsErrors(NamedTuple):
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
    first_id: int  # the position of that feature's first


class LogHeader(NamedTuple):
    """Starts the pinned memory in which a GPU leaves a `BoundsErrors` for the host."""

    table: int  # the address of the first table of the lookup that found them; 0 while the log is empty
    warned: int  # whether bad ids have had their one warning


class IndexHeader(NamedTuple):
    """Starts the int64 tensor that takes a keyed table's ids to its rows. `launch.id_map.Layout` says what follows."""

    seed: int
    epoch: int  # negative while a C++ kernel writes, so that another thread's waits or starts again
    slots: int  # in use, of those that there is room for
    live: int  # rows that have an id
    top: int  # no row from here on has had one
    next_free: int  # the part of the list of free rows that is left
    end_free: int
    removed_rows: int  # that have lost their id, and wait for a step to clear them
    clock: int  # steps so far
    admitted: int
    evicted: int
    refused: int
    step_admitted: int  # since the last step
    step_refused: int
    batches: int  # since the last step, whose fingerprints have been noted
    filled: int  # cells of the sketch that are not 0
    digest: int  # of which id was given which row, for replicas to compare
    warned: int  # whether being full has had its one warning
    has_seen: int  # whether a lookup has noted its ids since the last step. One in eval mode does not.


HEADER_WORDS, FINGERPRINTS = 32, 96
FREE, REMOVED = 0, -1  # what a row has in place of its number of uses


class MappedRecord(NamedTuple):
    """A feature whose ids are mapped to rows."""

    weights: int
    index_address: int  # 0 if its table has no keys
    rows: int
    cells: int  # of the sketch that counts ids which have no row
    dim: int
    dtype: int  # position in FLOAT_DTYPES
    admit: int
    by_uses: int  # whether it evicts the least frequently used
    init: int  # the bits of a float32
    salt: int  # of the table's name
    first_bag: int  # with variable batch sizes
    end_bag: int
    is_first: int  # of its table's features
    next_feature: int  # of those, or -1


class UpkeepRecord(NamedTuple):
    """A keyed table after a step. A `ClearedRecord` follows for its weight, and for each state of its optimizer."""

    index_address: int
    rows: int
    cells: int
    evicts: int
    by_uses: int
    ttl: int  # 0 if there is none
    tensors: int


class ClearedRecord(NamedTuple):
    address: int
    halves: int  # 16-bit words in a row
    fill: int  # the 32 bits that a row with no id repeats
