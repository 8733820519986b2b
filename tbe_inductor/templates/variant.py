"""What a kernel's text is specialised for."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..meta import Batch, info_B_num_bits
from ..rules import Rule
from ..spec import Epilogue, Spec, TableSpec, dtype_name


class Kind(NamedTuple):
    """Tables of one kind share one body of code."""

    dim: int
    dtype: torch.dtype
    rule: Rule | None = None
    format: str = ""  # of uint8 rows that have to be decoded

    @staticmethod
    def reading(table: TableSpec, dtype: torch.dtype) -> "Kind":
        """The kind that reads `table` from a tensor of `dtype`. fp32 and fp16 rows are those of a float table."""
        plain = {"": dtype, "fp32": torch.float32, "fp16": torch.float16}.get(table.format)
        return Kind(table.dim, plain) if plain else Kind(table.dim, torch.uint8, format=table.format)


def sort_kinds(kinds: Iterable[Kind]) -> tuple[Kind, ...]:
    """The distinct kinds, in the order in which a kernel numbers them: widest last."""
    return tuple(sorted(set(kinds), key=lambda k: (k.dim, k.format or dtype_name(k.dtype), k.rule and k.rule.key)))


class Inputs(NamedTuple):
    """The part of a variant that a call's arguments decide."""

    backend: str  # "cpp" or "triton"
    index_dtype: torch.dtype
    offset_dtype: torch.dtype
    dense_dtype: torch.dtype  # of the lookup's output, or of its gradient
    weighted: bool
    ragged: bool  # features differ in their number of bags, so that tables locate each bag

    @staticmethod
    def of(backend: str, batch: Batch, dense_dtype: torch.dtype) -> "Inputs":
        indices, offsets, weights, batch_sizes = batch
        return Inputs(backend, indices.dtype, offsets.dtype, dense_dtype, weights is not None, batch_sizes is not None)


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    op: str  # "lookup", "prefetch", "weight_grad" or "update"
    kinds: tuple[Kind, ...]
    inputs: Inputs
    pooled: bool
    mean: bool
    padding: bool
    masked: bool
    pruned: bool
    cached: bool
    bounds_check: str
    info_B_num_bits: int
    epilogue: Epilogue

    @staticmethod
    def of(op: str, specs: Sequence[Spec], kinds: Iterable[Kind], inputs: Inputs) -> "Variant":
        """The variant that serves the features of all `specs` in one launch. Equal variants are one object."""
        tables = [table for spec in specs for table in spec.tables]
        return _interned(
            op,
            sort_kinds(kinds),
            inputs,
            any(spec.pooled for spec in specs) or inputs.ragged,
            any(table.pooling == "mean" for table in tables),
            any(table.padding_idx is not None for table in tables),
            inputs.weighted and any(table.masked for table in tables),
            any(table.pruning for table in tables),
            any(table.placement == "cached" for table in tables),
            max((spec.bounds_check for spec in specs), key=("error", "warn", "ignore").index),
            info_B_num_bits(sum(len(spec.features) for spec in specs)),
            specs[0].epilogue,
        )

    @functools.cached_property
    def key(self) -> str:
        """Names the variant across processes."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]

    @property
    def rules(self) -> list[Rule]:
        return list(dict.fromkeys(kind.rule for kind in self.kinds if kind.rule is not None))

    @property
    def admits(self) -> bool:
        """Whether the kernel brings its batch's rows into their caches. Other kernels take a row where it is."""
        return self.cached and self.op in ("lookup", "prefetch")

    @property
    def state_slots(self) -> int:
        """How many addresses follow each TableRecord."""
        return max((len(rule.state) for rule in self.rules), default=0)

    @property
    def hyper_slots(self) -> int:
        """How many hyperparameters are passed for each table."""
        return max([1, *(len(rule.hyperparameters) for rule in self.rules)])

    @functools.cached_property
    def parameters(self) -> dict[str, torch.dtype | None]:
        """The kernel's signature, in both back ends: a tensor's dtype by its name, or None for an integer."""
        inputs = self.inputs
        # A thread walks one feature's bags, and needs to know where they start; a GPU lane starts from a bag.
        finder = {"bag_starts": torch.int64} if inputs.backend == "cpp" else {"b_t_map": torch.int32}
        by_op = {
            "lookup": {"output": inputs.dense_dtype},
            "prefetch": {},
            "weight_grad": {"grad": inputs.dense_dtype, "output": torch.float32},
            "update": {"grad": inputs.dense_dtype, "tables": torch.int64, "hypers": torch.float64},
        }
        return {
            "features": torch.int64,
            "indices": inputs.index_dtype,
            "offsets": inputs.offset_dtype,
            **({"per_sample_weights": torch.float32} if inputs.weighted else {}),
            **({**finder, "row_offsets": torch.int64} if inputs.ragged else {}),
            **by_op[self.op],
            "faults": torch.int64,
            **dict.fromkeys(("T", "bags", "N", "stride")),
            **({"now": None} if self.admits else {}),
        }


_interned = functools.cache(Variant)
