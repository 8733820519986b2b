"""The formulas of torch's own optimizers. Each is traced into kernels for a table's rows, and also runs on tensors.

Most of them move a row that has no gradient, but not for long. A row is *awake* while its momentum can still move it
by as much as float32 would show, and a sweep updates it at every step. Then it falls *asleep*: its momentum becomes
0, and the rest of its state only decays, which waits for its next gradient. A row's stamp is the last step that it
has had, counted modulo `PERIOD`, and negated if it is asleep. No row falls asleep while the program watches the state.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace as Values
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..rules import Rule, State, trace
from ..templates import PERIOD, Pass

_COUNTERS = ("step", "counted", "watched")
_FLAGS = ("maximize", "weight_decay", "decoupled_weight_decay", "momentum", "nesterov", "amsgrad", "centered")


class Flags(NamedTuple):
    """All of a parameter group that decides what is computed."""

    maximize: bool
    weight_decay: bool
    decoupled: bool
    momentum: bool
    nesterov: bool
    amsgrad: bool
    centered: bool

    @staticmethod
    def of(group: Mapping[str, Any], known: tuple[str, ...]) -> "Flags":
        """Torch ignores an option that is another optimizer's."""
        return Flags(*(True if name in known and group.get(name) else False for name in _FLAGS))  # noqa: SIM210 (bool() stays symbolic)


