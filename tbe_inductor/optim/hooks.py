"""What a `tbe.optim` optimizer does when a backward has given one of its tables a gradient."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import callers
from .._compat import engine
from ..ops.owners import PASSES_BEFORE_REMINDER
from ..runtime.commit import Commit, without_grad
from ..runtime.end_of_pass import defer
from . import traced


class _Tables(Protocol):
    lock: Any

    def prepare(self, grads: None, hypers: None, commit: Commit) -> None: ...

    def drop_gradients(self) -> None: ...


class StepInBackward:
    """For `in_backward=True`: the ordinary step runs as the pass ends. A pass that raises leaves no gradient."""

    def __init__(self, tables: _Tables) -> None:
        self.tables: Any = weakref.ref(tables)

    @torch.compiler.disable
    def __call__(self, _: Tensor) -> None:
        if (tables := self.tables()) is not None:
            defer(_step_together, tables, drop_gradients)

    def in_graph(self) -> None:
        """Dynamo traces this after a `backward()`."""
        traced.step(self.tables())


def _step_together(all_tables: Sequence[_Tables]) -> None:
    def step() -> None:
        commit = Commit()
        for tables in all_tables:
            with tables.lock:
                tables.prepare(None, None, commit)
        commit.apply()

    try:
        without_grad(step)
    except BaseException:
        drop_gradients(all_tables)
        raise


def drop_gradients(all_tables: Sequence[_Tables]) -> None:
    for tables in all_tables:
        tables.drop_gradients()


class Reminder:
    """Tells a program that does not call `step()`. The first one removes it."""

    def __init__(self, tables: Any) -> None:
        self.name, self.passes = type(tables.optimizer).__name__, collections.Counter[int]()

    @engine.only_inlined
    def __call__(self, weight: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        self.passes[id(weight)] += 1
        if self.passes[id(weight)] == PASSES_BEFORE_REMINDER and self.name:
            message = (
                f"tbe.optim.{self.name} has had {PASSES_BEFORE_REMINDER} backward passes and no step(), so its tables "
                "have not changed. Unless the loop is still accumulating, call its step(), or construct it with "
                "in_backward=True to update in each backward."
            )
            self.name = ""
            callers.warn(message)
