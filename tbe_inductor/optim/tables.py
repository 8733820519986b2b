"""An optimizer's tables, with their state, their rules, and the plans that update them.

Work per table is slow in Python, so a step only checks, in C, that nothing has moved since the plans were made.
"""

import functools
import itertools
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import distributed, engine
from ..errors import ConfigError, ShapeError, UsageError
from ..launch import PendingGradient, Target
from ..memory import gather_pages
from ..ops import held
from ..ops.owners import Owner
from ..ops.parts import idle_tables
from ..rules import Rule
from ..runtime import cache
from ..runtime.backward_queue import defer, new_handle, note_query
from ..runtime.commit import Commit, assignment
from ..runtime.update import Updater
from ..spec import dtype_name
from ..templates import RowType, Sweep
from . import settings
from .ownership import AnyTable, TableBinding, by_weight, groups_of, until_deleted
from .protocol import Fused
from .replicas import refuse_replicas
from .tracing import trace_rule


class OptimizerTables:
    """What an optimizer's handle names, and so what receives its gradients."""

    def __init__(self, optimizer: Fused, bindings: Sequence[TableBinding] = (), seed: int | None = None) -> None:
        self._optimizer, self.bindings, self.seed = until_deleted(optimizer, "_tables"), list(bindings), seed
        self.attributes = vars(optimizer)
        self._handle = new_handle(self)
        self._shared_handle: Callable[[], Tensor | None] = weakref.ref(self._handle)
        self.lost: list[str] = []  # tables that a newer optimizer has taken
        self.updater = Updater()
        self.lock = threading.RLock()  # threads that share the optimizer step in turn
        self._thread: int | None = threading.get_ident()  # None once a second one has used the optimizer
        self.updates = 0  # since the last step()
        self._leader: Callable[[], Any] | None = None
        self._steps = 0  # updates, ever
        self.rates: tuple[float, list[float]] = 1.0, []  # the leader's and each group's, at that time
        self._warned: set[str] = set()
        self._has_warned_of_zeros = False
        self.seeds: dict[int, Tensor] = {}  # of the tables that are rounded stochastically
        self._rules: dict[tuple[settings.Shape, int, bool], Rule] = {}
        self.parameter_dicts: list[dict[str, Any]] = []
        self._tied: list[dict[str, Any]] = []  # the Parameters of tables that are not their binding's first
        self._hypers: tuple[object, Tensor] = None, self._handle
        self._snapshot: object = None
        self._guard: Callable[..., bool] = bool

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def handle(self) -> Tensor:
        """The very tensor that lookups are given, if they are. Dynamo traces this."""
        lent = self._shared_handle()
        return self._handle if lent is None else lent

    @property
    def leader(self) -> Any:
        """The optimizer that `tbe.optimize` has put in charge of this one."""
        return None if self._leader is None else self._leader()

    @leader.setter
    def leader(self, optimizer: Any) -> None:
        self._leader = None if optimizer is None else weakref.ref(optimizer)

    def rule(self, shape: settings.Shape, weight: Tensor) -> Rule:
        key = (shape, weight.shape[1], weight.dtype != torch.float32)
        if key not in self._rules:
            self._rules[key] = trace_rule(self.optimizer, *key)
        return self._rules[key]

    def current_row_types(self) -> list[RowType]:
        """For a review. A group's options or a table's dtype may have changed since the last update."""
        groups, pairs = self._settings(), zip(self.bindings, self.weights(), strict=True)
        return [RowType(w.shape[1], w.dtype, self.rule(groups[binding.group].shape, w)) for binding, w in pairs]

    def current_sweeps(self, backend: str) -> list[Sweep]:
        return []

    def take(self, bindings: Sequence[TableBinding]) -> None:
        """Allocates these bindings' state, and makes this optimizer the owner of their tables."""
        for binding in bindings:
            if len({getattr(table, "placement", "") == "cached" for table in binding.tables}) > 1:
                raise ConfigError(f"Only some tables tied to {binding.name!r} are cached. Cache all of them, or none.")
            binding.state()
        self.parameter_dicts = [_compat.own_parameters(binding.tables[0]) for binding in self.bindings]
        self._tied = [_compat.own_parameters(table) for binding in self.bindings for table in binding.tables[1:]]
        shapes = [group.shape for group in self._settings()]
        for binding in bindings:
            for table in binding.tables:
                if table.owner is not None:
                    table.owner.lose(table)
                self._attach(table, binding, self._describe(binding, shapes))
            binding.hold_weakly()
            binding.weight.grad = None
            held.slow_causes.pop(binding.spec[:3], None)
            gather_pages(binding.weight)

    def weights(self, numbers: Iterable[int] | None = None) -> list[Tensor]:
        try:
            parameters = self.parameter_dicts if numbers is None else map(self.parameter_dicts.__getitem__, numbers)
            return list(map(operator.itemgetter("weight"), parameters))
        except KeyError:
            names = [
                binding.name
                for binding, own in zip(self.bindings, self.parameter_dicts, strict=True)
                if "weight" not in own
            ]
            raise UsageError(
                f"The weights of the tables {names} are now computed, and cannot be updated in place. Call the "
                "optimizer's release(), and construct another with exclude=."
            ) from None

    def release(self) -> None:
        for binding in self.bindings:
            binding.weight.grad = None
            for table in binding.tables:
                if table.owner is binding:
                    table.attach(None, None, "")
                    self.lost.append(table.name)

    def with_gradients(self) -> list[TableBinding]:
        grads: Iterable[Any] = map(operator.attrgetter("grad"), self.weights())
        if self._thread is None:
            grads = (None if held.is_small(grad) and not grad.content.parts else grad for grad in grads)
        return list(itertools.compress(self.bindings, map(operator.is_not, grads, itertools.repeat(None))))

    def drop_gradients(self) -> None:
        self._dropping(self.weights(binding.number for binding in self.with_gradients()))()

    def _dropping(self, weights: Sequence[Tensor]) -> Callable[[], Any]:
        """A C call that drops these `.grad`s, or empties them: freeing one would crash another thread's backward."""
        if weights and self._thread != threading.get_ident():
            self._thread = None
            grads: list[Any] = [weight.grad for weight in weights]
            if all(map(held.is_small, grads)):
                return assignment([grad.content for grad in grads], "parts", itertools.repeat(()))
        return assignment(weights, "grad", itertools.repeat(None))

    def follow(self, leader: torch.optim.Optimizer) -> None:
        """From now on the rates rise and fall with that of the leader's first group."""
        first = leader.param_groups[0]
        self.leader, rates = leader, [float(group["lr"]) for group in self.optimizer.param_groups]
        self.rates = float(first.get("initial_lr") or first["lr"] or leader.defaults.get("lr", 0)), rates
        if not self.rates[0]:
            warnings.warn(
                f"{type(leader).__name__} has lr=0, so the rate of {type(self.optimizer).__name__} cannot change in "
                "proportion to it. Construct it with its peak rate, and lower that afterwards.",
                stacklevel=4,
            )

    def rate(self, position: int) -> Any:
        """Of a group, which follows the leader unless the program has set its rate. Dynamo traces this."""
        group, (peak, rates) = groups_of(self)[position], self.rates
        own = group["lr"]
        if self.leader is None or not peak or position >= len(rates) or "initial_lr" in group:
            return own
        # Unlike ==, these leave a float an input of the graph.
        if not isinstance(own, int | float) or own < rates[position] - 1e-15 or own > rates[position] + 1e-15:
            return own
        return groups_of(self.leader._tbe)[0]["lr"] * (rates[position] / peak)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{message} Construct the optimizer with in_backward=False.", stacklevel=2)

    def route(self, gradient: PendingGradient) -> Iterable[tuple["OptimizerTables", PendingGradient]]:
        if (listed := self._listed(gradient)) is not None:
            gradient = gradient._replace(tables=tuple(n if n in listed else None for n in gradient.tables))
        elif not self.lost:
            return [(self, gradient)]
        owners = [None if n is None else self.bindings[n].tables[0].owner for n in gradient.tables]
        owners = [owner if isinstance(owner, TableBinding) else None for owner in owners]
        return [
            (
                new_owner._tables,
                gradient._replace(tables=tuple(o.number if o and o.optimizer is new_owner else None for o in owners)),
            )
            for new_owner in dict.fromkeys(owner.optimizer for owner in owners if owner)
        ]

    def check_compiled(self, gradients: Sequence[PendingGradient]) -> None:
        """For what a compiled backward hands over."""
        self.refuse_hooks([number for gradient in gradients for number in gradient.tables if number is not None])
        if self._is_sampled():
            self._warn_if_unused(gradients)

    def refuse_hooks(self, numbers: Sequence[int]) -> None:
        if _compat.has_gradient_hooks(self.weights(numbers)):
            names = [self.bindings[n].name for n in numbers if _compat.has_gradient_hooks(self.weights([n]))]
            raise UsageError(
                f"The tables {names} have gradient hooks, to which a compiled backward that updates them can give no "
                "gradient. No table was changed. Construct the optimizer with in_backward=False."
            )

    def receive(self, gradients: Sequence[PendingGradient], commit: Commit) -> None:
        """Prepares one update, from `gradients` and from the tables' `.grad`s, which `commit` then drops."""
        refuse_replicas(self.bindings)
        if distributed.is_running() and distributed.ddp_modules() and engine.current_pass() is not None:
            # On one rank, where it is allowed, DDP goes on to fill `.grad` with zeros or with what is applied here.
            defer(lambda _: self.drop_gradients(), ())
        numbers = [binding.number for binding in self.with_gradients() if binding.is_held()]
        weights = self.weights(numbers) if numbers else ()
        kept = self.pending(numbers, [weight.grad for weight in weights]) if numbers else ()
        if kept and self._is_sampled() and any(held.is_compiled(weight.grad) for weight in weights):
            self._warn_if_unused(kept)
        if gradients or kept:
            self.updater.prepare([*gradients, *kept], functools.partial(self._uploaded, self.refresh()), commit)
            commit.calls.append(functools.partial(vars(self).update, updates=self.updates + 1, _steps=self._steps + 1))
        if numbers:
            commit.calls.append(self._dropping(weights))

    def pending(self, numbers: Sequence[int], grads: Sequence[Any]) -> list[PendingGradient]:
        found = []
        for number, grad in zip(numbers, grads, strict=True):
            binding, table = self.bindings[number], self.bindings[number].tables[0]
            if getattr(table, "placement", "") == "cached" and not isinstance(grad, held.HeldGradient):
                raise UsageError(
                    f"Table {binding.name!r} got a gradient from outside its lookup, where its cached rows are not "
                    'seen. Use placement="host" or "device" for a table that is also used densely.'
                )
            held.warn_if_dense(binding.spec, grad, is_by_rows=True)
            found.append((number, binding.spec, binding.device, grad))
        return held.gradients_of(found)

    def apply(self, numbers: Sequence[int], grads: Sequence[Tensor], hypers: Tensor) -> None:
        """The host's part of a traced step."""
        self.refresh()
        commit = Commit()
        self.updater.prepare(self.pending(numbers, grads), hypers.to, commit)
        commit.apply()

    def tensors(self, numbers: Sequence[int]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """These tables' weights, state and seeds, as the op `update` takes them. Dynamo traces this."""
        names = ["step", *(name for name, _ in self.attributes["_declared_state"])]
        weights = [self.parameter_dicts[number]["weight"] for number in numbers]
        state = [self.attributes["state"][weight][name] for weight in weights for name in names]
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

    def _is_sampled(self) -> bool:
        """Whether this update is to look at its gradients, which takes a pass over them and makes a GPU wait."""
        return (self._steps < 16 or self._steps % 1009 == 0) and not self._has_warned_of_zeros

    def _warn_if_unused(self, gradients: Sequence[PendingGradient]) -> None:
        """AOTAutograd makes zeros of the gradient of an output that is not used, and leaves no trace of that."""
        optimizer = self.optimizer
        is_noop = vars(type(optimizer)).get("_zero_grad_is_noop")  # a subclass may have another rule
        groups = [g for g in optimizer.param_groups if g["weight_decay"] or g["max_norm"] or not is_noop]
        idle = [self.bindings[n] for gradient in gradients for n in idle_tables(gradient)] if groups else []
        if names := [b.name for b in idle if any(optimizer.param_groups[b.group] is group for group in groups)]:
            self._has_warned_of_zeros = True
            warnings.warn(
                f"A compiled backward gave the tables {names} a gradient that is all zero, as it does for an output "
                "that the loss does not use. Their rows count as touched, so momentum and weight decay move them. "
                "Detach an unused output inside the compiled function, or leave it out.",
                stacklevel=2,
            )

    def _listed(self, gradient: PendingGradient) -> set[int] | None:
        """Those of its tables that the running pass has been limited to, if it has."""
        if not engine.has_inputs():
            return None
        numbers = [number for number in gradient.tables if number is not None]
        weights = self.weights(numbers)
        # Dynamo turns a backward() that it traces into such a call.
        asked = () if engine.traces_backward() else map(engine.is_asked_for, weights)
        if names := [self.bindings[number].name for number in itertools.compress(numbers, asked)]:
            raise UsageError(
                f"torch.autograd.grad() was asked for the gradients of the tables {names}, which are updated inside "
                "backward() and have none. No table was changed. Construct the optimizer with in_backward=False."
            )
        if (listed := engine.listed(weights)) is not None:
            return set(itertools.compress(numbers, listed))
        note_query()
        if not torch.is_grad_enabled() and not all(
            table.training for number in numbers for table in self.bindings[number].tables
        ):
            self.warn_once("torch.autograd.grad() ran a lookup's backward, which updates its tables even in eval().")
        return None

    def _attach(self, table: AnyTable, binding: TableBinding, text: str) -> None:
        handle = self.handle if self.optimizer._in_backward else None
        if handle is self._handle:  # one that keeps the optimizer alive, for an outstanding backward
            handle = new_handle(self)
            vars(handle)["optimizer"], self._shared_handle = self.optimizer, weakref.ref(handle)
        binding.text = text
        table.attach(binding, handle, text)

    def _uploaded(self, values: tuple[float, ...], device: torch.device) -> Tensor:
        key = values, torch.cuda.current_stream(device) if device.type == "cuda" else None
        if key != self._hypers[0]:
            self._hypers = key, torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
        return self._hypers[1]

    def _describe(self, binding: TableBinding, shapes: Sequence[settings.Shape]) -> str:
        rule = self.rule(shapes[binding.group], binding.weight)
        return Owner.describe(binding.number, self.optimizer._in_backward, rule.key)

    def _settings(self) -> list[settings.Settings]:
        groups = self.optimizer.param_groups
        groups = [{**group, "lr": self.rate(g)} for g, group in enumerate(groups)] if self.leader else groups
        return [settings.read(group, self.optimizer._options) for group in groups]

    def _take_snapshot(self, shapes: Sequence[settings.Shape], weights: Sequence[Tensor]) -> object:
        # The targets keep these tensors alive, so another tensor cannot take the id or the address of one.
        state = itertools.chain.from_iterable(map(dict.values, self.optimizer.state.values()))
        identities = map(id, itertools.chain(weights, [own.get("weight") for own in self._tied]))
        return (
            shapes,
            self.seed,
            cache.RowCache.dropped,
            [*identities, *map(Tensor.data_ptr, itertools.chain(weights, state))],
        )

    def _rebuild(self, shapes: Sequence[settings.Shape], seed: int) -> None:
        self._snapshot = None
        tables = [table for binding in self.bindings for table in binding.tables]
        if by_weight(tables) != [binding.tables for binding in self.bindings]:
            raise UsageError("Tables were tied or untied after their optimizer was constructed. Construct a new one.")
        first_hypers = [0, *itertools.accumulate(len(shape.names()) for shape in shapes)]
        for binding in self.bindings:
            state, number, text = binding.state(), binding.number, self._describe(binding, shapes)
            rule, weight = self.rule(shapes[binding.group], binding.weight), binding.weight
            _check_state(binding, state, rule)
            for table in binding.tables:
                if table.owner is binding and table.owner_text != text:  # the group or the dtype has changed
                    self._attach(table, binding, text)
            self.seeds.pop(number, None)
            if rule.stochastic_rounding:
                salted = (seed * 0x2545F4914F6CDD1D + number * 0x9FB21C651E98DF25) % 2**63
                self.seeds[number] = torch.tensor(salted, device=weight.device)
            tensors, first_hyper = [state[name] for name, _ in rule.state], first_hypers[binding.group]
            target = Target(weight, rule, state["step"], tensors, self.seeds.get(number), first_hyper)
            self.updater.retarget({number: target})
        weights = self.weights()
        self._snapshot, self._guard = self._take_snapshot(shapes, weights), _compat.tensor_guard(weights)


def _check_state(binding: TableBinding, state: dict[str, Tensor], rule: Rule) -> None:
    name, weight = binding.name, binding.weight
    expected = [("step", torch.int64, weight.shape[:0])]
    expected += [(key, torch.float32, weight.shape[:1] if rowwise else weight.shape) for key, rowwise in rule.state]
    for key, dtype, shape in expected:
        tensor = state[key]
        is_within_reach = tensor.device in (weight.device, binding.device)
        if (tensor.dtype, tensor.shape) != (dtype, shape) or not is_within_reach or not tensor.is_contiguous():
            raise ShapeError(
                f"The optimizer's state {key!r} of table {name!r} must be a contiguous {dtype_name(dtype)} tensor of "
                f"shape {tuple(shape)} on {weight.device}. Write to it in place, or use load_state_dict()."
            )
