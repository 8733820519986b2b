"""The ops by which a gradient reaches an optimizer inside `backward()`, and by which a graph steps an optimizer.

Each names the optimizer by its handle, and declares that as written: this keeps the ops in order, and keeps each from
being dropped as dead or merged with an equal one.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..launch import PendingGradient
from ..meta import Batch
from ..runtime import backward_queue
from ..runtime.commit import without_grad
from ..spec import Spec, loads
from . import held
from .library import check_backward, define


class TracedTable(NamedTuple):
    number: int
    rule: str  # its key
    first_hyper: int
    is_counted: bool = True  # whether its state starts with a count of steps, which the kernel advances
    sweep: str | None = None  # the key of the rule for rows with no gradient, if they move
    visits_all: bool = False


class TracedStep(NamedTuple):
    """What is static about an optimizer's `step()`. `update` takes it as `text`."""

    in_backward: bool
    on_host: bool  # some tables are in host memory, or they are on several devices
    tables: Sequence[TracedTable]  # one for each of `weights`
    graded: Sequence[int]  # the number of the table of each of `grads`

    @property
    def text(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str) -> "TracedStep":
        in_backward, on_host, tables, graded = loads(text)
        return TracedStep(in_backward, on_host, list(map(TracedTable._make, tables)), graded)


def describe(spec: Spec, batch_sizes: int | None, tables: Sequence[int | None]) -> str:
    """One item of `submit`'s `calls`, for a lookup that has so many `batch_sizes`."""
    return json.dumps([spec.text, batch_sizes, tables])


@functools.lru_cache(maxsize=1024)
def _parse(calls: str) -> list[tuple[Spec, int | None, tuple[int | None, ...]]]:
    return [(Spec.parse(spec), count, tuple(tables)) for spec, count, tables in loads(calls)]


def gradients_of(
    indices: Sequence[Any],
    offsets: Sequence[Any],
    per_sample_weights: Sequence[Any],
    batch_sizes: Sequence[Any],
    grads: Sequence[Any],
    calls: str,
) -> list[PendingGradient]:
    """From the last arguments of `submit`."""
    gradients, start = [], 0
    for (spec, count, tables), grad, *vectors in zip(
        _parse(calls), grads, indices, offsets, per_sample_weights, strict=True
    ):
        sizes = None if count is None else batch_sizes[start : (start := start + count)]
        gradients.append(PendingGradient(spec, Batch(*vectors, sizes), grad, tables))  # type: ignore[call-arg]
    return gradients


def written_numbers(gradients: Sequence[PendingGradient]) -> list[int]:
    """Those of `submit`'s `tables`. One in host memory is left out: its cache would take the graph for a stranger."""
    pairs = [pair for gradient in gradients for pair in zip(gradient.tables, gradient.spec.tables, strict=True)]
    return sorted({number for number, table in pairs if number is not None and table.placement == "device"})


def _fake_submit(handle: Tensor, tables: Sequence[Tensor], after: object, *arguments: Any) -> None:
    for gradient in gradients_of(*arguments):
        check_backward(*gradient)


def _submit(handle: Tensor, tables: Sequence[Tensor], after: object, *arguments: Any) -> None:
    receiver, gradients = backward_queue.named_by(handle), gradients_of(*arguments)
    for gradient in gradients:
        check_backward(*gradient)
    if gradients:
        receiver.check_compiled(gradients)
    if tables:
        with _standing_in(tables, receiver.tensors(written_numbers(gradients))[0]):
            backward_queue.submit(receiver, gradients)
    else:
        backward_queue.submit(receiver, gradients)


def _update(
    handle: Tensor,
    weights: list[Tensor],
    state: list[Tensor],
    _: object,
    grads: list[Tensor],
    hypers: Tensor,
    text: str,
) -> None:
    receiver, step = backward_queue.named_by(handle), TracedStep.parse(text)
    own_weights, own_state, _ = receiver.tensors([table.number for table in step.tables])
    for given, own in zip(state, own_state, strict=True) if step.in_backward else ():
        if given.data_ptr() != own.data_ptr():  # `submit` has changed the state, and the graph will write a copy back
            given.copy_(own)
    if grads:
        with _standing_in([*weights, *state], [*own_weights, *own_state]):
            without_grad(receiver.apply, step.graded, grads, hypers)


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


# Hands over lookups' gradients. They wait for the end of the backward pass; in a graph that has the whole pass, this
# is its end, and `tables` are those that change here. A backward graph passes none: torch 2.11 forbids it to mutate a
# Parameter, and 2.14 copies one under checkpointing. `after` are results that read the tables: Inductor would put them
# off until they are needed, and copy the tables for them.
submit = define(
    "submit(Tensor(a!) handle, Tensor(b!)[] tables, Tensor[] after, Tensor[] indices, Tensor[] offsets, "
    "Tensor?[] per_sample_weights, SymInt[] batch_sizes, Tensor[] grads, str calls) -> ()",
    _submit,
    _fake_submit,
)

# `step()`. `state` has each table's tensors in turn, and `seeds` one for each table whose rule needs it.
update = define(
    "update(Tensor(a!) handle, Tensor(b!)[] weights, Tensor(c!)[] state, Tensor[] seeds, Tensor[] grads, "
    "Tensor hypers, str text) -> ()",
    _update,
    lambda *_: None,
)
held.HANDLERS[update] = _update
