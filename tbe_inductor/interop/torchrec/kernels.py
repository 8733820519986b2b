"""What TorchRec calls an embedding kernel: the shards that one rank holds of a group of tables."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbedding,
    BaseBatchedEmbeddingBag,
    EmbeddingFusedOptimizer,
)
from torchrec.modules.embedding_configs import data_type_to_sparse_type
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ..._compat import distributed
from ...runtime import end_of_pass
from .. import fbgemm
from ..fbgemm.base import starts
from ..fbgemm.optimizers import Recipe
from .options import module_arguments
from .parameters import TableParameter


class _Optimizer(EmbeddingFusedOptimizer):
    """TorchRec's, with the number of updates in the state of the rules that read it. Adam cannot resume without."""

    def __init__(self, config: Any, module: Any, pg: Any, **one_table: Any) -> None:
        super().__init__(config, module, pg, **one_table)
        if module._recipe.reads_step():
            steps = _steps_by_table(config, module)
            for key, weight in self.params.items():
                table = one_table.get("create_for_table") or key.removesuffix(".weight")
                self.state[weight][f"{table}.step"] = steps[table][0].view(1)  # not sharded, so it loads into any plan


def _steps_by_table(config: Any, module: Any) -> dict[str, list[Tensor]]:
    """The count of updates of each of a table's column shards. A table that was frozen has had fewer than others."""
    steps: dict[str, list[Tensor]] = {}
    for table, step in zip(config.embedding_tables, module._steps, strict=True):
        steps.setdefault(table.name, []).append(step)
    return steps


class _Tables(fbgemm.SplitTableBatchedEmbeddingBagsCodegen):
    _recipe: Recipe

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """TorchRec calls this for evicted ids under any optimizer, and numbers tables where FBGEMM numbers features."""
        features = torch.tensor([self.feature_table_map.index(table) for table in logical_table_ids.tolist()])
        super().reset_embedding_weight_momentum(pruned_indices, pruned_indices_offsets, features, buffer_ids)


class _Kernel:
    """Comes before one of TorchRec's two base classes, which work out the shards' shapes."""

    _config: Any
    _emb_module: Any
    _feature_table_map: list[int]

    def __init__(self, config: Any, pg: Any, device: torch.device | None, *sharding_type: Any) -> None:
        super().__init__(config, pg, device, *sharding_type)  # type: ignore[call-arg]
        self._build(
            device or torch.device("cpu"),
            [(table.local_rows, table.local_cols) for table in config.embedding_tables],
            feature_table_map=self._feature_table_map,
            weights_precision=data_type_to_sparse_type(config.data_type),
            pooling_mode=getattr(self, "_pooling", fbgemm.PoolingMode.NONE),
        )
        self.init_parameters()  # type: ignore[attr-defined]

    def _build(self, device: torch.device, shapes: list[tuple[int, int]], **layout: Any) -> None:
        raise NotImplementedError

    @property
    def emb_module(self) -> nn.Module:
        return self._emb_module

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        weights, batch_sizes = None, None
        if self._emb_module.pooling_mode != fbgemm.PoolingMode.NONE:
            weights = features.weights_or_none()
            if weights is not None and not weights.is_floating_point():  # TorchRec carries positions there
                weights = None
            if features.variable_stride_per_key():
                batch_sizes = features.stride_per_key_per_rank()
        return self._emb_module(features.values(), features.offsets(), weights, None, batch_sizes)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def _slice_tables(self, flat: Tensor) -> None:
        """Makes one Parameter of each table. Its column shards are neighbours in `flat`, and appear stacked."""
        tables, spans = self._config.embedding_tables, dict[str, tuple[int, ...]]()
        offsets = starts([table.local_rows * table.local_cols for table in tables])
        for table, start, end in zip(tables, offsets, offsets[1:], strict=False):
            spans[table.name] = spans.get(table.name, (start,))[0], end, -1, table.local_cols
        self._param_per_table = {name: TableParameter(flat, *span) for name, span in spans.items()}


_overlapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _overlap_all_reduce(ddp: Any) -> None:
    """Has the update launched while the dense gradients are still being averaged, as FBGEMM's is."""
    if ddp not in _overlapped:
        _overlapped.add(ddp)
        for parameter in [weight for weight in distributed.replicated_by(ddp) if weight.requires_grad][-1:]:
            end_of_pass.queue_ahead_of(parameter)


