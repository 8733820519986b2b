"""Checks the calls that read tables, and remembers those that passed.

A call that differs from an earlier one only in its batch's sizes and values is compared with it in C++. That matters
because a model empties the CPU's caches between two lookups, and Python then takes a microsecond for each object.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import ShapeError
from ..memory import gather_pages, pin
from ..meta import Batch, check_batch, check_sizes, check_tables, device_of
from ..spec import Spec
from ..templates import Kind
from . import cache
from .loader import Kernel, backend_setting, inputs_of
from .plan import Location, Plan, function_for

_MOST = 1024
_address = operator.attrgetter("address")

# Several for each key, as a guard tells dtypes and grad modes apart, and an address can be reused for another shape.
known: dict[Hashable, tuple["Checked", ...]] = {}


class Checked:
    """All that is the same for the calls that pass its two guards. It holds no tensor of a table."""

    def __init__(
        self,
        op: str,
        kernel: Kernel | None,
        spec: Spec,
        batch: Batch,
        weights: Sequence[Tensor],
        row_maps: Sequence[Tensor],
        caches: Sequence[cache.RowCache],
    ) -> None:
        device = device_of(spec, batch, weights)
        check_tables(spec, weights, row_maps, device)
        check_batch(spec, batch, device)
        inputs = inputs_of(kernel, batch, spec.output_dtype)
        self.spec, self.kernel, self.plan = spec, kernel, _plan(spec, weights, row_maps, caches, device)
        self.variant = self.plan.variant(op, inputs)
        self.fits_batch = _compat.tensor_guard(vectors_of(batch), any_size=True)
        self.fits_tables = _compat.tensor_guard([*weights, *row_maps])
        is_common = inputs.backend == "cpp" and not inputs.ragged and not caches and op == "lookup"
        self.cpp_function = function_for(kernel, self.variant) if is_common else None
        self.routes: dict[str, Any] = {}  # autograd's, by the tables' rules; the guard holds all else that decides them


def vectors_of(batch: Batch) -> Any:
    return batch[: 2 if batch.per_sample_weights is None else 3]


def check(
    op: str, kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor]
) -> tuple[Checked, Sequence[cache.RowCache]]:
    """Raises unless the call is sound, as far as that shows without reading a tensor. Also gives its tables' caches."""
    caches = _reach_host(spec, weights, batch.indices.device) if spec.hosted else ()
    vectors, tables = vectors_of(batch), tuple(weights) + tuple(row_maps)
    addresses = tuple(map(Tensor.data_ptr, tables)), tuple(map(_address, caches))
    key = op, kernel, spec, backend_setting(), len(vectors), batch.batch_sizes is None, len(weights), addresses
    for checked in known.get(key, ()):
        if checked.fits_batch(*vectors) and checked.fits_tables(*tables):
            check_sizes(spec, batch)
            return checked, caches
    checked = Checked(op, kernel, spec, batch, weights, row_maps, caches)
    if len(known) >= _MOST:
        known.clear()
    known[key] = (checked, *known.get(key, ())[:15])
    return checked, caches


def _reach_host(spec: Spec, weights: Sequence[Tensor], device: torch.device) -> Sequence[cache.RowCache]:
    """Pins the tables that are in host memory, and gives the caches of those that have one."""
    if len(weights) != len(spec.tables):
        return ()  # for `check_tables` to refuse
    for i in spec.hosted:
        pin(weights[i], device)
    return [cache.of(spec.tables[i], weights[i], device) for i in spec.hosted if spec.tables[i].placement == "cached"]


def _plan(
    spec: Spec,
    weights: Sequence[Tensor],
    row_maps: Sequence[Tensor],
    caches: Sequence[cache.RowCache],
    device: torch.device,
) -> Plan:
    kinds, locations, maps, remaining = [], [], iter(row_maps), iter(caches)
    numbers = {own: number for number, own in enumerate(caches)}  # tied tables have one cache
    for table, weight in zip(spec.tables, weights, strict=True):
        if table.format and weight.data_ptr() % 4:
            raise ShapeError(f"Table {table.name!r} must start at a multiple of 4 bytes. Call .clone() on it.")
        if isinstance(weight, torch.nn.Parameter) or table.format:  # others may be computed anew for each call
            gather_pages(weight)
        location = Location.of(weight, next(maps) if table.pruning else None)
        if table.placement == "cached":
            location = location._replace(cache=(own := next(remaining)).address, cache_number=numbers[own])
        kinds.append(Kind.reading(table, weight.dtype))
        locations.append(location)
    return Plan([spec], [range(len(weights))], weights, kinds, locations=locations, device=device)
