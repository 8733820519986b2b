"""The tables of a `tbe.optim` optimizer."""

import dataclasses
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat, callers
from .._compat import distributed, engine
from ..errors import ConfigError, ShapeError, UsageError
from ..launch import Target
from ..memory import empty_table, gather_pages
from ..modules.stock import StockTable, unsupported
from ..ops import held, owners, replicated
from ..ops.parts import idle_tables
from ..ops.training import TracedStep
from ..rules import Rule
from ..runtime import cache
from ..runtime.commit import Commit, assignment
from ..runtime.end_of_pass import defer
from ..spec import TableSpec, dtype_name
from ..templates import RowType, Sweep
from . import by_id, settings, traced
from .discovery import AnyTable, module_of
from .engine import Engine, Grads, Group, Seat, with_gradients
from .hooks import Reminder, StepInBackward, drop_gradients
from .replicas import refuse_fsdp, refuse_replicas
from .tracing import trace_rule

_weight = operator.itemgetter("weight")
_BY_ROWS = "Only rows that are not all zero count as touched, and any max_gradient clamps their sums."


@dataclasses.dataclass(eq=False)
class Member:
    """A Parameter of the optimizer, which tied tables share.

    A module keeps its optimizer alive. So the optimizer must not keep the module, or deleting both would free no table
    until the cycle collector ran, which does not count a tensor's bytes.
    """

    owner: owners.Owner
    group: int
    weight: Tensor
    modules: list[tuple[weakref.ref[nn.Module], str]]  # with their names
    parameters: list[dict[str, Any]]  # theirs, in which `.to()`, `to_empty()` or `assign=True` may replace the weight

    @staticmethod
    def of(name: str, group: int, weight: Tensor, tables: Sequence[AnyTable]) -> "Member":
        modules = list(map(module_of, tables))
        owner = owners.Owner(name, is_rule=True, placement=getattr(tables and tables[0], "placement", "device"))
        named = [(weakref.ref(module), table.name) for module, table in zip(modules, tables, strict=True)]
        owner.module = named[0][0] if named else owner.module
        return Member(owner, group, weight, named, list(map(_compat.own_parameters, modules)) or [{"weight": weight}])

    @property
    def tables(self) -> list[AnyTable]:
        """Those that have not been deleted."""
        alive = [(module, name) for reference, name in self.modules if (module := reference()) is not None]
        return [StockTable(m, name) if isinstance(m, nn.Embedding | nn.EmbeddingBag) else m for m, name in alive]  # type: ignore[misc]

    @property
    def device(self) -> torch.device:
        """Where the table is looked up."""
        tables = self.tables if self.owner.placement != "device" else ()
        return tables[0].device if tables else self.weight.device  # type: ignore[union-attr]


def check_tables(tied: Sequence[AnyTable]) -> None:
    """Refuses tables that share a weight, unless a rule can train them."""
    for table in tied:
        if not isinstance(table.weight, nn.Parameter):
            raise ConfigError(
                f"Table {table.name!r} has a computed weight, which cannot be updated in place. Exclude it."
            )
        if isinstance(table, StockTable) and (reason := unsupported(table.module)):
            raise ConfigError(
                f"Table {table.name!r} has {reason}, which a fused optimizer does not support. "
                "Pass its module in exclude=, and train it with torch.optim."
            )
    if len({getattr(table, "placement", "") == "cached" for table in tied}) > 1:
        raise ConfigError(f"Only some tables tied to {tied[0].name!r} are cached. Cache all of them, or none.")