class Formula:
    options: ClassVar[tuple[str, ...]]  # the numbers of a group, with "betas" as "beta1" and "beta2"
    flag_names: ClassVar[tuple[str, ...]]
    counts_steps = True  # whether torch's state has a "step"

    def __init__(self, flags: Flags, touched_only: bool, is_penalised: bool) -> None:
        """The rule of a table that `is_penalised` takes two more numbers, "l1" and "l2": the factors of `Penalty`."""
        self.flags, self.touched_only, self.is_penalised = flags, touched_only, is_penalised

    def state(self) -> tuple[str, ...]:
        raise NotImplementedError

    def advance(self, grad: Tensor, state: Values, hyper: Values) -> None:
        raise NotImplementedError

    def move(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        """What is taken from the weight, given the state after `advance`. It is linear in `grad`, plus a constant."""
        raise NotImplementedError

    def decays(self) -> dict[str, str]:
        """The option by which each state is multiplied in a step of a sleeping row."""
        return {}

    def momentum(self) -> str | None:
        """The state that moves a row which has no gradient."""
        return None

    def is_at_rest(self, weight: Tensor, state: Values, hyper: Values) -> Tensor:
        """Whether all that the momentum will ever add is below 2**-40 of the weight, at a rate of 1."""
        left = state.momentum_buffer.abs()
        return (left <= (weight.abs() * (2.0**-40 * (1 - hyper.momentum))).clamp(min=1e-36)).all()

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        if self.is_penalised:
            grad = grad + (hyper.l1 * weight.sign() + hyper.l2 * weight)
        grad = -grad if self.flags.maximize else grad
        if self.flags.weight_decay and self.flags.decoupled:
            weight = weight * (1 - hyper.lr * hyper.weight_decay)
        elif self.flags.weight_decay:
            grad = grad + hyper.weight_decay * weight
        self.advance(grad, state, hyper)
        return weight - self.move(grad, state, hyper)

    def undo(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        """The weight that a penalised `update` was given, from the weight and the state that it left.

        A move that has the weight's sign in it cannot be undone: two weights near zero end in the same place.
        """
        sign, decay = -1 if self.flags.maximize else 1, hyper.weight_decay if self.flags.weight_decay else 0
        kept, slope = (1 - hyper.lr * decay, 0) if self.flags.decoupled else (1, decay)
        gain = self.move(torch.ones_like(grad), state, hyper) - self.move(torch.zeros_like(grad), state, hyper)
        return (weight + self.move(sign * grad, state, hyper)) / (kept - gain * (slope + sign * hyper.l2))

    @classmethod
    def numbers(cls, group: Mapping[str, Any]) -> list[Any]:
        return [group["betas"][int(name[-1]) - 1] if name[:-1] == "beta" else group[name] for name in cls.options]

    @classmethod
    def with_numbers(cls, group: Mapping[str, Any], numbers: Sequence[float]) -> dict[str, Any]:
        given: dict[str, Any] = dict(zip(cls.options, numbers, strict=True))
        if "beta1" in given:
            given["betas"] = given.pop("beta1"), given.pop("beta2")
        return {**group, **given}

    def decay_rates(self, group: Mapping[str, Any]) -> tuple[float, ...]:
        """That sleeping rows are missing."""
        numbers = self.numbers(group)
        return tuple(numbers[self.options.index(option)] for option in self.decays().values() if self.sleeps)

    @property
    def moves_all(self) -> bool:
        """Whether every row has a gradient in every step."""
        return not self.touched_only and (self.is_penalised or (self.flags.weight_decay and not self.flags.decoupled))

    @property
    def sleeps(self) -> bool:
        """Whether steps pass over rows whose state would change."""
        return not self.touched_only and not self.moves_all and bool(self.momentum() or self.decays())

    @property
    def has_stamps(self) -> bool:
        return self.sleeps or self.moves_all

    def passes(self, dim: int) -> tuple[Pass, ...]:
        """Of the sweep that follows each update."""
        if not self.sleeps:
            return (Pass(self.rule(dim, for_sweep=True), "all"),) * self.moves_all
        if not self.momentum():
            return (self.waking(dim),)
        decay = (Pass(_shrinking(dim, self.options), "untouched"),) * self.flags.weight_decay
        return *decay, Pass(self.waking(dim).rule, "renewed"), Pass(self.rule(dim, True), "awake")

    @functools.cache  # noqa: B019 (formulas are few, and interned)
    def waking(self, dim: int) -> Pass:
        """The pass that brings sleeping rows up to date. Without momentum a row sleeps between any two gradients."""

        def update(weight: Tensor, grad: Tensor, old: dict[str, Tensor], values: dict[str, Tensor]) -> Any:
            now, state = _stamp(values["step"] - 1), Values(**old)
            self._decay(state, _age(now, state.stamp), values)
            return weight, [*(getattr(state, name) for name in self.state()), now]

        rule = dataclasses.replace(self._traced(" catching up", update, dim), new_weight=None).interned()
        return Pass(rule, "asleep" if self.momentum() else "watched")

    @functools.cache  # noqa: B019
    def rule(self, dim: int, for_sweep: bool = False) -> Rule:
        def update(weight: Tensor, grad: Tensor, old: dict[str, Tensor], values: dict[str, Tensor]) -> Any:
            # A sweep comes after the update, which has advanced both counts.
            state, hyper = Values(**old), Values(**{**values, "step": values["counted"] + int(not for_sweep)})
            stamp = _stamp(values["step"] - int(for_sweep))
            if self.sleeps and not for_sweep:  # a touched row may have slept
                self._decay(state, _age(stamp, state.stamp) - 1, values)
            elif self.sleeps:  # the first of `passes` has decayed the weights
                hyper.weight_decay = 0
            weight = self.update(weight, grad, state, hyper)
            if for_sweep and (momentum := self.momentum()):
                # Without sleep it would end among the subnormals, which some CPUs take a hundred cycles over.
                is_zero = getattr(state, momentum).abs() < 1e-36
                if self.sleeps:
                    rests = self.is_at_rest(weight, state, hyper) & (hyper.watched == 0)
                    is_zero, stamp = is_zero | rests, torch.where(rests, -stamp, stamp)
                setattr(state, momentum, torch.where(is_zero, 0, getattr(state, momentum)))
            return weight, [*(getattr(state, name) for name in self.state()), *[stamp] * is_stamped]

        is_stamped = self.sleeps if for_sweep else self.has_stamps  # a sweep of all rows stamps them itself
        return self._traced(" with no gradient" * for_sweep, update, dim, is_stamped)

    def _decay(self, state: Values, steps: Tensor, values: dict[str, Tensor]) -> None:
        for name, option in self.decays().items():
            setattr(state, name, getattr(state, name) * (steps * values[option].log().clamp(min=-80)).exp())

    def _traced(self, title: str, update: Any, dim: int, is_stamped: bool = True) -> Rule:
        state = [*(State(name, False) for name in self.state()), *[State("stamp", True)] * is_stamped]
        options = (*self.options, *("l1", "l2") * self.is_penalised)
        return trace(type(self).__name__ + title, update, dim, state, options, counters=_COUNTERS)


@functools.cache
def _shrinking(dim: int, options: tuple[str, ...]) -> Rule:
    """Decoupled weight decay."""

    def update(weight: Tensor, grad: Tensor, old: dict[str, Tensor], values: dict[str, Tensor]) -> Any:
        return weight * (1 - values["lr"] * values["weight_decay"]), []

    return trace("weight decay", update, dim, (), options)


def _stamp(steps: Tensor) -> Tensor:
    """Of a row that has had so many."""
    return steps - (steps / PERIOD).floor() * PERIOD + 1


def _age(now: Tensor, stamp: Tensor) -> Tensor:
    age = now - stamp.abs()
    return torch.where(age < 0, age + PERIOD, age)


class SGD(Formula):
    options = ("lr", "weight_decay", "momentum", "dampening")
    flag_names = ("maximize", "weight_decay", "momentum", "nesterov")
    counts_steps = False

    def state(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.flags.momentum

    def momentum(self) -> str | None:
        return "momentum_buffer" if self.flags.momentum else None

    def advance(self, grad: Tensor, state: Values, hyper: Values) -> None:
        if self.flags.momentum:
            share = torch.where(hyper.step == 1, 1, 1 - hyper.dampening)
            state.momentum_buffer = hyper.momentum * state.momentum_buffer + share * grad

    def move(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        if self.flags.momentum:
            grad = grad + hyper.momentum * state.momentum_buffer if self.flags.nesterov else state.momentum_buffer
        return hyper.lr * grad


class Adagrad(Formula):
    options = ("lr", "weight_decay", "lr_decay", "eps")
    flag_names = ("maximize", "weight_decay")

    def state(self) -> tuple[str, ...]:
        return ("sum",)

    def advance(self, grad: Tensor, state: Values, hyper: Values) -> None:
        state.sum = state.sum + grad * grad

    def move(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        return hyper.lr / (1 + (hyper.step - 1) * hyper.lr_decay) * grad / (state.sum.sqrt() + hyper.eps)


class Adam(Formula):
    options = ("lr", "weight_decay", "beta1", "beta2", "eps")
    flag_names = ("maximize", "weight_decay", "decoupled_weight_decay", "amsgrad")

    def state(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *("max_exp_avg_sq",) * self.flags.amsgrad)

    def decays(self) -> dict[str, str]:
        return {"exp_avg_sq": "beta2"}

    def momentum(self) -> str | None:
        return "exp_avg"

    def advance(self, grad: Tensor, state: Values, hyper: Values) -> None:
        state.exp_avg = state.exp_avg + (1 - hyper.beta1) * (grad - state.exp_avg)
        state.exp_avg_sq = hyper.beta2 * state.exp_avg_sq + (1 - hyper.beta2) * grad * grad
        if self.flags.amsgrad:
            state.max_exp_avg_sq = torch.maximum(state.max_exp_avg_sq, state.exp_avg_sq)

    def move(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        squares = state.max_exp_avg_sq if self.flags.amsgrad else state.exp_avg_sq
        denominator = squares.sqrt() * (1 - hyper.beta2**hyper.step).rsqrt() + hyper.eps
        return hyper.lr / (1 - hyper.beta1**hyper.step) * state.exp_avg / denominator

    def is_at_rest(self, weight: Tensor, state: Values, hyper: Values) -> Tensor:
        """Whether all its later moves add up to less than 2**-24 of the rate, whatever the weight is.

        Each is at most `ratio` times the one before. If that is not below 1, only a momentum of 0 rests.
        """
        ratio = hyper.beta1 * hyper.beta2.clamp(min=1e-30).rsqrt()
        limit = (2.0**-24 * (1 - ratio) * (1 - hyper.beta1**hyper.step)).clamp(min=0)
        return (state.exp_avg.abs() <= (limit * state.exp_avg_sq.sqrt()).clamp(min=1e-36)).all()


class RMSprop(Formula):
    options = ("lr", "weight_decay", "alpha", "eps", "momentum")
    flag_names = ("maximize", "weight_decay", "momentum", "centered")

    def state(self) -> tuple[str, ...]:
        return ("square_avg", *("momentum_buffer",) * self.flags.momentum, *("grad_avg",) * self.flags.centered)

    def decays(self) -> dict[str, str]:
        return dict.fromkeys(("square_avg", *("grad_avg",) * self.flags.centered), "alpha")

    def momentum(self) -> str | None:
        return "momentum_buffer" if self.flags.momentum else None

    def advance(self, grad: Tensor, state: Values, hyper: Values) -> None:
        state.square_avg = hyper.alpha * state.square_avg + (1 - hyper.alpha) * grad * grad
        if self.flags.centered:
            state.grad_avg = state.grad_avg + (1 - hyper.alpha) * (grad - state.grad_avg)
        if self.flags.momentum:
            state.momentum_buffer = hyper.momentum * state.momentum_buffer + self._scaled(grad, state, hyper)

    def move(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        return hyper.lr * (state.momentum_buffer if self.flags.momentum else self._scaled(grad, state, hyper))

    def _scaled(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        variance = state.square_avg - state.grad_avg * state.grad_avg if self.flags.centered else state.square_avg
        return grad / (variance.sqrt() + hyper.eps)


class SparseAdam(Formula):
    options = ("lr", "beta1", "beta2", "eps")
    flag_names = ("maximize",)

    def state(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def advance(self, grad: Tensor, state: Values, hyper: Values) -> None:
        state.exp_avg = state.exp_avg + (1 - hyper.beta1) * (grad - state.exp_avg)
        state.exp_avg_sq = state.exp_avg_sq + (1 - hyper.beta2) * (grad * grad - state.exp_avg_sq)

    def move(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        rate = hyper.lr * (1 - hyper.beta2**hyper.step).sqrt() / (1 - hyper.beta1**hyper.step)
        return rate * (state.exp_avg / (state.exp_avg_sq.sqrt() + hyper.eps))


def formula_for(optimizer: type) -> type[Formula] | None:
    """None unless the class steps as one of torch's does. AdamW is Adam with an option."""
    for formula in (SGD, Adagrad, Adam, RMSprop, SparseAdam):
        theirs = getattr(torch.optim, formula.__name__)
        if issubclass(optimizer, theirs) and inspect.unwrap(optimizer.step) is inspect.unwrap(theirs.step):  # type: ignore[attr-defined]
            return formula
    return None


@functools.cache
def interned(formula: type[Formula], flags: Flags, touched_only: bool, is_penalised: bool) -> Formula:
    return formula(flags, touched_only, is_penalised)
