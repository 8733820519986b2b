"""Eager launches of the update."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from .. import _compat
from ..errors import ShapeError
from ..launch import PendingGradient, Target, UpdatePlan, connected
from ..memory import pin
from ..meta import check_table
from ..spec import MAX_IDS
from . import bounds, cache
from .launcher import launcher_for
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
        super().__init__(launcher_for(device), gradients, reached)
        self._changed = [target.weight for target in self.targets if target.rule.new_weight is not None]

    def prepare(self, gradients: Sequence[PendingGradient], hypers: Tensor) -> Callable[[], None]:
        """Does all that can fail, and returns the launch."""
        if gradients[1:] and (N := sum(gradient.batch.indices.shape[0] for gradient in gradients)) > MAX_IDS:
            raise ShapeError(f"One update would merge {N} ids, and the limit is {MAX_IDS}. Step more often.")
        bound = self.bind(gradients, hypers)
        for own, weight in self._cached.items():
            own.follow(weight)

        def update() -> None:
            for own in self._cached:
                own.mark_dirty()
            raise_errors(self, self.run(*bound))
            torch.autograd.graph.increment_version(self._changed)  # a backward that saved the old rows must refuse
            for own, weight in self._cached.items():
                own.version = _compat.version(weight)

        return functools.partial(cache.in_turn, self._cached, update)


class Updater:
    """An optimizer's targets by their numbers, and the plans that update them."""

    def __init__(self) -> None:
        self.targets: dict[int, Target] = {}
        self._plans: dict[Hashable, CheckedUpdate] = {}

    def retarget(self, targets: Mapping[int, Target]) -> None:
        self._plans.clear()
        self.targets.update(targets)

    def prepare(
        self, gradients: Sequence[PendingGradient], hypers_on: Callable[[torch.device], Tensor]
    ) -> Callable[[], None]:
        """Does all that can fail, and returns the launches: one for each set of lookups that share tables."""
        launches = [self._plan(group).prepare(group, hypers_on(group[0].grad.device)) for group in connected(gradients)]

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all

    def _plan(self, gradients: Sequence[PendingGradient]) -> CheckedUpdate:
        key = backend_setting(), *((spec, grad.device, tables) for spec, _, grad, tables in gradients)
        if key not in self._plans:
            if len(self._plans) >= len(self.targets) + _SPARE_PLANS:
                self._plans.clear()
            self._plans[key] = CheckedUpdate(gradients, self.targets)
        return self._plans[key]


def raise_errors(plan: UpdatePlan, errors: Tensor) -> None:
    if not bounds.is_asynchronous(plan.launcher.device) and any(found := errors.tolist()):
        bounds.report_backward(plan.specs, found)
