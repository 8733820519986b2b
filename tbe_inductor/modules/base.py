"""What the pooled and the unpooled module share: tables, features, and the call of the op."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import distributed
from ..errors import ArgumentTypeError, CheckpointError, ConfigError, UsageError
from ..keyed import mapping, ranks  # noqa: F401 (importing ranks defines its op)
from ..meta import Batch
from ..ops import autograd, reference
from ..ops.owners import is_parameter
from ..runtime import bounds
from ..runtime import cache as caches
from ..spec import FeatureSpec, Keying, Keys, Spec, Table, TableSpec
from . import custody
from .keyed_table import KeyedTable
from .packing import pack
from .table import EmbeddingTable, TableDict


class Lookup(nn.Module):
    _pooled: ClassVar[bool]
    _is_cached = False
    _keys_text = ""  # of its `Keying`, if any table has keys
    _keyed_names: tuple[str, ...] = ()

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        features: Mapping[str, str] | None = None,
        output_dtype: torch.dtype = torch.float32,
        bounds_check: str = "error",
        sparse: bool = False,
        cache: float = 0.2,
        cache_policy: str = "lru",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        named = _name_tables(tables)
        table_specs = tuple(
            TableSpec(name, t.rows, t.dim, t.pooling, t.padding_idx).placed(t.placement, cache, cache_policy)
            for name, t in named.items()
        )
        feature_specs = resolve_features(features, list(named))
        spec = Spec(table_specs, feature_specs, self._pooled, output_dtype, bounds_check, sparse)
        self._describe(spec, [table.keys for table in named.values()])
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if self._keys_text else 0
        self.tables = TableDict(
            {
                name: KeyedTable(name, table, device, seed) if table.keys else EmbeddingTable(name, table, device)
                for name, table in named.items()
            }
        )

    def _describe(self, spec: Spec, keys: Sequence[Keys | None] = ()) -> None:
        bounds.warn_again(spec)
        if any(keys):
            keying = Keying(tuple(keys), spec.bounds_check)
            self._keys_text, self._keyed_names = keying.text, tuple(spec.tables[i].name for i in keying.keyed)
            spec = dataclasses.replace(spec, bounds_check="ignore")
        self._spec_text = spec.text
        self._feature_names = tuple(feature.name for feature in spec.features)
        self._dims = spec.widths
        self._is_cached = any(table.placement == "cached" for table in spec.tables)

    def pack(self, features: Any) -> tuple[Tensor, ...]:
        """Builds `(indices, offsets)` from a dict of each feature's `(ids, lengths)`, or from a KeyedJaggedTensor."""
        return pack(self._feature_names, features, None)

    def table_weights(self) -> list[Tensor]:
        """The `[rows, dim]` tensor of each table. Write to them in place, under `torch.no_grad()`.

        Caches are emptied first, so that they hide no write.
        """
        for table in _compat.submodules(self.tables).values():
            table.write_back(empty=True)
        return list(self.tables._weights())

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Brings the rows of a later lookup into the cached tables' caches. No result depends on it."""
        self._prefetch(Batch(indices, offsets, None, None))

    def cache_stats(self) -> dict[str, int]:
        """The `hits`, `misses` and `evictions` of all lookups and prefetches so far. A miss reads host memory."""
        return caches.total_stats(self.tables._weights())

    def _prefetch(self, batch: Batch) -> None:
        check_tensors(batch)
        if self._is_cached:
            tables = _compat.submodules(self)["tables"]
            batch = self._with_rows(batch, tables._weights(), False) if self._keys_text else batch
            torch.ops.tbe_inductor.prefetch.default(
                *batch, self._spec_text, tables._weights(), tables._row_maps() or None
            )

    def _look_up(self, batch: Batch) -> Tensor:
        check_tensors(batch)
        tables = _compat.submodules(self)["tables"]
        weights = tables._weights()
        is_training = torch.is_grad_enabled() and not _compat.is_exporting()
        admits = bool(self._keys_text) and self.training and not _compat.is_exporting()
        owners = tables._owners(weights, admits) if is_training else ""
        if not self._keys_text:
            return self._read_rows(batch, weights, owners)
        output = self._read_rows(self._with_rows(batch, weights, admits), weights, owners)
        if owners and not torch.compiler.is_compiling():
            custody.guard_backward(output, [_compat.submodules(tables)[name] for name in self._keyed_names])
        return output

    def _read_rows(self, batch: Batch, weights: Sequence[Tensor], owners: str) -> Tensor:
        if torch.compiler.is_compiling() or not _compat.is_plain_call(*batch[:3], tables=weights):
            if reference.is_wanted():
                return reference.lookup(Spec.parse(self._spec_text), batch, weights)
            return torch.ops.tbe_inductor.lookup.default(*batch, self._spec_text, weights, None, owners)
        return autograd.lookup(Spec.parse(self._spec_text), batch, weights, owners, direct=True)

    def _with_rows(self, batch: Batch, weights: Sequence[Tensor], admits: bool) -> Batch:
        """`batch` with each raw id replaced by its row, or by -1."""
        tables, scales = _compat.submodules(self)["tables"], batch.per_sample_weights
        if reference.is_wanted():
            raise UsageError(
                f"The tables {list(self._keyed_names)} have keys, which torch's own ops cannot look up. Use "
                "torch.export and an AOT package, not ONNX."
            )
        if admits and not all(map(is_parameter, weights)):
            _refuse_computed(tables, weights)
        indexes = tables._indexes(self._keyed_names)
        given = batch if scales is None else Batch(batch.indices, batch.offsets, scales.detach(), batch.batch_sizes)
        if admits and distributed.active_ddp() is not None:
            op = torch.ops.tbe_inductor.admit_ids_of_ranks.default
            rows = op(*given, self._spec_text, weights, indexes, self._keys_text)
        else:
            rows = mapping.map_ids(self._spec_text, given, weights, indexes, self._keys_text, admits)
        return Batch(rows, batch.offsets, scales, batch.batch_sizes)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        check(self)
        super()._save_to_state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if strict and (odd := sorted(set(state_dict) ^ set(self.state_dict(keep_vars=True)))):
            raise CheckpointError(
                f"Only one of the module and the state dict has the keys {odd}. No table was changed."
            )
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # torch would copy the tables that fit before it reports those that do not.
        for name, table in _compat.submodules(self.tables).items():
            if table.keys:
                if any(key.startswith(f"{prefix}tables.{name}.") for key in state_dict):
                    table.check_stored(state_dict, f"{prefix}tables.{name}.")
                continue
            if f"{prefix}tables.{name}.ids" in state_dict:
                raise CheckpointError(f"Table {name!r} has keys in the state dict. Give it keys=tbe.Keys() here too.")
            stored = state_dict.get(f"{prefix}tables.{name}.weight", table.weight)
            if getattr(stored, "shape", None) != table.weight.shape:
                raise CheckpointError(
                    f"Table {name!r} has shape {tuple(table.weight.shape)}, but the state dict holds "
                    f"{tuple(stored.shape) if isinstance(stored, Tensor) else type(stored)}. "
                    "None of this lookup's tables was changed."
                )
            if stored.dtype == torch.uint8:
                raise CheckpointError(
                    f"Table {name!r} is quantised in the state dict. Load it into a tbe.quantize copy."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def check(model: nn.Module) -> None:
    """Waits for the GPU, and raises the error of any bad batch that `model`'s lookups have met since the last one.

    On a CPU a bad batch raises at once, and this does nothing.
    """
    tensors = _tensors(model, set())  # `backend="tbe"` can make a table of any
    bounds.synchronise(tensor for tensor in tensors if tensor.dim() == 2 and tensor.layout == torch.strided)


def _tensors(module: nn.Module, seen: set[nn.Module]) -> Iterator[Tensor]:
    """Unlike `parameters()`, this leaves caches alone."""
    seen.add(module)
    own = itertools.chain(_compat.own_parameters(module).values(), _compat.own_buffers(module).values())
    yield from (tensor for tensor in own if tensor is not None)
    for child in module.children():
        yield from () if child in seen else _tensors(child, seen)


def _refuse_computed(tables: nn.Module, weights: Sequence[Tensor]) -> None:
    for table, weight in zip(_compat.submodules(tables).values(), weights, strict=True):
        if table.keys is not None and not is_parameter(weight):
            raise UsageError(
                f"Table {table.name!r} has keys, and writes new ids' rows into its weight, but this one is computed, "
                "swapped in or sharded. Call eval() first, or leave its weight as it is."
            )


def check_tensors(batch: Batch) -> None:
    if isinstance(batch[0], Tensor) and isinstance(batch[1], Tensor):
        return
    for name, tensor in (("indices", batch.indices), ("offsets", batch.offsets)):
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} must be a tensor, not {type(tensor).__name__}. See pack().")


