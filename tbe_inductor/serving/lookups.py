"""The pooled and the unpooled lookup module over quantised tables."""

import operator
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import ConfigError
from ..meta import Batch
from ..modules import EmbeddingBags, Embeddings
from ..modules.base import Lookup, check_tensors, resolve_features
from ..modules.keyed_table import Keyed
from ..modules.table import NamedTables
from ..ops import autograd, reference
from ..spec import Spec
from . import checkpoint
from .table import QuantizedTable, Reader


class QuantizedTables(NamedTables):
    """A module's tables by name. It keeps their dicts of buffers, as a loop over modules costs more than a lookup."""

    _dicts = SimpleNamespace()

    def _index(self) -> None:
        # torch.export would replace a list with a copy that holds its fake tensors.
        self._dicts = SimpleNamespace(all=list(map(_compat.own_buffers, _compat.submodules(self).values())))

    def _weights(self) -> list[Tensor]:
        if torch.compiler.is_compiling():
            return [table.weight for table in _compat.submodules(self).values()]
        return list(map(operator.itemgetter("weight"), self._dicts.all))

    def _row_maps(self) -> list[Tensor]:
        if torch.compiler.is_compiling():
            return [table.row_map for table in _compat.submodules(self).values() if table.row_map is not None]
        return [own["row_map"] for own in self._dicts.all if own["row_map"] is not None]

    def __setitem__(self, name: str, table: nn.Module) -> None:
        raise ConfigError(f"Table {name!r} cannot be replaced. Load the new table's state dict into it.")


class QuantizedLookup(Reader, Lookup):
    format_version = None  # as in `Keyed`, for a key that only the state dict has

    def __init__(
        self,
        tables: Sequence[QuantizedTable],
        *,
        features: Mapping[str, str] | None = None,
        output_dtype: torch.dtype = torch.float32,
        bounds_check: str = "error",
    ) -> None:
        nn.Module.__init__(self)
        specs = tuple(table.spec for table in tables)
        named = {table.spec.name: table for table in tables}
        if len(named) != len(tables):
            raise ConfigError(f"The tables' names must differ, but are {[spec.name for spec in specs]}.")
        feature_specs = resolve_features(features, list(named))
        spec = Spec(specs, feature_specs, self._pooled, output_dtype, bounds_check, False)
        self._describe(spec, [table.keys for table in tables])
        self.tables: Any = QuantizedTables(named)
        self.tables._index()

    def table_weights(self) -> list[Tensor]:
        """A float32 `[rows, dim]` copy of each table, with zeros for pruned rows."""
        return [table.decode() for table in self._tables().values()]

    def update_rows(self, name: str, ids: Tensor, values: Tensor) -> None:
        """Overwrites, in place, the rows that table `name` has for `ids` with the float `[n, dim]` `values`."""
        if name not in self._tables():
            raise ConfigError(f"There is no table {name!r}. The tables are {list(self._tables())}.")
        self._tables()[name].update_rows(ids, values)

    def _look_up(self, batch: Batch) -> Tensor:
        check_tensors(batch)
        tables = _compat.submodules(self)["tables"]
        weights, row_maps = tables._weights(), tables._row_maps()
        if self._keys_text:
            batch = self._with_rows(batch, weights, False)
        if torch.compiler.is_compiling() or not _compat.is_plain_call(*batch[:3], *row_maps, tables=weights):
            if reference.is_wanted():
                return reference.lookup(Spec.parse(self._spec_text), batch, weights, row_maps)
            return torch.ops.tbe_inductor.lookup.default(*batch, self._spec_text, weights, row_maps=row_maps or None)
        return autograd.lookup(Spec.parse(self._spec_text), batch, weights, row_maps=row_maps, direct=True)

    def _tables(self) -> dict[str, QuantizedTable]:
        return _compat.submodules(self.tables)

    def _table_texts(self) -> tuple[str, ...]:
        return tuple([table._text for table in _compat.submodules(_compat.submodules(self)["tables"]).values()])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.tables._index()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in checkpoint.version().items()})

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Each table takes the pruning that the state dict has for it."""
        optional = {f"tables.{name}.row_map" for name in self._tables()}
        if strict and (odd := sorted((set(state_dict) ^ set(self.state_dict(keep_vars=True))) - optional)):
            raise checkpoint.refusal(f"only one of it and the module has the keys {odd}")
        return nn.Module.load_state_dict(self, state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        # All tables are checked before torch goes on to load the first.
        if prefix + "format_version" in state_dict:
            checkpoint.check_version(state_dict, prefix)
            del state_dict[prefix + "format_version"]
        given = {key.rpartition(".")[0] for key in state_dict}
        for name, table in self._tables().items():
            if f"{prefix}tables.{name}" in given and isinstance(table, Keyed):
                table.check_stored(state_dict, f"{prefix}tables.{name}.")
            elif f"{prefix}tables.{name}" in given:
                checkpoint.check_table(table.spec, state_dict, f"{prefix}tables.{name}.")
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args, **kwargs)


class QuantizedEmbeddingBags(QuantizedLookup, EmbeddingBags):
    """What `tbe.quantize` makes of an `EmbeddingBags`."""


class QuantizedEmbeddings(QuantizedLookup, Embeddings):
    """What `tbe.quantize` makes of an `Embeddings`."""
