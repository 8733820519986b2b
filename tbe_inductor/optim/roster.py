"""An optimizer's tables, with their state, their rules, and the plans that update them.

Work per table is slow in Python, so a step only checks, in C, that nothing has moved since the plans were made.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import ConfigError, UsageError
from ..rules import Rule
from ..runtime import cache
from ..runtime.backward import Submission, connected
from ..runtime.update import Trainee, UpdatePlan
from . import settings
from .ownership import AnyTable, Seat, by_weight
from .tracing import trace_rule

if TYPE_CHECKING:
    from .fused import FusedOptimizer

_SPARE_PLANS = 64  # beyond one for each table, which a loop over stock modules needs


class Roster:
    def __init__(self, optimizer: "FusedOptimizer", seats: Sequence[Seat] = (), seed: int | None = None) -> None:
        self.optimizer, self.seats, self.seed = optimizer, list(seats), seed
        self.lost: list[str] = []  # tables that a newer optimizer has taken
        self._rules: dict[tuple[settings.Shape, int, bool], Rule] = {}
        self._parameters: list[dict[str, Any]] = []
        self._tied: list[AnyTable] = []
        self._trainees: dict[Hashable, Trainee] = {}
        self._plans: dict[Hashable, UpdatePlan] = {}
        self._snapshot: object = None
        self._guard: Callable[..., bool] = bool

    def rule(self, shape: settings.Shape, weight: Tensor) -> Rule:
        key = (shape, weight.shape[1], weight.dtype != torch.float32)
        if key not in self._rules:
            self._rules[key] = trace_rule(self.optimizer, *key)
        return self._rules[key]

    def take(self, seats: Sequence[Seat]) -> None:
        """Allocates these seats' state, and makes this optimizer the owner of their tables."""
        for seat in seats:
            if len({getattr(table, "placement", "") == "cached" for table in seat.tables}) > 1:
                raise ConfigError(f"Only some tables tied to {seat.name!r} are cached. Cache all of them, or none.")
            seat.state()
        self._parameters = [_compat.own_parameters(seat.tables[0]) for seat in self.seats]
        self._tied = [table for seat in self.seats for table in seat.tables[1:]]
        shapes = [group.shape for group in self._settings()]
        for seat in seats:
            for table in seat.tables:
                if table.owner is not None:
                    table.owner.optimizer._roster.lost.append(table.name)
                table.attach(seat, self.rule(shapes[seat.group], seat.weight).key)
            seat.weight.grad = None

    def weights(self) -> list[Tensor]:
        try:
            return list(map(operator.itemgetter("weight"), self._parameters))
        except KeyError:
            names = [seat.name for seat, own in zip(self.seats, self._parameters, strict=True) if "weight" not in own]
            raise UsageError(
                f"The weights of the tables {names} are now computed, and cannot be updated in place. Call the "
                "optimizer's release(), and construct another with exclude=."
            ) from None

    def release(self) -> None:
        for seat in self.seats:
            for table in seat.tables:
                if table.owner is seat:
                    table.attach(None, "")
                    self.lost.append(table.name)

    def with_gradients(self) -> list[Seat]:
        grads = map(operator.attrgetter("grad"), self.weights())
        return list(itertools.compress(self.seats, map(operator.is_not, grads, itertools.repeat(None))))

    def refuse_dense_gradients(self, changed: bool) -> None:
        if dense := [seat.name for seat in self.with_gradients() if seat.is_held()]:
            raise UsageError(
                f"The tables {dense} got a gradient from outside their lookup, such as a tied layer or a penalty on "
                "all parameters, which a fused optimizer cannot apply. Use weight_decay=, detach() them there, or "
                "train them with torch.optim: release() this optimizer, and construct another with exclude=. To look "
                "rows up, call the module, not F.embedding. "
                + ("backward() may have changed tables without it." if changed else "No table was changed.")
            )

    def prepare(self, submissions: Sequence[Submission]) -> Callable[[], None]:
        """Does all that can fail, and returns the launches: one for each set of lookups that share tables."""
        if self.seed is None:
            self.seed = torch.initial_seed()  # drawing one would shift the random numbers that the model gets
        shapes, values = zip(*self._settings(), strict=True)
        weights = self.weights()
        if self._snapshot != self._take_snapshot(shapes, weights) or not self._guard(*weights):
            self._refresh(shapes, self.seed)
        launches = [self._plan(group).prepare([s.gradient for s in group], values) for group in connected(submissions)]

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all

    def _settings(self) -> list[settings.Settings]:
        return [settings.read(group, self.optimizer._options) for group in self.optimizer.param_groups]

    def _take_snapshot(self, shapes: Sequence[settings.Shape], weights: Sequence[Tensor]) -> object:
        # The trainees keep these tensors alive, so another tensor cannot take the id or the address of one.
        state = itertools.chain.from_iterable(map(dict.values, self.optimizer.state.values()))
        identities = map(id, itertools.chain(weights, [table.weight for table in self._tied]))
        return (
            shapes,
            self.seed,
            cache.RowCache.dropped,
            [*identities, *map(Tensor.data_ptr, itertools.chain(weights, state))],
        )

    def _refresh(self, shapes: Sequence[settings.Shape], seed: int) -> None:
        self._snapshot = None
        self._plans.clear()
        tables = [table for seat in self.seats for table in seat.tables]
        if by_weight(tables) != [seat.tables for seat in self.seats]:
            raise UsageError("Tables were tied or untied after their optimizer was constructed. Construct a new one.")
        for seat in self.seats:
            state = seat.state()
            rule = self.rule(shapes[seat.group], seat.weight)
            for table in seat.tables:
                if table.owner is seat and table.rule_key != rule.key:  # the group or the dtype has changed
                    table.attach(seat, rule.key)
            salted = (seed * 0x2545F4914F6CDD1D + seat.number * 0x9FB21C651E98DF25) % 2**63
            tensors = [state[name] for name, _ in rule.state]
            self._trainees[seat] = Trainee(seat.weight, rule, state["step"], tensors, salted, seat.group)
        weights = self.weights()
        self._snapshot, self._guard = self._take_snapshot(shapes, weights), _compat.tensor_guard(weights)

    def _plan(self, submissions: Sequence[Submission]) -> UpdatePlan:
        key = tuple((gradient.spec, gradient.kinds, gradient.grad.device, seats) for gradient, seats in submissions)
        if key not in self._plans:
            if len(self._plans) >= len(self.seats) + _SPARE_PLANS:
                self._plans.clear()
            trainees = [list(map(self._trainees.get, seats)) for _, seats in submissions]
            self._plans[key] = UpdatePlan([gradient for gradient, _ in submissions], trainees)
        return self._plans[key]
