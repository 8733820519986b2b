"""Follows an eager program from a watched weight, through the terms of a penalty, to the penalty's value.

That value is taken from the table itself, by an op whose gradient is held. So the terms get no gradient, and those
that are as costly as `weight ** 2` are computed only if the program does something else with them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import engine
from ..callers import program_line
from ..errors import UsageError
from ..ops import owners, penalty, powers
from ..ops.powers import Power

_READ_NO_VALUE = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.__len__, torch.numel}
_READ_NO_VALUE |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")}


class Term(Tensor):
    """Such as `weight.view(-1)` or `0.5 * weight`. Any use but as a penalty makes it a plain tensor."""

    maker: "_Maker"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _compat.without_subclasses():
            if function in _READ_NO_VALUE or (cls is Term and torch.compiler.is_compiling()):
                return function(*args, **kwargs or {})
            return call(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_().__reduce_ex__(protocol)


class _Unmade(Term):
    """Such as `weight ** 2`. It has no memory."""

    @classmethod
    @engine.only_inlined
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _compat.map_leaves(cls, lambda own: own.maker.result().detach(), (args, kwargs or {}))
        return op(*args, **kwargs)


class _Maker:
    """The call that a term is the result of, with the tables and the factors as they were then."""

    def __init__(self, power: Power, function: Any, args: Any, kwargs: Any) -> None:
        self.power, self.function = power, function
        self.bases = list(map(penalty.Basis.of, power.tables))
        self.args, self.kwargs = _mapped(lambda own: own.maker if isinstance(own, Term) else own, args, kwargs)
        self.is_used = False  # for something else, which may have written to it
        self.is_passed_over = False  # by a gradient on its way to the table
        self.made: Tensor | None = None

    @property
    def is_current(self) -> bool:
        return not self.is_used and all(basis.is_current for basis in self.bases)

    def pass_over_arguments(self) -> None:
        for own in _flat(self.args, self.kwargs):
            if type(own) is _Maker:
                own.pass_over()

    def pass_over(self) -> None:
        self.is_passed_over = True
        self.pass_over_arguments()

    def note_use(self) -> None:
        self.is_used = True
        for weight in self.power.tables:
            note_use(weight, self.function)

    def result(self) -> Tensor:
        """Of an `_Unmade`, which is of one table."""
        if self.made is None:
            (basis,) = self.bases
            basis.check()
            self.made = self._from(self.power.weight if basis.is_current else basis.rows())
            self.note_use()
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


def call(function: Any, args: Any, kwargs: Any) -> Any:
    """Makes a call that has a watched weight or a term among its arguments. Subclasses have to be turned off."""
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    may_penalise = not is_in_place and name.strip("_") in powers.NAMES and is_recorded()
    if may_penalise and (result := _penalise(function, name.strip("_"), args, kwargs)) is not None:
        return result
    arguments = _flat(args, kwargs)
    if is_in_place or name in ("detach", "__get__") or "out" in kwargs:
        _keep_bases(arguments)
    if any(isinstance(own, Term) for own in arguments):
        _refuse_lost_gradient(function, args)
        args, kwargs = _mapped(_used, args, kwargs)
    result = function(*args, **kwargs)
    if getattr(result, "grad_fn", None):
        for weight in filter(owners.is_watched, arguments):
            note_use(weight, function)
    return result


def note_use(weight: Tensor, function: Any) -> None:
    """Of one that gives a dense gradient."""
    if (owner := owners.of(weight)) and not owner.other_use:
        owner.other_use = f"`{getattr(function, '__name__', function).strip('_')}` at {program_line()}"


def note_gain(weight: Tensor) -> None:
    if owner := owners.of(weight):
        owner.gains_by_watch = True


def _penalise(function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    args, kwargs = _mapped(lambda own: own.clone() if _is_constant(own) else own, args, kwargs)
    power = powers.follow(name, *_mapped(_as_power, args, kwargs), _is_factor, _if_plain)
    if power is None or (name in powers.VIEWS and not power.is_view):  # that would share another term's memory
        return None
    if power.is_number:
        for own in _flat(args, kwargs):
            if isinstance(own, Term):
                own.maker.pass_over()
        for weight in power.tables:
            note_gain(weight)
        return power.value(lambda function, *args: function(*args))
    if type(args[0] if args else None) in (list, tuple):  # the program may write to its other pieces
        power = power._replace(weight=tuple(own if type(own) is Power else own.clone() for own in power.weight))
    maker = _Maker(power, function, args, kwargs)
    if power.power and not power.is_joined:
        maker.pass_over_arguments()
        result = _Postponed.apply(power.weight, maker)
    else:  # a view has to share memory, and the rest are too common as tensors of their own to be put off
        result = function(*args, **kwargs)
        result.__class__ = Term
    result.maker = maker
    return result


def _used(value: Any) -> Any:
    if type(value) is _Unmade:
        return value.maker.result()
    if type(value) is Term:
        value.maker.note_use()
        if not value.maker.is_passed_over:
            value.__class__ = Tensor  # type: ignore[assignment]
            del value.maker
    return value


def _keep_bases(arguments: list[Any]) -> None:
    """Ahead of a call by which a table may be written."""
    weights = [own.maker.power.weight for own in arguments if type(own) is Term and own.maker.power.is_view]
    for basis in penalty.bases_of([*weights, *filter(owners.is_watched, arguments)]):
        if basis.undo is None:  # after a step, looking at `.data` must not cost a copy
            basis.keep()


def _refuse_lost_gradient(function: Any, args: Any) -> None:
    if function in (torch.autograd.grad, Tensor.register_hook, Tensor.retain_grad):
        asked_for = args[1] if function is torch.autograd.grad else args[:1]
        if any(isinstance(own, Term) and own.maker.is_passed_over for own in asked_for):
            raise UsageError(
                "This tensor is a term of a penalty on a table, whose gradient goes straight to the table. To have the "
                "term's own gradient, call retain_grad() on it as soon as it is made."
            )


def _as_power(value: Any) -> Any:
    if isinstance(value, Term):
        return value.maker.power if value.maker.is_current else value
    is_table = owners.is_watched(value) and value.requires_grad and owners.takes_penalties(value)
    return Power(value, tuple(value.shape)) if is_table else value


def _if_plain(value: Any) -> Any:
    return value if type(value) in (Tensor, nn.Parameter) else None


def _is_constant(value: Any) -> bool:
    """`_Postponed` has no gradient for a factor."""
    return _if_plain(value) is not None and powers.is_scalar(value) and not value.requires_grad


def _is_factor(value: Any) -> bool:
    return isinstance(value, int | float) or _is_constant(value)


def _flat(args: Any, kwargs: Any) -> list[Any]:
    """A call's arguments, and what is in those that are lists, which is as deep as torch looks for a subclass."""
    return [own for given in (*args, *kwargs.values()) for own in (given if type(given) in (list, tuple) else [given])]


def _mapped(function: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """To the same depth. A pytree would cost more than all else that a term does."""

    def of(given: Any) -> Any:
        return type(given)(map(function, given)) if type(given) in (list, tuple) else function(given)

    return list(map(of, args)), {key: of(given) for key, given in kwargs.items()}
