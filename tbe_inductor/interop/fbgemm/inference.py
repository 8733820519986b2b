"""FBGEMM's inference module, over our quantised tables. Their rows are FBGEMM's bytes, without the padding."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentTypeError, ConfigError, IdError, ShapeError
from ...serving import QuantizedEmbeddingBags, QuantizedEmbeddings, QuantizedTable
from ...spec import FORMATS, Table, TableSpec
from . import arguments, saved
from .attributes import Attributes
from .cache import CacheMethods, Residence, counters_asked_for
from .enums import BoundsCheckMode, CacheAlgorithm, EmbeddingLocation, PoolingMode, SparseType, member

Rows = tuple[Tensor, Tensor | None]  # payload, and scale and bias

_FORMATS = {SparseType(name): name for name in FORMATS}
_OUTPUTS = {**arguments.FLOATS, SparseType.INT8: torch.uint8}
_HEADER = 4


class IntNBitTableBatchedEmbeddingBagsCodegen(Attributes, CacheMethods, nn.Module):
    """Tables of `(name, stored rows, dim, weight type, location)`, which start as zeros.

    The arguments and defaults are FBGEMM's. docs/migrating-from-fbgemm.md maps each, and lists what differs. Those that
    are never read here lay out FBGEMM's own buffers, and no result depends on them.
    """

    weight_initialized = True
    scale_bias_size_in_bytes = _HEADER

    def __init__(
        self,
        embedding_specs: Sequence[tuple[str, int, int, SparseType, EmbeddingLocation]],
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: arguments.Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: Sequence[Rows] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: Any = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = _HEADER,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: Sequence[Sequence[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
        **unknown: Any,
    ) -> None:
        super().__init__()
        arguments.refuse_unknown(unknown)
        names, _, _, kinds, _ = arguments.columns(embedding_specs, "name", "rows", "dim", "weight type", "location")
        formats = {arguments.translate("weight type", kind, _FORMATS) for kind in kinds}
        if "fp8" in formats:
            arguments.refuse(
                fp8_exponent_bits=None if fp8_exponent_bits == 4 else fp8_exponent_bits,
                fp8_exponent_bias=None if fp8_exponent_bias == 7 else fp8_exponent_bias,
            )
        if any(name.startswith("int") for name in formats):
            header = None if scale_bias_size_in_bytes == _HEADER else scale_bias_size_in_bytes
            arguments.refuse(scale_bias_size_in_bytes=header, reverse_qparam=reverse_qparam)
        if row_alignment is not None and (not isinstance(row_alignment, int) or row_alignment < 1):
            raise ConfigError(f"row_alignment must be a positive number of bytes, or None, not {row_alignment!r}.")
        lacking = counters_asked_for(record_cache_metrics, gather_uvm_cache_stats)
        residence = Residence(cache_algorithm, cache_load_factor, cache_sets, enforce_hbm, lacking, cache_assoc)
        self.feature_table_map = arguments.feature_tables(feature_table_map, len(names))
        self.feature_names_per_table = feature_names_per_table
        self.pooling_mode = member("pooling_mode", PoolingMode, pooling_mode)
        self._options: dict[str, Any] = {
            "output_dtype": arguments.translate("output_dtype", output_dtype, _OUTPUTS),
            "bounds_check": arguments.translate("bounds_check_mode", bounds_check_mode, arguments.BOUNDS_CHECKS),
        }
        self._row_alignment = row_alignment
        self._assemble(embedding_specs, device, residence)
        self.total_D = sum(embedding_specs[table][2] for table in self.feature_table_map)
        if weight_lists:
            self.assign_embedding_weights(weight_lists)
        if index_remapping:
            self.set_index_remappings_array(index_remapping)

    @property
    def output_dtype(self) -> int:
        """As in FBGEMM, a `SparseType`'s code."""
        return SparseType.from_dtype(self._options["output_dtype"]).as_int()

    @property
    def row_alignment(self) -> int:
        """The bytes that rows which are handed in may be padded to. They are stored without the padding."""
        return self._row_alignment or (1 if self.use_cpu else 16)

    @property
    def feature_names(self) -> list[str]:
        return [spec[0] for spec in self.embedding_specs]

    @property
    def cache_load_factor(self) -> float:
        return self._residence.load_factor

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        return self._lookup(indices, offsets, per_sample_weights)

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Fills the cache. No result depends on it."""
        self._lookup.prefetch(indices, offsets)

    def initialize_weights(self) -> None:
        """Does nothing, as the constructor has allocated the tables."""

    def recompute_module_buffers(self) -> None:
        """Does nothing, as our kernels' records of the tables follow them."""

    def fill_random_weights(self) -> None:
        """Random payload bytes. Scales and biases stay as they are."""
        for payload, _ in self.split_embedding_weights():
            payload.random_(255)

    def assign_embedding_weights(self, q_weight_list: Sequence[Rows]) -> None:
        """Copies in a pair like `split_embedding_weights`'s for each table, or one header for all its rows."""
        own = self.split_embedding_weights()
        self._check_count("q_weight_list", q_weight_list)
        for table, views, given in zip(self._tables(), own, q_weight_list, strict=True):
            header = views[1]
            shared = None if header is None else _describe(header.new_empty(header.shape[1]))
            is_shared = len(given) == 2 and _describe(given[1]) == shared
            found = list(map(_describe, (given[0], header) if is_shared else given))
            if found != (needed := list(map(_describe, views))):
                raise ShapeError(
                    f"Table {table.spec.name!r} needs (payload, header) as {needed}, not {found}. Nothing was copied."
                )
        for views, given in zip(own, q_weight_list, strict=True):
            for view, source in zip(views, given, strict=True):
                if view is not None and source is not None:
                    view.copy_(source)

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[Rows]:
        """For each table, uint8 views of its payload and of its header or None; if False, of whole rows and None."""
        return [views[:2] for views in self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))]

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Mode 0 gives whole rows, 1 payload and header, and 2 payload, float16 scale and float16 bias."""
        if split_scale_bias_mode not in (0, 1, 2):
            raise ConfigError(f"split_scale_bias_mode must be 0, 1 or 2, not {split_scale_bias_mode!r}.")
        self.reset_cache_states()  # the views may be written to
        splits: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for table in self._tables():
            rows = table.weight
            if split_scale_bias_mode == 0 or not table.spec.format.startswith("int"):
                splits.append((rows, None, None))
            elif split_scale_bias_mode == 1:
                splits.append((rows[:, _HEADER:], rows[:, :_HEADER], None))
            else:
                header = rows[:, :_HEADER].view(torch.float16)
                splits.append((rows[:, _HEADER:], header[:, :1], header[:, 1:]))
        return splits

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """Each table takes the smaller of an array and a hash map, whichever is asked for. They give the same rows."""
        self.set_index_remappings_array(index_remapping)

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        """For each table, the stored row or -1 of every id, or None if it is not pruned."""
        self._check_count("index_remapping", index_remapping)
        maps = [None if given is None or not len(given) else given for given in index_remapping]
        for table, remapping in zip(self._tables(), maps, strict=True):
            if remapping is not None:  # a bad one is refused before any table has changed
                table._map_of(remapping, len(table.weight))
        for table, remapping in zip(self._tables(), maps, strict=True):
            table.remap(remapping)

    def embedding_inplace_update(
        self,
        update_table_indices: Sequence[int],
        update_row_indices: Sequence[Sequence[int]],
        update_weights: Sequence[Tensor],
    ) -> None:
        """Overwrites stored rows: those of `update_row_indices[i]`, in table `update_table_indices[i]`."""
        if not len(update_table_indices) == len(update_row_indices) == len(update_weights):
            raise ShapeError("update_table_indices, update_row_indices and update_weights must be equally long.")
        updates = []
        for table, rows, values in zip(
            map(self._table, update_table_indices), update_row_indices, update_weights, strict=True
        ):
            if len(rows):
                stored = _ids(table, rows, len(table.weight))
                updates.append((table, stored, _unpadded(table, values, len(rows), self._padding())))
        for table, stored, values in updates:
            table.overwrite(stored, values)

    def embedding_inplace_update_internal(
        self, update_table_indices: Sequence[int], update_row_indices: Sequence[int], update_weights: Tensor
    ) -> None:
        """Overwrites the row of each (table, id) from the flat `update_weights`. A pruned id's is passed over."""
        if len(update_table_indices) != len(update_row_indices):
            raise ShapeError("update_table_indices and update_row_indices must be equally long.")
        sizes = torch.tensor([self._table(index).spec.row_bytes for index in update_table_indices], dtype=torch.int64)
        strides = sizes if sizes.sum() == update_weights.numel() else sizes + -sizes % self._padding()
        if update_weights.dtype != torch.uint8 or update_weights.shape != (strides.sum(),):
            raise ShapeError(f"update_weights must be uint8 ({sizes.sum()},), not {_describe(update_weights)}.")
        starts, numbers, updates = strides.cumsum(0) - strides, torch.tensor(update_table_indices), []
        for number in set(update_table_indices):
            table, mine = self._table(number), numbers == number
            rows = table.stored_rows(_ids(table, torch.tensor(update_row_indices)[mine], table.spec.rows))
            values = update_weights[starts[mine, None] + torch.arange(table.spec.row_bytes)].to(rows.device)
            updates.append((table, rows[rows < len(table.weight)], values[rows < len(table.weight)]))
        for table, stored, values in updates:
            table.overwrite(stored, values)

    def get_feature_num_per_table(self) -> list[int]:
        return list(map(len, self.feature_names_per_table or ()))

    def reset_cache_miss_counter(self) -> None:
        self._counters(0)

    def get_cache_miss_counter(self) -> Tensor:
        return self._counters(4)

    def print_cache_miss_counter(self) -> None:
        print(f"Cache misses: {self.cache_stats()['misses']}")

    def move_to_device_with_cache(self, device: arguments.Device, cache_load_factor: float) -> None:
        """On a GPU, a factor of 0 makes every table MANAGED, 1 DEVICE, and any other MANAGED_CACHING."""
        device = arguments.resolve_device(device, "cuda", 'device="cpu"')
        by_factor = {0: EmbeddingLocation.MANAGED, 1: EmbeddingLocation.DEVICE}
        on_gpu = by_factor.get(cache_load_factor, EmbeddingLocation.MANAGED_CACHING)  # type: ignore[call-overload]
        location = {"cpu": EmbeddingLocation.HOST, "meta": EmbeddingLocation.DEVICE}.get(device.type, on_gpu)
        specs = [(*spec[:4], location) for spec in self.embedding_specs]
        self._assemble(specs, device, self._residence._replace(load_factor=cache_load_factor), self._tables())

    def update_cache_load_factor(self, cache_load_factor: float = 0.2) -> None:
        residence = self._residence._replace(load_factor=cache_load_factor)
        self._assemble(self.embedding_specs, self.current_device, residence, self._tables())

    def reset_weights_placements_and_offsets(self, device: arguments.Device, location: int) -> None:
        self.reset_embedding_spec_location(device, member("location", EmbeddingLocation, location))

    def reset_embedding_spec_location(self, device: arguments.Device, target_location: EmbeddingLocation) -> None:
        """Moves every table, with its rows and its pruning."""
        specs = [(*spec[:4], target_location) for spec in self.embedding_specs]
        self._assemble(specs, device, self._residence, self._tables())

    def _assemble(
        self,
        embedding_specs: Sequence[Any],
        device: arguments.Device,
        residence: Residence,
        old: Sequence[QuantizedTable] = (),
    ) -> None:
        names, tables = arguments.table_names([spec[0] for spec in embedding_specs], len(embedding_specs)), []
        pooling = "mean" if self.pooling_mode == PoolingMode.MEAN else "sum"
        device = arguments.resolve_device(device, "cuda", 'device="cpu"')
        placements, caching = residence.resolve(
            [spec[4] for spec in embedding_specs], [spec[1] for spec in embedding_specs]
        )
        for name, (_, rows, dim, kind, _), placement in zip(names, embedding_specs, placements, strict=True):
            checked = Table(rows, dim, name=name)
            spec = TableSpec(name, checked.rows, checked.dim, pooling, None).placed(placement, **caching)
            spec = spec._replace(format=arguments.translate("weight type", kind, _FORMATS))
            tables.append(QuantizedTable(spec, device))
        for table, source in zip(tables, old, strict=False):
            if not source.weight.is_meta:
                table.spec = table.spec._replace(rows=source.spec.rows)
                row_map = None if source.row_map is None else source.row_map.to(device)
                table.adopt(table.weight.copy_(source.weight), row_map)
        module = QuantizedEmbeddings if self.pooling_mode == PoolingMode.NONE else QuantizedEmbeddingBags
        features = {str(feature): names[table] for feature, table in enumerate(self.feature_table_map)}
        self._lookup, self._residence = module(tables, features=features, **self._options), residence
        self.embedding_specs, self.current_device, self._names = list(embedding_specs), device, names

    def _padding(self) -> int:
        """Rows come unpadded, or padded to this. FBGEMM's default on a GPU is taken everywhere."""
        return self._row_alignment or 16

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Takes our state dict or FBGEMM's. One of FBGEMM's that lacks the rows needs `strict=False`."""
        if strict and "weights_tys" in state_dict and not saved.filled_buffers(state_dict):
            self._read_fbgemms(state_dict)  # a misfit is the first thing to mend
            raise saved.refusal(saved.NO_ROWS)
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing_keys: list[str], *rest: Any
    ) -> None:
        if prefix + "weights_tys" in state:
            theirs = {key: state.pop(prefix + key) for key in saved.KEYS if prefix + key in state}
            self._load_fbgemms(theirs)
            if not saved.filled_buffers(
                theirs
            ):  # torch does not say whether a model's load is strict, and raises later
                missing_keys.append(prefix + ("weights_host" if self.use_cpu else "weights_dev"))
                warnings.warn(f"Only the pruning was loaded: {saved.NO_ROWS}.", stacklevel=2)
            state.update(self._lookup.state_dict(prefix=f"{prefix}_lookup."))  # torch goes on to ask for these
        super()._load_from_state_dict(state, prefix, metadata, strict, missing_keys, *rest)

    def _read_fbgemms(self, state: Mapping[str, Tensor]) -> tuple[list[Tensor | None] | None, list[Tensor] | None]:
        """The remappings and the rows, where the state dict has them."""
        tables, specs = self._tables(), self.embedding_specs
        if tables[0].weight.is_meta:
            raise saved.refusal("this module is on the meta device. Call move_to_device_with_cache first")
        saved.check_layout(state, specs, self.feature_table_map)
        own_ids = [table.spec.rows if table.spec.pruning else None for table in tables]
        remappings = saved.remappings(state, specs, self.feature_table_map, own_ids)
        return remappings, saved.rows(state, specs, [table.spec.row_bytes for table in tables], self._row_alignment)

    def _load_fbgemms(self, state: Mapping[str, Tensor]) -> None:
        remappings, rows = self._read_fbgemms(state)
        if remappings is not None:
            self.set_index_remappings_array(remappings)
        if rows is not None:
            for (view, _), stored in zip(self.split_embedding_weights(False), rows, strict=True):
                view.copy_(stored)

    def _tables(self) -> list[QuantizedTable]:
        return list(self._lookup._tables().values())

    def _table(self, index: int) -> QuantizedTable:
        if not 0 <= index < len(self.embedding_specs):
            raise IdError(f"update_table_indices holds {index}, but there are {len(self.embedding_specs)} tables.")
        return self._lookup._tables()[self._names[index]]

    def _check_count(self, name: str, given: Sequence[Any]) -> None:
        if len(given) != len(self.embedding_specs):
            raise ShapeError(
                f"{name} has {len(given)} entries, but needs one for each of {len(self.embedding_specs)} tables."
            )


def _describe(tensor: Tensor | None) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)


def _ids(table: QuantizedTable, given: Any, limit: int) -> Tensor:
    ids = torch.as_tensor(given, device=table.weight.device)
    if ids.is_floating_point() or ids.dim() != 1:
        raise ArgumentTypeError(f"The update_row_indices of table {table.spec.name!r} must be a list of integers.")
    if len(bad := ids[(ids < 0) | (ids >= limit)]):
        raise IdError(
            f"update_row_indices holds {bad[0]}, but table {table.spec.name!r} has {limit} rows. No row was changed."
        )
    return ids.long()


def _unpadded(table: QuantizedTable, values: Tensor, count: int, alignment: int) -> Tensor:
    size = table.spec.row_bytes
    if values.dtype != torch.uint8 or values.shape not in ((count, size), (count, size + -size % alignment)):
        raise ShapeError(
            f"The update_weights of table {table.spec.name!r} must be uint8 {count, size}, not {_describe(values)}. "
            "No row was changed."
        )
    return values[:, :size].to(table.weight.device)
