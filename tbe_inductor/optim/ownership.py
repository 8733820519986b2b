"""Which optimizer trains which table."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import ArgumentTypeError, ConfigError
from ..memory import empty_table
from ..modules import EmbeddingTable
from ..modules.stock import Stock, StockTable, unsupported
from ..spec import TableSpec

if TYPE_CHECKING:
    from .fused import FusedOptimizer

AnyTable = EmbeddingTable | StockTable


class TableBinding:
    """One Parameter's place in an optimizer. Tables with tied weights share a binding."""

    def __init__(self, optimizer: "FusedOptimizer", group: int, tables: list[AnyTable]) -> None:
        self.optimizer, self.group, self.tables = optimizer, group, tables
        self.name, self.weight = tables[0].name, tables[0].weight
        self.number = 0  # among the optimizer's bindings

    @property
    def spec(self) -> TableSpec:
        placement = getattr(self.tables[0], "placement", "device").replace("cached", "host")
        return TableSpec(self.name, self.weight.shape[0], self.weight.shape[1], "sum", None, placement=placement)

    @property
    def tables_of_optimizer(self) -> Any:
        return self.optimizer._tables

    def lose(self, table: AnyTable) -> None:
        self.optimizer._tables.lost.append(table.name)

    def is_held(self) -> bool:
        return all(table.owner is self for table in self.tables)

    def state(self) -> dict[str, Tensor]:
        """The table's state, which follows the table when `.to()`, `to_empty()` or `assign=True` move or replace it."""
        optimizer, weight = self.optimizer, _compat.own_parameters(self.tables[0])["weight"]
        if weight is not self.weight:
            group = optimizer.param_groups[self.group]
            group["params"] = [weight if param is self.weight else param for param in group["params"]]
            optimizer.state[weight] = optimizer.state.pop(self.weight, {})
            self.weight = weight
        state = optimizer.state[weight]
        if not state or state["step"].device != weight.device:
            self._place(state)
        return state

    @torch.inference_mode(False)
    def _place(self, state: dict[str, Tensor]) -> None:
        rows, dim = self.weight.shape
        shapes: dict[str, tuple[int, ...]] = {"step": ()}
        shapes.update({name: (rows,) if rowwise else (rows, dim) for name, rowwise in self.optimizer._declared_state})
        for name, shape in shapes.items():
            old, new = state.get(name), empty_table(shape, torch.float32 if shape else torch.int64, self.weight.device)
            state[name] = new.zero_() if old is None or old.is_meta else new.copy_(old)


Seat = TableBinding  # pickles of an optimizer may name it so


def groups_of(tables: Any) -> list[dict[str, Any]]:
    """An optimizer's groups, for traced code, which must not reach them through the optimizer itself.

    Dynamo would specialise on the rates, and in 2.11 take the Parameters for constants that `backward()` passes over.
    """
    return tables.attributes["param_groups"]


def as_list(modules: Any) -> list[Any]:
    return (
        list(modules)
        if isinstance(modules, Iterable) and not isinstance(modules, nn.Module | dict | Tensor)
        else [modules]
    )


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
    tied: dict[int, list[AnyTable]] = {}
    for table in tables:
        if not isinstance(table.weight, nn.Parameter):
            raise ConfigError(
                f"Table {table.name!r} has a computed weight, which cannot be updated in place. Exclude it."
            )
        if isinstance(table, StockTable) and (reason := unsupported(table.module)):
            raise ConfigError(
                f"Table {table.name!r} has {reason}, which a fused optimizer does not support. "
                "Pass its module in exclude=, and train it with torch.optim."
            )
        tied.setdefault(id(table.weight), []).append(table)
    return list(tied.values())


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of `model` that no `tbe.optim` optimizer owns. Call it after constructing those optimizers."""
    owned = {id(table.weight) for table in find_tables(model) if isinstance(table.owner, TableBinding)}
    return (parameter for parameter in model.parameters() if id(parameter) not in owned)
