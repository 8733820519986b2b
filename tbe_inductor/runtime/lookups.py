"""Launches the kernels that read tables. With no `kernel` given, the variant that is called for is compiled."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _compat
from ..errors import UsageError
from ..memory import prepare_output
from ..meta import Batch, output_shape
from ..spec import Spec
from . import cache, calls, faults, overlap, passes
from .loader import Kernel
from .plan import with_adjacent_columns

_Caches = Sequence[cache.RowCache]
_clock = itertools.count(1)  # by which a cache tells how long ago a row was used


def lookup(
    kernel: Kernel | None,
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    output: Tensor | None = None,
    row_maps: Sequence[Tensor] = (),
) -> Tensor:
    if kernel is not None and _compat.in_dual_level():
        raise UsageError(
            "A compiled graph would drop the tangents of its inputs. Use forward-mode AD on the uncompiled module, "
            "or compile a function that has the torch.func.jvp call inside it."
        )
    return launch_lookup(*calls.check("lookup", kernel, spec, batch, weights, row_maps), batch, weights, output)


def launch_lookup(
    checked: calls.Checked, caches: _Caches, batch: Batch, weights: Sequence[Tensor], output: Tensor | None = None
) -> Tensor:
    """The second half of `lookup`."""
    spec, plan, first = checked.spec, checked.plan, weights[0]
    if (task := _compat.backward_task()) is not None:
        passes.note_recomputation(spec, task)
    if checked.cpp_function is None:
        if output is None:
            output = torch.empty(output_shape(spec, batch), dtype=spec.output_dtype, device=plan.device)
        prepare_output(output)
        _launch(checked, caches, batch, first, output)
        if checked.variant.inputs.backend == "triton":
            overlap.after_lookup(spec, weights, batch)
        return output

    # The commonest call, spelt out: the general way above costs more than a small lookup.
    if output is None:
        rows, width = output_shape(spec, batch)
        output = _compat.empty_on_cpu((rows, width), (width, 1), spec.output_dtype)
    prepare_output(output)
    torch.get_num_threads()  # in a new thread, this is what applies torch's thread count to OpenMP
    vectors, record = map(Tensor.contiguous, calls.vectors_of(batch)), faults.record_for(output)
    bags, N = batch.offsets.numel() - 1, batch.indices.numel()
    checked.cpp_function(plan.features, *vectors, output, record, plan.T, bags, N, output.stride(0))
    if found := faults.take():
        faults.log_of(spec, first, output).report(found)
    return output


def prefetch(
    kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor] = ()
) -> None:
    checked, caches = calls.check("prefetch", kernel, spec, batch, weights, row_maps)
    if caches:
        _launch(checked, caches, batch, weights[0], batch.indices)


def weight_grad(
    kernel: Kernel | None,
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    grad: Tensor,
    output: Tensor,
    row_maps: Sequence[Tensor] = (),
) -> None:
    checked, caches = calls.check("weight_grad", kernel, spec, batch, weights, row_maps)
    grad, record = with_adjacent_columns(grad), faults.record_for(grad)
    launch = checked.plan.bind(kernel, checked.variant, (batch,), batch, grad, grad=grad, output=output, faults=record)
    cache.in_turn(caches, launch)
    faults.raise_after_backward(record, [spec])


def _launch(checked: calls.Checked, caches: _Caches, batch: Batch, first: Tensor, output: Tensor) -> None:
    """Launches a kernel that is the first to see its batch, and so is the one to report its faults."""
    log = faults.log_of(checked.spec, first, output) if faults.is_asynchronous(output) else None
    record = log.before_launch() if log else faults.record_for(output)
    launch = checked.plan.bind(
        checked.kernel, checked.variant, (batch,), batch, output, output=output, faults=record, now=next(_clock)
    )
    cache.in_turn(caches, launch)
    if log:
        log.after_launch()
    elif found := faults.take():
        faults.log_of(checked.spec, first, output).report(found)
