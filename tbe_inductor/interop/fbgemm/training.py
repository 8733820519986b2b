"""FBGEMM's training module: its arguments, its forward, and the methods that steer its optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import distributed
from ...errors import ArgumentTypeError, ConfigError, IdError, ShapeError, UsageError
from ...memory import wait_for_gpu
from ...optim import RowwiseAdagrad, settings
from ...optim.replicas import refuse_fsdp
from . import arguments, optimizers
from .base import pooling_options
from .cache import Residence, take_cache_options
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
from .storage import FusedTables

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
_COMPUTE_DEVICES = {ComputeDevice.CPU: "cpu", ComputeDevice.CUDA: "cuda"}


class SplitTableBatchedEmbeddingBagsCodegen(FusedTables):
    """Tables of `(rows, dim, location, compute device)`, which start at zero and are updated inside `backward()`.

    The arguments and defaults are FBGEMM's. docs/migrating-from-fbgemm.md maps each, and lists what differs.
    """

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
        if member("cache_precision", SparseType, cache_precision or weights_precision) != self.weights_precision:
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
        self._bounds_check = arguments.translate("bounds_check_mode", bounds_check_mode, arguments.BOUNDS_CHECKS)
        self._build(locations, _device(locations, compute, device))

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
        # FSDP swaps the Parameters, so no update would reach our optimizer, and nobody calls its step().
        if distributed.is_under_fsdp(self) and torch.is_grad_enabled():
            refuse_fsdp([table for table in self._lookup.tables.values() if table.weight.requires_grad])
        self._follow_buffers()
        options = pooling_options(self._pooled, feature_requires_grad, batch_size_per_feature_per_rank)
        return self._lookup(indices, offsets, per_sample_weights, **options)

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        force_cast_input_types: bool = True,
        prefetch_pipeline: bool = False,
        **unsupported: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None, None]:
        """Checks a batch, at the cost of a lookup, and casts it. The last result is FBGEMM's kernels' VBE metadata."""
        with torch.no_grad():
            self.forward(indices, offsets, per_sample_weights, None, batch_size_per_feature_per_rank, **unsupported)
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

    def get_learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def set_learning_rate(self, lr: float) -> None:
        self._change({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Sets any of lr, eps, beta1, beta2 and weight_decay. If one is refused, none is set."""
        changes = dict(params_dict)
        if not hasattr(self, "optimizer"):  # a tbe.optim class takes its own names
            self._change(changes)
            return
        if unknown := sorted(changes.keys() - {"lr", "eps", "beta1", "beta2", "weight_decay"}):
            raise ConfigError(f"{unknown} cannot be set. lr, eps, beta1, beta2 and weight_decay can.")
        hyper = {**self._hyper, "learning_rate": changes.pop("lr", self.get_learning_rate()), **changes}
        self._change(optimizers.recipe_for(self.optimizer, hyper).options)
        self._hyper = hyper

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of updates so far."""
        if step < 0:
            raise ConfigError(f"step must be 0 or more, not {step}.")
        wait_for_gpu(self.iter)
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
        if self._optimizer._tables.lost:
            raise UsageError("A tbe.optim optimizer has taken over this module's tables. Set its options instead.")
        group, known = self._optimizer.param_groups[0], tuple(self._optimizer.defaults)
        if unknown := sorted(changes.keys() - known):
            raise ArgumentTypeError(f"{self._recipe.cls.__name__} has no options {unknown}. It has {list(known)}.")
        settings.read({**group, **changes}, self._optimizer._options)
        group.update(changes)


def _device(locations: Sequence[Any], compute: Sequence[Any], device: arguments.Device) -> torch.device:
    types = {arguments.translate("compute device", value, _COMPUTE_DEVICES) for value in compute}
    on_host = {location == EmbeddingLocation.HOST for location in locations}
    if len(types) > 1 or len(on_host) > 1 or (types, on_host) == ({"cuda"}, {True}):
        raise ConfigError("All tables need one compute device, and location HOST only with CPU and for all or none.")
    return arguments.resolve_device(device, types.pop(), "EmbeddingLocation.HOST and ComputeDevice.CPU")
