"""The op by which a graph steps an optimizer.

It names the optimizer by its handle, and declares that as written: this keeps steps in order, and keeps each from being
dropped as dead or merged with an equal one.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..runtime.handles import named_by
from ..spec import loads
from . import held
from .library import define


class TracedTable(NamedTuple):
    """A table's `Target`, less its tensors."""

    number: int
    rule: str  # its key
    first_hyper: int
    has_step: bool  # whether its state starts with each of these two counts
    has_torch_step: bool
    passes: Sequence[tuple[str, str]]  # of its sweep: the key of a rule, and the rows that it visits
    keys: Any = None  # if it has some: their fields, and the first value of each state that does not start from 0


class TracedStep(NamedTuple):
    """What is static about an optimizer's `step()`. `update` takes it as `text`."""

    on_host: bool  # the host takes the whole step, with state that the graph does not see
    written: Sequence[int]  # the number of the Parameter of each of `weights`
    graded: Sequence[int]  # and of each of `grads`
    tables: Sequence[TracedTable] = ()  # one for each of `weights`, unless it is on the host

    @property
    def text(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str) -> "TracedStep":
        on_host, written, graded, tables = loads(text)
        return TracedStep(on_host, written, graded, list(map(TracedTable._make, tables)))


class Stepper(Protocol):
    """What an optimizer's handle names."""

    def tensors(self, step: TracedStep) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The weights, state and seeds that `update` takes."""

    def apply(self, step: TracedStep, grads: Sequence[Tensor], hypers: Tensor) -> None: ...


def _update(
    handle: Tensor,
    weights: list[Tensor],
    state: list[Tensor],
    _: object,
    grads: list[Tensor],
    hypers: Tensor,
    text: str,
) -> None:
    stepper: Stepper = named_by(handle)
    own_weights, own_state, _ = stepper.tensors(step := TracedStep.parse(text))
    with _standing_in([*weights, *state], [*own_weights, *own_state]):
        stepper.apply(step, grads, hypers)


@contextlib.contextmanager
def _standing_in(given: Sequence[Tensor], own: Sequence[Tensor]) -> Iterator[None]:
    """Has what is done to an optimizer's own tensors happen to the copies that a functional graph passes instead."""
    copies = [
        (copy, real.detach()) for copy, real in zip(given, own, strict=True) if copy.data_ptr() != real.data_ptr()
    ]

    def exchange() -> None:
        for copy, real in copies:
            before = real.clone()
            real.copy_(copy)
            copy.detach().copy_(before)

    exchange()
    try:
        yield
    finally:
        exchange()


# `state` has each table's counts and tensors in turn, and `seeds` one for each table whose rule needs it. The
# indexes of the tables with keys follow the seeds. They are written too, but as by `admit_ids`: no graph may copy one.
update = define(
    "update(Tensor(a!) handle, Tensor(b!)[] weights, Tensor(c!)[] state, Tensor[] seeds, Tensor[] grads, "
    "Tensor hypers, str text) -> ()",
    _update,
    lambda *_: None,
)
held.HANDLERS[update] = _update
