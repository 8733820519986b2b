"""What a kernel's text is specialised for."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..meta import Batch
from ..rules import Rule
from ..spec import Spec, TableSpec, dtype_name

SCAN = 128  # ids that a Triton program takes at a time when it reads no rows
CHUNK = 64  # sorted ids whose gradients one program sums ahead, if they are all one row's
SEGMENT = 512  # ids whose rows one program sums ahead, if they are all in one bag
IN_FLIGHT = 4096  # bytes of rows that a program loads before it uses any
SWEPT = 1 << 16  # elements in a block of a C++ sweep, which with their state fit the second-level cache
PERIOD = 2**23  # a row's stamp is a count of steps modulo this, which float32 holds exactly
ARGUMENTS = 32  # addresses, and as many sizes, that one call of the C++ `describe` takes

# A kernel's signature: a tensor's dtype by its name, or None for an integer.
Parameters = dict[str, torch.dtype | None]


class RowType(NamedTuple):
    """Tables of one type share one body of code."""

    dim: int
    dtype: torch.dtype
    rule: Rule | None = None
    format: str = ""  # of uint8 rows that have to be decoded

    @staticmethod
    def reading(table: TableSpec, dtype: torch.dtype) -> "RowType":
        """The type that reads `table` from a tensor of `dtype`. fp32 and fp16 rows are those of a float table."""
        plain = {"": dtype, "fp32": torch.float32, "fp16": torch.float16}.get(table.format)
        return RowType(table.dim, plain) if plain else RowType(table.dim, torch.uint8, format=table.format)

    @property
    def columns(self) -> int:
        """Of a Triton tile that holds whole rows."""
        return 1 << (self.dim - 1).bit_length()

    @property
    def tile_columns(self) -> int:
        """That a Triton lookup reads at a time. A byte holds up to four codes."""
        return min(max(self.columns, 4 if self.format else 1), 128)

    @property
    def runs_per_program(self) -> int:
        """The rows that one program of a Triton update takes at a time."""
        return min(max((256 if self.dim % 4 else 512) // self.columns, 1), 16)

    @property
    def window(self) -> int:
        """The sorted ids of one such program. It owns the rows whose first id is among them."""
        return min(4 * self.runs_per_program, 32)


def sort_row_types(row_types: Iterable[RowType]) -> tuple[RowType, ...]:
    """The distinct types, in the order in which a kernel numbers them: widest last."""
    return tuple(sorted(set(row_types), key=lambda t: (t.dim, t.format or dtype_name(t.dtype), t.rule and t.rule.key)))


class Operand(NamedTuple):
    """A tensor that an epilogue reads. Its strides from row to row and from feature to feature are arguments."""

    dtype: torch.dtype
    varies_by: str  # within one feature's row: "nothing", that row's "column", or the whole "output column"


class Epilogue(NamedTuple):
    """What is done to each element of the output."""

    steps: tuple[tuple[str, tuple[int, ...], str], ...]  # `rules.Node`s less their scope; the first is the element
    result: int  # a position in `steps`
    operands: tuple[Operand, ...]


class Inputs(NamedTuple):
    """The part of a variant that a call's arguments decide."""

    backend: str  # "cpp" or "triton"
    index_dtype: torch.dtype
    offset_dtype: torch.dtype
    output_dtype: torch.dtype  # of the lookup's output, or of its gradient
    weighted: bool
    variable_batch: bool  # features differ in their number of bags, so that tables locate each bag
    epilogue: Epilogue | None = None
    in_pieces: bool = False  # each feature's ids and offsets are read where they lie, through a `PieceRecord`

    @staticmethod
    def of(backend: str, batch: Batch, output_dtype: torch.dtype) -> "Inputs":
        indices, offsets, weights, batch_sizes = batch
        return Inputs(backend, indices.dtype, offsets.dtype, output_dtype, weights is not None, batch_sizes is not None)


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """The kernels of an op on tables."""

    op: str  # "lookup", "prefetch", "weight_grad" or "update"
    row_types: tuple[RowType, ...]
    inputs: Inputs
    pooled: bool
    mean: bool
    padding: bool
    masked: bool
    pruned: bool
    cached: bool
    bounds_check: str

    @staticmethod
    def of(op: str, specs: Sequence[Spec], row_types: Iterable[RowType], inputs: Inputs) -> "Variant":
        """The variant that serves the features of all `specs` in one launch. Equal variants are one object."""
        tables = [table for spec in specs for table in spec.tables]
        bounds_check = max((spec.bounds_check for spec in specs), key=("error", "warn", "ignore").index)
        # An option that costs a C++ update nothing is always on, which saves compiling it twice.
        is_free = op == "update" and inputs.backend == "cpp"
        return _interned(
            op,
            sort_row_types(row_types),
            inputs,
            any(spec.pooled for spec in specs) or inputs.variable_batch,
            any(table.pooling == "mean" for table in tables) or (is_free and inputs.variable_batch),
            any(table.padding_idx is not None for table in tables) or is_free,
            inputs.weighted and any(table.masked for table in tables),
            any(table.pruning for table in tables),
            any(table.placement == "cached" for table in tables),
            bounds_check,
        )

    @property
    def backend(self) -> str:
        return self.inputs.backend

    @property
    def rules(self) -> list[Rule]:
        return list(dict.fromkeys(row_type.rule for row_type in self.row_types if row_type.rule is not None))

    @property
    def scaled(self) -> bool:
        return self.mean or self.inputs.weighted

    @property
    def admits(self) -> bool:
        """Whether the kernel brings its batch's rows into their caches. Other kernels take a row where it is."""
        return self.cached and self.op in ("lookup", "prefetch")

    @property
    def splits_bags(self) -> bool:
        """Whether a kernel of its own sums the segments of long bags."""
        return self.op == "lookup" and self.pooled and self.backend == "triton"

    @property
    def streams(self) -> bool:
        """Whether a C++ lookup may write past the caches, which takes float32 rows that fill whole cache lines."""
        fills_lines = any(row_type.dim % 16 == 0 for row_type in self.row_types)
        is_matrix = self.pooled and not self.inputs.variable_batch
        return fills_lines and is_matrix and self.inputs.output_dtype == torch.float32

    @property
    def bags_per_program(self) -> int:
        return min(1024 // self.row_types[-1].tile_columns, 32)

    @property
    def state_slots(self) -> int:
        """How many addresses follow each TableRecord."""
        return max((len(rule.state) for rule in self.rules), default=0)

    @property
    def shared_slots(self) -> int:
        """How many values a Triton update computes once for each table."""
        return 1 + max(len(rule.per_table) for rule in self.rules)

    @property
    def operand_names(self) -> list[str]:
        return [f"operand{i}" for i, _ in enumerate(self.inputs.epilogue.operands if self.inputs.epilogue else ())]

    @functools.cached_property
    def parameters(self) -> Parameters:
        """Of the C++ kernel, and of the Triton `lookup` and `weight_grad`."""
        inputs = self.inputs
        # A thread walks one feature's bags, and needs to know where they start; a GPU lane starts from a bag.
        finder = {"bag_starts": torch.int64} if inputs.backend == "cpp" else {"b_t_map": torch.int32}
        ahead: Parameters = {"partials": torch.float32, "segments": None} if self.splits_bags else {}
        by_op: dict[str, Parameters] = {
            "lookup": {"output": inputs.output_dtype, **ahead},
            "prefetch": {},
            "weight_grad": {"grad": inputs.output_dtype, "output": torch.float32},
            "update": {"grad": inputs.output_dtype, "tables": torch.int64, "hypers": torch.float64},
        }
        joined = {"indices": inputs.index_dtype, "offsets": inputs.offset_dtype}
        parameters: Parameters = {
            "features": torch.int64,
            **({"pieces": torch.int64} if inputs.in_pieces else joined),
            **({"per_sample_weights": torch.float32} if inputs.weighted else {}),
            **({**finder, "row_offsets": torch.int64} if inputs.variable_batch else {}),
            **by_op[self.op],
            "errors": torch.int64,
            **dict.fromkeys(("T", "bags", "N", "stride")),
        }
        for name, operand in zip(self.operand_names, inputs.epilogue.operands if inputs.epilogue else (), strict=True):
            parameters.update({name: operand.dtype, f"{name}_row_stride": None, f"{name}_feature_stride": None})
        return parameters


_interned = functools.cache(Variant)


class Pass(NamedTuple):
    """Applies a rule, with no gradient, to rows that have not had the last step. A negative stamp marks one asleep.

    | `visits`    | Which of those                                                       |
    |-------------|----------------------------------------------------------------------|
    | "all"       | All. The kernel stamps them.                                         |
    | "untouched" | All, and their stamps stay for a later pass                          |
    | "awake"     | Those that are awake                                                 |
    | "asleep"    | Those that are asleep                                                |
    | "renewed"   | The same, twice in each period of the stamps                         |
    | "watched"   | All that have a stamp, then and while the program watches the state  |
    """

    rule: Rule
    visits: str


class Sweep(NamedTuple):
    """Makes its passes over a block of float32 rows while that is in the cache. Their stamps are their last state."""

    backend: str
    dim: int
    passes: tuple[Pass, ...]
    op: str = "sweep"

    @property
    def rules(self) -> list[Rule]:
        return [own.rule for own in self.passes]

    @property
    def row_type(self) -> RowType:
        return RowType(self.dim, torch.float32)

    @property
    def rows_per_block(self) -> int:
        return min(max(SWEPT // self.row_type.columns, 64), 4096) if self.backend == "cpp" else 256

    @property
    def state_slots(self) -> int:
        return 1 + sum(not state.rowwise for state in self.rules[-1].state)

    @property
    def shared_starts(self) -> list[int]:
        """Where each pass's values start among those that Triton computes once for each table. Then comes a flag."""
        return [0, *itertools.accumulate(len(rule.per_table) for rule in self.rules)]

    @property
    def parameters(self) -> Parameters:
        """Of the C++ kernel."""
        return {"tables": torch.int64, "hypers": torch.float64, "count": None, "blocks": None}


class KeyKernel(NamedTuple):
    """A kernel on the indexes of keyed tables, or the one that hashes rows. Its records say all about the tables."""

    op: str  # "map_ids", "upkeep", "relink" or "hash_rows" (C++ only)
    backend: str
    index_dtype: torch.dtype = torch.int64
    offset_dtype: torch.dtype = torch.int64

    @property
    def parameters(self) -> Parameters:
        """Of the C++ kernel."""
        word = torch.int64
        if self.op == "upkeep":
            return {"tables": word, "count": None, "width": None}
        if self.op == "relink":
            return {"words": word, "changed": word, **dict.fromkeys(("count", "rows", "cells", "links"))}
        if self.op == "hash_rows":
            return {"data": torch.uint8, "hashes": word, "count": None, "row_bytes": None}
        batch = {"features": word, "indices": self.index_dtype, "offsets": self.offset_dtype}
        sizes = "T", "bags", "N", "scales", "is_variable", "strictness", "admits", "rank"
        return {**batch, "mapped": word, "errors": word, "full": word, **dict.fromkeys(sizes)}


class Helper(NamedTuple):
    """A small kernel that reads no table."""

    op: str  # "describe" (C++ only), "locate_bags", "pack" or "log_errors" (Triton only)
    backend: str
    index_dtype: torch.dtype = torch.int64

    @property
    def parameters(self) -> Parameters:
        """Of the C++ kernel."""
        record = torch.int64
        if self.op == "pack":
            return {"pieces": record, "indices": self.index_dtype, "offsets": record, "count": None}
        if self.op == "locate_bags":
            return {"blocks": record, "row_offsets": record, "count": None}
        addresses = {f"address{i}": torch.uint8 for i in range(ARGUMENTS)}
        sizes = dict.fromkeys(f"size{i}" for i in range(ARGUMENTS))
        return {"records": record, "fields": record, "start": None, "count": None, **addresses, **sizes}


Source = Variant | Sweep | KeyKernel | Helper
