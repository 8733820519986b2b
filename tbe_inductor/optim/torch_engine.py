"""The tables of a `torch.optim` optimizer, with their state in torch's form. Torch steps all its other Parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import distributed, engine
from ..errors import CheckpointError, ShapeError
from ..launch import Target
from ..ops import held, owners
from ..ops.training import TracedStep
from ..runtime.commit import Commit, assignment, restoring, uninterruptible
from ..runtime.handles import named_by
from ..runtime.loader import unsupported_device
from ..spec import TableSpec
from ..templates import RowType, Sweep
from . import formulas, slow, stepping, traced
from .engine import Engine, Grads, Group, Seat, with_gradients
from .formulas import Formula
from .replicas import refuse_fsdp
from .sleep import Clock, State, empty_like_table, entries_of

_OFTEN = 20  # steps in a row
_BY_ROWS = "Only rows that are not all zero count as touched."


class TorchEngine(Engine):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self.formula: Any = formulas.formula_for(type(optimizer))  # None if the class has a step of its own
        self.touched_only = False
        self.companions: list[Any] = []  # the `tbe.optim` optimizers that it steps too
        self.added: list[Tensor] = []  # their tables, which the last group has been given
        self.loading: list[Any] = []  # their state dicts, while torch loads the rest
        self.is_zeroed = False  # by the graph that is being traced
        self.clocks: dict[int, Clock] = {}
        self.counts: dict[int, Tensor] = {}  # of steps, where torch has no tensor of them
        self.formulas: list[Formula] = []  # of each group, in a traced step
        self._has_warned_of_watching = False

    def forget(self) -> None:
        super().forget()
        self._left: dict[int, str] = {}  # Parameters that are torch's to step, with the reason if they are tables
        self._kept: list[tuple[Tensor, dict[str, Any], Sequence[str]]] = []  # each seat's weight, state and its names
        self._sleepers: list[State] = []
        self._tables: set[int] = set()

    def release(self) -> None:
        self.forget()
        state = self.attributes["state"]
        state.update({weight: dict(own) for weight, own in state.items() if isinstance(own, State)})

    def formula_of(self, group: Group) -> Formula:
        return formulas.interned(self.formula, formulas.Flags.of(group, self.formula.flag_names), self.touched_only)

    def obstacle(self, weight: Tensor, group: Group) -> str:
        """What keeps the kernels from stepping this table, whatever its gradient."""
        if weight.dtype != torch.float32:
            return f"it is {weight.dtype}, in which torch also keeps its state"
        if reason := unsupported_device(weight.device) or ("" if weight.is_contiguous() else "it is not contiguous"):
            return reason
        if group.get("differentiable") or any(isinstance(beta, Tensor) for beta in group.get("betas", ())):
            return "its group is differentiable, or has tensors for betas"
        if group.get("capturable"):
            return "its group is capturable, and a CUDA graph cannot replay our host's part of a step"
        return "its optimizer lists it twice" if sum(own is weight for own in group["params"]) > 1 else ""

    # An eager step.

    def _step(self, grads: Grads | None, hypers: Tensor | None) -> None:
        optimizer, parameters, groups, commit = self.optimizer, self.parameters(), self.groups, Commit()
        is_traced, given = grads is not None, self.grads() if grads is None else grads
        _compat.note_step(optimizer)
        if distributed.is_running():
            refuse_fsdp((owner.name, owner.module()) for owner in map(owners.of, parameters) if owner)
        self.is_zeroed = False
        if hypers is not None and hypers.is_cpu:
            rows = hypers.view(len(groups), -1).tolist()
            groups = list(map(self.formula.with_numbers, groups, rows))

        graded = with_gradients(given)
        followers = {id(weight) for companion in self.companions for weight in companion._tbe.parameters()}
        own = [number for number in graded if id(parameters[number]) not in followers] if followers else graded
        self._hide_state()
        due = self._due(own, given, groups) if self.formula else []
        rest = sorted(set(own).difference(due))
        companions = () if is_traced else self.companions
        if "found_inf" in self.attributes:  # GradScaler leaves its work to a `fused=True` optimizer
            ours = [given[number] for number in set(graded).difference(rest)]
            if not stepping.unscale(ours, self.attributes.get("grad_scale"), self.attributes["found_inf"]):
                due, companions = [], ()

        if due:
            self._count_on_host(due, commit)
            self.launch(due, given, [*map(float, self._numbers(groups))] if hypers is None else hypers, commit)
        others = [companion for companion in companions if not companion._has_plain_step()]
        for companion in companions:
            if companion not in others:
                _compat.note_step(companion)
                companion._tbe.prepare(None, None, commit)
        commit.calls += [companion.step for companion in others]
        if rest or not self.formula:
            self._add_torchs_step(rest, given, groups, commit)

        apply = uninterruptible(commit.apply) if others else commit.apply
        if is_traced and rest:
            weights = [parameters[number] for number in rest]
            restore = functools.partial(_assign_grads, weights, [weight.grad for weight in weights])
            _assign_grads(weights, [_as_grad(given[number], parameters[number]) for number in rest])
            restoring(apply, restore)
        else:
            apply()

    def _due(self, graded: Sequence[int], grads: Grads, groups: Sequence[Group]) -> list[int]:
        """The tables that our kernels step."""
        by_rows = [n for n in graded if type(grads[n]) is not Tensor or grads[n].is_sparse or self.touched_only]
        causes = {n: cause for n in by_rows if (cause := held.dense_cause(grads[n]))}
        wanted = by_rows if self.touched_only else [n for n in by_rows if n not in causes]
        self.refresh(groups, wanted)
        due = [number for number in wanted if number in self.seats]
        if causes or len(due) < len(graded):
            causes = {n: self._left.get(n) or held.dense_cause(grads[n]) for n in graded if n in self._tables}
            self.note_dense({n: cause for n, cause in causes.items() if cause}, _BY_ROWS * self.touched_only)
        return due

    def _add_torchs_step(self, rest: Sequence[int], grads: Grads, groups: Sequence[Group], commit: Commit) -> None:
        optimizer, parameters = self.optimizer, self.parameters()
        for number in rest:
            if isinstance(grads[number], held.HeldGradient) and parameters[number].grad is grads[number]:
                parameters[number].grad = held.ordinary(grads[number])
        step = _compat.without_hooks(type(optimizer).step)
        if not self.formula:  # it may keep anything on itself. By then its companions' tables have no gradients.
            commit.calls.append(functools.partial(step, optimizer))
            return
        # Torch's step comes first, so that the tables stay as they are if it raises.
        chosen = {id(parameters[number]) for number in rest}
        shown = [{**group, "params": [own for own in group["params"] if id(own) in chosen]} for group in groups]
        commit.calls.insert(0, functools.partial(step, with_groups(optimizer, shown)))

    def _count_on_host(self, due: Sequence[int], commit: Commit) -> None:
        """SparseAdam counts its steps in an int."""
        for number in due if self.formula is formulas.SparseAdam else ():
            state = self.attributes["state"][self.seats[number].target.weight]
            self.counts[number].fill_(state["step"])
            commit.calls.append(functools.partial(state.__setitem__, "step", state["step"] + 1))

    def _hide_state(self) -> None:
        shown = [state for state in self._sleepers if state.is_shown]
        if due := [state for state in shown if state.is_due_to_hide()]:
            self.forget()
            for state in due:
                state.hide()
        is_slow = any(state.shown_steps >= _OFTEN and state.is_shown for state in shown)
        if is_slow and not self._has_warned_of_watching and not self.has_warned:
            self._has_warned_of_watching = True
            slow.warn(
                "optimizer.state is read after every step, or the program has kept one of its tensors, as in a "
                "checkpoint that it has loaded. Each step then updates all rows of the table, so that it stays current."
            )

    # Seats.

    def _is_settled(self, wanted: set[int]) -> bool:
        return not wanted.difference(self.seats, self._left)

    def _dependencies(self, groups: Sequence[Group]) -> tuple[object, Sequence[Any]]:
        state, formulas = self.attributes["state"], list(map(self.formula_of, groups))
        options = [
            (f, f.decay_rates(g), g.get("capturable"), *map(id, g["params"]))
            for f, g in zip(formulas, groups, strict=True)
        ]
        entries = [id(state.get(weight)) for weight, _, names in self._kept if names]
        tensors = [entries_of(own).get(name) for _, own, names in self._kept for name in names]
        return (options, entries), [*(weight for weight, _, _ in self._kept), *tensors]

    def _make_seats(self, groups: Sequence[Group], wanted: set[int]) -> dict[int, Seat]:
        seats, self._left, self._kept, self._sleepers = {}, {}, [], []
        members = [(weight, g) for g, group in enumerate(groups) for weight in group["params"]]
        self._tables = {number for number, (weight, _) in enumerate(members) if owners.of(weight)}
        for number in sorted(wanted.intersection(range(len(members)))):
            weight, g = members[number]
            if (owner := owners.of(weight)) is None:
                self._left[number] = ""
            elif obstacle := self.obstacle(weight, groups[g]) or self._foreign_state(weight):
                self._left[number] = obstacle
            else:
                seats[number] = self._seat(number, owner.name, weight, groups[g], g * len(self.formula.options))
        return seats

    def _seat(self, number: int, name: str, weight: Tensor, group: Group, first_hyper: int) -> Seat:
        formula, all_state = self.formula_of(group), self.attributes["state"]
        names, is_new = formula.state(), weight not in all_state
        count = self.init_state(number, weight, group, formula, name)
        state, clock = all_state[weight] if names else {}, None
        if formula.has_stamps:
            clock = self.clocks.get(number)
            is_own = isinstance(state, State) and state.clock is clock
            if not (clock and clock.fits(weight, formula, group) and is_own == formula.sleeps):
                clock = self.clocks[number] = Clock(weight, formula, group, is_new)
                if formula.sleeps:
                    state = all_state[weight] = _adopted(state, clock, is_new)
        if isinstance(state, State) and state.clock is not clock:
            state = all_state[weight] = dict(state)
        tensors = [entries_of(state)[own] for own in names]
        if wrong := [own for own, tensor in zip(names, tensors, strict=True) if tensor.shape != weight.shape]:
            raise ShapeError(f"The optimizer's state {wrong} of table {name!r} is not of the table's shape.")
        if isinstance(state, State):
            self._sleepers.append(state)
        self._kept.append((weight, state, (*names, *["step"] * (number not in self.counts)) if names else ()))

        dim, ticks, stamps = weight.shape[1], clock and clock.ticks, [clock.stamps] if clock else []
        target = Target(weight, formula.rule(dim), ticks, [*tensors, *stamps], None, first_hyper, None, count)
        sweeps = [(target._replace(rule=rule), visits) for rule, visits in formula.sweeps(dim)]
        return Seat(TableSpec(name, len(weight), dim, "sum", None), weight.device, target, sweeps)

    def _foreign_state(self, weight: Tensor) -> str:
        for name, own in entries_of(self.attributes["state"].get(weight, {})).items():
            is_like = not isinstance(own, Tensor) or own.dtype == weight.dtype
            if not is_like or (name != "step" and isinstance(own, Tensor) and not _is_plain(own, weight.device)):
                return f"its optimizer's state {name!r} is not a contiguous float32 tensor on its device"
        return ""

    @torch.inference_mode(False)
    def init_state(self, number: int, weight: Tensor, group: Group, formula: Formula, name: str) -> Tensor:
        """Makes what torch would at a Parameter's first step. Returns the float32 count of its steps."""
        names = formula.state()
        state = self.attributes["state"][weight] if names else {}
        missing = [own for own in (*["step"] * formula.counts_steps, *names) if entries_of(state).get(own) is None]
        if missing and state and formula.counts_steps:
            raise CheckpointError(
                f"The optimizer's state of {name!r} lacks {missing}. Load a state dict that has them."
            )
        for own in missing:
            if own == "step":
                state[own] = (
                    0 if self.formula is formulas.SparseAdam else torch.zeros((), dtype=torch.float32, device="cpu")
                )
            else:
                state[own] = empty_like_table(weight).fill_(
                    self.attributes["defaults"].get("initial_accumulator_value", 0)
                )
        for own in names:
            if entries_of(state)[own].is_sparse:
                state[own] = state[own].to_dense()
        if isinstance(count := state.get("step"), Tensor) and self.formula.counts_steps:
            if count.device != weight.device:  # a kernel advances it, unless the batch is bad
                count.data = count.data.to(weight.device)
            return count
        # Torch's SGD starts its momentum from the first gradient.
        if missing or number not in self.counts or self.counts[number].device != weight.device:
            self.counts[number] = torch.tensor(float(not missing), dtype=torch.float32, device=weight.device)
        return self.counts[number]

    def kernels(self, backend: str) -> tuple[dict[int, RowType], list[Sweep]]:
        groups = self.groups if self.formula else ()
        tables = [(w, self.formula_of(group)) for group in groups for w in group["params"] if owners.of(w)]
        sweeps = [
            Sweep(backend, RowType(weight.shape[1], weight.dtype, rule), visits)
            for weight, formula in tables
            if not owners.of(weight).is_rule  # type: ignore[union-attr]
            for rule, visits in formula.sweeps(weight.shape[1])
        ]
        return {id(w): RowType(w.shape[1], w.dtype, formula.rule(w.shape[1])) for w, formula in tables}, sweeps

    # A traced step. Torch's own breaks the graph on purpose, so dense parameters go through our formulas too.

    def trace_step(self) -> None:
        for companion in self.companions:
            traced.step(companion._tbe)
        # A loop that zeroes before each backward has no use for the gradients afterwards.
        traced.step(self, not self.is_zeroed, self._step_dense)
        self.is_zeroed = False

    def trace_zero_grad(self, set_to_none: bool = True) -> None:
        self.is_zeroed = set_to_none
        for parameter in self.parameters():
            if set_to_none or parameter.grad is None:
                parameter.grad = None
            elif _is_table(parameter):
                parameter.grad = torch.ops.tbe_inductor.earlier_grad.default(parameter, True)
            else:
                parameter.grad = torch.zeros_like(parameter)

    def numbers(self) -> list[Any]:
        return self._numbers(self.groups)

    def _numbers(self, groups: Sequence[Group]) -> list[Any]:
        return [number for group in groups for number in self.formula.numbers(group)]

    def tensors(self, step: TracedStep) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        parameters, positions, state = self.parameters(), self._positions(), []
        for number in () if step.on_host else step.written:
            formula = self.formulas[positions[number]]
            clock = [self.clocks[number].ticks, self.clocks[number].stamps] if formula.has_stamps else []
            state += [*clock[:1], *self._traced_state(number, parameters[number], formula), *clock[1:]]
        return [traced.as_real(parameters[number]) for number in step.written], state, []

    def is_for_host(self, graded: Sequence[int]) -> bool:
        parameters, state = self.parameters(), self.attributes["state"]
        for position, (group, formula) in enumerate(zip(self.groups, self.formulas, strict=True)):
            traced.guard((tuple(formulas.Flags.of(group, self.formula.flag_names)), self.touched_only))
            for now, then in zip(formula.decay_rates(group), _rates(self.handle, position), strict=True):
                # They are equal. This makes Dynamo guard on each, and unlike == leaves a float an input of the graph.
                if now < float(then) - 1e-12 or now > float(then) + 1e-12:
                    raise AssertionError
        for number in graded:
            own = state[parameters[number]] if number in self.clocks else None
            if isinstance(own, State) and own.is_shown and not own.is_pinned:
                return True  # only the host can find out that the program has let go of it
            traced.guard(self.clocks[number].signature if number in self.clocks else "")
        return _is_unusual(self.handle, tuple(graded))

    def plan_trace(self, graded: Sequence[int]) -> tuple[list[int], list[int]]:
        parameters, positions = self.parameters(), self._positions()
        self.formulas = list(map(self.formula_of, self.groups))
        self.refresh(self.groups, graded)
        self.note_dense({number: cause for number in graded if (cause := self._left.get(number))})
        others = [number for number in graded if number not in self.seats]
        for number in () if _is_unusual(self.handle, graded) else others:
            weight, g = parameters[number], positions[number]
            count = self.init_state(number, weight, self.groups[g], self.formulas[g], f"parameter {number}")
            for tensor in (count, *self.attributes["state"].get(weight, {}).values()):
                if isinstance(tensor, Tensor):
                    engine.mark_static(tensor)
        once = {id(parameters[number]): number for number in others}
        return [number for number in graded if number in self.seats], list(once.values())

    def is_unusual(self, graded: Sequence[int]) -> bool:
        """Whether a step needs more of torch's code than our formulas have."""
        weights = [self.parameters()[number] for number in graded]
        is_odd = any(self._left.get(number) for number in graded) or len(set(map(id, weights))) < len(weights)
        is_odd |= any(weight.is_complex() for weight in weights) or len({weight.device for weight in weights}) > 1
        return is_odd or self.formula is formulas.SparseAdam

    def _positions(self) -> list[int]:
        """Of each Parameter's group."""
        return [position for position, group in enumerate(self.groups) for _ in group["params"]]

    def _traced_state(self, number: int, weight: Tensor, formula: Formula) -> list[Tensor]:
        """Its count of steps, and the formula's tensors."""
        state = entries_of(self.attributes["state"][weight]) if formula.state() else {}
        return [
            state["step"] if formula.counts_steps else self.counts[number],
            *(state[own] for own in formula.state()),
        ]

    def _step_dense(self, numbers: Sequence[int], values: Sequence[Tensor]) -> None:
        parameters, positions, width = self.parameters(), self._positions(), len(self.formula.options)
        for number in numbers:
            parameter, g = parameters[number], positions[number]
            formula, own = self.formulas[g], values[g * width : (g + 1) * width]
            count, *old = self._traced_state(number, parameter, formula)
            hyper = _Values((*formula.options, "step"), (*own, count.add_(1).double()))
            state = _Values(formula.state(), old)
            parameter.copy_(formula.update(parameter, parameter.grad, state, hyper))  # type: ignore[arg-type]
            for name, tensor in zip(formula.state(), old, strict=True):
                tensor.copy_(getattr(state, name))


