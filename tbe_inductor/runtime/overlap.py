"""Starts an update's sort at the lookup, on a side stream, so that it overlaps the dense layers. For Triton only.

A forward does not know whether it trains, so this is a forecast: that a lookup is followed by an update like the last
one. The result is used only if it is, so a miss costs only time.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..meta import Batch
from ..spec import Spec
from ..templates import Faults, Inputs, Variant
from .loader import Kernel
from .plan import Plan, function_for

_LONGEST_REST = 1024  # updates


class _Ahead(NamedTuple):
    batch: Batch  # held, so that no other tensor can take an address in `identity`
    identity: object
    groups: list[Tensor]
    record: Tensor  # of the faults that grouping found
    done: torch.cuda.Event | None


class Forecast:
    """What a plan for one lookup expects. It holds one batch at most, until its next lookup or update."""

    def __init__(self, plan: Plan, tables: Tensor, addresses: Mapping[int, int]) -> None:
        """`addresses` has those of the lookup's tables that the plan trains. The first tells equal modules apart."""
        self.plan, self.tables, self.mark = weakref.ref(plan), tables, min(addresses.items())
        self.expected: tuple[Variant, Callable[..., None], int] | None = None  # with the gradient's stride
        self.ahead: _Ahead | None = None
        self.rest = self.last_rest = 0
        self.key = _key(plan.specs[0], plan.device)

    def claim(
        self, kernel: Kernel | None, variant: Variant, batch: Batch, grad: Tensor
    ) -> tuple[Kernel, Tensor | None]:
        """The update's kernel; and, if that skips the sort, the record of faults to launch it with."""
        function = function_for(kernel, variant)
        with _lock:
            actual = variant, function, grad.stride(0)
            if self.ahead and (actual, _identity(batch)) != (self.expected, self.ahead.identity):
                self._miss()
            ahead, self.ahead = self.ahead, None
            self.expected = None if self.rest else actual
            self.rest = max(self.rest - 1, 0)
            _forecasts.setdefault(self.key, weakref.WeakSet()).add(self)
        if ahead is None:
            return Kernel("triton", variant.key, function), None
        self.last_rest = 0
        if ahead.done:
            stream = torch.cuda.current_stream(grad.device)
            stream.wait_event(ahead.done)
            for tensor in (*ahead.groups, ahead.record):
                tensor.record_stream(stream)
        return Kernel("triton", variant.key, functools.partial(function, groups=ahead.groups)), ahead.record

    def start(self, batch: Batch) -> None:
        if self.ahead:  # no update followed the last lookup
            self._miss()
        if not self.expected or not (plan := self.plan()):
            return
        variant, function, stride = self.expected
        if variant.inputs != Inputs.of("triton", batch, variant.inputs.dense_dtype):
            return
        groups: list[Tensor] = []
        group_by_row: Any = vars(function)["group_by_row"]
        kernel = Kernel("triton", variant.key, lambda *values: groups.extend(group_by_row(*values)))
        held = Batch._make(x.detach() if isinstance(x, Tensor) else x for x in batch)  # without the weights' graph
        # A compiled graph may reuse the memory of its ids as soon as the lookup is queued.
        copy = Batch._make(x.clone() if isinstance(x, Tensor) else x for x in held)
        with _beside(plan.device, [*_tensors(copy), plan.features, self.tables]) as done:
            record = self.tables.new_zeros(len(Faults._fields))
            grad = record.new_empty_strided((0, 0), (stride, 1))  # only its stride is read
            plan.bind(kernel, variant, (copy,), copy, grad, grad=None, tables=self.tables, hypers=None, faults=record)()
        self.ahead = _Ahead(held, _identity(batch), groups, record, done)

    def _miss(self) -> None:
        """Each miss in a row doubles the rest, so a loop that always misses soon stops paying for it."""
        self.ahead = self.expected = None
        self.rest = self.last_rest = min(2 * self.last_rest + 1, _LONGEST_REST)


_forecasts: dict[object, weakref.WeakSet[Forecast]] = {}
_lock = threading.RLock()


def after_lookup(spec: Spec, weights: Sequence[Tensor], batch: Batch) -> None:
    """Starts the sort of each update that is expected to follow. A recomputed forward is not a new lookup."""
    if not _forecasts or _compat.backward_task() is not None or is_capturing(batch.indices):
        return
    if torch.is_inference_mode_enabled() or any(map(Tensor.is_inference, _tensors(batch))):  # they have no version
        return
    with _lock:
        for forecast in list(_forecasts.get(_key(spec, batch.indices.device), ())):
            position, address = forecast.mark
            if weights[position].data_ptr() == address:
                forecast.start(batch)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _key(spec: Spec, device: torch.device) -> object:
    return spec.tables, spec.features, device  # not the spec, which a lookup's epilogue changes


def _tensors(batch: Batch) -> list[Tensor]:
    return [tensor for tensor in batch[:3] if tensor is not None]


def _identity(batch: Batch) -> object:
    tensors = [(t.data_ptr(), t.shape, t.stride(), _compat.version(t)) for t in _tensors(batch)]
    return tensors, list(batch.batch_sizes or ())


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _beside(device: torch.device, inputs: list[Tensor]) -> Iterator[torch.cuda.Event | None]:
    """Queues its body on the side stream, after the current stream's work so far. The event marks the body's end."""
    if device.type != "cuda":
        yield None
        return
    side, done = _side_stream(device), torch.cuda.Event()
    side.wait_stream(torch.cuda.current_stream(device))
    for tensor in inputs:
        tensor.record_stream(side)
    with torch.cuda.stream(side):
        yield done
    done.record(side)
