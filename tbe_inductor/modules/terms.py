"""Follows an eager program from a watched weight, through the terms of a penalty, to the penalty's value.

That value is taken from the table itself, by an op whose gradient is held. So the terms get no gradient, and those
that are as costly as `weight ** 2` are computed only if the program does something else with them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import engine
from ..callers import program_line
from ..errors import UsageError
from ..ops import owners, penalty, powers
from ..ops.powers import Power

_READ_NO_VALUE = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.__len__}
_READ_NO_VALUE |= {getattr(Tensor, own).__get__ for own in ("shape", "ndim", "dtype", "device", "requires_grad")}
_GIVE_UNWATCHED_ALIASES = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]


class Term(Tensor):
    """What a program has made of a watched weight, and may yet sum."""

    maker: "_Maker"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if others := other_subclasses(types):
            return leave_to(others, function, args, kwargs or {})
        with _compat.without_subclasses():
            is_about_layout = function in _READ_NO_VALUE and args[0].maker.made is None
            if is_about_layout or (cls is Flat and torch.compiler.is_compiling()):
                return function(*args, **kwargs or {})
            return call(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_().__reduce_ex__(protocol)


class Flat(Term):
    """`weight.view(-1)`, which is a real view. If its first use is no penalty, it becomes a plain tensor."""


class _Unmade(Term):
    """Such as `weight ** 2`. It has no memory."""

    @classmethod
    @engine.only_inlined
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _compat.map_leaves(cls, lambda own: own.maker.result().detach(), (args, kwargs or {}))
        return op(*args, **kwargs)


class _Maker:
    """The call that a term is the result of, with the table and the factors as they were then."""

    def __init__(self, power: Power, function: Any, args: Any, kwargs: Any) -> None:
        self.power, self.function = power, function
        self.basis: Any = None if power.is_view else penalty.Basis.of(power.weight)  # a view changes with its table
        self.args, self.kwargs = _mapped(lambda own: own.maker if isinstance(own, Term) else own, args, kwargs)
        self.is_passed_over = False  # by a gradient on its way to the table
        self.made: Tensor | None = None

    def result(self) -> Tensor:
        if self.made is None:
            self.basis.check()
            self.made = self._from(self.power.weight if self.basis.is_current else self.basis.rows())
            note_use(self.power.weight, self.function)
        return self.made

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _from(self, rows: Tensor) -> Tensor:
        """Not from the results of earlier calls, to which the program may have written."""

        def remade(own: Any) -> Any:
            return own._from(rows) if type(own) is _Maker else rows if own is self.power.weight else own

        args, kwargs = _mapped(remade, self.args, self.kwargs)
        with _compat.without_subclasses():
            return self.function(*args, **kwargs)


class _Postponed(torch.autograd.Function):
    """Gives an `_Unmade` a place in the graph, for whatever takes it without asking, as another Function does."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, maker: _Maker) -> Tensor:
        ctx.maker = maker
        refusal = "This function of a table has not been computed. Pass it through `.clone()` first."
        return _compat.wrapper_tensor(_Unmade, maker.power.shape, weight.dtype, weight.device, refusal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        made, weight = ctx.maker.result(), ctx.maker.power.weight
        return torch.autograd.grad(made, weight, grad, True, torch.is_grad_enabled())[0], None


def is_recorded() -> bool:
    """Whether calls go to plain autograd."""
    return torch.is_grad_enabled() and not engine.is_transformed() and not _compat.in_dual_level()


def other_subclasses(types: Iterable[type]) -> tuple[Any, ...]:
    return tuple(own for own in types if not (own is Tensor or own.__name__ == owners.WATCHED or issubclass(own, Term)))


def leave_to(others: tuple[Any, ...], function: Any, args: Any, kwargs: Any) -> Any:
    """Hands a call over as if it had plain tensors. By default a subclass refuses any other."""
    with _compat.without_subclasses():
        _keep_bases(function, _weights_among(args, kwargs), kwargs)
        args, kwargs = _mapped(_plain, args, kwargs)
    results = (own.__torch_function__(function, others, tuple(args), kwargs) for own in others)
    return next((result for result in results if result is not NotImplemented), NotImplemented)


def call(function: Any, args: Any, kwargs: Any) -> Any:
    """Makes a call that has a watched weight or a term among its arguments. Subclasses have to be turned off."""
    name = getattr(function, "__name__", "")
    may_penalise = name.strip("_") in powers.NAMES and not _is_in_place(name) and is_recorded()
    if may_penalise and (result := _penalise(function, name.strip("_"), args, kwargs)) is not None:
        return result
    _keep_bases(function, weights := _weights_among(args, kwargs), kwargs)
    if any(isinstance(own, Term) for own in _flat(args, kwargs)):
        _refuse_lost_gradient(function, args)
        args, kwargs = _mapped(_plain, args, kwargs)
    result = function(*args, **kwargs)
    for weight in weights if getattr(result, "grad_fn", None) else ():
        note_use(weight, function)
    return result


def note_use(weight: Tensor, function: Any) -> None:
    """Keeps the first call that gives a table a dense gradient, for the warning."""
    if (owner := owners.of(weight)) and not owner.other_use:
        owner.other_use = f"`{getattr(function, '__name__', function).strip('_')}` at {program_line()}"


def note_gain(weight: Tensor) -> None:
    if owner := owners.of(weight):
        owner.gains_by_watch = True


def _penalise(function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    args, kwargs = _mapped(lambda own: own.clone() if _is_constant(own) else own, args, kwargs)
    power = powers.follow(name, *_mapped(_as_power, args, kwargs), _is_factor)
    # A scaled table is too common a tensor to put off, and a view of another term would have to share its memory.
    if power is None or not (power.is_view if name in powers.VIEWS else power.power):
        return None
    if power.is_view:
        result = function(*args, **kwargs)
        result.__class__, result.maker = Flat, _Maker(power, function, args, kwargs)
        return result
    for own in _flat(args, kwargs):
        if isinstance(own, Term):
            own.maker.is_passed_over = True
    if power.is_number:
        note_gain(power.weight)
        return power.value(lambda function, *args: function(*args))
    result = _Postponed.apply(power.weight, maker := _Maker(power, function, args, kwargs))
    result.maker = maker
    return result


def _plain(value: Any) -> Any:
    """What a call that is no penalty gets in place of a term."""
    if type(value) is _Unmade:
        return value.maker.result()
    if type(value) is Flat and not value.maker.is_passed_over:  # or a checkpoint's second run would take another way
        value.__class__ = Tensor  # type: ignore[assignment]
        del value.maker
    return value


def _weights_among(args: Any, kwargs: Any) -> list[Tensor]:
    weights = (own.maker.power.weight if type(own) is Flat else own for own in _flat(args, kwargs))
    return list(filter(owners.is_watched, weights))


def _keep_bases(function: Any, weights: list[Tensor], kwargs: Any) -> None:
    """Copies the tables that penalties were taken of, if this call may lead to a write."""
    if _is_in_place(getattr(function, "__name__", "")) or "out" in kwargs or function in _GIVE_UNWATCHED_ALIASES:
        for basis in penalty.bases_of(weights):
            if basis.undo is None:  # after a step, looking at `.data` must not cost a copy
                basis.keep()


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))


