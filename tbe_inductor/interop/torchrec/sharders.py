"""The chain of subclasses that leads from a sharder to its kernel: sharder, sharded module, lookup."""

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.embedding_lookup import GroupedEmbeddingsLookup, GroupedPooledEmbeddingsLookup
from torchrec.distributed.types import ShardingType

from ...errors import ConfigError, UsageError
from . import kernels
from .options import classes_as_fused_params
from .plans import DENSE, FUSED, check_options, check_plan

# Where a bag's rows lie on several ranks, the kernel must sum, and TorchRec divides a mean afterwards.
_ROWS_SPLIT = {
    ShardingType.ROW_WISE.value: ShardingType.ROW_WISE,
    ShardingType.TABLE_ROW_WISE.value: ShardingType.TABLE_ROW_WISE,
    ShardingType.GRID_SHARD.value: ShardingType.TABLE_ROW_WISE,
}


class PooledLookup(GroupedPooledEmbeddingsLookup):
    def _create_embedding_kernel(self, config: Any, device: Any, pg: Any, sharding_type: Any, env: Any) -> nn.Module:
        kernel = kernels.PooledKernel if config.compute_kernel.value == FUSED else kernels.DensePooledKernel
        return kernel(config, pg, device, sharding_type)

    def _forward_with_vbe_merging(self, features_by_group: list[Any], device: torch.device) -> Tensor:
        """Our kernels allocate their outputs, where FBGEMM's fill in parts of one."""
        if len(features_by_group[0].stride_per_key_per_rank()[0]) == 1:  # one rank's bags, as for data-parallel tables
            return torch.cat(self._forward(features_by_group))
        splits = self._vbe_splits(features_by_group)
        return self._merge_variable_batch_embeddings(self._forward(features_by_group), splits)


class SequenceLookup(GroupedEmbeddingsLookup):
    def _create_embedding_kernel(self, config: Any, pg: Any, device: Any, env: Any = None) -> nn.Module:
        kernel = kernels.SequenceKernel if config.compute_kernel.value == FUSED else kernels.DenseSequenceKernel
        return kernel(config, pg, device)


class _WithChecks:
    def __init__(self, module: nn.Module, *args: Any) -> None:
        super().__init__(module, *args)  # type: ignore[call-arg]
        frozen = {name for name, weight in module.named_parameters() if not weight.requires_grad}
        for name, weight in self.named_parameters():  # type: ignore[attr-defined]
            if name in frozen:
                weight.requires_grad_(False)

    @classmethod
    def create_grouped_sharding_infos(cls, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with classes_as_fused_params(module):
            infos = super().create_grouped_sharding_infos(module, *args, **kwargs)  # type: ignore[misc]
        check_options(infos)
        return infos


class ShardedEmbeddingBagCollection(_WithChecks, embeddingbag.ShardedEmbeddingBagCollection):
    def _create_lookups(self) -> None:
        self._pooling_type_to_rs_features = _late_pooling(self._embedding_bag_configs, self.module_sharding_plan)
        for kind, sharding in zip(self._sharding_types, self._embedding_shardings, strict=True):
            # DDP alone divides a data-parallel table's gradients, so there is no division to make up for.
            scaled = kind != ShardingType.DATA_PARALLEL.value
            lookup = PooledLookup(
                **_rank_of(sharding), scale_weight_gradients=scaled, sharding_type=_ROWS_SPLIT.get(kind)
            )
            self._lookups.append(lookup)

    def input_dist(self, ctx: Any, features: Any) -> Any:
        # A late mean's divisor takes inverse indices to be in the order of the sharded features, if they are as many.
        if self._has_mean_pooling_callback and (inverse := getattr(features, "_inverse_indices", None)):
            order = [name for sharding in self._embedding_shardings for name in sharding.feature_names()]
            if len(order) == len(inverse[0]) and order != inverse[0]:
                features = copy.copy(features)
                features._inverse_indices = order, torch.stack([inverse[1][inverse[0].index(name)] for name in order])
        return super().input_dist(ctx, features)

    def update_shards(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("Resharding in place is not supported. Save a checkpoint, and load it under the new plan.")


class ShardedEmbeddingCollection(_WithChecks, embedding.ShardedEmbeddingCollection):
    def _create_lookups(self) -> None:
        self._lookups += [SequenceLookup(**_rank_of(sharding)) for sharding in self._sharding_type_to_sharding.values()]


class _OurKernel:
    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """What the planner may choose from."""
        return [DENSE if sharding_type == ShardingType.DATA_PARALLEL.value else FUSED]


class EmbeddingBagCollectionSharder(_OurKernel, embeddingbag.EmbeddingBagCollectionSharder):
    """Takes the place and the arguments of TorchRec's. `fused_params["optimizer"]` may also be a `tbe.optim` class."""

    def shard(
        self, module: Any, params: dict[str, Any], env: Any, device: Any = None, module_fqn: str | None = None
    ) -> ShardedEmbeddingBagCollection:
        check_plan(params, module.embedding_bag_configs(), env)
        return ShardedEmbeddingBagCollection(
            module,
            params,
            env,
            self.fused_params,
            device,
            self.qcomm_codecs_registry,
            module_fqn,
            self._sharded_module_order_overwrite,
        )

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingBagCollection]:
        return ShardedEmbeddingBagCollection


class EmbeddingCollectionSharder(_OurKernel, embedding.EmbeddingCollectionSharder):
    """Takes the place and the arguments of TorchRec's. `fused_params["optimizer"]` may also be a `tbe.optim` class."""

    def shard(
        self, module: Any, params: dict[str, Any], env: Any, device: Any = None, module_fqn: str | None = None
    ) -> ShardedEmbeddingCollection:
        check_plan(params, module.embedding_configs(), env)
        return ShardedEmbeddingCollection(
            module,
            params,
            env,
            self.fused_params,
            device,
            self.qcomm_codecs_registry,
            self._use_index_dedup,
            module_fqn,
        )

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingCollection]:
        return ShardedEmbeddingCollection


def _late_pooling(tables: list[Any], plan: dict[str, Any]) -> dict[str, list[str]]:
    """The features that TorchRec divides by their lengths after the collectives ("MEAN"), and all others ("SUM").

    TorchRec 1.9 lists only row-wise and table-row-wise tables. It then leaves a grid-sharded mean undivided, and
    beside a row-wise mean it divides every table that is missing from the list.
    """
    late: dict[str, list[str]] = {"SUM": []}
    for table in tables:
        pooling = table.pooling.value if plan[table.name].sharding_type in _ROWS_SPLIT else "SUM"
        late.setdefault(pooling, []).extend(table.feature_names)
    if both := sorted(set(late["SUM"]) & set(late.get("MEAN", ()))):
        raise ConfigError(
            f"The features {both} read a mean table that is split by rows, and another kind of table too. TorchRec "
            "has one divisor for each feature. Give each table its own feature, or shard the mean table-wise."
        )
    return late


def _rank_of(sharding: Any) -> dict[str, Any]:
    """What a sharding passes to the lookup that it would create for this rank."""
    configs = getattr(sharding, "_grouped_embedding_configs", None)
    if configs is None:  # table-row-wise and grid sharding
        configs = sharding._grouped_embedding_configs_per_rank[sharding._rank]
    pg = getattr(sharding, "_pg", sharding._env.process_group)
    return {"grouped_configs": configs, "pg": pg, "device": sharding._device, "env": sharding._env}
