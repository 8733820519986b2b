"""One update per row per `backward()`.

A lookup's backward cannot know whether another lookup of the same table is still to come, so it only submits its
ids and gradient. At the end of the pass each optimizer gets all of its share, and launches one kernel. Everything
else in the pass therefore sees the rows as they were, and a pass that raises changes no table.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _compat
from ..errors import UsageError
from ..meta import Batch
from ..spec import Spec
from . import passes
from .launch import Gradient, decode_kinds, prepare_update
from .loader import Kernel
from .plan import Trainee


class Optimizer(Protocol):
    def receive(self, submissions: Sequence["Submission"]) -> Callable[[], None]:
        """Does all that can fail, and returns what applies or keeps the gradients of this optimizer's tables."""


class Submission(NamedTuple):
    gradient: Gradient
    owners: list[Any]  # each table's `owner`, which has an `optimizer`; None if this call does not train it


_numbers = itertools.count(1)
_containers: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


def new_handle(tables: torch.nn.Module) -> Tensor:
    """A tensor by which a graph names `tables`, whose children are a lookup's tables.

    It is an input and not a constant, so one graph serves every instance; it is read by value, as Inductor may copy it.
    """
    number = next(_numbers)
    _containers[number] = tables
    with torch.inference_mode(False):
        handle = torch.tensor(number, device="cpu")
    vars(handle)["tables"] = tables  # an outstanding backward keeps its tables alive
    return handle


def submit(kernel: Kernel | None, spec: Spec, batch: Batch, grad: Tensor, kinds: str, handle: Tensor) -> None:
    tables = _compat.submodules(_containers[int(handle)]).values()
    owners = [table.owner if kind else None for table, kind in zip(tables, decode_kinds(spec, kinds), strict=True)]
    submission = Submission(Gradient(spec, batch, grad, kinds, kernel), owners)
    passes.defer(_finish, (submission, _versions(submission.gradient)))


def connected(submissions: Sequence[Submission]) -> list[list[Submission]]:
    """Groups submissions so that no two groups train the same table."""
    groups: list[tuple[set[Any], list[Submission]]] = []
    for submission in submissions:
        owners, members = set(submission.owners) - {None}, []
        for group in [group for group in groups if not owners.isdisjoint(group[0])]:
            groups.remove(group)
            owners |= group[0]
            members += group[1]
        groups.append((owners, [*members, submission]))
    return [members for _, members in groups]


def prepare_updates(submissions: Sequence[Submission], trainee_of: Callable[[Any], Trainee]) -> Callable[[], None]:
    """Does all that can fail, and returns the launches: one for each set of lookups that share tables."""
    owners = dict.fromkeys([owner for submission in submissions for owner in submission.owners if owner])
    trainees = {owner: trainee_of(owner) for owner in owners}
    launches = [
        prepare_update([s.gradient for s in group], [list(map(trainees.get, s.owners)) for s in group])
        for group in connected(submissions)
    ]

    def launch_all() -> None:
        for launch in launches:
            launch()

    return launch_all


def _versions(gradient: Gradient) -> list[int]:
    return [_compat.version(tensor) for tensor in (gradient.grad, *gradient.batch) if isinstance(tensor, Tensor)]


def _finish(items: list[tuple[Submission, list[int]]]) -> None:
    shares: dict[Optimizer, list[Submission]] = {}
    for submission, versions in items:
        if _versions(submission.gradient) != versions:
            raise UsageError(
                "A lookup's ids or output gradient were changed in place during backward(), before the update read "
                "them. No table was changed. Make the hook that does this work on a copy."
            )
        for optimizer in dict.fromkeys([owner.optimizer for owner in submission.owners if owner]):
            shares.setdefault(optimizer, []).append(submission)
    with torch.no_grad():
        for commit in [optimizer.receive(share) for optimizer, share in shares.items()]:
            commit()
