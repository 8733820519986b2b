"""A model's tables and its other tensors, by the names that a float and a quantised copy have in common."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _compat
from ..errors import ArgumentTypeError, ConfigError
from ..modules import EmbeddingTable
from ..modules.stock import Stock
from ..ops.owners import is_parameter
from ..serving.stock import QuantizedStock
from ..serving.table import QuantizedTable


class Contents(NamedTuple):
    tables: dict[str, Any]  # modules, by the name of their weight. Of tied ones, the first.
    others: dict[str, Tensor]  # parameters and buffers
    tied: dict[str, Tensor]  # the float Parameters that a quantised copy keeps for layers that share a table's


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"Deltas are made from a model and applied to one, not {type(model).__name__}.")
    model = _compat.graphs.uncompiled(model)
    return unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


def contents_of(model: nn.Module) -> Contents:
    modules = [(f"{path}.".replace("_orig_mod.", "").lstrip("."), own) for path, own in model.named_modules()]
    tables, seen = {}, set[int]()
    for prefix, module in modules:
        table = module.table if isinstance(module, QuantizedStock) else module
        is_float = isinstance(table, EmbeddingTable | Stock) and _compat.own_parameters(table).get("weight") is not None
        if is_float or isinstance(table, QuantizedTable):
            if id(table.weight) not in seen:
                tables[prefix + "weight"] = table
            own = _compat.own_buffers(table) if not isinstance(table, Stock) else {}
            seen.update(map(id, [table.weight, own.get("index"), own.get("row_map")]))
    places = [(name, own.tied_floats.places) for name, own in tables.items() if isinstance(own, QuantizedTable)]
    tied = {name: parameters[key] for name, own in places for parameters, key in own}
    seen.update(map(id, tied.values()))
    others = {}
    for prefix, module in modules:
        for name, tensor in (*_compat.own_parameters(module).items(), *_compat.own_buffers(module).items()):
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                others[prefix + name] = tensor
    for name, tensor in (*others.items(), *((name, table.weight) for name, table in tables.items())):
        is_plain = type(tensor) is Tensor or is_parameter(tensor)
        if not is_plain or tensor.is_meta or tensor.is_sparse or tensor.is_quantized:
            raise ConfigError(
                f"A delta holds whole, dense tensors, and {name!r} is not one: it is sharded, sparse, quantised by "
                "torch, or has no values. Give a model, or a part of it, that has no such tensor."
            )
    return Contents(tables, others, tied)
