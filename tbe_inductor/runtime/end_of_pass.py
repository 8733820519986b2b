"""Work that waits for the end of a backward pass.

A gradient's hook cannot know what else the pass will bring. Whatever waits sees all of it, and runs once.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import engine

Work = Callable[[list[Any]], None]
Waiting = dict[tuple[Work, Work | None], dict[Any, None]]


class _Pass:
    """Only the autograd engine holds this, so it goes when a backward raises."""

    def __init__(self, task: object) -> None:
        self.task, self.waiting = task, Waiting()

    @torch.compiler.disable  # backward() may have been called from a compiled function
    def finish(self) -> None:
        if engine.is_nested():  # as under reentrant checkpointing
            engine.in_outer_pass(self._join_outer)
            return
        _passes.pop(self.task, None)
        for (work, _), items in self.waiting.items():
            work(list(items))

    def _join_outer(self) -> None:
        _passes.pop(self.task, None)
        for (work, undo), items in self.waiting.items():
            for item in items:
                defer(work, item, undo)


_passes: dict[object, weakref.ref[_Pass]] = {}  # not a WeakValueDictionary, whose Python would run at every step


def defer(work: Work, item: Any, undo: Work | None = None) -> None:
    """Calls `work` with all its items when the running pass has succeeded, or `undo` when it has not."""
    if current := _current_pass():
        current.waiting.setdefault((work, undo), {})[item] = None
    else:
        work([item])


def queue_ahead_of(parameter: Tensor) -> None:
    """Puts a pass's work before any callback that `parameter`'s gradient leads to, as DDP's wait for its peers."""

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
    abandon = functools.partial(_abandon, task, new.waiting)
    engine.at_end_of_pass(new.finish, abandon)
    # A pass has a thread for each device, and another may have come first.
    return _passes.setdefault(task, weakref.ref(new, abandon))()


def _abandon(task: object, waiting: Waiting, *_: object) -> None:
    _passes.pop(task, None)
    for (_work, undo), items in waiting.items():
        if undo:
            undo(list(items))
