"""A `.grad` that holds ids and row gradients, and acts as the tensor that it stands for.

Autograd carries it as it does any gradient. What a training loop does to every gradient keeps it small, and any other
op turns it into the ordinary tensor first.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import engine
from ..errors import UsageError
from ..launch import PendingGradient
from ..memory import empty_like, home
from ..meta import Batch
from ..spec import Spec, TableSpec
from . import library
from .owners import FUSE_IT, HELD, TERMS, UNOWNED, decode_dtypes
from .parts import Call, Part, pending
from .penalty import Basis, Penalty

aten = torch.ops.aten
_DETACH = aten.detach.default
_FEW_BYTES, _MOST_PARTS = 1 << 20, 64  # that are not worth merging
_NO_MEMORY = "A table's gradient holds ids and rows, and has no memory of the table's size. Pass `grad + 0` instead."
OTHER_USE = "its weight is also used outside its module"

# What an op does to a held gradient, or to a mask made from one. `held_ops` fills these.
HANDLERS: dict[Any, Callable[..., Any]] = {}
MASK_HANDLERS: dict[Any, Callable[..., Any]] = {}


@dataclasses.dataclass(eq=False)
class Content:
    """What a gradient shares with its aliases: the sum of `parts` and `penalties`, until that has become `full`."""

    table: TableSpec
    is_sparse: bool  # whether it stands for a sparse tensor
    parts: tuple[Part, ...] = ()
    full: Tensor | None = None
    cause: str = ""  # of its being full
    is_negated: bool = False  # a mask is true where the parts are not zero, or if negated where they are
    penalties: tuple[Penalty, ...] = ()

    def rows(self) -> tuple[Tensor, Tensor]:
        """The rows that were looked up, each once, and their float32 gradients. There have to be parts."""
        total = self.entries().coalesce()
        return total.indices()[0], total.values()

    def entries(self) -> Tensor:
        found = [part.rows() for part in self.parts]
        return found[0] if len(found) == 1 else _compat.joined_entries(found)

    def bound(self) -> None:
        """Sums the parts by row once they are many, or the later ones keep more than the table would."""
        limit = max(4 * self.table.rows * self.table.dim, _FEW_BYTES)
        is_large = len(self.parts) > _MOST_PARTS or sum(part.call.share for part in self.parts[1:]) > limit
        if is_large and not any(part.call.keeps_terms for part in self.parts):
            self.parts = tuple(part for part in self.parts if part.call.is_valid())
            self.parts = (Part(Call.of_rows(self.table, *self.rows()), 0),) if self.parts else ()

    def drop_full(self) -> bool:
        """Lets go of `full`, whose values are no longer wanted, unless the program has another tensor over it."""
        if self.full is None or self.full.is_sparse:
            self.full = None
            return True
        memory, like = weakref.ref(self.full.untyped_storage()), self.full.new_empty(0)
        layout = self.full.storage_offset(), self.full.shape, self.full.stride()
        self.full = None
        if (kept := memory()) is not None:
            self.full = like.set_(kept, *layout)
        return kept is None


class HeldGradient(Tensor):
    content: Content
    __torch_function__ = _compat.no_torch_function

    @staticmethod
    def __new__(cls, content: Content, dtype: torch.dtype, device: torch.device) -> "HeldGradient":
        kind = _SparseHeldGradient if content.is_sparse else HeldGradient
        self = _compat.wrapper_tensor(kind, content.table[1:3], dtype, device, _NO_MEMORY)
        self.content = content
        return self

    def with_parts(self, parts: Iterable[Part], penalties: Iterable[Penalty] = ()) -> "HeldGradient":
        own = tuple(penalties)
        content = Content(self.content.table, self.content.is_sparse and not own, tuple(parts), penalties=own)
        return HeldGradient(content, self.dtype, self.device)

    def ordinary(self, cause: str) -> Tensor:
        content = self.content
        if content.full is None:
            content.full = self._made_full()
            content.parts, content.penalties, content.cause = (), (), cause
        return content.full

    @torch.inference_mode(False)
    @torch.no_grad()
    def _made_full(self) -> Tensor:
        content = self.content
        if content.is_sparse:
            empty = torch.zeros(self.shape, dtype=self.dtype, device=self.device, layout=torch.sparse_coo)
            return content.entries().to(self.device, self.dtype) if content.parts else empty
        first, *others = [own.dense() for own in content.penalties] or [
            torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        ]
        full = self.add_rows_to(first.add_(*others) if others else first)
        return ~full if content.is_negated else full

    def add_rows_to(self, dense: Tensor) -> Tensor:
        if self.content.parts:
            ids, values = self.content.rows()
            dense.index_add_(0, ids.to(dense.device), values.to(dense))
        return dense

    @classmethod
    @engine.only_inlined  # the op may have been called from a compiled function, at a graph break
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DETACH:  # autograd's call for every table in every step
            return cls(args[0].content, args[0].dtype, args[0].device)
        kwargs = kwargs or {}
        handlers = MASK_HANDLERS if any(map(_is_mask, args)) else HANDLERS
        if op in handlers and (result := handlers[op](*args, **kwargs)) is not NotImplemented:
            return result
        cause = f"{op.overloadpacket.__name__} was called on its gradient"
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default and isinstance(args[0], HeldGradient):
            return _reshape_in_place(op, cause, *args, **kwargs)
        if op in (aten.add_.Tensor, aten.add.Tensor) and engine.current_pass() is not None:
            return _accumulate(op, *args, **kwargs)
        if op in (aten.add_.Tensor, aten.add.Tensor) and args[0].is_sparse and not getattr(args[1], "is_sparse", True):
            return _accumulate(op, *args, **kwargs)
        given, options = _compat.map_leaves(HeldGradient, lambda held: held.ordinary(cause), (args, kwargs))
        result = op(*given, **options)
        return args[0] if result is given[0] else result

    # What reads a tensor without an op.

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.content.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self.content.is_sparse else torch.strided

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, HeldGradient):
            content = value.content
        elif value.dim() == 2:
            table = self.content.table._replace(rows=value.shape[0], dim=value.shape[1])
            content = Content(table, value.is_sparse, (), value.detach(), "another tensor was put in its gradient")
        else:
            raise UsageError(f"A table's gradient has two dimensions, and cannot take the shape {tuple(value.shape)}.")
        if (value.dtype, value.device, value.shape) != (self.dtype, self.device, self.shape):
            Tensor.data.__set__(self, HeldGradient(content, value.dtype, value.device))  # type: ignore[attr-defined]
        self.content = content

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone().ordinary("") if is_small(self) else self.content.full)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.ordinary("its gradient was saved").__reduce_ex__(protocol)


class _SparseHeldGradient(HeldGradient):
    """Torch's C++ takes any wrapper for a dense tensor, and its sparse functions ask before they dispatch."""

    @classmethod
    @engine.only_inlined
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if "sparse" in name or name in _SPARSE_FUNCTIONS:
            args, kwargs = _compat.map_leaves(cls, lambda held: held.ordinary(""), (args, kwargs))
        return _compat.no_torch_function(function, types, args, kwargs or {})


