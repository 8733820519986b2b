"""Eager calls that read tables. One that differs from an earlier one only in its batch is not checked again."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import ShapeError
from ..launch import LookupPlan, reading_variant
from ..memory import gather_pages
from ..meta import Batch, check_batch, check_sizes, check_tables, device_of, info_B_num_bits, output_shape
from ..spec import MAX_IDS, Spec
from ..templates import Helper, Inputs
from . import bounds, cache, loader
from .launcher import launcher_for
from .prepared import Prepared

_MOST_PLANS = 1024
_address = operator.attrgetter("address")
Caches = dict[int, cache.RowCache]

# Several for each key, as dtypes, grad modes and the tables after the first tell plans apart.
plan_cache: dict[Hashable, tuple["GuardedPlan", ...]] = {}


class GuardedPlan(LookupPlan):
    """The plan of all calls that fit it."""

    def __init__(
        self, op: str, spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor], caches: Caches
    ) -> None:
        device = device_of(spec, batch, weights)
        check_tables(spec, weights, row_maps, device)
        check_batch(spec, batch, device)
        for table, weight in zip(spec.tables, weights, strict=True):
            if table.format and weight.data_ptr() % 4:
                raise ShapeError(f"Table {table.name!r} must start at a multiple of 4 bytes. Call .clone() on it.")
            if isinstance(weight, torch.nn.Parameter) or table.format:  # others may be computed anew for each call
                gather_pages(weight)
        launcher = launcher_for(device)
        inputs = Inputs.of(launcher.backend, batch, spec.output_dtype)
        variant = reading_variant(op, spec, [weight.dtype for weight in weights], inputs)
        super().__init__(launcher, variant, spec, weights, row_maps, {i: own.record for i, own in caches.items()})
        self.fits_batch = _compat.tensor_guard(vectors_of(batch), any_size=True)
        self.prepared = Prepared(list(map(_address, caches.values())), [*weights, *row_maps])
        is_common = inputs.backend == "cpp" and not inputs.variable_batch and not caches and op == "lookup"
        self.cpp_function = loader.load(variant) if is_common else None
        self.routes: dict[str, Any] = {}  # autograd's, by the tables' owners; `prepared` holds all else
        self.most_bags, self.width = min(self.T << info_B_num_bits(self.T), MAX_IDS), output_shape(spec, batch)[-1]

    def has_valid_sizes(self, batch: Batch) -> bool:
        """A quick look that passes most valid batches, and no other."""
        indices, offsets, weights, batch_sizes = batch
        N, bags = indices.numel(), offsets.numel() - 1
        fits = batch_sizes is None and N <= MAX_IDS and 0 <= bags < self.most_bags and not bags % self.T
        return fits and (weights is None or weights.numel() == N)


def vectors_of(batch: Batch) -> Any:
    return batch[: 2 if batch.per_sample_weights is None else 3]


def plan_for(
    op: str, spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor]
) -> tuple[GuardedPlan, Caches]:
    """Raises unless the call is valid, as far as that shows without reading a tensor. Also gives its tables' caches."""
    caches = cache.reach_host(spec, weights, batch.indices.device) if spec.hosted else {}
    vectors, tables = vectors_of(batch), (*weights, *row_maps)
    key = op, spec, loader.backend_setting(), len(vectors), batch[3] is None, tables and tables[0].data_ptr()
    records = list(map(_address, caches.values()))
    for plan in plan_cache.get(key, ()):
        if plan.fits_batch(*vectors) and plan.prepared.fits(records, tables):
            if not plan.has_valid_sizes(batch):
                check_sizes(spec, *batch.sizes())
            return plan, caches
    plan = GuardedPlan(op, spec, batch, weights, row_maps, caches)
    if len(plan_cache) >= _MOST_PLANS:
        plan_cache.clear()
    plan_cache[key] = (plan, *plan_cache.get(key, ())[:15])
    return plan, caches


def lookup(spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor] = ()) -> Tensor:
    return run_lookup(*plan_for("lookup", spec, batch, weights, row_maps), batch, weights[0])


def run_lookup(plan: GuardedPlan, caches: Caches, batch: Batch, first_table: Tensor) -> Tensor:
    if plan.cpp_function is None:
        shape = output_shape(plan.spec, batch)
        return reporting(plan, caches, first_table, lambda errors: plan.look_up(batch, shape, errors))

    # The commonest call, spelt out: the general way above costs more than a small lookup.
    (indices, offsets, weights, _), spec, T, width, errors = batch, plan.spec, plan.T, plan.width, bounds.of_thread
    bags, N = offsets.numel() - 1, indices.numel()
    output = _compat.empty_on_cpu((bags // T if spec.pooled else N, width), (width, 1), spec.output_dtype)
    rest = (output, errors.record) if weights is None else (weights.contiguous(), output, errors.record)
    plan.cpp_function(plan.features, indices.contiguous(), offsets.contiguous(), *rest, T, bags, N, width)
    if errors.fields != bounds.NONE:
        bounds.report(plan.spec, errors.fields, first_table)
    return output


def prefetch(spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor] = ()) -> None:
    plan, caches = plan_for("prefetch", spec, batch, weights, row_maps)
    if caches:
        reporting(plan, caches, weights[0], lambda errors: plan.prefetch(batch, errors))


def weight_grad(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], grad: Tensor, row_maps: Sequence[Tensor]
) -> Tensor:
    plan, caches = plan_for("weight_grad", spec, batch, weights, row_maps)
    errors = plan.launcher.errors()
    output = cache.in_turn(caches.values(), lambda: plan.weight_grad(batch, grad, errors))
    if not bounds.is_asynchronous(grad.device) and any(found := errors.tolist()):
        bounds.report_backward([spec], found)
    return output


def reporting(plan: Any, caches: Caches, first_table: Tensor, launch: Callable[[Tensor], Any]) -> Any:
    """Launches a kernel that is the first to see its batch, and so is the one to report its errors.

    The plan has a `launcher`, a `spec`, and `features` whose first field is the address of the first table.
    """
    launcher = plan.launcher
    log = bounds.log_of(plan.spec, launcher.device) if bounds.is_asynchronous(launcher.device) else None
    if log and log.fields[0]:
        log.take()
    errors = launcher.errors()
    result = cache.in_turn(caches.values(), lambda: launch(errors))
    if log:
        arguments = {"errors": errors, "features": plan.features, "log_address": log.address}
        launcher.run(Helper("log_errors", "triton"), arguments, [])
    elif any(found := errors.tolist()):
        bounds.report(plan.spec, found, first_table)
    return result
