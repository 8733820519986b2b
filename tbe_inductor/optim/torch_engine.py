"""The step of a `torch.optim` optimizer that has tables of ours, eager and traced. Torch steps its other Parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import distributed, engine
from ..modules import watched
from ..ops import held, owners
from ..ops.training import TracedStep
from ..runtime.commit import Commit, assignment, restoring, uninterruptible
from ..runtime.handles import named_by
from . import formulas, penalties, stepping, traced
from .engine import Grads, Group, with_gradients
from .formulas import Formula
from .replicas import refuse_fsdp
from .sleep import State, entries_of
from .torch_tables import TorchTables

_BY_ROWS = "Only rows that are not all zero count as touched."


class TorchEngine(TorchTables):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self.companions: list[Any] = []  # the `tbe.optim` optimizers that it steps too
        self.added: list[Tensor] = []  # their tables, which the last group has been given
        self.loading: list[Any] = []  # their state dicts, while torch loads the rest
        self.is_zeroed = False  # by the graph that is being traced
        self.formulas: list[Formula] = []  # of each group, in a traced step

    def share_state(self) -> None:
        """Shows the companions' state as the optimizer's own."""
        for companion in self.companions:
            self.attributes["state"].update(companion.state)

    # An eager step.

    def _step(self, grads: Grads | None, hypers: Tensor | None) -> None:
        optimizer, parameters, groups, commit = self.optimizer, self.parameters(), self.groups, Commit()
        is_traced, given = grads is not None, self.grads() if grads is None else grads
        _compat.note_step(optimizer)
        if distributed.is_running():
            refuse_fsdp((owner.name, owner.module()) for owner in map(owners.of, parameters) if owner)
        self.is_zeroed = False
        self.share_state()
        if hypers is not None and hypers.is_cpu:
            rows = hypers.view(len(groups), -1).tolist()
            groups = list(map(self.formula.with_numbers, groups, rows))

        graded = with_gradients(given)
        followers = {id(weight) for companion in self.companions for weight in companion._tbe.parameters()}
        own = [number for number in graded if id(parameters[number]) not in followers] if followers else graded
        due = self._due(own, given, groups, is_traced) if self.formula else []
        rest = sorted(set(own).difference(due))
        companions = () if is_traced else self.companions
        if "found_inf" in self.attributes:  # GradScaler leaves its work to a `fused=True` optimizer
            ours = [given[number] for number in set(graded).difference(rest)]
            if not stepping.unscale(ours, self.attributes.get("grad_scale"), self.attributes["found_inf"]):
                due, companions = [], ()

        if due:
            self._count_on_host(due, commit)
            numbers = [*map(float, self._numbers(groups))] if hypers is None else hypers
            self.launch(due, given, penalties.with_factors(self, given, numbers, groups), commit)
        others = [companion for companion in companions if not companion._has_plain_step()]
        for companion in companions:
            if companion not in others:
                _compat.note_step(companion)
                companion._tbe.prepare(None, None, commit)
        commit.calls += [companion.step for companion in others]
        if rest or not self.formula:
            self._add_torchs_step(rest, given, groups, commit)
        self.upkeep.add_to(commit, [*due, *rest], given)

        penalties.keep_bases(self, due, given, groups, commit)
        apply = uninterruptible(commit.apply) if others else commit.apply
        if is_traced and rest:
            weights = [parameters[number] for number in rest]
            restore = functools.partial(_assign_grads, weights, [weight.grad for weight in weights])
            _assign_grads(weights, [_as_grad(given[number], parameters[number]) for number in rest])
            restoring(apply, restore)
        else:
            apply()

    def _due(self, graded: Sequence[int], grads: Grads, groups: Sequence[Group], is_traced: bool) -> list[int]:
        """The tables that our kernels step."""
        wanted = [number for number in graded if held.is_small(grads[number])]
        if len(wanted) < len(graded):
            # Torch's own SGD adds a sparse gradient in less time than we take to hand it over.
            takes_sparse = self.formula is not formulas.SGD or any(group["momentum"] for group in groups)
            others = set(graded).difference(wanted)
            wanted += [n for n in others if self.touched_only or (takes_sparse and grads[n].is_sparse)]
        wanted = penalties.admit(self, wanted, grads)
        self.hide_state(wanted)
        self.refresh(groups, wanted)
        due = [number for number in wanted if number in self.seats]
        if self.touched_only or len(due) < len(graded):
            self._note_slow([number for number in graded if number in self.owners], grads, is_traced)
        return due

    def _note_slow(self, tables: Sequence[int], grads: Grads, is_traced: bool) -> None:
        """A first dense gradient may come from a use that watching the weight keeps small. A second is warned of."""
        parameters, causes = self.parameters(), {}
        for number in tables:
            weight, owner = parameters[number], self.owners[number]
            cause = self.left.get(number) or held.dense_cause(grads[number])
            if not cause or (owners.is_tiny(weight) and not self.touched_only):
                continue
            owner.until_watch -= 1
            can_watch = owner.until_watch < 0 and not is_traced and not self.touched_only
            if cause == held.OTHER_USE and can_watch and not _compat.has_gradient_hooks(weight):
                watched.watch(weight, owner)
                continue
            if not owner.gains_by_watch:
                watched.unwatch(weight)
            causes[number] = cause
        self.note_dense(causes, _BY_ROWS * self.touched_only)

    def _add_torchs_step(self, rest: Sequence[int], grads: Grads, groups: Sequence[Group], commit: Commit) -> None:
        optimizer, parameters = self.optimizer, self.parameters()
        for number in rest:
            weight, grad = parameters[number], grads[number]
            if (isinstance(grad, held.HeldGradient) or owners.is_watched(weight)) and id(weight.grad) == id(grad):
                # It is held again after the step, or zeroing it in place would leave it dense for good.
                weight.grad = held.ordinary(grad)
                commit.afterwards.append(functools.partial(_hold_again, weight, grad))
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
        parameters, positions, state = self.parameters(), self.positions(), []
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
        return len(self.penalised) > 0 or _is_unusual(self.handle, tuple(graded))

    def plan_trace(self, graded: Sequence[int]) -> tuple[list[int], list[int]]:
        parameters, positions = self.parameters(), self.positions()
        self.formulas = list(map(self.formula_of, self.groups))
        self.share_state()
        self.refresh(self.groups, graded)
        self.note_dense({number: cause for number in graded if (cause := self.left.get(number))})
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
        is_odd = any(self.left.get(number) for number in graded) or len(set(map(id, weights))) < len(weights)
        is_odd |= any(weight.is_complex() for weight in weights) or len({weight.device for weight in weights}) > 1
        return is_odd or self.formula is formulas.SparseAdam

    def _traced_state(self, number: int, weight: Tensor, formula: Formula) -> list[Tensor]:
        """Its count of steps, and the formula's tensors."""
        state = entries_of(self.attributes["state"][weight]) if formula.state() else {}
        return [
            state["step"] if formula.counts_steps else self.counts[number],
            *(state[own] for own in formula.state()),
        ]

    def _step_dense(self, numbers: Sequence[int], values: Sequence[Tensor]) -> None:
        parameters, positions, width = self.parameters(), self.positions(), len(self.formula.options)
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


def _hold_again(weight: Tensor, grad: Tensor) -> None:
    if weight.grad is held.ordinary(grad) and not grad.is_sparse and not grad.requires_grad:
        weight.grad = held.around(grad)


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