def _refuse_lost_gradient(function: Any, args: Any) -> None:
    if function in (torch.autograd.grad, Tensor.register_hook, Tensor.retain_grad):
        asked_for = args[1] if function is torch.autograd.grad else args[:1]
        if any(isinstance(own, Term) and own.maker.is_passed_over for own in asked_for):
            raise UsageError(
                "This tensor is a term of a penalty on a table, whose gradient goes straight to the table. To have the "
                "term's own gradient, call retain_grad() on it as soon as it is made."
            )


def _as_power(value: Any) -> Any:
    if type(value) is _Unmade:
        return value.maker.power if value.maker.made is None and value.maker.basis.is_current else value
    if type(value) is Flat:
        power = value.maker.power
        is_same = (value.shape, value.data_ptr()) == (power.shape, power.weight.data_ptr())
        return power if is_same and value.requires_grad else value
    is_table = owners.is_watched(value) and value.requires_grad and owners.takes_penalties(value)
    return Power(value, tuple(value.shape)) if is_table else value


def _is_constant(value: Any) -> bool:
    """`_Postponed` has no gradient for a factor."""
    return type(value) in (Tensor, nn.Parameter) and powers.is_scalar(value) and not value.requires_grad


def _is_factor(value: Any) -> bool:
    return isinstance(value, int | float) or _is_constant(value)


def _flat(args: Any, kwargs: Any) -> list[Any]:
    """A call's arguments, and what is in those that are lists, which is as deep as torch looks for a subclass."""
    return [own for given in (*args, *kwargs.values()) for own in (given if type(given) in (list, tuple) else [given])]


def _mapped(function: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Applies `function` to all that `_flat` gives. A pytree would cost more than all else that a term does."""

    def of(given: Any) -> Any:
        return type(given)(map(function, given)) if type(given) in (list, tuple) else function(given)

    return list(map(of, args)), {key: of(given) for key, given in kwargs.items()}
