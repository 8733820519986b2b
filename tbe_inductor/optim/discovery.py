"""Finds the tables of a model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import _compat
from ..errors import ArgumentTypeError
from ..modules import EmbeddingTable
from ..modules.stock import Stock, StockTable, unsupported

AnyTable = EmbeddingTable | StockTable


def as_list(modules: Any) -> list[Any]:
    is_many = isinstance(modules, Iterable) and not isinstance(modules, nn.Module | dict | Tensor)
    return list(modules) if is_many else [modules]


def module_of(table: AnyTable) -> nn.Module:
    return table.module if isinstance(table, StockTable) else table


def excluded_tables(exclude: Any) -> list[AnyTable]:
    exclude = as_list(exclude)
    if wrong := [own for own in exclude if not isinstance(own, nn.Module)]:
        raise ArgumentTypeError(f"exclude takes modules, such as `model.user`, and not {type(wrong[0]).__name__}.")
    return find_tables(exclude)


def find_tables(modules: Any) -> list[AnyTable]:
    """A stock table is named by its path, which starts with the module's position if several modules are given."""
    found: list[AnyTable] = []
    for position, module in enumerate(modules := as_list(modules)):
        if not isinstance(module, nn.Module):
            raise ArgumentTypeError(
                f"A tbe.optim optimizer takes modules, not {type(module).__name__}. Pass the model itself, or "
                "`bags.tables[name]` for one table, rather than `.parameters()`."
            )
        for path, child in module.named_modules(prefix=str(position) if len(modules) > 1 else ""):
            if isinstance(child, EmbeddingTable):
                found.append(child)
            elif isinstance(child, Stock) and _is_trainable(child):
                found.append(StockTable(child, path or str(position)))
    return list(dict.fromkeys(found))


def _is_trainable(module: Stock) -> bool:
    """A table that could not be fused needs no `exclude=` while it is frozen."""
    if "weight" not in _compat.own_parameters(module):  # computed, or quantised
        return any(parameter.requires_grad for parameter in module.parameters())
    return module.weight.requires_grad or not unsupported(module)


def by_weight(tables: Iterable[AnyTable]) -> list[list[AnyTable]]:
    """Groups the tables that are tied."""
    tied: dict[int, list[AnyTable]] = {}
    for table in tables:
        tied.setdefault(id(next(module_of(table).parameters())), []).append(table)
    return list(tied.values())


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of `model` that no `tbe.optim` optimizer owns. Call it after constructing those optimizers."""
    owned = {id(table.weight) for table in find_tables(model) if table.optimizer is not None}
    return (parameter for parameter in model.parameters() if id(parameter) not in owned)
