"""Reads the ways in which programs spell a penalty, for eager calls and for graphs alike, and computes its value."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import engine, is_batched
from . import library
from .penalty import total_of


class Power(NamedTuple):
    """What some calls have made of a table: its elements to a power, perhaps flattened, summed in part, and scaled."""

    weight: Any
    shape: tuple[int, ...]
    power: int = 0  # 0 is the table itself
    is_root: bool = False  # whether it is the square root of those sums, as a 2-norm is
    is_whole: bool = True  # whether nothing has been summed
    factors: tuple[tuple[str, Any], ...] = ()  # each is "mul" or "div", with a number or a 0-d tensor
    plus: "Power | None" = None  # another of the same shape that was added to it, as in an elastic net
    pieces: tuple[Any, ...] = ()  # if `weight` is a `cat`: flat tables as Powers, and any other vectors

    @property
    def is_number(self) -> bool:
        return self.power > 0 and not self.shape

    @property
    def is_view(self) -> bool:
        return not self.power and not self.factors

    @property
    def sources(self) -> list[Any]:
        """All that its value is computed from, but its factors."""
        return [own.weight if type(own) is Power else own for own in self.pieces or [self]]

    def value(self, call: Callable[..., Any]) -> Any:
        """Of one that is a number. `call` takes a function and its arguments."""
        if self.pieces:
            totals = call(torch.stack, [self._total(call, piece) for piece in self.pieces])
            value = call(torch.linalg.vector_norm if self.is_root else torch.sum, totals)
        else:
            value = self._total(call, self)
        for op, operand in self.factors:
            value = call(getattr(torch, op), value, operand)
        return value if self.plus is None else call(torch.add, value, self.plus.value(call))

    def _total(self, call: Callable[..., Any], piece: Any) -> Any:
        if type(piece) is Power:
            return call(total, piece.weight, self.power, self.is_root)
        if self.is_root:
            return call(torch.linalg.vector_norm, piece)
        return call(torch.sum, call(torch.abs if self.power == 1 else torch.square, piece))


def follow(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_factor: Callable[[Any], bool]) -> Power | None:
    """The result of a call that has a `Power` among its arguments, if that is one too."""
    name, kwargs = _SYNONYMS.get(name, name), {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    args = [kwargs.pop("input")] if not args and "input" in kwargs else args
    if name in ("mul", "add") and len(args) == 2 and not kwargs:
        first, second = args = args if isinstance(args[0], Power) else args[::-1]
        if isinstance(second, Power):
            is_alike = first.weight is second.weight and first.shape == second.shape
            return (_product if name == "mul" else _added)(first, second) if is_alike else None
    if not args or not isinstance(args[0], Power) or name not in _CALLS:
        return None
    if name in ("mul", "div") and not (len(args) == 2 and not isinstance(args[1], Power) and is_factor(args[1])):
        return None
    try:
        return _of_each_term(_CALLS[name], name in _LINEAR, *args, **kwargs)
    except TypeError:  # it has an option that we do not know
        return None


def is_scalar(tensor: Tensor) -> bool:
    """Whether it scales a sum as it does each element. A wider dtype would promote only the sum."""
    return not tensor.dim() and not tensor.is_complex() and tensor.dtype != torch.float64


def _of_each_term(call: Callable[..., Any], is_linear: bool, base: Power, /, *args: Any, **kwargs: Any) -> Power | None:
    if base.plus is None:
        return call(base, *args, **kwargs)
    rest = _of_each_term(call, is_linear, base.plus, *args, **kwargs) if is_linear else None
    first = rest and call(base, *args, **kwargs)
    return first and first._replace(plus=rest)


def _added(first: Power, second: Power) -> Power | None:
    if not first.power or not second.power or first.is_root or second.is_root:
        return None
    return first._replace(plus=second if first.plus is None else _added(first.plus, second))


def _product(first: Power, second: Power) -> Power | None:
    return None if first.power or second.power else first._replace(power=2, factors=first.factors + second.factors)


def _squared(base: Power) -> Power | None:
    if base.is_root:
        return base._replace(is_root=False)
    return base._replace(power=2, factors=base.factors * 2) if base.power < 2 and base.is_whole else None


def _scaled(op: str) -> Callable[[Power, Any], Power | None]:
    return lambda base, by: None if base.is_root else base._replace(factors=(*base.factors, (op, by)))


def _flat(base: Power) -> Power | None:
    return base._replace(shape=(math.prod(base.shape),)) if base.is_whole else None


def _reshaped(base: Power, shape: Any) -> Power | None:
    sizes = shape if isinstance(shape, list | tuple) else [shape]
    return _flat(base) if len(sizes) == 1 and _is_among(sizes[0], -1, math.prod(base.shape)) else None


def _sum(base: Power, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Power | None:
    rank, dims = len(base.shape), [dim] if isinstance(dim, int) else list(dim or range(len(base.shape)))
    if (
        not base.power
        or base.is_root
        or dtype is not None
        or not all(type(d) is int and -rank <= d < rank for d in dims)
    ):
        return None
    summed = {own % rank for own in dims}
    shape = tuple(1 if d in summed else size for d, size in enumerate(base.shape) if keepdim or d not in summed)
    return base._replace(shape=shape, is_whole=False)


def _mean(base: Power, *args: Any, **kwargs: Any) -> Power | None:
    total = _sum(base, *args, **kwargs)
    return total and _scaled("div")(total, math.prod(base.shape) // math.prod(total.shape))


def _norm(
    base: Power, p: Any = None, dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Any:
    if not base.is_view or out is not None or not _is_among(p, None, 1, 2, "fro"):
        return None
    total = _sum(base._replace(power=1 if p == 1 else 2), dim, keepdim, dtype)
    return total and total._replace(is_root=p != 1)


def _matrix_norm(base: Power, p: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """`torch.linalg.norm`, whose orders 1 and 2 of a matrix are other norms."""
    is_elementwise = _is_among(p, None, "fro") or isinstance(dim, int) or len(base.shape) == 1
    return _norm(base, p, dim, keepdim, dtype=dtype) if is_elementwise else None


def _is_among(value: object, *choices: object) -> bool:
    return isinstance(value, int | float | str | None) and value in choices


_SYNONYMS = {"rmul": "mul", "multiply": "mul", "truediv": "div", "divide": "div", "absolute": "abs"}
VIEWS = ("flatten", "ravel", "view", "reshape")
_LINEAR = ("mul", "div", "sum", "mean", *VIEWS)
_KEYWORDS = {"ord": "p", "axis": "dim", "keepdims": "keepdim"}
_CALLS: dict[str, Callable[..., Power | None]] = {
    "square": _squared,
    "pow": lambda base, exponent: _squared(base) if _is_among(exponent, 2) else None,
    "abs": lambda base: base._replace(power=1) if base.is_view else None,
    "flatten": _flat,
    "ravel": _flat,
    "view": _reshaped,
    "reshape": _reshaped,
    "mul": _scaled("mul"),
    "div": _scaled("div"),
    "sum": _sum,
    "mean": _mean,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "linalg_norm": _matrix_norm,
    "linalg_matrix_norm": _matrix_norm,
}
NAMES = {*_CALLS, *_SYNONYMS, "add"}


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, power: int, is_root: bool) -> Tensor:
        total = total_of(weight, power)
        ctx.save_for_backward(weight, total)
        ctx.form = power, is_root
        return total.sqrt() if is_root else total.clone()

    @staticmethod
    @engine.only_inlined
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, total), (power, is_root) = ctx.saved_tensors, ctx.form
        is_ordinary = torch.is_grad_enabled() or (not torch.compiler.is_dynamo_compiling() and is_batched(grad))
        if is_root:
            total = weight.square().sum() if is_ordinary else total
            grad = grad * total.masked_fill(total == 0, math.inf).rsqrt()  # as torch's norm does at 0
        elif power == 2:
            grad = 2 * grad
        if is_ordinary:
            return grad * (weight.sign() if power == 1 else weight), None, None
        return torch.ops.tbe_inductor.penalty_grad.default(weight, power, grad, total), None, None


# The sum of a table's absolute values or squares, or the root of the latter. Its gradient is held.
total = library.define("penalty(Tensor weight, int power, bool is_root) -> Tensor", _Total.apply)