def _is_mask(value: object) -> bool:
    return isinstance(value, HeldGradient) and value.dtype == torch.bool


def _reshape_in_place(op: Any, cause: str, held: HeldGradient, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = _compat.map_leaves(HeldGradient, lambda other: other.ordinary(cause), (args, kwargs))
    is_replaced = op.overloadpacket is aten.set_
    result = op(torch.empty(0, dtype=held.dtype, device=held.device) if is_replaced else held + 0, *args, **kwargs)
    if result.shape != held.shape:
        raise UsageError(f"A table's gradient cannot be reshaped in place, by {op.__name__}. Use the op without _.")
    held.content = Content(held.content.table, result.is_sparse, (), result, cause)
    return held


def _on_the_ordinary(name: str) -> Callable[..., Any]:
    def method(self: HeldGradient, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.ordinary(f"{name} was called on its gradient"), name)(*args, **kwargs)

    return method


_SPARSE_FUNCTIONS = (
    "coalesce is_coalesced indices values _indices _values _nnz sparse_dim dense_dim to_dense smm hspmm sspaddmm"
).split()
for _name in ("numpy", "tolist", "data_ptr", "__dlpack__", "apply_", "share_memory_"):
    setattr(HeldGradient, _name, _on_the_ordinary(_name))


def is_small(value: object) -> bool:
    return isinstance(value, HeldGradient) and value.content.full is None


def has_only_rows(value: Any) -> bool:
    return is_small(value) and not value.content.penalties


def hold(call: Call, dtypes: Sequence[torch.dtype | None]) -> list[Tensor]:
    """A gradient for each of the call's tables."""
    spec, device = call.spec, call.grad.device
    return [
        HeldGradient(
            Content(table := spec.tables[i], spec.sparse, (Part(call, i),)),
            dtypes[i],  # type: ignore[arg-type]
            home(table.placement, device),
        )
        for i in call.tables
    ]


def is_compiled(grad: Tensor | None) -> bool:
    """Whether a compiled backward may have made part of it."""
    return isinstance(grad, HeldGradient) and any(part.call.is_compiled for part in grad.content.parts)


def expire(grad: Any) -> None:
    """For that of a table with keys. It names rows, which are about to change hands."""
    for call, table, _ in grad.content.parts if is_small(grad) else ():
        call.expired.add(table)


def is_expired(grad: Any) -> bool:
    return is_small(grad) and any(table in call.expired for call, table, _ in grad.content.parts)


def ordinary(grad: Tensor) -> Tensor:
    return grad.ordinary("") if isinstance(grad, HeldGradient) else grad


def around(grad: Tensor) -> Tensor:
    """A held gradient that stands for this dense one, until it is zeroed."""
    if isinstance(grad, HeldGradient):
        return grad
    return _like(grad, full=grad, cause=OTHER_USE)


def _like(tensor: Tensor, **content: Any) -> HeldGradient:
    """A gradient that no lookup has made, and so one of a table with no name."""
    table = TableSpec("", tensor.shape[0], tensor.shape[1])
    return HeldGradient(Content(table, False, **content), tensor.dtype, tensor.device)


def gradients_of(grads: Iterable[tuple[int, TableSpec, torch.device, Tensor]]) -> list[PendingGradient]:
    """What an update takes, from each table's number, description, lookups' device, and gradient of any kind."""
    parts: list[tuple[int, Part]] = []
    for number, table, device, grad in grads:
        if isinstance(grad, HeldGradient) and grad.content.parts:
            parts += [(number, part) for part in grad.content.parts]
        else:
            is_coo = not is_small(grad) and grad.is_sparse  # the kernel sums by row, with no wait for a GPU
            ids, values = _compat.entries(ordinary(grad)) if is_coo else rows_of(grad)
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
    return OTHER_USE


def _accumulate(op: Any, first: Any, second: Any, alpha: float = 1) -> Tensor:
    """Autograd's sum of a held gradient and another, which it takes for dense whatever it stands for."""
    small, other = (first, second) if is_small(first) else (second, first)
    other = ordinary(other) if isinstance(other, Tensor) else other
    is_dense = (
        isinstance(other, Tensor) and not other.is_sparse and (other.shape, other.dtype) == (small.shape, small.dtype)
    )
    if has_only_rows(small) and is_dense and alpha == 1:  # with no second table of zeros
        total = small.add_rows_to(other if small is second and op is aten.add_.Tensor else other.clone())
    else:
        left, right = _compat.map_leaves(HeldGradient, ordinary, (first, second))
        left = left.to_dense() if left.is_sparse and not getattr(right, "is_sparse", False) else left
        total = op(left, right, alpha=alpha)
    if op is aten.add.Tensor:
        return total
    if isinstance(first, HeldGradient):
        content = first.content
        content.parts, content.penalties, content.full, content.is_sparse = (), (), total, total.is_sparse
        content.cause = OTHER_USE
    return first


def _penalty_grad(weight: Tensor, power: int, coefficient: Tensor, total: Tensor) -> Tensor:
    return _like(weight, penalties=(Penalty(Basis.of(weight), power, coefficient.clone(), total.clone()),))


def keep(
    spec: Spec, batch: Batch, grad: Tensor, dtypes: str, way: str = HELD, *_: object, is_compiled: bool = False
) -> list[Tensor]:
    """Copies what it keeps: the caller may refill its ids before `step()`, and a graph reuses its buffers."""
    if way == UNOWNED:
        names = [table.name for table, _ in library.trained_tables(spec, dtypes)]
        raise UsageError(f"The tables {names} have keys, and no optimizer that would evict from them. {FUSE_IT}")
    library.check_backward(spec, batch, grad)
    batch = Batch._make([vector.detach().clone() if isinstance(vector, Tensor) else vector for vector in batch])
    grad, decoded = empty_like(grad).copy_(grad.detach()), decode_dtypes(dtypes)
    tables = [i for i, dtype in enumerate(decoded) if dtype]
    return hold(Call(spec, batch, grad, tables, is_compiled, way == TERMS), decoded)


def _earlier(weight: Tensor, is_zeroed: bool, is_dense: bool = False) -> Tensor:
    grad = _like(weight) if is_zeroed or weight.grad is None else weight.grad.clone()
    return grad if is_small(grad) and not is_dense else ordinary(grad).to_dense()


def _fake(spec: Spec, batch: Batch, grad: Tensor, dtypes: str, *_: object) -> list[Tensor]:
    library.check_backward(spec, batch, grad)
    return [
        grad.new_empty(table.rows, table.dim, dtype=dtype, device=home(table.placement, grad.device))
        for table, dtype in library.trained_tables(spec, dtypes)
    ]


# `table_grads`, whose results are held. A graph takes them for the dense tensors; see its lowering.
# `after` is a result that reads the tables: Inductor would put it off until it is needed, and copy them for it.
table_grads = library.define_batched(
    "held_table_grads(..., Tensor grad, str dtypes, str way, Tensor? after=None) -> Tensor[]",
    functools.partial(keep, is_compiled=True),
    _fake,
    on_host=True,
)
add = library.define(
    "add_held(Tensor a, Tensor b) -> Tensor", operator.add, lambda a, _: torch.empty_like(a), on_host=True
)
HANDLERS[add] = operator.add

# The held `.grad` that a table had before the graph began, which Dynamo cannot take as an input. Or an empty one.
earlier = library.define(
    "earlier_grad(Tensor weight, bool is_zeroed, bool is_dense=False) -> Tensor",
    _earlier,
    lambda weight, *_: torch.empty_like(weight),
    on_host=True,
)


def _outlasting(grads: Sequence[Tensor]) -> list[Tensor]:
    return [grad.clone() for grad in grads]


# Copies that outlast the graph, of gradients that its own update reads too.
outlasting = library.define("outlasting_grads(Tensor[] grads) -> Tensor[]", _outlasting, _outlasting, on_host=True)
HANDLERS[outlasting] = _outlasting

penalty_grad = library.define(
    "penalty_grad(Tensor weight, int power, Tensor coefficient, Tensor total) -> Tensor",
    _penalty_grad,
    lambda weight, *_: torch.empty_like(weight),
    on_host=True,
)
