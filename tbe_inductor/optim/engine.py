"""The step of an optimizer's tables, whichever kind of optimizer it is.

A Parameter's *number* is its position among those of all the optimizer's groups.
"""

import abc
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import Target
from ..ops import held, owners
from ..ops.training import TracedStep
from ..runtime.commit import Commit, without_grad
from ..runtime.handles import new_handle
from ..runtime.loader import backend_setting
from ..runtime.prepared import Prepared
from ..runtime.update import Updater
from ..spec import TableSpec
from ..templates import RowType, Sweep
from . import slow
from .upkeep import Upkeep

Group = Mapping[str, Any]
Grads = Sequence[Any]  # a tensor or None for each Parameter
_grad = operator.attrgetter("grad")


class Seat(NamedTuple):
    """What a step needs of one table."""

    spec: TableSpec
    device: torch.device  # of its lookups
    target: Target


class Engine(abc.ABC):
    """Is the attribute `_tbe` of its optimizer. A subclass says what the tables' rules and state are."""

    def __init__(self, optimizer: torch.optim.Optimizer, is_rule: bool = False) -> None:
        # Traced code reads the optimizer through these. Dynamo would specialise on the rates of the object itself, and
        # in 2.11 take its Parameters for constants that `backward()` passes over.
        self.attributes = vars(optimizer)
        self._optimizer = weakref.ref(optimizer, functools.partial(_clear, self.attributes))
        self.handle = new_handle(self)
        self.lock = threading.RLock()  # threads that share the optimizer step in turn
        self.seats: dict[int, Seat] = {}
        self.has_warned = False
        self.upkeep = Upkeep(self, is_rule)
        self._hypers: dict[torch.device, tuple[object, Tensor]] = {}
        self.forget()

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.attributes["param_groups"]

    def step(self, grads: Grads | None = None, hypers: Tensor | None = None) -> None:
        """A traced step passes what it has for `.grad`s and for the groups' numbers."""
        with self.lock:
            without_grad(self._step, grads, hypers)

    def apply(self, step: TracedStep, grads: Sequence[Tensor], hypers: Tensor) -> None:
        """The host's part of a traced step."""
        given = dict(zip(step.graded, grads, strict=True))
        self.step([given.get(number) for number in range(len(self.parameters()))], hypers)

    def grads(self) -> Grads:
        return list(map(_grad, self.parameters()))

    def forget(self) -> None:
        """Drops all that has been prepared, and with it every reference to the optimizer's state."""
        self._prepared: Prepared | None = None
        self.seats, self._updater = {}, Updater({})

    def refresh(self, groups: Sequence[Group], wanted: Iterable[int] = ()) -> None:
        """Makes `seats` right. The tables that are `wanted` are about to be stepped."""
        wanted = set(wanted)
        if self._prepared is None or not self._is_settled(wanted) or not self._prepared.fits(*self._now(groups)):
            self._prepared = None
            self.upkeep.refresh()
            seats = self.seats = self._make_seats(groups, wanted)
            self._updater = Updater({number: seat.target for number, seat in seats.items()})
            self._prepared = Prepared(*self._now(groups))

    def launch(self, due: Sequence[int], grads: Grads, hypers: Tensor | Sequence[float], commit: Commit) -> None:
        """Does all that can fail, and leaves it to `commit` to update these tables, which have seats."""
        seats = map(self.seats.__getitem__, due)
        gradients = held.gradients_of((n, s.spec, s.device, grads[n]) for n, s in zip(due, seats, strict=True))
        hypers_on = hypers.to if isinstance(hypers, Tensor) else functools.partial(self.uploaded, hypers)
        self._updater.prepare(gradients, hypers_on, commit)

    def note_dense(self, causes: Mapping[int, str], note: str = "") -> None:
        """Keeps the causes of dense gradients for `tbe.explain`, and warns once."""
        parameters, named = self.parameters(), {}
        for number, cause in causes.items():
            if owner := owners.of(parameters[number]):
                named[owner.name] = slow.explained(cause, owner, parameters[number])
                owner.cause = named[owner.name].text
        if named and not self.has_warned:
            self.has_warned = True
            slow.warn_of_dense(named, note)

    def _now(self, groups: Sequence[Group]) -> tuple[object, Sequence[Any]]:
        values, tensors = self._dependencies(groups)
        return (backend_setting(), values), [*tensors, *self.upkeep.indexes()]

    def uploaded(self, values: Sequence[float], device: torch.device) -> Tensor:
        key = values, torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self._hypers.get(device, (None,))[0] != key:
            tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
            self._hypers[device] = key, tensor.to(device, non_blocking=True)
        return self._hypers[device][1]

    def _is_settled(self, wanted: set[int]) -> bool:
        """Whether `_make_seats` has seen to all of these."""
        return True

    def parameters(self) -> list[Tensor]:
        """By their numbers. Dynamo traces this, and so it does the next three."""
        return [parameter for group in self.groups for parameter in group["params"]]

    @abc.abstractmethod
    def numbers(self) -> list[Any]:
        """The hyperparameters of all groups, as a launch takes them."""

    @abc.abstractmethod
    def tensors(self, step: TracedStep) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The weights, state and seeds that the op `update` takes."""

    @abc.abstractmethod
    def is_for_host(self, graded: Sequence[int]) -> bool:
        """Whether the host has to take a traced step. It reads all that `plan_trace` went by, for Dynamo to guard."""

    @abc.abstractmethod
    def plan_trace(self, graded: Sequence[int]) -> tuple[list[int], list[int]]:
        """Gets ready for a traced step. Returns the numbers of the tables that a graph can step, and of all others."""

    @abc.abstractmethod
    def kernels(self, backend: str) -> tuple[dict[int, RowType], list[Sweep]]:
        """For a review: the type of each table, by its weight's id, and the sweeps. It changes nothing."""

    @abc.abstractmethod
    def _step(self, grads: Grads | None, hypers: Tensor | None) -> None: ...

    @abc.abstractmethod
    def _dependencies(self, groups: Sequence[Group]) -> tuple[object, Sequence[Any]]:
        """The values and tensors that the seats were made from."""

    @abc.abstractmethod
    def _make_seats(self, groups: Sequence[Group], wanted: set[int]) -> dict[int, Seat]: ...


def with_gradients(grads: Grads) -> list[int]:
    return list(itertools.compress(itertools.count(), map(operator.is_not, grads, itertools.repeat(None))))


def _clear(attributes: dict[str, Any], _: object) -> None:
    """Of an optimizer that has been deleted. They hold its engine, which holds them."""
    attributes.clear()
