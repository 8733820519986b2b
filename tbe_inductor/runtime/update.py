"""Eager launches of the update."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ShapeError
from ..launch import PendingGradient, SweepPlan, Target, UpdatePlan, by_launch
from ..memory import pin
from ..meta import check_table
from ..spec import MAX_IDS
from . import bounds, cache
from .commit import Commit, committing_launcher

_MOST_PLANS = 64
_device = operator.attrgetter("device")


class CheckedUpdate(UpdatePlan):
    """A plan whose tables have been checked, and can be reached from the device. Its keeper sees that they stay put."""

    def __init__(self, gradients: Sequence[PendingGradient], targets: Mapping[int, Target]) -> None:
        device, reached = gradients[0].grad.device, dict(targets)
        self._cached: dict[cache.RowCache, Tensor] = {}
        for gradient in gradients:
            for table, number in zip(gradient.spec.tables, gradient.tables, strict=True):
                if number is None:
                    continue
                target = targets[number]
                check_table(table, target.weight, device)
                for tensor in (target.weight, target.seed, *target.counts, *target.state):
                    if tensor is not None:
                        pin(tensor, device)
                if table.placement == "cached":
                    own = cache.of(table, target.weight, device)
                    self._cached[own], reached[number] = target.weight, target._replace(cache=own.record)
        super().__init__(committing_launcher(device), gradients, reached)
        self._changed = [target.weight for target in self.targets]

    def prepare(self, gradients: Sequence[PendingGradient], hypers: Tensor, commit: Commit) -> None:
        """Does all that can fail, and leaves the rest to `commit`."""
        if gradients[1:] and (N := sum(gradient.batch.indices.shape[0] for gradient in gradients)) > MAX_IDS:
            raise ShapeError(f"One update would merge {N} ids, and the limit is {MAX_IDS}. Step more often.")
        commit.launch(self.launcher, functools.partial(self.run, *self.bind(gradients, hypers)), self.specs)
        commit.changed += self._changed
        commit.caches.update(self._cached)


class Updater:
    """Some targets by their numbers, and the plans of their updates and sweeps."""

    def __init__(self, targets: Mapping[int, Target]) -> None:
        self.targets, self._swept = targets, [number for number, target in targets.items() if target.passes]
        self._plans: dict[Hashable, Any] = {}

    def prepare(
        self, gradients: Sequence[PendingGradient], hypers_on: Callable[[torch.device], Tensor], commit: Commit
    ) -> None:
        """Gives `commit` an update for each device, and then their sweeps."""
        swept: dict[torch.device, set[int | None]] = {}
        for group in by_launch(gradients, _device):
            device = group[0].grad.device
            key = device, *[(gradient.spec, gradient.tables) for gradient in group]
            self._plan(key, CheckedUpdate, group, self.targets).prepare(group, hypers_on(device), commit)
            if self._swept:
                swept.setdefault(device, set()).update(*(gradient.tables for gradient in group))
        for device, due in swept.items():
            if numbers := tuple(number for number in self._swept if number in due):
                plan = self._plan(numbers, SweepPlan, committing_launcher(device), map(self.targets.get, numbers))
                commit.launch(plan.launcher, functools.partial(plan.run, hypers_on(device)))

    def _plan(self, key: Hashable, make: Callable[..., Any], *arguments: Any) -> Any:
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = make(*arguments)
        return plan


def raise_errors(plan: UpdatePlan, errors: Tensor) -> None:
    if not bounds.is_asynchronous(plan.launcher.device) and any(found := errors.tolist()):
        bounds.report_backward(plan.specs, found)
