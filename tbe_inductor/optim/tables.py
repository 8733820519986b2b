"""An optimizer's tables, with their state, their rules, and the plans that update them.

Work per table is slow in Python, so a step only checks, in C, that nothing has moved since the plans were made.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _compat
from ..errors import ConfigError, ShapeError, UsageError
from ..launch import PendingGradient, Target, connected
from ..memory import gather_pages
from ..ops.owners import Owner
from ..rules import Rule
from ..runtime import cache
from ..runtime.backward_queue import new_handle
from ..runtime.loader import backend_setting
from ..runtime.update import CheckedUpdate
from ..spec import dtype_name
from . import settings
from .ownership import AnyTable, TableBinding, by_weight
from .replicas import refuse_replicas
from .tracing import trace_rule

if TYPE_CHECKING:
    from .fused import FusedOptimizer

_SPARE_PLANS = 64  # beyond one for each table, which a loop over stock modules needs


class OptimizerTables:
    """What an optimizer's handle names, and so what receives its gradients."""

    def __init__(
        self, optimizer: "FusedOptimizer", bindings: Sequence[TableBinding] = (), seed: int | None = None
    ) -> None:
        self.optimizer, self.bindings, self.seed = optimizer, list(bindings), seed
        self.handle = new_handle(self)
        self.lost: list[str] = []  # tables that a newer optimizer has taken
        self.targets: dict[int, Target] = {}
        self.seeds: dict[int, Tensor] = {}  # of the tables that are rounded stochastically
        self._rules: dict[tuple[settings.Shape, int, bool], Rule] = {}
        self._parameters: list[dict[str, Any]] = []
        self._tied: list[AnyTable] = []
        self._plans: dict[Hashable, CheckedUpdate] = {}
        self._hypers: tuple[object, Tensor] = None, self.handle
        self._snapshot: object = None
        self._guard: Callable[..., bool] = bool

    def rule(self, shape: settings.Shape, weight: Tensor) -> Rule:
        key = (shape, weight.shape[1], weight.dtype != torch.float32)
        if key not in self._rules:
            self._rules[key] = trace_rule(self.optimizer, *key)
        return self._rules[key]

    def current_rules(self) -> list[Rule]:
        """A lookup names the rules of the last update, but a group's options or a table's dtype may have changed."""
        groups = self._settings()
        return [
            self.rule(groups[b.group].shape, weight) for b, weight in zip(self.bindings, self.weights(), strict=True)
        ]

    def take(self, bindings: Sequence[TableBinding]) -> None:
        """Allocates these bindings' state, and makes this optimizer the owner of their tables."""
        for binding in bindings:
            if len({getattr(table, "placement", "") == "cached" for table in binding.tables}) > 1:
                raise ConfigError(f"Only some tables tied to {binding.name!r} are cached. Cache all of them, or none.")
            binding.state()
        self._parameters = [_compat.own_parameters(binding.tables[0]) for binding in self.bindings]
        self._tied = [table for binding in self.bindings for table in binding.tables[1:]]
        shapes = [group.shape for group in self._settings()]
        for binding in bindings:
            for table in binding.tables:
                if table.owner is not None:
                    table.owner.optimizer._tables.lost.append(table.name)
                table.attach(binding, self.handle, self._describe(binding, shapes))
            binding.weight.grad = None
            gather_pages(binding.weight)

    def weights(self) -> list[Tensor]:
        try:
            return list(map(operator.itemgetter("weight"), self._parameters))
        except KeyError:
            names = [
                binding.name
                for binding, own in zip(self.bindings, self._parameters, strict=True)
                if "weight" not in own
            ]
            raise UsageError(
                f"The weights of the tables {names} are now computed, and cannot be updated in place. Call the "
                "optimizer's release(), and construct another with exclude=."
            ) from None

    def release(self) -> None:
        for binding in self.bindings:
            for table in binding.tables:
                if table.owner is binding:
                    table.attach(None, None, "")
                    self.lost.append(table.name)

    def with_gradients(self) -> list[TableBinding]:
        grads = map(operator.attrgetter("grad"), self.weights())
        return list(itertools.compress(self.bindings, map(operator.is_not, grads, itertools.repeat(None))))

    def refuse_dense_gradients(self, changed: bool, dense: Sequence[str] = ()) -> None:
        if dense := dense or [binding.name for binding in self.with_gradients() if binding.is_held()]:
            raise UsageError(
                f"The tables {dense} got a gradient from outside their lookup, such as a tied layer or a penalty on "
                "all parameters, which a fused optimizer cannot apply. Use weight_decay=, detach() them there, or "
                "train them with torch.optim: release() this optimizer, and construct another with exclude=. To look "
                "rows up, call the module, not F.embedding. "
                + ("backward() may have changed tables without it." if changed else "No table was changed.")
            )

    def route(self, gradient: PendingGradient) -> Iterable[tuple["OptimizerTables", PendingGradient]]:
        if not self.lost:
            return [(self, gradient)]
        owners = [None if n is None else self.bindings[n].tables[0].owner for n in gradient.tables]
        return [
            (
                heir._tables,
                gradient._replace(tables=tuple(o.number if o and o.optimizer is heir else None for o in owners)),
            )
            for heir in dict.fromkeys(owner.optimizer for owner in owners if owner)
        ]

    def receive(self, gradients: Sequence[PendingGradient]) -> Callable[[], None]:
        refuse_replicas(self.bindings)
        self.refuse_dense_gradients(changed=False)
        if self.optimizer._accumulator is None:
            return self.prepare(gradients)
        return self.optimizer._accumulator.prepare_keep(gradients, self.optimizer.param_groups[0])

    @torch.no_grad()
    def apply_kept(self, hypers: Tensor | None = None, **scaler: Tensor) -> None:
        if (accumulator := self.optimizer._accumulator) is not None:
            if kept := accumulator.ready(**scaler):
                self.prepare(kept, hypers)()
            accumulator.clear()

    def discard_kept(self) -> None:
        if self.optimizer._accumulator is not None:
            self.optimizer._accumulator.clear()

    def tensors(self, numbers: Sequence[int]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """These tables' weights, state and seeds, as the op `update` takes them. Dynamo traces this."""
        names = ["step", *(name for name, _ in self.optimizer._declared_state)]
        weights = [self._parameters[number]["weight"] for number in numbers]
        state = [self.optimizer.state[weight][name] for weight in weights for name in names]
        return weights, state, [self.seeds[number] for number in numbers if number in self.seeds]

    def refresh(self) -> tuple[float, ...]:
        """Brings the targets up to date, and returns the hyperparameters of all groups."""
        if self.seed is None:
            self.seed = torch.initial_seed()  # drawing one would shift the random numbers that the model gets
        shapes, values = zip(*self._settings(), strict=True)
        weights = self.weights()
        if self._snapshot != self._take_snapshot(shapes, weights) or not self._guard(*weights):
            self._rebuild(shapes, self.seed)
        return sum(values, ())

    def prepare(self, gradients: Sequence[PendingGradient], hypers: Tensor | None = None) -> Callable[[], None]:
        """Does all that can fail, and returns the launches: one for each set of lookups that share tables."""
        values, launches = self.refresh(), []
        for group in connected(gradients):
            device = group[0].grad.device
            on_device = self._uploaded(values, device) if hypers is None else hypers.to(device)
            launches.append(self._plan(group).prepare(group, on_device))

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all

    def _uploaded(self, values: tuple[float, ...], device: torch.device) -> Tensor:
        key = values, torch.cuda.current_stream(device) if device.type == "cuda" else None
        if key != self._hypers[0]:
            self._hypers = key, torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
        return self._hypers[1]

    def _describe(self, binding: TableBinding, shapes: Sequence[settings.Shape]) -> str:
        rule = self.rule(shapes[binding.group], binding.weight)
        return Owner.describe(binding.number, self.optimizer._accumulator is None, rule.key)

    def _settings(self) -> list[settings.Settings]:
        return [settings.read(group, self.optimizer._options) for group in self.optimizer.param_groups]

    def _take_snapshot(self, shapes: Sequence[settings.Shape], weights: Sequence[Tensor]) -> object:
        # The targets keep these tensors alive, so another tensor cannot take the id or the address of one.
        state = itertools.chain.from_iterable(map(dict.values, self.optimizer.state.values()))
        identities = map(id, itertools.chain(weights, [table.weight for table in self._tied]))
        return (
            shapes,
            self.seed,
            cache.RowCache.dropped,
            [*identities, *map(Tensor.data_ptr, itertools.chain(weights, state))],
        )

    def _rebuild(self, shapes: Sequence[settings.Shape], seed: int) -> None:
        self._snapshot = None
        self._plans.clear()
        tables = [table for binding in self.bindings for table in binding.tables]
        if by_weight(tables) != [binding.tables for binding in self.bindings]:
            raise UsageError("Tables were tied or untied after their optimizer was constructed. Construct a new one.")
        first_hypers = [0, *itertools.accumulate(len(shape.names()) for shape in shapes)]
        for binding in self.bindings:
            state, number, text = binding.state(), binding.number, self._describe(binding, shapes)
            rule, weight = self.rule(shapes[binding.group], binding.weight), binding.weight
            _check_state(binding.name, weight, state, rule)
            for table in binding.tables:
                if table.owner is binding and table.owner_text != text:  # the group or the dtype has changed
                    table.attach(binding, self.handle, text)
            self.seeds.pop(number, None)
            if rule.stochastic_rounding:
                salted = (seed * 0x2545F4914F6CDD1D + number * 0x9FB21C651E98DF25) % 2**63
                self.seeds[number] = torch.tensor(salted, device=weight.device)
            tensors, first_hyper = [state[name] for name, _ in rule.state], first_hypers[binding.group]
            self.targets[number] = Target(weight, rule, state["step"], tensors, self.seeds.get(number), first_hyper)
        weights = self.weights()
        self._snapshot, self._guard = self._take_snapshot(shapes, weights), _compat.tensor_guard(weights)

    def _plan(self, gradients: Sequence[PendingGradient]) -> CheckedUpdate:
        key = backend_setting(), *((spec, grad.device, tables) for spec, _, grad, tables in gradients)
        if key not in self._plans:
            if len(self._plans) >= len(self.bindings) + _SPARE_PLANS:
                self._plans.clear()
            self._plans[key] = CheckedUpdate(gradients, self.targets)
        return self._plans[key]


def _check_state(name: str, weight: Tensor, state: dict[str, Tensor], rule: Rule) -> None:
    expected = [("step", torch.int64, weight.shape[:0])]
    expected += [(key, torch.float32, weight.shape[:1] if rowwise else weight.shape) for key, rowwise in rule.state]
    for key, dtype, shape in expected:
        tensor = state[key]
        if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, weight.device) or not tensor.is_contiguous():
            raise ShapeError(
                f"The optimizer's state {key!r} of table {name!r} must be a contiguous {dtype_name(dtype)} tensor of "
                f"shape {tuple(shape)} on {weight.device}. Write to it in place, or use load_state_dict()."
            )
