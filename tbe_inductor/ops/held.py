"""A `.grad` that holds ids and row gradients, and acts as the tensor that it stands for.

Autograd carries it as it does any gradient. What a training loop does to every gradient keeps it small, and any other
op turns it into the ordinary tensor first.
"""

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import engine
from ..errors import SlowPathWarning, UsageError
from ..launch import PendingGradient
from ..memory import home
from ..meta import Batch
from ..spec import Spec, TableSpec
from . import library
from .owners import decode_dtypes
from .parts import Call, Part, pending

aten = torch.ops.aten
_DETACH = aten.detach.default
# What has been warned of, by the table's name and shape. An optimizer that takes a table forgets it.
slow_causes: dict[tuple[Any, ...], str] = {}


@dataclasses.dataclass(eq=False)
class Content:
    """What a gradient shares with its aliases: the sum of `parts`, until that has become `full`."""

    table: TableSpec
    is_sparse: bool  # whether it stands for a sparse tensor
    parts: tuple[Part, ...] = ()
    full: Tensor | None = None
    cause: str = ""  # of its being full
    is_negated: bool = False  # a mask is true where the parts are not zero, or if negated where they are

    def rows(self) -> tuple[Tensor, Tensor]:
        """The rows that were looked up, each once, and their float32 gradients. There have to be parts."""
        total = self.entries().coalesce()
        return total.indices()[0], total.values()

    def entries(self) -> Tensor:
        found = [part.rows() for part in self.parts]
        return found[0] if len(found) == 1 else _compat.joined_entries(found)


class HeldGradient(Tensor):
    content: Content
    __torch_function__ = _compat.no_torch_function

    @staticmethod
    def __new__(cls, content: Content, dtype: torch.dtype, device: torch.device) -> "HeldGradient":
        self = _compat.wrapper_tensor(cls, content.table[1:3], dtype, device)
        self.content = content
        return self

    def with_parts(self, parts: Iterable[Part]) -> "HeldGradient":
        return HeldGradient(Content(self.content.table, self.content.is_sparse, tuple(parts)), self.dtype, self.device)

    def ordinary(self, cause: str) -> Tensor:
        content = self.content
        if content.full is None:
            content.full = self._made_full()
            content.parts, content.cause = (), cause
            if cause and not content.is_sparse:
                warn_slow(content.table, cause)
        return content.full

    @torch.inference_mode(False)
    @torch.no_grad()
    def _made_full(self) -> Tensor:
        content = self.content
        empty = torch.zeros(self.shape, dtype=self.dtype, device=self.device, layout=torch.sparse_coo)
        full = content.entries().to(self.device, self.dtype) if content.parts else empty
        full = full if content.is_sparse else full.coalesce().to_dense()
        return ~full if content.is_negated else full

    @classmethod
    @engine.only_inlined  # the op may have been called from a compiled function, at a graph break
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DETACH:  # autograd's call for every table in every step
            return _alias(args[0])
        kwargs = kwargs or {}
        handlers = _MASK_HANDLERS if any(isinstance(arg, cls) and arg.dtype == torch.bool for arg in args) else HANDLERS
        if op in handlers and (result := handlers[op](*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise UsageError(f"A table's gradient cannot be reshaped in place, by {op.__name__}. Use the op without _.")
        cause = f"{op.overloadpacket.__name__} was called on its gradient"
        if op in (aten.add_.Tensor, aten.add.Tensor) and args[0].is_sparse and not getattr(args[1], "is_sparse", True):
            return _add_dense(op, *args, **kwargs)
        given, options = _compat.pytree.tree_map_only(cls, lambda held: held.ordinary(cause), (args, kwargs))
        result = op(*given, **options)
        return args[0] if result is given[0] else result

    # What reads a tensor without an op.

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.content.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self.content.is_sparse else torch.strided

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.ordinary("").to_dense(*args, **kwargs) if self.is_sparse else self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.dtype, value.device) != (self.dtype, self.device):
            Tensor.data.__set__(self, HeldGradient(self.content, value.dtype, value.device))  # type: ignore[attr-defined]
        if isinstance(value, HeldGradient):
            self.content = value.content
        else:
            self.content = Content(self.content.table, value.is_sparse, (), value, "its .data was set")

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone().ordinary("") if is_small(self) else self.content.full)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.ordinary("its gradient was saved").__reduce_ex__(protocol)


