"""The short way for a CPU lookup that differs from an earlier one only in its batch's sizes and values.

Between two lookups a model empties the CPU's caches, and each Python function on the way then costs about 10 µs.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..memory import prepare_output
from ..meta import Batch, info_B_num_bits
from ..spec import MAX_IDS
from . import faults
from .plan import Plan

_MOST = 1024

known: dict[Hashable, "Repeat"] = {}


class Repeat:
    """Made from a call that has passed every check. `tensors` are its tables and row maps."""

    def __init__(
        self, plan: Plan, function: Callable[..., None], guard: Callable[..., bool], tensors: Sequence[Tensor]
    ):
        (self.spec,), self.features, self.T = plan.specs, plan.features, plan.T
        self.function, self.guard, self.addresses = function, guard, list(map(Tensor.data_ptr, tensors))
        self.width = self.spec.columns[-1] if self.spec.pooled else self.spec.widths[0]
        self.bags_limit = self.T << info_B_num_bits(self.T)

    def remember(self, key: Hashable) -> None:
        if len(known) >= _MOST:
            known.clear()
        known[key] = self

    def __call__(self, batch: Batch, tensors: Sequence[Tensor], output: Tensor | None) -> Tensor | None:
        """None, with nothing done, if the call is not like the first. The long way then says what is wrong."""
        vectors: Any = batch[: 2 if batch[2] is None else 3]
        if not self.guard(*vectors, *tensors) or list(map(Tensor.data_ptr, tensors)) != self.addresses:
            return None
        N, entries, *scales = map(Tensor.numel, vectors)
        spec, T, bags = self.spec, self.T, entries - 1
        if not 0 <= bags < self.bags_limit or bags % T or N > MAX_IDS or scales not in ([], [N]):
            return None
        stride = self.width if output is None else output.stride(0)
        if output is None:
            output = _compat.empty_on_cpu((bags // T if spec.pooled else N, stride), (stride, 1), spec.output_dtype)
        prepare_output(output)
        torch.get_num_threads()  # in a new thread, this is what applies torch's thread count to OpenMP
        record = faults.record_for(output)
        self.function(self.features, *map(Tensor.contiguous, vectors), output, record, T, bags, N, stride)
        if found := faults.take():
            faults.log_of(spec, tensors[0], output).report(found)
        return output