class RuleEngine(Engine):
    def __init__(self, optimizer: Any, seed: int | None = None) -> None:
        super().__init__(optimizer, is_rule=True)
        self.members: list[Member] = []
        self.seed = seed
        self.seeds: dict[int, Tensor] = {}  # of the tables that are rounded stochastically
        self._leader: Callable[[], Any] | None = None  # gives the engine that `tbe.optimize` has step this one
        self.rates: tuple[float, list[float]] = 1.0, []  # the leader's and each group's, when it took charge
        self.hook: Any = (StepInBackward if optimizer._in_backward else Reminder)(self)
        self._first: list[dict[str, Any]] = []  # the Parameters of each member's first module
        self._tied: list[dict[str, Any]] = []  # and of the others
        self._owners: list[owners.Owner] = []
        self._hosted: list[Member] = []
        self._rules: dict[tuple[settings.Shape, int, bool], Rule] = {}
        self._thread: int | None = threading.get_ident()  # None once a second one has used the optimizer
        self._steps = 0
        self._has_warned_of_zeros = False

    def take(self, new: Sequence[tuple[Member, Sequence[AnyTable]]]) -> None:
        """Allocates these members' state, and makes this optimizer the owner of their tables."""
        for member, tied in new:
            self.members.append(member)
            self.state(member)
            member.owner.hook, member.owner.text = self.hook, _text_for(self.groups[member.group])
            for table in tied:
                if table.owner and table.owner.text:
                    table.owner.resign()
                table.attach(member.owner, self.optimizer)
            member.weight.grad = None
            gather_pages(member.weight)
        self._first = [member.parameters[0] for member in self.members]
        self._tied = [own for member in self.members for own in member.parameters[1:]]
        self._owners = [member.owner for member in self.members]
        self._hosted = [member for member in self.members if member.owner.placement != "device"]
        self.upkeep.find_tables()

    def release(self) -> None:
        for member in self.members:
            if member.owner.text:
                member.weight.grad = None
            member.owner.resign()
            for table in member.tables:
                if table.owner is member.owner:
                    table.attach(None)

    @property
    def lost(self) -> list[str]:
        """The tables that were released, or that a newer optimizer has taken."""
        return [owner.name for owner in self._owners if not owner.text]

    @property
    def leader(self) -> Any:
        return None if self._leader is None else self._leader()

    @leader.setter
    def leader(self, leader: Engine | None) -> None:
        self._leader = None if leader is None else weakref.ref(leader)

    def follow(self, leader: Engine) -> None:
        """From now on the rates rise and fall with that of the leader's first group."""
        first, rates = leader.groups[0], [float(group["lr"]) for group in self.groups]
        self.leader = leader
        self.rates = float(first.get("initial_lr") or first["lr"] or leader.optimizer.defaults.get("lr", 0)), rates
        if not self.rates[0]:
            names = type(leader.optimizer).__name__, type(self.optimizer).__name__
            message = (
                "{} has lr=0, so the rate of {} cannot change in proportion to it. Construct it with its peak rate, "
                "and lower that afterwards."
            )
            callers.warn(message.format(*names))

    def rule(self, shape: settings.Shape, weight: Tensor) -> Rule:
        key = (shape, weight.shape[1], weight.dtype != torch.float32)
        if key not in self._rules:
            self._rules[key] = trace_rule(self.optimizer, *key)
        return self._rules[key]

    def state(self, member: Member) -> dict[str, Tensor]:
        """A table's state, which follows the table when that is moved or replaced."""
        all_state, weight = self.attributes["state"], member.parameters[0]["weight"]
        if weight is not member.weight:
            group = self.groups[member.group]
            group["params"] = [weight if own is member.weight else own for own in group["params"]]
            all_state[weight], member.weight = all_state.pop(member.weight, {}), weight
        state = all_state[weight]
        elsewhere = {tensor.device for tensor in state.values()} - {weight.device, member.device}
        if "step" not in state or state["step"].device != weight.device or elsewhere:
            _place(state, self.attributes["_declared_state"], weight, member.device, member.owner.is_keyed)
        return state

    def prepare(self, grads: Grads | None, hypers: Tensor | None, commit: Commit) -> None:
        """Does all that can fail, and leaves the update to `commit`. It drops the `.grad`s that it has read."""
        self.check()
        if self.hook and not self.attributes["_in_backward"]:
            self._stop_reminding()
        weights, given = self.parameters(), self.grads() if grads is None else grads
        due = with_gradients(given)
        if self._thread is None:
            due = [number for number in due if not held.is_small(given[number]) or given[number].content.parts]
        if not due:
            return
        self.refresh(groups := self._current_groups())
        if set(map(type, map(given.__getitem__, due))) != {held.HeldGradient} or any(
            given[number].content.full is not None for number in due
        ):
            self._note_ordinary(due, given)
        if (self._steps < 16 or self._steps % 1009 == 0) and not self._has_warned_of_zeros:
            self._warn_if_unused(due, given)
        self._steps += 1
        self.launch(due, given, self._hyperparameters(groups) if hypers is None else hypers, commit)
        self.upkeep.add_to(commit, due, given)
        if grads is None:
            commit.calls.append(self._dropping([weights[number] for number in due]))
        if distributed.is_running() and replicated.seen() and engine.current_pass() is not None:
            # On one rank, where it is allowed, DDP goes on to fill `.grad` with what is applied here.
            defer(drop_gradients, self)

    def check(self) -> None:
        if distributed.is_running():
            refuse_fsdp((own.owner.name, own.owner.module()) for own in self.members if own.weight.requires_grad)
            refuse_replicas(self._owners, self.parameters())
        if not self.attributes["_in_backward"] or engine.current_pass() is None:
            self.refuse_if_lost()

    def refuse_if_lost(self) -> None:
        if lost := self.lost:
            raise UsageError(
                f"The tables {lost} were released, or a newer optimizer has taken over. Step that one, or use exclude=."
            )

    def grads(self) -> Grads:
        grads = super().grads()
        if self.attributes["_in_backward"] and self.lost:  # its other tables go on being trained
            return [grad if owner.text else None for grad, owner in zip(grads, self._owners, strict=True)]
        return grads

    def drop_gradients(self) -> None:
        with self.lock:
            weights = self.parameters()
            self._dropping([weights[number] for number in with_gradients(self.grads())])()

    def parameters(self) -> list[Tensor]:
        if torch.compiler.is_dynamo_compiling():
            return [own["weight"] for own in self._first]
        try:
            return list(map(_weight, self._first))
        except KeyError:
            names = [member.owner.name for member in self.members if "weight" not in member.parameters[0]]
            raise UsageError(
                f"The weights of the tables {names} are now computed, and cannot be updated in place. Call the "
                "optimizer's release(), and construct another with exclude=."
            ) from None

    def numbers(self) -> list[Any]:
        """`settings.read(group).values`, of numbers that may be symbolic."""
        numbers = []
        for position, group in enumerate(self.groups):
            for option in self.attributes["_options"]:
                value = self._rate(position) if option == "lr" else group[option]
                for item in value if isinstance(value, tuple | list) else [value]:
                    if item is None or isinstance(item, bool | str):
                        traced.guard(item)
                    elif not isinstance(item, int | float) or settings.is_valid(option, item):
                        numbers.append(item)
        return numbers

    def tensors(self, step: TracedStep) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        weights = [self._first[number]["weight"] for number in step.written]
        names = [] if step.on_host else ["step", *(name for name, _ in self.attributes["_declared_state"])]
        state = [self.attributes["state"][weight][name] for weight in weights for name in names]
        return weights, state, [self.seeds[number] for number in step.written if names and number in self.seeds]

    def is_for_host(self, graded: Sequence[int]) -> bool:
        traced.guard(tuple(owner.text for owner in self._owners))
        return len(self._hosted) > 0 or len({self._first[number]["weight"].device for number in graded}) > 1

    def plan_trace(self, graded: Sequence[int]) -> tuple[list[int], list[int]]:
        self.check()
        if not self.attributes["_in_backward"]:
            self._stop_reminding()
        self.refresh(self._current_groups())
        # A table in host memory is left out: its cache would take the graph for a stranger.
        return [number for number in graded if self._owners[number].placement == "device"], []

    def kernels(self, backend: str) -> tuple[dict[int, RowType], list[Sweep]]:
        shapes, pairs = self._shapes(self._current_groups()), zip(self.members, self.parameters(), strict=True)
        return {id(w): RowType(w.shape[1], w.dtype, self.rule(shapes[member.group], w)) for member, w in pairs}, []

    def _step(self, grads: Grads | None, hypers: Tensor | None) -> None:
        commit = Commit()
        self.prepare(grads, hypers, commit)
        commit.apply()

    def _stop_reminding(self) -> None:
        self.hook = None
        for owner in self._owners:
            owner.unhook()

    def _rate(self, position: int) -> Any:
        """Of a group, which follows the leader unless the program has set its rate. Dynamo traces this."""
        group, (peak, rates), leader = self.groups[position], self.rates, self.leader
        own = group["lr"]
        if leader is None or not peak or position >= len(rates) or "initial_lr" in group:
            return own
        # Unlike ==, these leave a float an input of the graph.
        if not isinstance(own, int | float) or own < rates[position] - 1e-15 or own > rates[position] + 1e-15:
            return own
        return leader.groups[0]["lr"] * (rates[position] / peak)

    def _current_groups(self) -> Sequence[Group]:
        if self.leader is None:
            return self.groups
        return [{**group, "lr": self._rate(position)} for position, group in enumerate(self.groups)]

    def _shapes(self, groups: Sequence[Group]) -> list[settings.Shape]:
        return [settings.read(group, self.attributes["_options"]).shape for group in groups]

    def _hyperparameters(self, groups: Sequence[Group]) -> tuple[float, ...]:
        return sum((settings.read(group, self.attributes["_options"]).values for group in groups), ())

    def _dropping(self, weights: Sequence[Tensor]) -> Callable[[], Any]:
        """A C call that drops these `.grad`s, or empties them: freeing one would crash another thread's backward."""
        if weights and self._thread != threading.get_ident() and not self.attributes["_in_backward"]:
            self._thread = None
            grads: list[Any] = [weight.grad for weight in weights]
            if all(map(held.is_small, grads)):
                return assignment([grad.content for grad in grads], "parts", itertools.repeat(()))
        return assignment(weights, "grad", itertools.repeat(None))

    def _note_ordinary(self, due: Sequence[int], grads: Grads) -> None:
        for number in due:
            if self._owners[number].placement == "cached" and not isinstance(grads[number], held.HeldGradient):
                raise UsageError(
                    f"Table {self._owners[number].name!r} got a gradient from outside its lookup, where its cached "
                    'rows are not seen. Use placement="host" or "device" for a table that is also used densely.'
                )
        if any(group["lr"] for group in self._current_groups()):  # a distributed checkpoint steps zeros at a rate of 0
            self.note_dense({number: cause for number in due if (cause := held.dense_cause(grads[number]))}, _BY_ROWS)

    def _warn_if_unused(self, due: Sequence[int], grads: Grads) -> None:
        """AOTAutograd makes zeros of the gradient of an output that is not used, and leaves no trace of that.

        Looking takes a pass over the gradients and makes a GPU wait, so only a few steps do.
        """
        is_noop = vars(type(self.optimizer)).get("_zero_grad_is_noop")  # a subclass may have another rule
        moves = [group["weight_decay"] or group["max_norm"] or not is_noop for group in self.groups]
        suspects = [n for n in due if moves[self.members[n].group] and held.is_compiled(grads[n])]
        gradients = held.gradients_of((n, *self.seats[n][:2], grads[n]) for n in suspects)
        if names := [self._owners[number].name for gradient in gradients for number in idle_tables(gradient)]:
            self._has_warned_of_zeros = True
            message = (
                f"A compiled backward gave the tables {names} a gradient that is all zero, as it does for an output "
                "that the loss does not use. Their rows count as touched, so momentum and weight decay move them. "
                "Detach an unused output inside the compiled function, or leave it out."
            )
            callers.warn(message)

    def _dependencies(self, groups: Sequence[Group]) -> tuple[object, Sequence[Any]]:
        # The seats keep these tensors and caches alive, so no other can take the id of one.
        weights, state = self.parameters(), map(dict.values, self.attributes["state"].values())
        identities = list(map(id, [*weights, *(own.get("weight") for own in self._tied)]))
        hosted = [(member.device, cache.find(member.weight)) for member in self._hosted]
        return (self._shapes(groups), self.seed, identities, hosted), [*weights, *itertools.chain(*state)]

    def _make_seats(self, groups: Sequence[Group], wanted: set[int]) -> dict[int, Seat]:
        if self.seed is None:
            self.seed = torch.initial_seed()  # drawing one would shift the random numbers that the model gets
        weights = [{id(own.get("weight")) for own in member.parameters} for member in self.members]
        if len(set().union(*weights)) != len(weights) or max(map(len, weights)) > 1:
            raise UsageError("Tables were tied or untied after their optimizer was constructed. Construct a new one.")
        shapes, seats = self._shapes(groups), {}
        first_hypers = [0, *itertools.accumulate(len(shape.names()) for shape in shapes)]
        for number, member in enumerate(self.members):
            state, owner, weight = self.state(member), member.owner, member.weight
            rule = self.rule(shapes[member.group], weight)
            _check_state(member, state, rule)
            if owner.text:
                owner.text = _text_for(groups[member.group])
                owner.note(weight)
            self.seeds.pop(number, None)
            if rule.stochastic_rounding:
                salted = (self.seed * 0x2545F4914F6CDD1D + number * 0x9FB21C651E98DF25) % 2**63
                self.seeds[number] = torch.tensor(salted, device=weight.device)
            tensors, first_hyper = [state[name] for name, _ in rule.state], first_hypers[member.group]
            target = Target(weight, rule, state["step"], tensors, self.seeds.get(number), first_hyper)
            placement = owner.placement.replace("cached", "host")
            spec = TableSpec(owner.name, weight.shape[0], weight.shape[1], placement=placement)
            seats[number] = Seat(spec, member.device, target)
        return seats


