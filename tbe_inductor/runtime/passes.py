"""Collects work over a whole backward pass, to be done when the pass has succeeded."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from .. import _compat
from ..errors import UsageError

_Finish = Callable[[list[Any]], None]
_thread = threading.local()
_lock = threading.Lock()


class _Pass:
    """Only the autograd engine holds this, as a callback, so a backward that raises takes its work with it."""

    def __init__(self) -> None:
        self.work: dict[_Finish, list[Any]] = {}
        self.open = True

    def __call__(self) -> None:
        with _lock:
            self.open = False
        for finish, items in self.work.items():
            finish(items)


def join() -> _Pass:
    """The outermost backward pass that this thread has joined, which becomes the current one if there is none.

    Reentrant checkpointing runs a backward pass within another. It first recomputes the forward, in the outer
    pass; a lookup that joins then makes the inner pass's work wait for the outer one.
    """
    current = _thread.current() if hasattr(_thread, "current") else None
    if current is None or not current.open:
        current = _Pass()
        _thread.current = weakref.ref(current)
        _compat.at_end_of_backward(current)
    return current


def defer(finish: _Finish, item: Any) -> None:
    """Calls `finish` once, with all its items, at the end of this backward pass; at once if there is none."""
    if _compat.in_compiled_autograd():
        raise UsageError("Compiled autograd skips the callback that updates the tables. Turn it off for this model.")
    if _compat.backward_task() is None:
        finish([item])
        return
    with _lock:
        join().work.setdefault(finish, []).append(item)
