"""Eager launches of the update."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import ShapeError
from ..launch import PendingGradient, Target, UpdatePlan, connected
from ..memory import pin
from ..meta import check_table
from ..spec import MAX_IDS
from . import bounds, cache
from .commit import Commit, committing_launcher
from .loader import backend_setting

_SPARE_PLANS = 64  # beyond one for each table, which a loop over stock modules needs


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
                for tensor in (target.weight, target.step, target.seed, *target.state):
                    if tensor is not None:
                        pin(tensor, device)
                if table.placement == "cached" and target.rule.new_weight is not None:
                    own = cache.of(table, target.weight, device)
                    self._cached[own], reached[number] = target.weight, target._replace(cache=own.record)
        super().__init__(committing_launcher(device), gradients, reached)
        self._changed = [target.weight for target in self.targets if target.rule.new_weight is not None]

    def prepare(self, gradients: Sequence[PendingGradient], hypers: Tensor, commit: Commit) -> None:
        """Does all that can fail, and leaves the rest to `commit`."""
        if gradients[1:] and (N := sum(gradient.batch.indices.shape[0] for gradient in gradients)) > MAX_IDS:
            raise ShapeError(f"One update would merge {N} ids, and the limit is {MAX_IDS}. Step more often.")
        commit.launch(self.launcher, functools.partial(self.run, *self.bind(gradients, hypers)), self.specs)
        commit.changed += self._changed
        commit.caches.update(self._cached)


class Updater:
    """An optimizer's targets by their numbers, and the plans that update them."""

    def __init__(self) -> None:
        self.targets: dict[int, Target] = {}
        self._plans: dict[Hashable, CheckedUpdate] = {}

    def retarget(self, targets: Mapping[int, Target]) -> None:
        self.targets.update(targets)
        self._plans.clear()

    def prepare(
        self, gradients: Sequence[PendingGradient], hypers_on: Callable[[torch.device], Tensor], commit: Commit
    ) -> None:
        """Gives `commit` a launch for each set of lookups that share tables."""
        for group in connected(gradients):
            self._plan(group).prepare(group, hypers_on(group[0].grad.device), commit)

    def _plan(self, gradients: Sequence[PendingGradient]) -> CheckedUpdate:
        key = backend_setting(), *((spec, grad.device, tables) for spec, _, grad, tables in gradients)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= len(self.targets) + _SPARE_PLANS:
                self._plans.clear()
            plan = self._plans[key] = CheckedUpdate(gradients, self.targets)
        return plan


def raise_errors(plan: UpdatePlan, errors: Tensor) -> None:
    if not bounds.is_asynchronous(plan.launcher.device) and any(found := errors.tolist()):
        bounds.report_backward(plan.specs, found)
