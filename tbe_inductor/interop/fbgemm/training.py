"""FBGEMM's training module: one of our lookups and its fused optimizer, living in FBGEMM's flat buffers."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentTypeError, ConfigError, IdError, ShapeError, UsageError
from ...memory import empty_table, home
from ...optim import RowwiseAdagrad, settings
from ...serving.lookups import QuantizedLookup
from . import arguments, optimizers
from .base import FlatTables, pooling_options
from .cache import CacheMethods, Residence, take_cache_options
from .enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    member,
)

_UNSUPPORTED = {
    **dict.fromkeys(
        """
        ensemble_mode emainplace_mode counter_based_regularization cowclip_regularization global_weight_decay
        extra_optimizer_config optimizer_state_dtypes stats_reporter_config multipass_prefetch_config
        tbe_input_multiplexer_config res_params preallocated_host_buffers
        """.split()
    ),
    "ar_alpha": 0.0,
    "ema_beta": 0.99,
    "min_shrinkage": 0.1,
    "enable_raw_embedding_streaming": False,
    "is_qr_tbe": False,
}
# These choose among FBGEMM's kernels and allocators, or label its logs. No result of ours depends on them.
_WITHOUT_EFFECT = """
    use_experimental_tbe embedding_table_index_type embedding_table_offset_type embedding_shard_info
    uvm_non_rowwise_momentum uvm_host_mapped prefetch_pipeline
