"""The launches that read tables: the lookup, the prefetch, and the gradient of the per-sample weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ..meta import Batch
from ..spec import Spec
from ..templates import SEGMENT, WAYS, Inputs, RowType, Variant
from .batches import batch_arguments, column_alignment
from .features import Location, feature_records
from .launcher import Address, Buffer, Launcher, Length, Size, floor_div, known_divisor

aten = torch.ops.aten


def reading_variant(op: str, spec: Spec, dtypes: Iterable[torch.dtype], inputs: Inputs) -> Variant:
    return Variant.of(op, [spec], map(RowType.reading, spec.tables, dtypes), inputs)


class LookupPlan:
    """What the calls of one op on some tables share. It holds their addresses, and none of their tensors.

    `caches` has the `CacheRecord` of each cached table, by the table's position. Tied tables have the same one.
    """

    def __init__(
        self,
        launcher: Launcher,
        variant: Variant,
        spec: Spec,
        weights: Sequence[Buffer],
        row_maps: Sequence[Buffer],
        caches: Mapping[int, Buffer],
    ) -> None:
        self.launcher, self.variant, self.spec, self.T = launcher, variant, spec, len(spec.features)
        locations, maps, numbers = [], iter(row_maps), {id(cache): i for i, cache in caches.items()}
        for i, (table, weight) in enumerate(zip(spec.tables, weights, strict=True)):
            row_type = variant.row_types.index(RowType.reading(table, weight.dtype))
            location = Location(row_type, Address(weight), Length(weight) if table.pruning else table.rows)
            if table.pruning:
                row_map = next(maps)
                slots = Length(row_map) if table.pruning == "hash" else 0
                location = location._replace(row_map=Address(row_map), map_slots=slots)
            if i in caches:
                location = location._replace(cache=Address(caches[i]), cache_number=numbers[id(caches[i])])
            locations.append(location)
        row_bytes = [launcher.constant(weight.shape[1]) * weight.dtype.itemsize for weight in weights]
        self.table_alignment = launcher.alignment(weights)
        self.row_alignment = math.gcd(self.table_alignment, *row_bytes)
        self.column_alignment = column_alignment([spec])
        self.features = launcher.records(feature_records(spec, locations), lasting=True)

    def look_up(self, batch: Batch, shape: Sequence[Size], errors: Buffer, **operands: Any) -> Buffer:
        arguments = self._arguments(batch, errors, shape[1] if len(shape) == 2 else 0)
        if self.variant.admits and self.launcher.backend == "triton":
            self._admit({**arguments, "errors": self.launcher.errors()})  # the lookup records them
        if self.variant.splits_bags:
            arguments.update(self._sum_segments(arguments))
        return self.launcher.run(self.variant, arguments | operands, [errors], programs=self._grid(batch), output=shape)

    def prefetch(self, batch: Batch, errors: Buffer) -> None:
        arguments = self._arguments(batch, errors, 0)
        if self.launcher.backend == "triton":
            self._admit(arguments)
        else:
            self.launcher.run(self.variant, arguments, [errors])

    def weight_grad(self, batch: Batch, grad: Buffer, errors: Buffer) -> Buffer:
        launcher, (grad, stride) = self.launcher, self.launcher.by_rows(grad)
        if launcher.backend == "triton":  # bad offsets leave ids out, and their error is raised only later
            output = launcher.full(batch.indices.shape, 0, torch.float32)
        else:
            output = launcher.empty(batch.indices.shape, torch.float32)
        arguments = {**self._arguments(batch, errors, stride), "grad": grad, "output": output}
        launcher.run(self.variant, arguments, [output, errors], programs=self._grid(batch))
        return output

    def _arguments(self, batch: Batch, errors: Buffer, stride: Size) -> dict[str, Any]:
        return {
            "features": self.features,
            **batch_arguments(self.launcher, batch, [(self.spec, batch)], self.T),
            "errors": errors,
            "stride": stride,
            "TABLE_BYTES": self.table_alignment,
            "OUTPUT_ELEMENTS": known_divisor(self.column_alignment, stride),
        }

    def _grid(self, batch: Batch) -> Size:
        """It reaches one past the last bag, so that every offset is checked."""
        return floor_div(batch.offsets.shape[0] - 1, self.variant.bags_per_program) + 1

    def _sum_segments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A small batch has no bag that is worth another launch."""
        launcher, N, widest = self.launcher, arguments["N"], self.variant.row_types[-1].dim
        segments = floor_div(N, SEGMENT) if launcher.estimate(N) >= 4 * SEGMENT else 0
        ahead = {"partials": launcher.empty([segments + 1, widest], torch.float32), "segments": segments}
        if segments != 0:
            written = [ahead["partials"], arguments["errors"]]
            launcher.run(self.variant, arguments | ahead, written, kernel="sum_segments", programs=segments + 1)
        return ahead

    def _admit(self, arguments: dict[str, Any]) -> None:
        """Brings the batch's rows into their caches, unless it is one that raises."""
        launcher, variant, N = self.launcher, self.variant, arguments["N"]
        keys, uses = launcher.full([N], -1, torch.int64), launcher.empty([N], torch.int64)
        arguments = {**arguments, "keys": keys, "uses": uses, "WORD_BYTES": min(self.row_alignment, 8)}
        programs = floor_div(arguments["bags"], variant.bags_per_program) + 1
        launcher.run(variant, arguments, [keys, uses, arguments["errors"]], kernel="list_uses", programs=programs)
        keys, order = launcher.call(aten.sort.stable, keys, stable=True)
        ends = launcher.call(aten.searchsorted.Tensor, keys, keys, right=True)  # to step over a hot row at once
        arguments.update(keys=keys, order=order, ends=ends)
        # Naming the records as written puts the lookup, which reads them, after this.
        launcher.run(variant, arguments, [self.features], kernel="admit", programs=floor_div(N, WAYS) + 1)
