"""The ops that keep a held gradient small. Each returns NotImplemented where it cannot."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import norms, penalty
from .held import HANDLERS, MASK_HANDLERS, Content, HeldGradient, has_only_rows, is_small, ordinary, rows_of
from .parts import Call, Factor, Part

aten = torch.ops.aten


def _factor(value: Any) -> Factor | None:
    if isinstance(value, Tensor):
        promotes = value.dim() > 2 or (value.dim() > 0 and value.dtype == torch.float64)
        return Factor(value) if value.numel() == 1 and not promotes and not isinstance(value, HeldGradient) else None
    return Factor(torch.tensor(value, dtype=torch.float32, device="cpu")) if math.isfinite(value) else None


def _mul(held: Any, value: Any) -> Any:
    held, value = (held, value) if is_small(held) else (value, held)
    if not is_small(held) or (factor := value if isinstance(value, Factor) else _factor(value)) is None:
        return NotImplemented
    parts = [part._replace(scale=factor.times(part.scale, part.call.grad.device)) for part in held.content.parts]
    penalties = [own._replace(scale=factor.times(own.scale, held.device)) for own in held.content.penalties]
    return held.with_parts(parts, penalties)


def _div(held: Any, value: Any) -> Any:
    is_zero = not isinstance(value, Tensor) and not value
    factor = _factor(value) if is_small(held) and not is_zero else None
    return NotImplemented if factor is None else _mul(held, 1 / factor.value)


def _add(first: Any, second: Any, alpha: float = 1) -> Any:
    if not is_small(first) or not is_small(second) or first.shape != second.shape:
        return NotImplemented
    one, other = first.content, (second if alpha == 1 else _mul(second, alpha)).content
    if (penalties := penalty.merged(one.penalties + other.penalties)) is None:
        return NotImplemented
    table, is_sparse = (one if one.parts else other).table, one.is_sparse and other.is_sparse
    total = Content(table, is_sparse, one.parts + other.parts, penalties=penalties)
    total.bound()
    return HeldGradient(total, first.dtype, first.device)


def _elementwise(op: Any, keeps_zero: Callable[..., bool]) -> Callable[..., Any]:
    """For an op that needs each row's parts summed first."""

    def apply(held: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_only_rows(held) or not keeps_zero(*args, **kwargs):
            return NotImplemented
        if not held.content.parts:
            return held.clone()
        ids, values = held.content.rows()
        return held.with_parts([Part(Call.of_rows(held.content.table, ids, op(values, *args, **kwargs)), 0)])

    return apply


def _mask(held: Any, test: Callable[[Tensor], Tensor], is_negated: bool = False) -> Any:
    """For a `test` that is false of zero. Anomaly detection makes a mask of every gradient."""
    floats = _elementwise(lambda values: test(values).float(), lambda: not held.is_sparse)(held)
    return floats if floats is NotImplemented else _as_mask(floats, is_negated=is_negated)


def _as_mask(held: Any, **changes: Any) -> Tensor:
    return HeldGradient(dataclasses.replace(held.content, **changes), torch.bool, held.device)


def _join(is_negated: bool, first: Any, second: Any) -> Any:
    """The "or" of two masks, or the "and" of two negated ones."""
    masks = [m for m in (first, second) if is_small(m) and m.dtype == torch.bool and m.content.is_negated == is_negated]
    if len(masks) < 2 or first.shape != second.shape:
        return NotImplemented
    return _as_mask(first, parts=first.content.parts + second.content.parts)


def _negate(mask: Any) -> Any:
    return _as_mask(mask, is_negated=not mask.content.is_negated) if is_small(mask) else NotImplemented


def _of_mask(function: Callable[[Tensor], Tensor], is_negated: bool) -> Callable[..., Any]:
    """For a function of all the true elements of a mask, or the false ones of a negated mask."""

    def apply(mask: Any, **options: Any) -> Any:
        is_exact = is_small(mask) and mask.content.is_negated == is_negated and not options
        return function(rows_of(mask)[1].to(mask.device, torch.bool)) if is_exact else NotImplemented

    return apply


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(held: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_small(held) or (result := function(held, *args, **kwargs)) is NotImplemented:
            return NotImplemented
        vars(held.content).update(vars(result.content))
        return held

    return apply


def _zero(held: Any) -> Any:
    if not held.content.drop_full():
        return NotImplemented
    held.content.parts = held.content.penalties = ()
    return held


def _reduction(op: Any) -> Callable[..., Any]:
    """For an op over all elements, to which any number of zeros are as one."""

    def apply(held: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_only_rows(held):
            return NotImplemented
        values = rows_of(held)[1].to(held.device, held.dtype)
        values = values if len(values) == len(held) else torch.cat([values, values.new_zeros(1, held.shape[1])])
        return op(values, *args, **kwargs)

    return apply


def _norms(grads: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The 2-norms of the small ones take one launch for each device."""
    found: dict[int, Tensor] = {}
    for device, positions in norms.by_device(grads if ord == 2 else ()).items():
        own = norms.squared([grads[i] for i in positions], device).sqrt()
        found.update(
            zip(positions, own.to(grads[positions[0]].device, dtype or grads[positions[0]].dtype), strict=True)
        )
    if others := [i for i, grad in enumerate(grads) if not isinstance(grad, HeldGradient)]:
        found.update(zip(others, aten._foreach_norm.Scalar([grads[i] for i in others], ord, dtype), strict=True))
    return [found[i] if i in found else _other_norm(grad, ord, dtype=dtype) for i, grad in enumerate(grads)]


def _other_norm(held: Any, *args: Any, **kwargs: Any) -> Tensor:
    if has_only_rows(held):
        return _reduction(aten.linalg_vector_norm)(held, *args, **kwargs)
    return aten.linalg_vector_norm(
        held.ordinary("a norm other than the 2-norm was taken of a penalty"), *args, **kwargs
    )


def _norm(held: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not is_small(held) or (dim is not None and sorted(own % 2 for own in dim) != [0, 1]):
        return NotImplemented
    (norm,) = _norms([held], ord, dtype)
    return norm.view(1, 1) if keepdim else norm


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    small: list[Any] = list(filter(is_small, grads))
    for device, positions in norms.by_device(small).items():
        found_inf.masked_fill_(~norms.are_finite([small[i] for i in positions], device).to(found_inf.device), 1)
    _mul_each(small, inverse)
    if others := [ordinary(grad) for grad in grads if not is_small(grad)]:
        aten._amp_foreach_non_finite_check_and_unscale_.default(others, found_inf, inverse)


def _mul_each(grads: list[Any], value: Any) -> None:
    factor, scale = _factor(value), _in_place(_mul)
    if others := [ordinary(grad) for grad in grads if factor is None or scale(grad, factor) is NotImplemented]:
        # Given the choice, torch would print the tensor for each overload that refuses it, and so wait for a GPU.
        (aten._foreach_mul_.Tensor if isinstance(value, Tensor) else aten._foreach_mul_.Scalar)(others, value)


def _each(op: Any) -> Callable[..., None]:
    def apply(grads: list[Tensor], *args: Any, **kwargs: Any) -> None:
        for grad in grads:
            op(grad, *args, **kwargs)

    return apply


def _alias(held: Any) -> Tensor:
    return HeldGradient(held.content, held.dtype, held.device)


def _clone(held: Any, *_: object, **__: object) -> Any:
    return held.with_parts(held.content.parts, held.content.penalties) if is_small(held) else NotImplemented


def _blank(held: Any, size: Sequence[int], *_: object, **options: Any) -> Any:
    """AccumulateGrad copies a gradient that it cannot adopt into one of these."""
    is_alike = tuple(size) == held.shape and options.get("dtype") in (None, held.dtype)
    return held.with_parts(()) if is_small(held) and is_alike else NotImplemented


def _copy(target: Any, source: Any, *_: object) -> Any:
    return source if is_small(source) and source.shape == target.shape else NotImplemented


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _spans_zero(min: Any = None, max: Any = None) -> bool:
    return (min is None or (_is_number(min) and min <= 0)) and (max is None or (_is_number(max) and max >= 0))


_clamp = _elementwise(aten.clamp, _spans_zero)
_clamp_min = _elementwise(aten.clamp_min, _spans_zero)
_clamp_max = _elementwise(aten.clamp_max, lambda max: _spans_zero(None, max))
_nan_to_num = _elementwise(aten.nan_to_num, lambda *_, **__: True)

MASK_HANDLERS |= {
    **dict.fromkeys((aten.any.default, aten._is_any_true.default), _of_mask(torch.any, False)),
    aten.sum.default: _of_mask(torch.sum, False),
    aten.all.default: _of_mask(lambda found: ~found.any(), True),
    **dict.fromkeys((aten.bitwise_or.Tensor, aten.logical_or.default), functools.partial(_join, False)),
    aten.mul.Tensor: functools.partial(_join, True),
    **dict.fromkeys((aten.bitwise_not.default, aten.logical_not.default), _negate),
}
HANDLERS |= {
    aten.isnan.default: lambda held: _mask(held, torch.isnan),
    aten.isinf.default: lambda held: _mask(held, torch.isinf),
    # Torch computes isfinite() as (x == x) * (x.abs() != inf).
    aten.eq.Tensor: lambda held, other: _mask(held, torch.isnan, True) if other is held else NotImplemented,
    aten.ne.Scalar: lambda held, other: _mask(held, lambda values: values == other, True) if other else NotImplemented,
    aten.abs.default: _elementwise(aten.abs, lambda: True),
    aten.pow.Tensor_Scalar: _elementwise(aten.pow, lambda exponent: exponent > 0),
    aten.mean.default: lambda held, **options: (
        held.sum(**options) / held.numel() if has_only_rows(held) else NotImplemented
    ),
    aten.alias.default: _alias,
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _mul),
    **dict.fromkeys((aten.mul_.Tensor, aten.mul_.Scalar), _in_place(_mul)),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _div),
    **dict.fromkeys((aten.div_.Tensor, aten.div_.Scalar), _in_place(_div)),
    aten.add.Tensor: _add,
    aten.add_.Tensor: _in_place(_add),
    aten.clone.default: _clone,
    aten.new_empty_strided.default: _blank,
    aten.copy_.default: _in_place(_copy),
    aten.zero_.default: _zero,
    aten.clamp.default: _clamp,
    aten.clamp_.default: _in_place(_clamp),
    aten.clamp_min_.default: _in_place(_clamp_min),
    aten.clamp_max_.default: _in_place(_clamp_max),
    aten.nan_to_num_.default: _in_place(_nan_to_num),
    aten.linalg_vector_norm.default: _norm,
    **{op: _reduction(op) for op in (aten.sum.default, aten.max.default, aten.min.default)},
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten._foreach_zero_.default: _each(Tensor.zero_),
    aten._foreach_norm.Scalar: _norms,
    **dict.fromkeys((aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar), _mul_each),
    aten._foreach_div_.Scalar: _each(operator.itruediv),
    aten._foreach_clamp_min_.Scalar: _each(Tensor.clamp_min_),
    aten._foreach_clamp_max_.Scalar: _each(Tensor.clamp_max_),
}
