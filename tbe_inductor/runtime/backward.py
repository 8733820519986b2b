"""One update per row per `backward()`.

A lookup's backward cannot know whether another lookup of the same table is still to come, so it only submits its
ids and gradient. At the end of the pass each optimizer gets all of its share, and launches one kernel. Everything
else in the pass therefore sees the rows as they were, and a pass that raises changes no table.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _compat
from ..errors import UsageError
from ..meta import Batch
from ..spec import Spec
from . import passes
from .calls import vectors_of
from .loader import Kernel
from .update import Gradient

# For each table of a lookup: what one optimizer knows it by, or None if that optimizer is not to update it.
Seats = tuple[Any, ...]


class Submission(NamedTuple):
    gradient: Gradient
    seats: Seats


class Optimizer(Protocol):
    def _receive(self, submissions: Sequence[Submission]) -> Callable[[], None]:
        """Does all that can fail, and returns what applies or keeps the gradients."""


class Tables(Protocol):
    def _shares(self, kinds: str, members: tuple[int, ...]) -> Mapping[Optimizer, Seats]:
        """The tables that have a kind, by their optimizer. `members` has each one's handle if they live apart."""


class _Waiting(NamedTuple):
    gradient: Gradient
    shares: Mapping[Optimizer, Seats]
    tensors: Sequence[Tensor]  # the gradient's
    versions: list[int]
    stream: torch.cuda.Stream | None  # the forward's; the callback runs on that of backward()'s caller


_ALWAYS_COPIED = 1 << 16  # elements; more would show in a step's time
_numbers = itertools.count(1)
_tables: weakref.WeakValueDictionary[int, Tables] = weakref.WeakValueDictionary()


def new_handle(tables: Tables) -> Tensor:
    """A tensor by which a graph names `tables`.

    It is an input and not a constant, so one graph serves every instance. It is read by value: Inductor may copy it.
    """
    number = next(_numbers)
    _tables[number] = tables
    with torch.inference_mode(False):
        handle = torch.tensor(number, device="cpu")
    vars(handle)["tables"] = tables  # an outstanding backward keeps its tables alive
    return handle


def named_by(handle: int) -> Any:
    return _tables.get(handle)


def shares_of(seats: Sequence[Any], kinds: str) -> Mapping[Optimizer, Seats]:
    """Sorts each table's seat, or None, by optimizer. A table that has no kind is left out."""
    seats = [seat if kind else None for seat, kind in zip(seats, kinds.split(","), strict=True)]
    return {
        optimizer: tuple(seat if seat and seat.optimizer is optimizer else None for seat in seats)
        for optimizer in dict.fromkeys(seat.optimizer for seat in seats if seat)
    }


def submit(
    kernel: Kernel | None, spec: Spec, batch: Batch, grad: Tensor, kinds: str, handle: Tensor, members: Tensor | None
) -> None:
    task = _compat.backward_task()
    if _compat.in_compiled_autograd() or (task is None and kernel is not None):
        raise UsageError(
            "Compiled autograd and a traced backward() skip the callback that updates the tables. Turn them off for "
            "this model, and call backward() outside the compiled function."
        )
    # A parameter as large as the output can adopt a view of this gradient as its .grad, and then change it unseen.
    if task is not None and (grad.numel() <= _ALWAYS_COPIED or passes.is_nested(spec, task)):
        grad = grad.clone()
    gradient = Gradient(spec, batch, grad, kinds, kernel)
    stream = torch.cuda.current_stream(grad.device) if grad.is_cuda else None
    shares = _tables[int(handle)]._shares(kinds, () if members is None else tuple(members.tolist()))
    tensors = (grad, *vectors_of(batch))
    waiting = _Waiting(gradient, shares, tensors, _compat.versions(tensors), stream)
    if task is None:  # the op was called by hand
        _finish([waiting])
    else:
        passes.defer(spec, task, _finish, waiting)


def connected(submissions: Sequence[Submission]) -> list[Sequence[Submission]]:
    """Groups submissions so that no two groups train the same table."""
    if len(submissions) == 1:
        return [submissions]
    groups: list[tuple[set[Hashable], list[Submission]]] = []
    for submission in submissions:
        seats, members = set(submission.seats) - {None}, []
        for group in [group for group in groups if not seats.isdisjoint(group[0])]:
            groups.remove(group)
            seats |= group[0]
            members += group[1]
        groups.append((seats, [*members, submission]))
    return [members for _, members in groups]


def _finish(items: list[_Waiting]) -> None:
    by_optimizer: dict[Optimizer, list[Submission]] = {}
    for gradient, shares, tensors, versions, stream in items:
        if stream is not None and stream != (current := torch.cuda.current_stream(stream.device)):
            current.wait_stream(stream)
            for tensor in tensors:
                tensor.record_stream(current)
        if _compat.versions(tensors) != versions:
            raise UsageError(
                "A lookup's ids or output gradient were changed in place during backward(), before the update read "
                "them. No table was changed. Make the hook that does this work on a copy."
            )
        for optimizer, seats in shares.items():
            by_optimizer.setdefault(optimizer, []).append(Submission(gradient, seats))
    with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
        for commit in [optimizer._receive(submissions) for optimizer, submissions in by_optimizer.items()]:
            commit()
