"""A table whose weight the program also uses by itself, in a penalty or as `weight[ids]`.

Only a subclass sees those calls. So a Parameter gets one after a step in which it had a dense gradient, and keeps it
as long as that does any good.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import engine
from ..callers import program_line
from ..ops import owners, penalty, powers
from ..ops.powers import Power
from ..spec import INDEX_DTYPES
from .stock import LookUp, Options, embed, lookup_for, redirect

_PLAIN_LOOKUP = Options(None, None, None, False, False)
_DATA: Any = Tensor.data
_PATIENCE = 20  # dense steps between two tries, as a program may change what it does


class WatchedParameter(nn.Parameter):
    """A copy or a pickle of it is a plain Parameter."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        with _compat.without_subclasses():
            return repr(nn.Parameter(self.detach(), self.requires_grad))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, own) or own is _Unmade for own in types):
            return NotImplemented
        with _compat.without_subclasses():
            if torch.compiler.is_compiling():
                return function(*args, **kwargs or {})
            return _call(function, args, kwargs or {})


_compat.count_as_plain(WatchedParameter)


def watch(weight: Tensor, owner: owners.Owner) -> None:
    engine.trace_as_plain(WatchedParameter)  # `find_fused` does the same to a graph
    weight.__class__ = WatchedParameter
    owner.until_watch, owner.other_use = _PATIENCE, ""


def is_watched(weight: Tensor) -> bool:
    return type(weight) is WatchedParameter


def unwatch(weight: Tensor) -> None:
    if type(weight) is WatchedParameter:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]


class _Unmade(Tensor):
    """Such as `weight ** 2`. It is computed only if it is used for something other than a sum."""

    power: Power
    maker: "_Maker"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _compat.without_subclasses():
            return _call(function, args, kwargs or {})

    @classmethod
    @engine.only_inlined
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _compat.map_leaves(cls, lambda own: own.maker.result().detach(), (args, kwargs or {}))
        return op(*args, **kwargs)


class _Maker:
    """Repeats the call that an `_Unmade` is the result of, on the table and the factors as they were then."""

    def __init__(self, weight: Tensor, function: Any, args: Any, kwargs: Any) -> None:
        self.weight, self.basis, self.function = weight, penalty.Basis.of(weight), function
        self.arguments = _compat.map_leaves(_Unmade, operator.attrgetter("maker"), (args, kwargs))
        self.made: Tensor | None = None

    def result(self) -> Tensor:
        if self.made is None:
            self.basis.check()
            self.made = self._from(self.weight if self.basis.is_current else self.basis.rows())
            _note_use(self.weight, self.function)
        return self.made

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _from(self, rows: Tensor) -> Tensor:
        """Not from the results of earlier calls, to which the program may have written."""
        arguments = _compat.map_leaves(lambda own: own is self.weight, lambda _: rows, self.arguments)
        args, kwargs = _compat.map_leaves(_Maker, lambda own: own._from(rows), arguments)
        with _compat.without_subclasses():
            return self.function(*args, **kwargs)