def _text_for(group: Group) -> str:
    return owners.HELD if group["max_gradient"] is None else owners.TERMS


@torch.inference_mode(False)
def _place(
    state: dict[str, Tensor], declared: Sequence[tuple[str, bool]], weight: Tensor, device: Any, is_keyed: bool
) -> None:
    """Makes the state where it belongs, with the values that it has had."""
    if by_id.is_packed(state):
        return state.update({name: own.to(weight.device) for name, own in state.items()})
    shapes = {"step": (), **{name: tuple(weight.shape[: 2 - rowwise]) for name, rowwise in declared}}
    placed = {}
    for name, shape in shapes.items():
        if is_keyed and shape and (name not in state or state[name].is_meta):
            placed[name] = by_id.blank(weight, shape)
            continue
        # A GPU would cross the bus twice for the 4 bytes of a host table's rowwise state.
        new = empty_table(shape, torch.float32 if shape else torch.int64, device if len(shape) == 1 else weight.device)
        placed[name] = new.zero_() if (old := state.get(name)) is None or old.is_meta else new.copy_(old)
    return state.update(placed)


def _check_state(member: Member, state: dict[str, Tensor], rule: Rule) -> None:
    name, weight = member.owner.name, member.weight
    expected = [("step", torch.int64, weight.shape[:0])]
    expected += [(key, torch.float32, weight.shape[:1] if rowwise else weight.shape) for key, rowwise in rule.state]
    for key, dtype, shape in expected:
        tensor = state[key]
        is_within_reach = tensor.device in (weight.device, member.device)
        if (tensor.dtype, tensor.shape) != (dtype, shape) or not is_within_reach or not tensor.is_contiguous():
            raise ShapeError(
                f"The optimizer's state {key!r} of table {name!r} must be a contiguous {dtype_name(dtype)} tensor of "
                f"shape {tuple(shape)} on {weight.device}. Write to it in place, or use load_state_dict()."
            )
