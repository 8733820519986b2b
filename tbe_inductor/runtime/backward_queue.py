"""One update per row per `backward()`.

A lookup's backward cannot know whether another lookup of the same table is still to come, so it only submits its
ids and gradient. At the end of the pass each optimizer gets all of its share, and launches once. Everything else in
the pass therefore sees the rows as they were, and a pass that raises changes no table.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._compat import engine, versions
from ..errors import UsageError
from ..launch import PendingGradient
from .commit import Commit, without_grad
from .lookups import vectors_of


class Receiver(Protocol):
    """An optimizer's tables."""

    @property
    def optimizer(self) -> Any: ...

    def route(self, gradient: PendingGradient) -> Iterable[tuple["Receiver", PendingGradient]]:
        """Who is to get which part. Another optimizer may have taken over since the forward."""

    def receive(self, gradients: Sequence[PendingGradient], commit: Commit) -> None:
        """Does all that can fail, and leaves it to `commit` to apply the gradients."""

    def drop_gradients(self) -> None: ...


class _Submitted(NamedTuple):
    receiver: Receiver
    gradient: PendingGradient
    versions: list[int]
    stream: torch.cuda.Stream | None  # the forward's; the callback runs on that of backward()'s caller
    optimizer: object  # which the program may have let go of


class _Pass:
    """Only the autograd engine holds this, as a callback, so a backward that raises takes its work with it."""

    def __init__(self, task: object) -> None:
        self.task, self.is_query = task, False
        self.work: dict[Callable[[list[Any]], None], list[Any]] = {}

    @torch.compiler.disable  # backward() may have been called from a compiled function
    def finish(self) -> None:
        _passes.pop(self.task, None)
        work, self.work = self.work, {}
        if self.is_query and torch.is_grad_enabled():  # which is `create_graph`, here even for a compiled backward
            work.pop(_finish, None)
        for finish, items in work.items():
            finish(items)

    def abandon(self) -> None:
        _passes.pop(self.task, None)
        for item in self.work.get(_finish, ()):
            if not isinstance(item, _Submitted):
                item.drop_gradients()


_numbers = itertools.count(1)
_receivers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_passes: dict[object, weakref.ref[_Pass]] = {}  # not a WeakValueDictionary, whose Python would run at every step


def new_handle(receiver: object) -> Tensor:
    """A tensor by which a graph names `receiver`.

    It is an input and not a constant, so one graph serves every instance. It is read by value, as Inductor may copy
    it, and is 1-D, as Inductor moves a 0-d input of a CUDA graph to the GPU.
    """
    number = next(_numbers)
    _receivers[number] = receiver
    return torch.inference_mode(False)(torch.tensor)([number], device="cpu")


def named_by(handle: Tensor) -> Any:
    return _receivers[int(handle)]


def defer(finish: Callable[[list[Any]], None], items: Iterable[Any]) -> None:
    """Calls `finish` once, with all its items, when this backward pass has succeeded. Outside one, that is now."""
    if current := _current_pass():
        current.work.setdefault(finish, []).extend(items)
    else:
        finish(list(items))


def note_query() -> None:
    """The running pass is `torch.autograd.grad`. If it creates a graph, that needs the rows as they are."""
    if current := _current_pass():
        current.is_query = True


def queue_ahead_of(parameter: Tensor) -> None:
    """Puts a pass's updates before any callback that `parameter`'s gradient leads to, as DDP's wait for its peers."""

    def open_pass(_: Tensor) -> None:
        _current_pass()

    parameter.register_hook(torch.compiler.disable(open_pass))


def _current_pass() -> _Pass | None:
    task = engine.current_pass()
    if task is None:
        return None
    if (known := _passes.get(task)) and (current := known()):
        return current
    new = _Pass(task)
    engine.at_end_of_pass(new.finish, new.abandon)
    # A pass has a thread for each device, and another may have come first.
    return _passes.setdefault(task, weakref.ref(new, functools.partial(_passes.pop, task)))()


def submit(receiver: Receiver, gradients: Sequence[PendingGradient]) -> None:
    """With no `gradients`, it only has the receiver look at its tables' `.grad`s."""
    if not gradients:
        defer(_finish, [receiver])
    routed = [part for gradient in gradients for part in receiver.route(gradient)]
    defer(_finish, [_noted(*part) for part in routed])


def _noted(receiver: Receiver, gradient: PendingGradient) -> _Submitted:
    stream = torch.cuda.current_stream(gradient.grad.device) if gradient.grad.is_cuda else None
    return _Submitted(receiver, gradient, versions(_tensors(gradient)), stream, receiver.optimizer)


def _tensors(gradient: PendingGradient) -> tuple[Tensor, ...]:
    return gradient.grad, *vectors_of(gradient.batch)


def _finish(given: list[Any]) -> None:
    items = [item for item in given if isinstance(item, _Submitted)]
    by_receiver: dict[Receiver, list[PendingGradient]] = {r: [] for r in given if not isinstance(r, _Submitted)}
    for receiver, gradient, noted, stream, _ in items:
        if stream is not None and stream != (current := torch.cuda.current_stream(stream.device)):
            current.wait_stream(stream)
            for tensor in _tensors(gradient):
                tensor.record_stream(current)
        if versions(_tensors(gradient)) != noted:
            raise UsageError(
                "A lookup's ids or output gradient were changed in place during backward(), before the update read "
                "them. No table was changed. Make the hook that does this work on a copy."
            )
        by_receiver.setdefault(receiver, []).append(gradient)
    if engine.is_nested():
        # Reentrant checkpointing runs a pass within a pass, which may go on to add to what these gradients share.
        copies = [_noted(item.receiver, item.gradient._replace(grad=item.gradient.grad.clone())) for item in items]
        engine.in_outer_pass(functools.partial(defer, _finish, [*by_receiver, *copies]))
    else:
        without_grad(_update, by_receiver)


def _update(by_receiver: dict[Receiver, list[PendingGradient]]) -> None:
    commit = Commit()
    for receiver, gradients in by_receiver.items():
        receiver.receive(gradients, commit)
    commit.apply()
