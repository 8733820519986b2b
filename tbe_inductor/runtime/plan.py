"""The records that tell a kernel where its tables are, and the call of a kernel with them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ShapeError
from ..meta import Batch
from ..spec import Spec
from ..templates import FeatureRecord, Inputs, Kind, Variant, sort_kinds
from .loader import Kernel, load
from .ragged import locate_bags, on_device


class Location(NamedTuple):
    """The part of a `FeatureRecord` that a table's tensors decide."""

    weights: int = 0
    stored_rows: int = 0
    row_map: int = 0
    map_slots: int = 0
    cache: int = 0
    cache_number: int = 0

    @staticmethod
    def of(weight: Tensor, row_map: Tensor | None = None) -> "Location":
        if row_map is None:
            return Location(weight.data_ptr(), len(weight))
        return Location(weight.data_ptr(), len(weight), row_map.data_ptr(), len(row_map) * (row_map.dim() == 2))


def feature_records(
    specs: Sequence[Spec], tables: Sequence[Sequence[int | None]], kinds: Sequence[int], locations: Sequence[Location]
) -> list[FeatureRecord]:
    """`tables[s][i]` is the i-th table of `specs[s]`, as a position in `kinds` and `locations`. Reads no tensor."""
    records = []
    for spec, positions in zip(specs, tables, strict=True):
        for feature, column in zip(spec.features, spec.columns, strict=False):
            table, position = spec.tables[feature.table], positions[feature.table]
            padding_idx = -1 if table.padding_idx is None else table.padding_idx
            record = FeatureRecord(
                rows=table.rows,
                kind=-1 if position is None else kinds[position],
                column=column,
                padding_idx=-1 if table.reads_padding else padding_idx,
                untrained_idx=padding_idx,
                mean=table.pooling == "mean",
                masked=table.masked,
                table=position or 0,
                id_stride=0 if spec.pooled else table.dim,
                **(Location() if position is None else locations[position])._asdict(),
            )
            records.append(record)
    return records


class Plan:
    """The features of `specs`, in order. `tables[s][i]` is the i-th table of `specs[s]`, as a position in `weights`.

    A plan holds addresses and no tensor of a table. Whoever keeps one checks that the tables have not moved.
    """

    def __init__(
        self,
        specs: Sequence[Spec],
        tables: Sequence[Sequence[int | None]],
        weights: Sequence[Tensor],
        kinds: Sequence[Kind],
        more_kinds: Iterable[Kind] = (),
        locations: Sequence[Location] = (),
        device: torch.device | None = None,
    ) -> None:
        self.specs = specs
        self.device = device or weights[0].device
        self.kinds = sort_kinds([*kinds, *more_kinds])
        self.table_alignment = alignment(weights)
        self.row_alignment = math.gcd(self.table_alignment, *(w.shape[1] * w.element_size() for w in weights))
        self._variants: dict[tuple[str, Inputs], Variant] = {}
        self._column_alignment = math.gcd(8, *(width for spec in specs for width in spec.widths))
        numbers = list(map(self.kinds.index, kinds))
        records = feature_records(specs, tables, numbers, locations or list(map(Location.of, weights)))
        self.features, self.T = on_device(records, torch.int64, self.device), len(records)

    def variant(self, op: str, inputs: Inputs) -> Variant:
        if (op, inputs) not in self._variants:
            self._variants[op, inputs] = Variant.of(op, self.specs, self.kinds, inputs)
        return self._variants[op, inputs]

    def dense_alignment(self, stride: int) -> int:
        """A number of elements that divides the offset of every row in the output, or in its gradient."""
        return math.gcd(self._column_alignment, stride)

    def bind(
        self,
        kernel: Kernel | None,
        variant: Variant,
        batches: Sequence[Batch],
        batch: Batch,
        dense: Tensor,
        **arguments: Any,
    ) -> Callable[[], None]:
        """The launch of `variant` on `batch`, which is all of `batches`, with `dense` as output or its gradient."""
        function = function_for(kernel, variant)
        indices, offsets, per_sample_weights, _ = batch
        arguments.update(
            features=self.features,
            indices=indices.contiguous(),
            offsets=offsets.contiguous(),
            T=self.T,
            bags=offsets.numel() - 1,
            N=indices.numel(),
            stride=0 if variant.inputs.ragged else dense.stride()[0],
        )
        if per_sample_weights is not None:
            arguments["per_sample_weights"] = per_sample_weights.contiguous()
        if variant.inputs.ragged:
            arguments.update(locate_bags(list(zip(self.specs, batches, strict=True))))
        values = map(arguments.__getitem__, variant.parameters)
        if variant.inputs.backend == "triton":
            return functools.partial(self._launch_triton, function, *values)
        torch.get_num_threads()  # in a new thread, this is what applies torch's thread count to OpenMP
        return functools.partial(function, *values)

    def _launch_triton(self, function: Callable[..., None], *values: Any) -> None:
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            function(*values, self)


def function_for(kernel: Kernel | None, variant: Variant) -> Callable[..., None]:
    return kernel.function if kernel and kernel.variant_key == variant.key else load(variant)


def alignment(tensors: Sequence[Tensor]) -> int:
    """A number of bytes, 16 at most, that divides every tensor's address."""
    addresses = list(map(Tensor.data_ptr, tensors))
    if 0 in addresses:
        raise ShapeError("A table or its state has no memory. Call to_empty() on a module from the meta device.")
    return math.gcd(16, *addresses)


def with_adjacent_columns(grad: Tensor) -> Tensor:
    """Kernels take any row stride, so neither a slice of a wider gradient nor an expanded one is copied whole."""
    strides = grad.stride()
    if len(strides) == 2 and strides[1] == 1:
        return grad
    if len(strides) == 2 and strides[0] == 0:
        return grad[:1].contiguous().expand_as(grad)
    return grad.contiguous()
