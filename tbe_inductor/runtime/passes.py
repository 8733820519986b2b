"""Collects work over a whole backward pass, to be done when the pass has succeeded."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .. import _compat

_Finish = Callable[[list[Any]], None]


class _Pass:
    """Only the autograd engine holds this, as a callback, so a backward that raises takes its work with it."""

    def __init__(self, task: int) -> None:
        self.task, self.open = task, True
        self.work: dict[_Finish, list[Any]] = {}

    @torch.compiler.disable  # backward() may have been called from a compiled function
    def finish(self) -> None:
        self.open = False
        for finish, items in self.work.items():
            finish(items)


_passes: dict[int, weakref.ref[_Pass]] = {}  # not a WeakValueDictionary, whose Python would run at every step
_recomputed: weakref.WeakValueDictionary[Hashable, _Pass] = weakref.WeakValueDictionary()
_lock = threading.Lock()  # a pass has a thread for each device


def note_recomputation(lookup: Hashable, task: int) -> None:
    """Records that `lookup`'s forward is running inside a backward pass, as under checkpointing.

    Reentrant checkpointing then runs a pass within that one, whose work has to wait for the outer pass.
    """
    _recomputed[threading.get_ident(), lookup] = _pass_of(lookup, task)


def is_nested(lookup: Hashable, task: int) -> bool:
    return _pass_of(lookup, task).task != task


def defer(lookup: Hashable, task: int, finish: _Finish, item: Any) -> None:
    """Calls `finish` once, with all its items, at the end of the outermost pass that `lookup` takes part in."""
    _pass_of(lookup, task).work.setdefault(finish, []).append(item)


def _pass_of(lookup: Hashable, task: int) -> _Pass:
    outer = _recomputed.get((threading.get_ident(), lookup)) if _recomputed else None
    if outer is not None and outer.open:
        return outer
    with _lock:
        current = _passes[task]() if task in _passes else None
        if current is None:
            current = _Pass(task)
            _passes[task] = weakref.ref(current, functools.partial(_passes.pop, task))
            _compat.at_end_of_backward(current.finish)
    return current
