"""FBGEMM's training module: its arguments, its forward, and the methods that steer its optimizer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import distributed
from ...errors import ArgumentTypeError, ConfigError, IdError, ShapeError, UsageError
from ...memory import wait_for_gpu
from ...optim import settings
from ...optim.replicas import refuse_fsdp
from . import arguments, optimizers, writeback
from .base import pooling_options
from .cache import Residence, counters_asked_for
from .enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    member,
)
from .storage import FusedTables

_COMPUTE_DEVICES = {ComputeDevice.CPU: "cpu", ComputeDevice.CUDA: "cuda"}


class SplitTableBatchedEmbeddingBagsCodegen(FusedTables):
    """Tables of `(rows, dim, location, compute device)`, which start at zero and are updated inside `backward()`.

    The arguments and defaults are FBGEMM's. docs/migrating-from-fbgemm.md maps each, and lists what differs. Those that
    are never read here tune or label FBGEMM's kernels, or belong to an optimizer or mode that is refused.
    """

    step = 0  # the number of eager calls, as in FBGEMM; `iter` counts updates
    prefetch_pipeline = False
    use_writeback_bwd_prehook = False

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
        record_cache_metrics: Any = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        ar_alpha: float = 0.0,
        ema_beta: float = 0.99,
        min_shrinkage: float = 0.1,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: Any = None,
        emainplace_mode: Any = None,
        counter_based_regularization: Any = None,
        cowclip_regularization: Any = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: arguments.Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: Any = None,
        table_names: Sequence[str] | None = None,
        optimizer_state_dtypes: Mapping[str, SparseType] | None = None,
        multipass_prefetch_config: Any = None,
        global_weight_decay: Any = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: Any = None,
        tbe_input_multiplexer_config: Any = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: Any = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: Any = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: Mapping[str, Tensor] | None = None,
        **unknown: Any,
    ) -> None:
        hyper = {name: value for name, value in locals().items() if name in optimizers.DEFAULTS}
        arguments.refuse_unknown(unknown)
        arguments.refuse(
            counter_based_regularization=counter_based_regularization,
            cowclip_regularization=cowclip_regularization,
            enable_raw_embedding_streaming=enable_raw_embedding_streaming,
            preallocated_host_buffers=preallocated_host_buffers or None,
        )
        for kind in (optimizer_state_dtypes or {}).values():
            arguments.translate("optimizer_state_dtypes", kind, {SparseType.FP32: None})
        if getattr(stats_reporter_config, "interval", 0) > 0:
            warnings.warn("stats_reporter_config is ignored: no statistics are reported.", stacklevel=2)
        if tbe_input_multiplexer_config is not None:
            warnings.warn("tbe_input_multiplexer_config is ignored: no input is passed on.", stacklevel=2)

        rows, dims, locations, compute = arguments.columns(embedding_specs, "rows", "dim", "location", "compute device")
        shapes = list(zip(rows, dims, strict=True))
        super().__init__(shapes, feature_table_map, weights_precision, pooling_mode, output_dtype)
        lacking = counters_asked_for(record_cache_metrics, gather_uvm_cache_stats)
        if member("cache_precision", SparseType, cache_precision or weights_precision) != self.weights_precision:
            lacking["cache_precision"] = cache_precision
        residence = Residence(cache_algorithm, cache_load_factor, cache_sets, enforce_hbm, lacking)
        self._placements, self._cache_options = residence.resolve(locations, rows)
        self._hyper, self.prefetch_pipeline = hyper, prefetch_pipeline
        if isinstance(optimizer, optimizers.Recipe):
            self._recipe = optimizer
        else:
            self.optimizer = member("optimizer", OptimType, optimizer)
            self._recipe = None if self.optimizer == OptimType.NONE else optimizers.recipe_for(self.optimizer, hyper)
        if self._recipe is None and (self.mixed_D or not all(rows) or set(self._placements) != {"device"}):
            raise ConfigError("optimizer=NONE needs tables of one dim, at location DEVICE or HOST, and none empty.")
        if extra_optimizer_config is not None:
            self._configure(extra_optimizer_config)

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
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """In FBGEMM `total_unique_indices` sizes a sparse gradient, and the `hash_zch` pair is only for streaming."""
        if vbe_output is not None or vbe_output_offsets is not None:
            raise ConfigError("vbe_output and vbe_output_offsets are not supported. Use the output that is returned.")
        if not torch.compiler.is_compiling():
            vars(self)["step"] = self.step + 1
        options = pooling_options(self._pooled, feature_requires_grad, batch_size_per_feature_per_rank)
        if self._recipe is None:
            return self._look_up_unfused(indices, offsets, per_sample_weights, **options)
        # FSDP swaps the Parameters, so no update would reach our optimizer, and nobody calls its step().
        if distributed.is_under_fsdp(self) and torch.is_grad_enabled():
            refuse_fsdp((name, table) for name, table in self._lookup.tables.items() if table.weight.requires_grad)
        self._follow_buffers()
        output = self._lookup(indices, offsets, per_sample_weights, **options)
        if not self.use_writeback_bwd_prehook:
            return output
        if batch_size_per_feature_per_rank is not None:
            raise ConfigError("use_writeback_bwd_prehook does not go with batch_size_per_feature_per_rank.")
        layout = len(self.feature_table_map), self._pooled, self._first_feature_only
        self._trained_rows = writeback.trained_rows(indices, offsets, *layout)
        return torch.where(self._trained_rows, output, output.detach())

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        force_cast_input_types: bool = True,
        prefetch_pipeline: bool = False,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, None]:
        """Checks a batch, at the cost of a lookup, and casts it. The last result is FBGEMM's kernels' VBE metadata."""
        arguments.refuse(vbe_output=vbe_output, vbe_output_offsets=vbe_output_offsets)
        step = self.step
        with torch.no_grad():
            self.forward(indices, offsets, per_sample_weights, None, batch_size_per_feature_per_rank)
        self.step = step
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

    @property
    def optimizer_args(self) -> optimizers.OptimizerArgs:
        if not hasattr(self, "optimizer"):  # a tbe.optim class has options of its own
            raise AttributeError("optimizer_args")
        given = {**optimizers.DEFAULTS, **self._hyper, "total_hash_size": self.total_hash_size}
        del given["learning_rate"]
        given["regularization_mode"] = given["weight_decay_mode"] = int(given["weight_decay_mode"])
        return optimizers.OptimizerArgs(**given)

    @optimizer_args.setter
    def optimizer_args(self, args: Any) -> None:
        old = self.optimizer_args._asdict()
        changes = {name: value for name, value in args._asdict().items() if value != old[name]}
        if fixed := sorted(changes.keys() - optimizers.DEFAULTS.keys()):
            raise ConfigError(f"The optimizer_args {fixed} cannot be set.")
        self._change_hyper(changes)

    @property
    def learning_rate_tensor(self) -> Tensor:
        """Writing to it sets the rate. It is made when first asked for, as an update reads a float sooner."""
        if self._recipe is None:
            return torch.tensor(self._hyper["learning_rate"], device="cpu")
        group = self._optimizer.param_groups[0]
        if not isinstance(group["lr"], Tensor):
            with torch.inference_mode(False):
                group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device="cpu")
        return group["lr"]

    @learning_rate_tensor.setter
    def learning_rate_tensor(self, lr: Tensor) -> None:
        self.set_learning_rate(float(lr))

    @property
    def stochastic_rounding(self) -> bool:
        return (self._optimizer.param_groups[0] if self._recipe else self._hyper)["stochastic_rounding"]

    @property
    def weight_decay_mode(self) -> WeightDecayMode:
        return WeightDecayMode(self.optimizer_args.weight_decay_mode)

    def get_learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"] if self._recipe else self._hyper["learning_rate"])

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
        self._change_hyper({"learning_rate" if name == "lr" else name: value for name, value in changes.items()})

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of updates so far."""
        self._refuse_unfused()
        if step < 0:
            raise ConfigError(f"step must be 0 or more, not {step}.")
        wait_for_gpu(self.iter)
        self.iter.fill_(step)
        self._share_step()

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zeroes rows and their state: for feature `logical_table_ids[i]`, span `buffer_ids[i]` of `pruned_indices`.

        FBGEMM does so for rowwise Adagrad only, and TorchRec then hands an evicted id's state to the next.
        """
        bounds, features, spans = pruned_indices_offsets.tolist(), logical_table_ids.tolist(), []
        for feature, span in zip(features, buffer_ids.tolist(), strict=True):
            if not (0 <= feature < len(self.feature_table_map) and 0 <= span < len(bounds) - 1):
                raise ShapeError(f"There is no feature {feature} (logical_table_ids) or no span {span} (buffer_ids).")
            table, ids = self.feature_table_map[feature], pruned_indices[bounds[span] : bounds[span + 1]]
            if len(bad := ids[(ids < 0) | (ids >= self._shapes[table][0])]):
                raise IdError(f"pruned_indices holds {bad[0]}, but table {table} has {self._shapes[table][0]} rows.")
            spans.append((table, ids))
        for views in (self.split_embedding_weights(), *map(self._split, self._state_names)):
            for table, ids in spans:
                views[table][ids.to(views[table].device)] = 0

    def ema_inplace(self, emainplace_mode: Any) -> None:
        raise UsageError("ema_inplace belongs to optimizer=EMAINPLACE_ROWWISE_ADAGRAD, which is not supported.")

    def ensemble_and_swap(self, ensemble_mode: Any) -> None:
        raise UsageError("ensemble_and_swap belongs to optimizer=ENSEMBLE_ROWWISE_ADAGRAD, which is not supported.")

    def writeback_hook(self, module: Any, grad: tuple[Tensor]) -> tuple[Tensor]:
        """The part of the last output's gradient that trains in writeback mode. `forward` sees to that by itself."""
        if not hasattr(self, "_trained_rows"):
            raise UsageError("writeback_hook needs a forward with extra_optimizer_config.use_writeback_bwd_prehook.")
        return (grad[0].masked_fill(~self._trained_rows, 0),)

    def should_log(self) -> bool:
        """Whether the next call is number 100, 200, ..., 1000, 2000, and so on."""
        return self.step >= 99 and not str(self.step + 1)[1:].strip("0")

    @staticmethod
    def get_table_name_for_logging(table_names: Sequence[str] | None) -> str:
        if table_names is None:
            return "<Unknown>"
        names = sorted(set(table_names))
        return names[0] if len(names) == 1 else f"<{len(names)} tables>: {names}"

    @staticmethod
    def get_prefetch_passes(
        multipass_prefetch_config: Any, input_tensor: Tensor, output_tensor: Tensor
    ) -> list[tuple[Tensor, Tensor, int]]:
        """The pieces of both tensors that FBGEMM would prefetch at a time, each with its start."""
        config, count = multipass_prefetch_config, len(input_tensor)
        if config is None or count <= config.num_passes:
            return [(input_tensor, output_tensor, 0)]
        size = max(-(-count // config.num_passes), config.min_splitable_pass_size)
        return [(input_tensor[i : i + size], output_tensor[i : i + size], i) for i in range(0, count, size)]

    def _configure(self, config: Any) -> None:
        if not hasattr(config, "use_writeback_bwd_prehook"):
            raise ArgumentTypeError(f"extra_optimizer_config must be a UserEnabledConfigDefinition, not {config!r}.")
        if config.use_rowwise_bias_correction:
            raise ConfigError("extra_optimizer_config: use_rowwise_bias_correction is not supported. Leave it out.")
        if config.use_writeback_bwd_prehook:
            self.use_writeback_bwd_prehook, self._first_feature_only = True, config.writeback_first_feature_only
            is_ambiguous = self._pooled and len(self.feature_table_map) > 1 and not self._first_feature_only
            if is_ambiguous or getattr(self, "optimizer", None) != OptimType.EXACT_SGD:
                raise ConfigError(
                    "extra_optimizer_config: use_writeback_bwd_prehook needs optimizer=EXACT_SGD and, to pool several "
                    "features, writeback_first_feature_only."
                )

    def _refuse_unfused(self) -> None:
        if self._recipe is None:
            raise UsageError("With optimizer=NONE there is no optimizer to set. Your own trains weights_dev.")

    def _change_hyper(self, changes: Mapping[str, Any]) -> None:
        self._refuse_unfused()
        hyper = {**self._hyper, "learning_rate": self.get_learning_rate(), **changes}
        self._change(optimizers.recipe_for(self.optimizer, hyper).options)
        self._hyper = hyper

    def _change(self, changes: Mapping[str, Any]) -> None:
        self._refuse_unfused()
        group, known = self._optimizer.param_groups[0], tuple(self._optimizer.defaults)
        if self._optimizer._tbe.lost:
            raise UsageError("A tbe.optim optimizer has taken over this module's tables. Set its options instead.")
        if unknown := sorted(changes.keys() - known):
            raise ArgumentTypeError(f"{type(self._optimizer).__name__} has no options {unknown}. It has {list(known)}.")
        settings.read({**group, **changes}, self._optimizer._options)
        if isinstance(group["lr"], Tensor) and "lr" in changes:  # somebody may hold `learning_rate_tensor`
            changes = {**changes, "lr": group["lr"].fill_(float(changes["lr"]))}
        group.update(changes)


def _device(locations: Sequence[Any], compute: Sequence[Any], device: arguments.Device) -> torch.device:
    types = {arguments.translate("compute device", value, _COMPUTE_DEVICES) for value in compute}
    on_host = {location == EmbeddingLocation.HOST for location in locations}
    if len(types) > 1 or len(on_host) > 1 or (types, on_host) == ({"cuda"}, {True}):
        raise ConfigError("All tables need one compute device, and location HOST only with CPU and for all or none.")
    return arguments.resolve_device(device, types.pop(), "EmbeddingLocation.HOST and ComputeDevice.CPU")
