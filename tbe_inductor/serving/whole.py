"""The methods of a quantised copy, over all the tables of a model. Pickles of a copy name these functions."""

from torch import Tensor, nn

from ..errors import ConfigError
from ..runtime import cache
from .lookups import QuantizedLookup
from .stock import QuantizedStock
from .table import QuantizedTable


def tables_of(model: nn.Module) -> dict[str, QuantizedTable]:
    """By the names that `quantize` knew them by."""
    if isinstance(model, QuantizedLookup):
        return model._tables()
    modules = dict(model.named_modules())
    inner = {module.table: path or "0" for path, module in modules.items() if isinstance(module, QuantizedStock)}
    return {inner.get(table, path): table for path, table in modules.items() if isinstance(table, QuantizedTable)}


def table_weights(model: nn.Module) -> list[Tensor]:
    return [table.decode() for table in tables_of(model).values()]


def update_rows(model: nn.Module, name: str, ids: Tensor, values: Tensor) -> None:
    tables = tables_of(model)
    named = [tables[name]] if name in tables else [table for table in tables.values() if table.spec.name == name]
    if len(named) != 1:
        raise ConfigError(f"There is no one table {name!r}. The tables are {list(tables)}.")
    named[0].update_rows(ids, values)


def cache_stats(model: nn.Module) -> dict[str, int]:
    return cache.total_stats(table.weight for table in tables_of(model).values())
