"""A `.grad` that holds ids and row gradients, and acts as the tensor that it stands for.

Autograd carries it as it does any gradient. What a training loop does to every gradient keeps it small, and any other
op turns it into the ordinary tensor first.
"""

import dataclasses
import functools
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

# What an op does to a held gradient, or to a mask made from one. `held_ops` fills these.
HANDLERS: dict[Any, Callable[..., Any]] = {}
MASK_HANDLERS: dict[Any, Callable[..., Any]] = {}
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
            return cls(args[0].content, args[0].dtype, args[0].device)
        kwargs = kwargs or {}
        handlers = MASK_HANDLERS if any(isinstance(arg, cls) and arg.dtype == torch.bool for arg in args) else HANDLERS
        if op in handlers and (result := handlers[op](*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise UsageError(f"A table's gradient cannot be reshaped in place, by {op.__name__}. Use the op without _.")
        cause = f"{op.overloadpacket.__name__} was called on its gradient"
        if op in (aten.add_.Tensor, aten.add.Tensor) and args[0].is_sparse and not getattr(args[1], "is_sparse", True):
            return _add_dense(op, *args, **kwargs)
        given, options = _compat.map_leaves(cls, lambda held: held.ordinary(cause), (args, kwargs))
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


def _add_dense(op: Any, first: Any, second: Tensor, **options: Any) -> Tensor:
    """Autograd would have put the sparse one second, but takes it for a dense one."""
    total = torch.add(ordinary(first).to_dense(), ordinary(second), **options)
    if op is aten.add.Tensor:
        return total
    first.content.full, first.content.is_sparse, first.content.cause = total, False, "a dense gradient was added to it"
    return first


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
