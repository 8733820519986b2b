"""Launches the kernels that read tables. With no `kernel` given, the variant that is called for is compiled."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _compat
from ..errors import ShapeError, UsageError
from ..memory import gather_pages, pin, prepare_output
from ..meta import Batch, check_batch, check_sizes, check_tables, device_of, output_shape
from ..spec import Spec
from ..templates import Kind, Variant
from . import cache, faults, overlap, passes, repeats
from .loader import Kernel, backend_for, inputs_of
from .plan import Location, Plan, function_for, with_adjacent_columns

_Caches = Sequence[cache.RowCache]
_backend_setting = _compat.environment_reader("TBE_BACKEND")
_clock = itertools.count(1)  # by which a cache tells how long ago a row was used


def lookup(
    kernel: Kernel | None,
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    output: Tensor | None = None,
    row_maps: Sequence[Tensor] = (),
) -> Tensor:
    if (task := _compat.backward_task()) is not None:
        passes.note_recomputation(spec, task)
    if kernel is not None and _compat.in_dual_level():
        raise UsageError(
            "A compiled graph would drop the tangents of its inputs. Use forward-mode AD on the uncompiled module, "
            "or compile a function that has the torch.func.jvp call inside it."
        )
    tensors, plain = [*weights, *row_maps], (batch[2] is None, batch[3] is None)
    key = (spec, kernel, _backend_setting(), plain, len(weights), len(tensors), *map(Tensor.data_ptr, weights[:1]))
    if (repeat := repeats.known.get(key)) and (result := repeat(batch, tensors, output)) is not None:
        return result

    guard, plan, variant, caches = _prepare("lookup", kernel, spec, batch, weights, row_maps)
    if variant.inputs.backend == "cpp" and not variant.inputs.ragged and not caches:
        repeats.Repeat(plan, function_for(kernel, variant), guard, tensors).remember(key)
    if output is None:
        output = torch.empty(output_shape(spec, batch), dtype=spec.output_dtype, device=plan.device)
    prepare_output(output)
    _launch(kernel, plan, variant, caches, batch, weights[0], output)
    return output


def prefetch(
    kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor] = ()
) -> None:
    _, plan, variant, caches = _prepare("prefetch", kernel, spec, batch, weights, row_maps)
    if caches:
        _launch(kernel, plan, variant, caches, batch, weights[0], batch.indices)


def weight_grad(
    kernel: Kernel | None,
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    grad: Tensor,
    output: Tensor,
    row_maps: Sequence[Tensor] = (),
) -> None:
    _, plan, variant, caches = _prepare("weight_grad", kernel, spec, batch, weights, row_maps)
    grad, record = with_adjacent_columns(grad), faults.record_for(grad)
    cache.in_turn(caches, plan.bind(kernel, variant, (batch,), batch, grad, grad=grad, output=output, faults=record))
    faults.raise_after_backward(record, [spec])


def _launch(
    kernel: Kernel | None, plan: Plan, variant: Variant, caches: _Caches, batch: Batch, first: Tensor, output: Tensor
) -> None:
    """Launches a kernel that is the first to see its batch, and so is the one to report its faults."""
    log = faults.log_of(plan.specs[0], first, output) if faults.is_asynchronous(output) else None
    record = log.before_launch() if log else faults.record_for(output)
    launch = plan.bind(kernel, variant, (batch,), batch, output, output=output, faults=record, now=next(_clock))
    cache.in_turn(caches, launch)
    if log:
        log.after_launch()
    elif found := faults.take():
        faults.log_of(plan.specs[0], first, output).report(found)
    if variant.inputs.backend == "triton" and variant.op == "lookup":
        overlap.after_lookup(plan.specs[0], first, batch)


def _prepare(
    op: str, kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor]
) -> tuple[Callable[..., bool], Plan, Variant, _Caches]:
    """Checks a call. All but its sizes is checked once, and after that only compared with what passed, in C++."""
    vectors = batch[: 2 if batch.per_sample_weights is None else 3]
    tensors, device = [*weights, *row_maps], device_of(spec, batch, weights)
    backend = kernel.backend if kernel else backend_for(device)
    caches = _reach_host(spec, weights, device) if spec.hosted and len(weights) == len(spec.tables) else []
    addresses = (*map(Tensor.data_ptr, tensors), *map(operator.attrgetter("address"), caches))
    candidates = _candidates(op, spec, backend, len(vectors), batch.batch_sizes is None, *addresses)
    for guard, plan, variant in tuple(candidates):
        if guard(*vectors, *tensors):
            check_sizes(spec, batch)
            return guard, plan, variant, caches
    check_tables(spec, weights, row_maps, device)
    check_batch(spec, batch, device)
    plan = _plan(spec, weights, row_maps, caches, device)
    variant = plan.variant(op, inputs_of(kernel, batch, spec.output_dtype))
    guard = _compat.tensor_guard(tensors, any_size=vectors)
    candidates.appendleft((guard, plan, variant))
    return guard, plan, variant, caches


def _reach_host(spec: Spec, weights: Sequence[Tensor], device: torch.device) -> _Caches:
    """Pins the tables that are in host memory, and gives the caches of those that have one."""
    for i in spec.hosted:
        pin(weights[i], device)
    return [cache.of(spec.tables[i], weights[i], device) for i in spec.hosted if spec.tables[i].placement == "cached"]


def _plan(
    spec: Spec, weights: Sequence[Tensor], row_maps: Sequence[Tensor], caches: _Caches, device: torch.device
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


@functools.lru_cache(maxsize=1024)
def _candidates(*key: object) -> collections.deque[tuple[Callable[..., bool], Plan, Variant]]:
    """Several, as a guard tells dtypes and grad modes apart, and an address can be reused for another shape."""
    return collections.deque(maxlen=16)