class _Values:
    """Dynamo cannot construct a SimpleNamespace."""

    def __init__(self, names: Sequence[str], values: Sequence[Tensor]) -> None:
        for name, value in zip(names, values, strict=True):
            setattr(self, name, value)


def with_groups(optimizer: torch.optim.Optimizer, groups: Sequence[Group]) -> torch.optim.Optimizer:
    """An optimizer with the class and the state of this one, and other groups."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer).copy(), param_groups=groups)
    return twin


def _adopted(entries: dict[str, Any], clock: Clock, is_new: bool) -> State:
    """A state that the program may have kept stays the same object."""
    if isinstance(entries, State):
        entries.show()
        entries.clock = clock
        return entries
    return State.of(entries, clock, is_new)


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    return type(tensor) is Tensor and tensor.device == device and (tensor.is_sparse or tensor.is_contiguous())


def _as_grad(given: Tensor, weight: Tensor) -> Tensor:
    return torch.view_as_complex(given) if weight.is_complex() else held.ordinary(given)


def _assign_grads(weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    assignment(weights, "grad", grads)()


@torch.compiler.assume_constant_result
def _is_table(weight: Tensor) -> bool:
    return owners.of(weight) is not None


@torch.compiler.assume_constant_result
def _is_unusual(handle: Tensor, graded: Sequence[int]) -> bool:
    return named_by(handle).is_unusual(graded)


@torch.compiler.assume_constant_result
def _rates(handle: Tensor, position: int) -> tuple[str, ...]:
    tables = named_by(handle)
    return tuple(map(str, tables.formulas[position].decay_rates(tables.groups[position])))