def _on_the_ordinary(name: str) -> Callable[..., Any]:
    def method(self: HeldGradient, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.ordinary(f"{name} was called on its gradient"), name)(*args, **kwargs)

    return method


_SPARSE_METHODS = "coalesce is_coalesced indices values _indices _values _nnz sparse_dim dense_dim".split()
for _name in ("numpy", "tolist", "data_ptr", "__dlpack__", "apply_", "share_memory_", *_SPARSE_METHODS):
    setattr(HeldGradient, _name, _on_the_ordinary(_name))


def is_small(value: object) -> bool:
    return isinstance(value, HeldGradient) and value.content.full is None


def hold(
    spec: Spec, batch: Batch, grad: Tensor, dtypes: Sequence[torch.dtype | None], is_compiled: bool = False
) -> list[Tensor]:
    """A gradient for each table that has a dtype. It keeps the tensors that it is given."""
    call = Call(spec, batch, grad, [i for i, dtype in enumerate(dtypes) if dtype], is_compiled)
    return [
        HeldGradient(Content(table, spec.sparse, (Part(call, i),)), dtype, home(table.placement, grad.device))
        for i, (table, dtype) in enumerate(zip(spec.tables, dtypes, strict=True))
        if dtype
    ]


def is_compiled(grad: Tensor | None) -> bool:
    """Whether a compiled backward may have made part of it."""
    return isinstance(grad, HeldGradient) and any(part.call.is_compiled for part in grad.content.parts)


def ordinary(grad: Tensor) -> Tensor:
    return grad.ordinary("") if isinstance(grad, HeldGradient) else grad


def gradients_of(grads: Iterable[tuple[int, TableSpec, torch.device, Tensor]]) -> list[PendingGradient]:
    """What an update takes, from each table's number, description, lookups' device, and gradient of any kind."""
    parts: list[tuple[int, Part]] = []
    for number, table, device, grad in grads:
        if isinstance(grad, HeldGradient) and grad.content.parts:
            parts += [(number, part) for part in grad.content.parts]
        else:
            (ids, values), table = rows_of(grad), grad.content.table if isinstance(grad, HeldGradient) else table
            parts.append((number, Part(Call.of_rows(table, ids.to(device), values.to(device)), 0)))
    return pending(parts)


