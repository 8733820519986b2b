"""Which optimizer trains which table."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import ArgumentTypeError, ConfigError
from ..memory import empty_table
from ..modules import EmbeddingTable
from ..modules.stock import Stock, StockTable, unsupported
from ..runtime import cache
from ..spec import TableSpec
from .protocol import Fused

AnyTable = EmbeddingTable | StockTable


@dataclasses.dataclass(eq=False)
class Orphan:
    """What an optimizer keeps of a table whose module has been deleted."""

    name: str
    _parameters: dict[str, Any]
    placement: str
    is_sparse: bool
    owner, owner_text, training = None, "", True

    @property
    def weight(self) -> Any:
        return _compat.own_parameters(self).get("weight")

    def attach(self, *_: object) -> None:
        """Nothing looks it up any more."""

    def __getstate__(self) -> dict[str, Any]:
        cache.hand_to_host(self.weight)
        return vars(self)


class ParameterBinding:
    """A Parameter's place in an optimizer. Tables with tied weights share one.

    A module keeps its optimizer alive, so nothing that the optimizer holds may keep the module or the optimizer
    itself: deleting both would then free no table until the cycle collector ran, which does not count a tensor's bytes.
    """

    def __init__(self, optimizer: Any, tables: list[AnyTable]) -> None:
        self._optimizer, self.tables = weakref.ref(optimizer), tables
        self.name, self.weight = tables[0].name, tables[0].weight

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def hold_weakly(self) -> None:
        self.tables = [self._weak(position, table) for position, table in enumerate(map(_strong, self.tables))]

    def _weak(self, position: int, table: Any) -> Any:
        if isinstance(table, Orphan):
            return table
        placement = getattr(table, "placement", "device")
        orphan = Orphan(table.name, _compat.own_parameters(table), placement, table.is_sparse)
        replace = functools.partial(_replace, weakref.ref(self), position, orphan)
        if isinstance(table, StockTable):
            return StockTable(weakref.proxy(table.module, replace), table.name)  # type: ignore[arg-type]
        return weakref.proxy(table, replace)

    def __getstate__(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key != "_optimizer"}
        return {"optimizer": self.optimizer, **own, "tables": list(map(_strong, self.tables))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._optimizer = weakref.ref(vars(self).pop("optimizer"))


def _replace(owner: weakref.ref[ParameterBinding], position: int, orphan: Any, _: object) -> None:
    if alive := owner():
        alive.tables[position] = orphan


def _strong(table: Any) -> Any:
    if isinstance(table, StockTable):
        return StockTable(_strong(table.module), table.name)
    return table.__repr__.__self__  # a proxy passes this on


def until_deleted(optimizer: Any, attribute: str) -> weakref.ref[Any]:
    """A weak reference for what is that attribute of `optimizer`, and holds the dict of all its attributes."""
    return weakref.ref(optimizer, functools.partial(vars(optimizer).pop, attribute))


class TableBinding(ParameterBinding):
    """In a `tbe.optim` optimizer."""

    text = ""  # that its tables have been given

    def __init__(self, optimizer: Fused, group: int, tables: list[AnyTable]) -> None:
        super().__init__(optimizer, tables)
        self.group, self.number = group, 0  # among the optimizer's bindings

    @property
    def spec(self) -> TableSpec:
        placement = getattr(self.tables[0], "placement", "device").replace("cached", "host")
        return TableSpec(self.name, self.weight.shape[0], self.weight.shape[1], "sum", None, placement=placement)

    @property
    def device(self) -> torch.device:
        """Where the table is looked up."""
        return getattr(self.tables[0], "device", self.weight.device)

    @property
    def tables_of_optimizer(self) -> Any:
        return self.optimizer._tables

    def lose(self, table: AnyTable) -> None:
        self.optimizer._tables.lost.append(table.name)

    def is_held(self) -> bool:
        return all(table.owner is self or type(table) is Orphan for table in self.tables)

    def state(self) -> dict[str, Tensor]:
        """The table's state, which follows the table when `.to()`, `to_empty()` or `assign=True` move or replace it."""
        optimizer, weight = self.optimizer, _compat.own_parameters(self.tables[0])["weight"]
        if weight is not self.weight:
            group = optimizer.param_groups[self.group]
            group["params"] = [weight if param is self.weight else param for param in group["params"]]
            optimizer.state[weight] = optimizer.state.pop(self.weight, {})
            self.weight = weight
        state = optimizer.state[weight]
        elsewhere = {tensor.device for tensor in state.values()} - {weight.device, self.device}
        if "step" not in state or state["step"].device != weight.device or elsewhere:
            self._place(state)
        return state

    @torch.inference_mode(False)
    def _place(self, state: dict[str, Tensor]) -> None:
        rows, dim = self.weight.shape
        shapes: dict[str, tuple[int, ...]] = {"step": ()}
        placed = {}
        shapes.update({name: (rows,) if rowwise else (rows, dim) for name, rowwise in self.optimizer._declared_state})
        for name, shape in shapes.items():
            # A GPU would cross the bus twice for the 4 bytes of a host table's rowwise state.
            device = self.device if len(shape) == 1 else self.weight.device
            old, new = state.get(name), empty_table(shape, torch.float32 if shape else torch.int64, device)
            placed[name] = new.zero_() if old is None or old.is_meta else new.copy_(old)
        state.update(placed)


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