def _name_tables(tables: Iterable[Table]) -> dict[str, Table]:
    if not isinstance(tables, Iterable):
        raise ArgumentTypeError(f"tables must be a list of tbe.Table, not {type(tables).__name__}.")
    named: dict[str, Table] = {}
    for position, table in enumerate(tables):
        if not isinstance(table, Table):
            raise ArgumentTypeError(f"tables[{position}] must be a tbe.Table(rows, dim), not {table!r}.")
        name = str(position) if table.name is None else table.name
        if name in named:
            raise ConfigError(f"Two tables are named {name!r}. To share one table between features, use features=.")
        named[name] = table
    if not named:
        raise ConfigError("tables is empty. Give at least one tbe.Table.")
    return named


def resolve_features(features: Mapping[str, str] | None, tables: list[str]) -> tuple[FeatureSpec, ...]:
    if features is None:
        features = dict(zip(tables, tables, strict=True))
    if not isinstance(features, Mapping) or not all(isinstance(n, str) for item in features.items() for n in item):
        raise ArgumentTypeError(f"features must be a dict from feature name to table name, not {features!r}.")
    positions = {name: position for position, name in enumerate(tables)}
    for feature, table in features.items():
        if table not in positions:
            raise ConfigError(f"Feature {feature!r} reads table {table!r}, but the tables are {tables}.")
    if unread := sorted(set(tables) - set(features.values())):
        raise ConfigError(f"No feature reads the tables {unread}. Add them to features, or remove them.")
    return tuple(FeatureSpec(feature, positions[table]) for feature, table in features.items())