class _Postponed(torch.autograd.Function):
    """Gives an `_Unmade` a place in the graph, for whatever takes it without asking, as another Function does."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, maker: _Maker, shape: tuple[int, ...]) -> Tensor:
        ctx.maker = maker
        refusal = "This function of a table has not been computed. Pass it through `.clone()` first."
        return _compat.wrapper_tensor(_Unmade, shape, weight.dtype, weight.device, refusal)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        made, weight = ctx.maker.result(), ctx.maker.weight
        return torch.autograd.grad(made, weight, grad, True, torch.is_grad_enabled())[0], None, None


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__") and type(args[0]) is WatchedParameter and function.__self__ is not _DATA:
        result = function(*args)
        return _noting(result, function.__self__, args) if getattr(result, "grad_fn", None) else result
    if torch.is_grad_enabled() and not engine.is_transformed() and not _compat.in_dual_level():
        result = _look_up(function, name, args, kwargs)
        if result is not None or (result := _penalise(function, name.strip("_"), args, kwargs)) is not None:
            return result
    is_write = name.endswith("_") and (not name.endswith("__") or name.startswith(("__i", "__set")))
    if is_write or name in ("detach", "__get__") or "out" in kwargs:
        weights = [own for own in _arguments(args, kwargs) if type(own) is WatchedParameter]
        for basis in penalty.bases_of(weights):
            if basis.undo is None:  # after a step, looking at `.data` must not cost a copy
                basis.keep()
    if any(type(own) is _Unmade for own in _arguments(args, kwargs)):
        args, kwargs = _compat.map_leaves(_Unmade, lambda own: own.maker.result(), (args, kwargs))
    result = function(*args, **kwargs)
    return _noting(result, function, _arguments(args, kwargs)) if getattr(result, "grad_fn", None) else result


def _arguments(args: Any, kwargs: Any) -> list[Any]:
    """And what is in those that are lists, which is as deep as torch looks for a subclass."""
    return [
        own for given in (*args, *kwargs.values()) for own in (given if isinstance(given, list | tuple) else [given])
    ]


def _noting(result: Any, function: Any, arguments: Any) -> Any:
    for own in arguments:
        if type(own) is WatchedParameter:
            _note_use(own, function)
    return result


def _note_use(weight: Tensor, function: Any) -> None:
    if (owner := owners.of(weight)) and not owner.other_use:
        owner.other_use = f"`{getattr(function, '__name__', function).strip('_')}` at {program_line()}"


def _lookup_for(weight: Tensor, options: Options, input: Any) -> LookUp | None:
    owner = owners.of(weight) if type(weight) is WatchedParameter else None
    return lookup_for(owner, owner.name, weight, options, input) if owner else None


def _look_up(function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    if name == "__getitem__":
        weight, index = args
        ids, *columns = list(index) if type(index) is tuple and index else [index]
        is_by_rows = len(columns) < 2 and all(own is Ellipsis or type(own) is slice for own in columns)
        output = _rows(weight, _as_ids(ids), counts_back=True) if is_by_rows else None
        output = output[..., columns[0]].contiguous() if output is not None and slice in map(type, columns) else output
    elif name == "index_select" and "out" not in kwargs:
        weight, dim, ids = list(args) + [kwargs[key] for key in ("input", "dim", "index") if key in kwargs]
        output = _rows(weight, ids) if dim in (0, -2) and ids.dim() == 1 and ids.device == weight.device else None
    else:
        weight, output = args[1:] and args[1], redirect(_lookup_for, function, args, kwargs)
    if output is not None:
        _note_gain(weight)
    return output


def _as_ids(index: Any) -> Any:
    """Torch takes a list of lists for a tuple."""
    is_list = type(index) is list and all(type(own) is int for own in index)
    return torch.as_tensor(index) if is_list or (type(index) is np.ndarray and index.dtype.kind == "i") else index


def _rows(weight: Tensor, ids: Any, counts_back: bool = False) -> Tensor | None:
    if type(ids) is not Tensor or ids.dtype not in INDEX_DTYPES or not ids.dim():
        return None
    if not (ids.is_cpu or ids.device == weight.device) or not (look_up := _lookup_for(weight, _PLAIN_LOOKUP, ids)):
        return None
    ids = ids.to(weight.device)
    return embed(look_up, torch.where(ids < 0, ids + len(weight), ids) if counts_back else ids)


def _note_gain(weight: Tensor) -> None:
    if owner := owners.of(weight):
        owner.gains_by_watch = True


def _penalise(function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    if function.__name__.endswith("_") and not function.__name__.endswith("__"):
        return None
    if name not in powers.NAMES:
        return None
    args, kwargs = _compat.map_leaves(_is_constant, Tensor.clone, (args, kwargs))
    options = {key: _as_power(value) for key, value in kwargs.items()}
    power = powers.follow(name, list(map(_as_power, args)), options, _is_scalar)
    # A view has to share memory, and a scaled table is too common a tensor to put off.
    if power is None or not power.power or name in powers.VIEWS:
        return None
    if power.is_number:
        _note_gain(power.weight)
        return power.value(lambda function, *args: function(*args))
    maker = _Maker(power.weight, function, args, kwargs)
    result = _Postponed.apply(power.weight, maker, power.shape)
    result.power, result.maker = power, maker
    return result


def _as_power(value: Any) -> Any:
    if type(value) is _Unmade:
        return value.power if value.maker.made is None and value.maker.basis.is_current else value
    is_table = type(value) is WatchedParameter and value.requires_grad and owners.takes_penalties(value)
    return Power(value, tuple(value.shape)) if is_table else value


def _is_constant(value: Any) -> bool:
    """`_Postponed` has no gradient for a factor."""
    return type(value) in (Tensor, nn.Parameter) and powers.is_scalar(value) and not value.requires_grad


def _is_scalar(value: Any) -> bool:
    return _is_constant(value) or isinstance(value, int | float)
