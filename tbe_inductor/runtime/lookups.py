"""Launches the kernels that read tables. With no `kernel` given, the variant that is called for is compiled."""

import collections
import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from .. import _compat
from ..errors import UsageError
from ..meta import Batch, check_sizes, check_tables
from ..spec import Spec
from ..templates import Kind
from . import faults, passes
from .loader import Kernel, inputs_of
from .plan import Plan, with_adjacent_columns


def lookup(kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], output: Tensor) -> None:
    if _compat.backward_task() is not None:
        passes.join()
    if kernel is not None:
        check_sizes(spec, batch)
        if _compat.in_dual_level():
            raise UsageError(
                "A compiled graph would drop the tangents of its inputs. Use forward-mode AD on the uncompiled "
                "module, or compile a function that has the torch.func.jvp call inside it."
            )
    plan, log = _plan(spec, weights), faults.log_of(spec, weights[0])
    variant = plan.variant("lookup", inputs_of(kernel, batch, spec.output_dtype))
    record = log.before_launch()
    plan.bind(kernel, variant, [batch], batch, output, output=output, faults=record)()
    log.after_launch(record)


def weight_grad(
    kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], grad: Tensor, output: Tensor
) -> None:
    plan, grad = _plan(spec, weights), with_adjacent_columns(grad)
    variant = plan.variant("weight_grad", inputs_of(kernel, batch, grad.dtype))
    record = faults.new_record(plan.device)
    plan.bind(kernel, variant, [batch], batch, grad, grad=grad, output=output, faults=record)()
    faults.raise_after_backward(record, [spec])


def _plan(spec: Spec, weights: Sequence[Tensor]) -> Plan:
    # An address can be reused by a tensor of another shape, hence the guard. It also tells grad modes apart.
    candidates = _candidates(spec, tuple(map(Tensor.data_ptr, weights)))
    for guard, plan in tuple(candidates):
        if guard(*weights):
            return plan
    check_tables(spec, weights)
    plan = Plan([spec], [range(len(weights))], weights, [Kind(w.shape[1], w.dtype) for w in weights])
    candidates.appendleft((_compat.tensor_guard(weights), plan))
    return plan


@functools.lru_cache(maxsize=1024)
def _candidates(spec: Spec, addresses: tuple[int, ...]) -> collections.deque[tuple[Callable[..., bool], Plan]]:
    return collections.deque(maxlen=8)
