"""What a quantised copy has where the model refers to a float table from outside the table's module."""

import copy
import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .sources import Source
from .table import QuantizedTable

_NEVER_COPIED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType)


class DecodedWeight(Tensor):
    """A float table, or a view of one, that has no memory: each op on it decodes the rows. Pickles name this class."""

    __torch_function__ = _compat.no_torch_function
    _source: tuple[QuantizedTable, torch.dtype, tuple[int, ...], tuple[int, ...], int]

    def __new__(
        cls, table: QuantizedTable, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> "DecodedWeight":
        self = _compat.wrapper_tensor(
            cls, shape, dtype, table.weight.device, "A quantised table has no float rows in memory."
        )
        self._source = table, dtype, shape, strides, offset
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _compat.map_leaves(cls, cls._decode, (args, kwargs or {}))
        return op(*args, **kwargs)

    def _decode(self) -> Tensor:
        table, dtype, *view = self._source
        return table.decode_with_warning().to(dtype).as_strided(*view)  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return DecodedWeight, self._source

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodedWeight":
        return DecodedWeight(copy.deepcopy(self._source[0], memo), *self._source[1:])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedWeight({self._source[0].spec.name!r}, shape={tuple(self.shape)})"


def replacements(model: nn.Module, sources: Sequence[Source], tables: Sequence[QuantizedTable]) -> dict[int, Any]:
    """Entries for `deepcopy`'s memo, so that it copies no float table but one that another layer has registered.

    Such a table's bytes are added to the `loss` of its quantised twin.
    """
    replaced = {id(source.module) for source in sources}
    registered = {
        id(tensor)
        for module in model.modules()
        for name, tensor in (*_compat.own_parameters(module).items(), *_compat.own_buffers(module).items())
        if name != "weight" or id(module) not in replaced
    }
    by_storage: dict[Any, list[tuple[Tensor, QuantizedTable]]] = {}
    for source, table in zip(sources, tables, strict=True):
        by_storage.setdefault(_storage(source.weight), []).append((source.weight, table))
    by_storage.pop(None, None)

    memo: dict[int, Any] = {}
    kept: dict[QuantizedTable, int] = {}
    for found in _reachable(model):
        if isinstance(found, torch.optim.Optimizer):  # whose state is as large as the tables
            if any(_storage(p) in by_storage for group in found.param_groups for p in group["params"]):
                memo[id(found)] = None
            continue
        for weight, table in by_storage.get(_storage(found), ()):
            if id(found) not in registered and (offset := _offset_in(weight, found)) is not None:
                strides = (table.spec.dim, 1) if found is weight else found.stride()
                memo[id(found)] = DecodedWeight(table, found.dtype, tuple(found.shape), strides, offset)
                break
        else:
            kept.update({table: weight.nbytes for weight, table in by_storage.get(_storage(found), ())})
    for table, size in kept.items():
        if table.loss:
            table.loss = table.loss._replace(bytes_after=table.loss.bytes_after + size)
    return memo


def tie_floats(
    model: nn.Module, sources: Sequence[Source], tables: Sequence[QuantizedTable], memo: dict[int, Any]
) -> None:
    """Tells each table of the layers that share its Parameter, in the copy that `memo` has made."""
    places: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for parameters in map(_compat.own_parameters, model.modules()):
        for key, parameter in parameters.items() if id(parameters) in memo else ():
            places.setdefault(id(parameter), []).append((memo[id(parameters)], key))
    for source, table in zip(sources, tables, strict=True):
        if id(source.weight) in places:
            table.tied_floats = types.SimpleNamespace(places=places[id(source.weight)])


def _reachable(model: nn.Module) -> Iterator[Any]:
    """The tensors and optimizers that `model` refers to, through any container or object."""
    seen, pending = {id(model)}, [model]
    while pending:
        found = pending.pop()
        if isinstance(found, Tensor | torch.optim.Optimizer):
            yield found
        elif not isinstance(found, _NEVER_COPIED):
            new = {id(other): other for other in gc.get_referents(found) if id(other) not in seen}
            seen.update(new)
            pending += new.values()


def _storage(tensor: Tensor) -> Any:
    is_plain = _compat.is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if is_plain else None


def _offset_in(weight: Tensor, view: Tensor) -> int | None:
    """Where `view` starts among the elements of `weight`, if it has no others."""
    start = int(view.storage_offset() - weight.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    fits = view.dtype == weight.dtype and weight.is_contiguous() and start >= 0 and last < weight.numel()
    return start if fits or view is weight else None