def rows_of(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that a gradient of any kind has, and their values. Of a dense one, those that are not all zero."""
    if isinstance(grad, HeldGradient):
        if grad.content.parts:
            return grad.content.rows()
        grad = torch.empty(0, grad.shape[1], device=grad.device) if grad.content.full is None else grad.content.full
    if grad.is_sparse:
        grad = grad.detach().coalesce()
        return grad.indices()[0], grad.values()
    ids = grad.any(1).nonzero()[:, 0]
    return ids, grad.detach()[ids]


def dense_cause(grad: Tensor) -> str:
    """Why `grad` is as large as its table, or "" if it is not."""
    if is_small(grad) or grad.is_sparse:
        return ""
    if isinstance(grad, HeldGradient):
        return grad.content.cause or "its gradient was made an ordinary tensor"
    return (
        "its weight is used other than through its module (a tied layer, a penalty, indexing), or a hook, DDP, "
        "create_graph, compiled autograd or a compiled step made its gradient"
    )


def warn_slow(table: TableSpec, cause: str, is_by_rows: bool = False) -> None:
    """`is_by_rows` if its rule visits only the rows that were looked up, which a dense gradient does not tell."""
    if table[:3] not in slow_causes:
        slow_causes[table[:3]] = cause
        message = f"Table {table.name!r} gets a gradient of its own size, which is slow: {cause}."
        if is_by_rows:
            message += " Only its rows that are not all zero count as touched, and any max_gradient clamps their sums."
        warnings.warn(message, SlowPathWarning, stacklevel=2)


def warn_if_dense(table: TableSpec, grad: Tensor, is_by_rows: bool) -> None:
    if cause := dense_cause(grad):
        warn_slow(table, cause, is_by_rows)


# The ops that keep a gradient small. Each returns NotImplemented where it cannot.


def _factor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        promotes = value.dim() > 2 or (value.dim() > 0 and value.dtype == torch.float64)
        return value if value.numel() == 1 and not promotes and not isinstance(value, HeldGradient) else None
    return torch.tensor(value, dtype=torch.float32, device="cpu") if math.isfinite(value) else None


def _mul(held: Any, value: Any) -> Any:
    held, value = (held, value) if is_small(held) else (value, held)
    if not is_small(held) or (factor := _factor(value)) is None:
        return NotImplemented
    return held.with_parts(part.scaled(factor) for part in held.content.parts)


def _div(held: Any, value: Any) -> Any:
    factor = _factor(value) if is_small(held) else None
    return NotImplemented if factor is None or (not isinstance(value, Tensor) and not value) else _mul(held, 1 / factor)


def _add(first: Any, second: Any, alpha: float = 1) -> Any:
    if not is_small(first) or not is_small(second) or first.shape != second.shape:
        return NotImplemented
    if first.is_sparse != second.is_sparse:
        first = first.clone()
        first.content.is_sparse = False
    return first.with_parts(first.content.parts + (second if alpha == 1 else _mul(second, alpha)).content.parts)


def _add_dense(op: Any, first: Any, second: Tensor, **options: Any) -> Tensor:
    """Autograd would have put the sparse one second, but takes it for a dense one."""
    total = torch.add(ordinary(first).to_dense(), ordinary(second), **options)
    if op is aten.add.Tensor:
        return total
    first.content.full, first.content.is_sparse, first.content.cause = total, False, "a dense gradient was added to it"
    return first


def _elementwise(op: Any, keeps_zero: Callable[..., bool]) -> Callable[..., Any]:
    """For an op that needs each row's parts summed first."""

    def apply(held: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_small(held) or not keeps_zero(*args, **kwargs):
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
        held.content.parts, held.content.is_sparse = result.content.parts, result.content.is_sparse
        return held

    return apply


def _zero(held: Any) -> Any:
    if (full := held.content.full) is not None and not full.is_sparse and _compat.has_aliases(full):
        return NotImplemented
    held.content.parts, held.content.full = (), None
    return held


def _reduction(op: Any, is_exact: Callable[..., bool] = lambda *_, **__: True) -> Callable[..., Any]:
    """For an op over all elements, to which any number of zeros are as one."""

    def apply(held: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_small(held) or not is_exact(*args, **kwargs):
            return NotImplemented
        values = rows_of(held)[1].to(held.device, held.dtype)
        values = values if len(values) == len(held) else torch.cat([values, values.new_zeros(1, held.shape[1])])
        return op(values, *args, **kwargs)

    return apply


def _unscale(grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    small: list[Any] = list(filter(is_small, grads))
    ceilings = [part.ceiling().to(found_inf.device) for held in small for part in held.content.parts]
    if ceilings and not torch.stack(ceilings).sum().isfinite():  # though perhaps only where no row gets it
        for held in small:
            found_inf.masked_fill_(~rows_of(held)[1].isfinite().all().to(found_inf.device), 1)
    for held in small:
        held.mul_(inverse)
    if others := [g.ordinary("") if isinstance(g, HeldGradient) else g for g in grads if not is_small(g)]:
        aten._amp_foreach_non_finite_check_and_unscale_(others, found_inf, inverse)


def _each(op: Any, returns: bool = False) -> Callable[..., Any]:
    def apply(grads: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        results = [op(grad, *args, **kwargs) for grad in grads]
        return results if returns else None

    return apply


def _alias(held: Any) -> Tensor:
    return HeldGradient(held.content, held.dtype, held.device)


def _clone(held: Any, *_: object, **__: object) -> Any:
    return held.with_parts(held.content.parts) if is_small(held) else NotImplemented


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

_MASK_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.any.default, aten._is_any_true.default), _of_mask(torch.any, False)),
    aten.sum.default: _of_mask(torch.sum, False),
    aten.all.default: _of_mask(lambda found: ~found.any(), True),
    **dict.fromkeys((aten.bitwise_or.Tensor, aten.logical_or.default), functools.partial(_join, False)),
    aten.mul.Tensor: functools.partial(_join, True),
    **dict.fromkeys((aten.bitwise_not.default, aten.logical_not.default), _negate),
}
HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.isnan.default: lambda held: _mask(held, torch.isnan),
    aten.isinf.default: lambda held: _mask(held, torch.isinf),
    # Torch computes isfinite() as (x == x) * (x.abs() != inf).
    aten.eq.Tensor: lambda held, other: _mask(held, torch.isnan, True) if other is held else NotImplemented,
    aten.ne.Scalar: lambda held, other: _mask(held, lambda values: values == other, True) if other else NotImplemented,
    aten.abs.default: _elementwise(aten.abs, lambda: True),
    aten.pow.Tensor_Scalar: _elementwise(aten.pow, lambda exponent: exponent > 0),
    aten.mean.default: lambda held, **options: held.sum(**options) / held.numel() if is_small(held) else NotImplemented,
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
    aten.linalg_vector_norm.default: _reduction(aten.linalg_vector_norm, lambda ord=2, dim=None, *_, **__: dim is None),
    **{op: _reduction(op) for op in (aten.sum.default, aten.max.default, aten.min.default)},
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten._foreach_zero_.default: _each(Tensor.zero_),
    aten._foreach_norm.Scalar: _each(lambda g, ord=2, dtype=None: torch.linalg.vector_norm(g, ord, dtype=dtype), True),
    **dict.fromkeys((aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar), _each(operator.imul)),
    aten._foreach_div_.Scalar: _each(operator.itruediv),
    aten._foreach_clamp_min_.Scalar: _each(Tensor.clamp_min_),
    aten._foreach_clamp_max_.Scalar: _each(Tensor.clamp_max_),
}


def keep(spec: Spec, batch: Batch, grad: Tensor, dtypes: str, *_: object, is_compiled: bool = False) -> list[Tensor]:
    """Copies what it keeps: the caller may refill its ids before `step()`, and a graph reuses its buffers."""
    library.check_backward(spec, batch, grad)
    batch = Batch._make(vector.detach().clone() if isinstance(vector, Tensor) else vector for vector in batch)
    return hold(
        spec, batch, grad.detach().clone(memory_format=torch.contiguous_format), decode_dtypes(dtypes), is_compiled
    )


def _fake(spec: Spec, batch: Batch, grad: Tensor, dtypes: str, *_: object) -> list[Tensor]:
    library.check_backward(spec, batch, grad)
    return [
        grad.new_empty(table.rows, table.dim, dtype=dtype, device=home(table.placement, grad.device))
        for table, dtype in library.trained_tables(spec, dtypes)
    ]


# `table_grads`, whose results are held. A graph takes them for the dense tensors; see its lowering.
# `after` is as for `submit`.
table_grads = library.define_batched(
    "held_table_grads(..., Tensor grad, str dtypes, Tensor? after=None) -> Tensor[]",
    functools.partial(keep, is_compiled=True),
    _fake,
    on_host=True,
)
add = library.define(
    "add_held(Tensor a, Tensor b) -> Tensor", operator.add, lambda a, _: torch.empty_like(a), on_host=True
)
HANDLERS[add] = operator.add