""".split()
# What FBGEMM's state dict holds beside tables, state and layout.
_SCRATCH = "placeholder_autograd_tensor bounds_check_warning table_wise_cache_miss lxu_cache_weights".split()
_COMPUTE_DEVICES = {ComputeDevice.CPU: "cpu", ComputeDevice.CUDA: "cuda"}
_MEMORIES = ("dev", "host", "uvm")
_MEMORY_OF = {EmbeddingLocation.DEVICE: "dev", EmbeddingLocation.HOST: "host"}  # and "uvm" for the managed ones


class SplitTableBatchedEmbeddingBagsCodegen(CacheMethods, FlatTables):
    """Tables of `(rows, dim, location, compute device)`, which start at zero and are updated inside `backward()`.

    The arguments and defaults are FBGEMM's. docs/migrating-from-fbgemm.md maps each, and lists what differs.
    """

    iter: Tensor
    weights_dev: Tensor

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: OptimType | optimizers.Recipe = OptimType.EXACT_SGD,
        *,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: arguments.Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        table_names: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        rows, dims, locations, compute = arguments.columns(embedding_specs, "rows", "dim", "location", "compute device")
        shapes = list(zip(rows, dims, strict=True))
        super().__init__(shapes, feature_table_map, weights_precision, pooling_mode, output_dtype)
        self._hyper = {name: options.pop(name) for name in optimizers.DEFAULTS if name in options}
        for name in _WITHOUT_EFFECT:
            options.pop(name, None)
        others = {**take_cache_options(options), "cache_reserved_memory": cache_reserved_memory}
        if (
            cache_precision is not None
            and member("cache_precision", SparseType, cache_precision) != self.weights_precision
        ):
            others["cache_precision"] = cache_precision
        residence = Residence(cache_algorithm, cache_load_factor, cache_sets, enforce_hbm, others)
        self._placements, self._cache_options = residence.resolve(locations, rows)
        arguments.refuse(options, _UNSUPPORTED)
        if isinstance(optimizer, optimizers.Recipe):
            self._recipe = optimizer
        else:
            self.optimizer = member("optimizer", OptimType, optimizer)
            self._recipe = optimizers.recipe_for(self.optimizer, self._hyper)

        self.embedding_specs, self.table_names = list(embedding_specs), table_names
        self.current_device = _device(locations, compute, device)
        self._locations = [member("location", EmbeddingLocation, location) for location in locations]
        self._bounds_check = arguments.translate("bounds_check_mode", bounds_check_mode, arguments.BOUNDS_CHECKS)
        self._assemble()
        self._allocate()
        self._bind()
        self.register_state_dict_post_hook(_drop_views)
        self.register_load_state_dict_post_hook(_bind_after_load)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        total_unique_indices: int | None = None,
        **unsupported: Any,
    ) -> Tensor:
        """`total_unique_indices` sizes a sparse gradient in FBGEMM. No optimizer that is supported here makes one."""
        if unsupported:
            known = "hash_zch_identities", "hash_zch_runtime_meta", "vbe_output", "vbe_output_offsets"
            arguments.refuse(unsupported, dict.fromkeys(known))
        options = pooling_options(self._pooled, feature_requires_grad, batch_size_per_feature_per_rank)
        return self._lookup(indices, offsets, per_sample_weights, **options)

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        force_cast_input_types: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor | None, None]:
        """Checks a batch, at the cost of a lookup, and casts it. The last result is FBGEMM's kernels' VBE metadata."""
        with torch.no_grad():
            self.forward(indices, offsets, per_sample_weights, None, batch_size_per_feature_per_rank)
        if force_cast_input_types or indices.dtype != offsets.dtype:
            offsets = offsets.to(indices.dtype)
            per_sample_weights = None if per_sample_weights is None else per_sample_weights.float()
        return indices, offsets, per_sample_weights, None

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Fills the cache. No result depends on it, and a later lookup on any stream waits for it."""
        sizes = batch_size_per_feature_per_rank
        self._lookup.prefetch(indices, offsets, **({} if sizes is None else {"batch_sizes": sizes}))

    def flush(self) -> None:
        """Writes cached rows home."""
        for table in self._lookup.tables.values():
            table.settle()

    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, dim]` view of each table. That of a cached table is current until the next lookup."""
        weights = self._lookup.table_weights()
        return [weight.detach()[:rows] for weight, (rows, _) in zip(weights, self._shapes, strict=True)]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, views of momentum1 and momentum2 where they exist. Empty if the optimizer has no state."""
        return list(map(list, zip(*map(self._split, self._state_names), strict=True)))

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        return [dict(zip(self._state_names.values(), views, strict=True)) for views in self.split_optimizer_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self.reset_cache_states()
        buffers = dict(self.named_buffers(recurse=False))
        if state not in buffers:
            raise ConfigError(f"There is no buffer {state!r}. The buffers are {', '.join(buffers)}.")
        return buffers[state]

    def get_states(self, prefix: str) -> tuple[Tensor, ...]:
        """The dev, host and uvm buffers of "weights" or a momentum, and each table's location and offset in them."""
        if prefix not in self._pieces:
            raise ConfigError(f"There is no state {prefix!r}. The states are {', '.join(self._pieces)}.")
        self.reset_cache_states()
        placements = torch.tensor(self._locations, dtype=torch.int32)
        buffers = [self.get_buffer(f"{prefix}_{memory}") for memory in _MEMORIES]
        return *buffers, placements, torch.tensor(self._offsets(prefix))

    def get_all_states(self) -> list[tuple[Tensor, ...]]:
        return list(map(self.get_states, self._pieces))

    def get_learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def set_learning_rate(self, lr: float) -> None:
        self._change({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Sets any of lr, eps, beta1, beta2 and weight_decay. If one is refused, none is set."""
        changes = dict(params_dict)
        if not hasattr(self, "optimizer"):  # a tbe.optim class takes its own names
            return self._change(changes)
        if unknown := sorted(changes.keys() - {"lr", "eps", "beta1", "beta2", "weight_decay"}):
            raise ConfigError(f"{unknown} cannot be set. lr, eps, beta1, beta2 and weight_decay can.")
        hyper = {**self._hyper, "learning_rate": changes.pop("lr", self.get_learning_rate()), **changes}
        self._change(optimizers.recipe_for(self.optimizer, hyper).options)
        self._hyper = hyper
        return None

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of updates so far."""
        if step < 0:
            raise ConfigError(f"step must be 0 or more, not {step}.")
        self.iter.fill_(step)
        self._share_step()

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zeroes rows and their sums: for feature `logical_table_ids[i]`, span `buffer_ids[i]` of `pruned_indices`."""
        if self._recipe.cls is not RowwiseAdagrad:
            raise UsageError("reset_embedding_weight_momentum needs optimizer=EXACT_ROWWISE_ADAGRAD.")
        bounds, features, spans = pruned_indices_offsets.tolist(), logical_table_ids.tolist(), []
        for feature, span in zip(features, buffer_ids.tolist(), strict=True):
            if not (0 <= feature < len(self.feature_table_map) and 0 <= span < len(bounds) - 1):
                raise ShapeError(f"There is no feature {feature} (logical_table_ids) or no span {span} (buffer_ids).")
            table, ids = self.feature_table_map[feature], pruned_indices[bounds[span] : bounds[span + 1]]
            if len(bad := ids[(ids < 0) | (ids >= self._shapes[table][0])]):
                raise IdError(f"pruned_indices holds {bad[0]}, but table {table} has {self._shapes[table][0]} rows.")
            spans.append((table, ids))
        for views in (self.split_embedding_weights(), self._split("momentum1")):
            for table, ids in spans:
                views[table][ids.to(views[table].device)] = 0

    def ema_inplace(self, emainplace_mode: Any) -> None:
        raise UsageError("ema_inplace belongs to optimizer=EMAINPLACE_ROWWISE_ADAGRAD, which is not supported.")

    def ensemble_and_swap(self, ensemble_mode: Any) -> None:
        raise UsageError("ensemble_and_swap belongs to optimizer=ENSEMBLE_ROWWISE_ADAGRAD, which is not supported.")

    def _change(self, changes: Mapping[str, Any]) -> None:
        if self._optimizer._roster.lost:
            raise UsageError("A tbe.optim optimizer has taken over this module's tables. Set its options instead.")
        group, known = self._optimizer.param_groups[0], tuple(self._optimizer.defaults)
        if unknown := sorted(changes.keys() - known):
            raise ArgumentTypeError(f"{self._recipe.cls.__name__} has no options {unknown}. It has {list(known)}.")
        settings.read({**group, **changes}, self._optimizer._options)
        group.update(changes)

    def _assemble(self) -> None:
        names = arguments.table_names(self.table_names, len(self._shapes))
        self._lookup = self._hollow_lookup(
            names, self._placements, bounds_check=self._bounds_check, **self._cache_options
        )
        self._optimizer = self._recipe.cls(self._lookup, **self._recipe.options)

    def _allocate(self) -> None:
        self._pieces: dict[str, Sequence[tuple[int, ...]]] = {"weights": self._shapes}
        self._state_names: dict[str, str] = {}
        for number, (name, rowwise) in enumerate(self._optimizer._declared_state, 1):
            self._state_names[f"momentum{number}"] = name
            self._pieces[f"momentum{number}"] = [shape[: 1 if rowwise else 2] for shape in self._shapes]

        self._memories = [_MEMORY_OF.get(location, "uvm") for location in self._locations]
        self._describe_layout()
        self._describe("rows_per_table", [self._shapes[table][0] for table in self.feature_table_map])
        for prefix, shapes in self._pieces.items():
            for memory in _MEMORIES:
                size = sum(math.prod(shapes[table]) for table in self._tables_in(memory))
                flat = empty_table((size,), self._dtype if prefix == "weights" else torch.float32, self._home(memory))
                self.register_buffer(f"{prefix}_{memory}", flat.zero_())
            offsets = self._offsets(prefix)
            self._describe(f"{prefix}_offsets", [offsets[table] for table in self.feature_table_map])
            self._describe(f"{prefix}_placements", [self._locations[t] for t in self.feature_table_map], torch.int32)
        count = torch.zeros(1, dtype=torch.int64, device=self._home(self._memories[0]))
        self.register_buffer("iter", count, persistent=self._recipe.reads_step())

    def _tables_in(self, memory: str) -> list[int]:
        return [table for table, own in enumerate(self._memories) if own == memory]

    def _home(self, memory: str) -> torch.device:
        hosted = memory == "uvm" and set(self._placements) != {"device"}
        return home("host" if hosted else "device", self.current_device)

    def _offsets(self, prefix: str) -> list[int]:
        ends, offsets = dict.fromkeys(_MEMORIES, 0), []
        for memory, shape in zip(self._memories, self._pieces[prefix], strict=True):
            offsets.append(ends[memory])
            ends[memory] += math.prod(shape)
        return offsets

    def _split(self, prefix: str) -> list[Tensor]:
        return [
            self.get_buffer(f"{prefix}_{memory}")[start : start + math.prod(shape)].view(shape)
            for memory, start, shape in zip(self._memories, self._offsets(prefix), self._pieces[prefix], strict=True)
        ]

    def _share_step(self) -> None:
        """Each table counts its own updates, and `iter` is the first one's count."""
        for step in self._steps[1:]:
            step.copy_(self._steps[0])

    @torch.inference_mode(False)
    def _bind(self) -> None:
        """Makes the lookup's tables and the optimizer's state views of the buffers, wherever those now are."""
        tables: Iterable[Any] = self._lookup.tables.values()
        weights = self._split("weights")
        self.current_device = self.weights_dev.device
        self.iter = self.iter.to(weights[0].device)
        self._steps = [self.iter[0], *(self.iter[0].to(weight.device, copy=True) for weight in weights[1:])]
        states = self.get_optimizer_state() or [{}] * len(weights)
        for table, weight, state, step in zip(tables, weights, states, self._steps, strict=True):
            old = table.weight
            if not len(weight):
                weight = weight.new_zeros(old.shape)
                state = {name: view.new_zeros(1, *view.shape[1:]) for name, view in state.items()}
            self._optimizer.state[old] = {"step": step, **state}
            if (old.data_ptr(), old.device, old.dtype) != (weight.data_ptr(), weight.device, weight.dtype):
                # `.data` has a version counter of its own. A cache would take a neighbour's update for a write.
                table.weight = nn.Parameter(weight.data, old.requires_grad)
        self._optimizer.state_dict()  # hands each table's state on to its new Parameter

    def _apply(self, fn: Any, recurse: bool = True) -> "SplitTableBatchedEmbeddingBagsCodegen":
        # Only the buffers are converted, or each table would be copied twice.
        self.reset_cache_states()
        example, was_hollow = fn(self.weights_dev.new_empty(1)), self.iter.is_meta
        self.current_device, self._dtype = example.device, example.dtype
        for prefix, memory in itertools.product(self._pieces, _MEMORIES):
            old = self.get_buffer(f"{prefix}_{memory}")
            dtype, device = self._dtype if prefix == "weights" else old.dtype, self._home(memory)
            if (old.dtype, old.device) != (dtype, device):
                new = empty_table(old.shape, dtype, device)
                setattr(self, f"{prefix}_{memory}", new.zero_() if was_hollow else new.copy_(old))
            if example.is_cpu and example.is_shared():
                self.get_buffer(f"{prefix}_{memory}").share_memory_()
        if was_hollow:
            self.iter = torch.zeros_like(self.iter, device=self.current_device)
        self._bind()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.reset_cache_states()
        for name in _SCRATCH if self._recipe.reads_step() else (*_SCRATCH, "iter"):
            state_dict.pop(prefix + name, None)
        self._check_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        state_dict.update(self._lookup.named_parameters(f"{prefix}_lookup"))  # the views load themselves

    def __getstate__(self) -> dict[str, Any]:
        """A copied Parameter is no view, so a copy makes its own lookup and optimizer."""
        self.flush()
        state = {name: value for name, value in super().__getstate__().items() if name not in ("_optimizer", "_steps")}
        group = {name: self._optimizer.param_groups[0][name] for name in self._optimizer.defaults}
        frozen = [not weight.requires_grad for weight in self._lookup.parameters()]
        return {**state, "_modules": {}, "_rebuild": (group, frozen)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "SplitTableBatchedEmbeddingBagsCodegen":
        if isinstance(memo.get(id(self._lookup)), QuantizedLookup):
            raise UsageError("tbe.quantize cannot convert this adapter. Use IntNBitTableBatchedEmbeddingBagsCodegen.")
        memo[id(self)] = duplicate = object.__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    def __setstate__(self, state: dict[str, Any]) -> None:
        group, frozen = state.pop("_rebuild")
        super().__setstate__(state)
        self._assemble()
        self._optimizer.param_groups[0].update(group)
        for weight, is_frozen in zip(self._lookup.parameters(), frozen, strict=True):
            weight.requires_grad_(not is_frozen)
        self._bind()


def _drop_views(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in [key for key in state_dict if key.startswith(f"{prefix}_lookup.")]:
        del state_dict[key]


def _bind_after_load(module: SplitTableBatchedEmbeddingBagsCodegen, incompatible: Any) -> None:
    module._bind()


def _device(locations: Sequence[Any], compute: Sequence[Any], device: arguments.Device) -> torch.device:
    types = {arguments.translate("compute device", value, _COMPUTE_DEVICES) for value in compute}
    on_host = {location == EmbeddingLocation.HOST for location in locations}
    if len(types) > 1 or len(on_host) > 1 or (types, on_host) == ({"cuda"}, {True}):
        raise ConfigError("All tables need one compute device, and location HOST only with CPU and for all or none.")
    return arguments.resolve_device(device, types.pop(), "EmbeddingLocation.HOST and ComputeDevice.CPU")
