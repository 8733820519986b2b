"""Launches the kernels that read tables. With no `kernel` given, the variant that is called for is compiled."""

import collections
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _compat
from ..errors import ShapeError, UsageError
from ..memory import prepare_output
from ..meta import Batch, check_batch, check_sizes, check_tables, output_shape
from ..spec import Spec
from ..templates import Kind, Variant
from . import faults, passes
from .loader import Kernel, backend_for, inputs_of
from .plan import Location, Plan, with_adjacent_columns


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
    plan, variant = _prepare("lookup", kernel, spec, batch, weights, row_maps)
    if output is None:
        output = torch.empty(output_shape(spec, batch), dtype=spec.output_dtype, device=plan.device)
    prepare_output(output)
    log = faults.log_of(spec, weights[0]) if faults.is_asynchronous(output) else None
    record = log.before_launch() if log else faults.record_for(output)
    plan.bind(kernel, variant, (batch,), batch, output, output=output, faults=record)()
    if log:
        log.after_launch()
    elif found := faults.take():
        faults.log_of(spec, weights[0]).report(found)
    return output


def weight_grad(
    kernel: Kernel | None,
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    grad: Tensor,
    output: Tensor,
    row_maps: Sequence[Tensor] = (),
) -> None:
    plan, variant = _prepare("weight_grad", kernel, spec, batch, weights, row_maps)
    grad, record = with_adjacent_columns(grad), faults.record_for(grad)
    plan.bind(kernel, variant, (batch,), batch, grad, grad=grad, output=output, faults=record)()
    faults.raise_after_backward(record, [spec])


def _prepare(
    op: str, kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor]
) -> tuple[Plan, Variant]:
    """Checks a call. All but its sizes is checked once, and after that only compared with what passed, in C++."""
    vectors = batch[: 2 if batch.per_sample_weights is None else 3]
    tensors = [*weights, *row_maps]
    backend = kernel.backend if kernel else backend_for(weights[0].device)
    candidates = _candidates(op, spec, backend, len(vectors), batch.batch_sizes is None, *map(Tensor.data_ptr, tensors))
    for guard, plan, variant in tuple(candidates):
        if guard(*vectors, *tensors):
            check_sizes(spec, batch)
            return plan, variant
    check_tables(spec, weights, row_maps)
    check_batch(spec, batch, weights[0].device)
    plan = _plan(spec, weights, row_maps)
    variant = plan.variant(op, inputs_of(kernel, batch, spec.output_dtype))
    candidates.appendleft((_compat.tensor_guard(tensors, any_size=vectors), plan, variant))
    return plan, variant


def _plan(spec: Spec, weights: Sequence[Tensor], row_maps: Sequence[Tensor]) -> Plan:
    kinds, locations, maps = [], [], iter(row_maps)
    for table, weight in zip(spec.tables, weights, strict=True):
        if table.format and weight.data_ptr() % 4:
            raise ShapeError(f"Table {table.name!r} must start at a multiple of 4 bytes. Call .clone() on it.")
        kinds.append(Kind.reading(table, weight.dtype))
        locations.append(Location.of(weight, next(maps) if table.pruning else None))
    return Plan([spec], [range(len(weights))], weights, kinds, locations=locations)


@functools.lru_cache(maxsize=1024)
def _candidates(*key: object) -> collections.deque[tuple[Callable[..., bool], Plan, Variant]]:
    """Several, as a guard tells dtypes and grad modes apart, and an address can be reused for another shape."""
    return collections.deque(maxlen=16)