class _Fused(_Kernel, FusedOptimizerModule):
    def _build(self, device: torch.device, shapes: list[tuple[int, int]], **layout: Any) -> None:
        config, on_gpu = self._config, device.type == "cuda"
        location = fbgemm.EmbeddingLocation.DEVICE if on_gpu else fbgemm.EmbeddingLocation.HOST
        compute = fbgemm.ComputeDevice.CUDA if on_gpu else fbgemm.ComputeDevice.CPU
        self._emb_module = module = _Tables(
            [(*shape, location, compute) for shape in shapes],
            device=device,
            table_names=[table.name for table in config.embedding_tables],
            **layout,
            **module_arguments(config.fused_params),
        )
        self._slice_tables(module.get_buffer("weights_dev" if on_gpu else "weights_host"))
        for table, shard in zip(config.embedding_tables, module._lookup.tables.values(), strict=True):
            self._param_per_table[table.name].shards += (shard,)
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        steps = _steps_by_table(config, module).values() if module._recipe.reads_step() else ()
        self._unsaved_steps = [(step, saved) for saved, *others in steps for step in others]
        views = {
            "embedding_weights_by_table": module.split_embedding_weights(),
            "all_optimizer_states": module.get_optimizer_state(),
        }
        self._optim = _Optimizer(config, module, self._pg, **views)
        for name, weight in self._param_per_table.items():
            own = _Optimizer(config, module, self._pg, create_for_table=name, param_weight_for_table=weight, **views)
            distributed.set_in_backward_optimizer(weight, own)

    @property
    def fused_optimizer(self) -> EmbeddingFusedOptimizer:
        return self._optim

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        for step, saved in self._unsaved_steps:  # a checkpoint may have been loaded, in place
            step.copy_(saved)
        if not torch.compiler.is_compiling() and (ddp := distributed.active_ddp()) is not None:
            _overlap_all_reduce(ddp)
        output = super().forward(features)
        if torch.is_grad_enabled() and not output.requires_grad:
            # These tables are frozen, but the other ranks wait for this one in the collectives of their backward.
            return output + self._anchor
        return output

    def named_parameters(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return ((_key(prefix, table), weight) for table, weight in self._param_per_table.items())


class _Dense(_Kernel):
    """Tables with a dense gradient, which DDP averages if they are data-parallel.

    FBGEMM's dense kernel would do on a GPU. On a CPU it pools an unpooled lookup, and ignores batch sizes per feature.
    """

    def _build(self, device: torch.device, shapes: list[tuple[int, int]], **layout: Any) -> None:
        output_dtype = (self._config.fused_params or {}).get("output_dtype", fbgemm.SparseType.FP32)
        self._emb_module = fbgemm.DenseTableBatchedEmbeddingBagsCodegen(
            shapes, use_cpu=device.type != "cuda", output_dtype=output_dtype, **layout
        )
        self._slice_tables(self._emb_module.weights)
        self._emb_module.weights.register_hook(functools.partial(_without_frozen, weakref.ref(self)))

    def named_parameters(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield _key(prefix, "/".join(self._param_per_table)), self._emb_module.weights


def _without_frozen(kernel: weakref.ref[_Dense], grad: Tensor) -> Tensor:
    """Nobody clears a frozen table's part of the flat gradient, so it would pile up until the table is trained."""
    tables = list(getattr(kernel(), "_param_per_table", {}).values())
    if all(table.requires_grad for table in tables):
        return grad
    parts = zip(tables, grad.split([table.numel() for table in tables]), strict=True)
    return torch.cat([part if table.requires_grad else torch.zeros_like(part) for table, part in parts])


class PooledKernel(_Fused, BaseBatchedEmbeddingBag):
    pass


class SequenceKernel(_Fused, BaseBatchedEmbedding):
    pass


class DensePooledKernel(_Dense, BaseBatchedEmbeddingBag):
    pass


class DenseSequenceKernel(_Dense, BaseBatchedEmbedding):
    pass


def _key(prefix: str, table: str) -> str:
    return ".".join(filter(None, (prefix, table, "weight")))
