"""Checks a whole plan. Every rank does, before any collective, so that all raise and none is left waiting."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import ShardingEnv2D, ShardingType
from torchrec.modules.embedding_configs import DataType

from ...errors import ConfigError
from ...spec import Table
from ..fbgemm import ComputeDevice, EmbeddingLocation, SplitTableBatchedEmbeddingBagsCodegen
from .options import module_arguments

FUSED, DENSE = EmbeddingComputeKernel.FUSED.value, EmbeddingComputeKernel.DENSE.value


def check_plan(plan: Mapping[str, Any], tables: Sequence[Any], env: Any) -> None:
    if isinstance(env, ShardingEnv2D):
        raise ConfigError(
            "2D parallelism (DMPCollection) is not supported: TorchRec synchronises the replicas of FBGEMM's kernel "
            "only, so ours would drift apart. Use DistributedModelParallel."
        )
    plan = {table.name: plan[table.name] for table in tables}
    for table in tables:
        if (kernel := plan[table.name].compute_kernel) not in (FUSED, DENSE):
            raise ConfigError(f"Table {table.name!r}: compute kernel {kernel!r} is not supported. Use {FUSED!r}.")
        _check_table(table, plan[table.name])

    dense = [name for name, entry in plan.items() if entry.compute_kernel == DENSE]
    sharded = [name for name in dense if plan[name].sharding_type != ShardingType.DATA_PARALLEL.value]
    if bypassing := dense if len(dense) == len(plan) else sharded:
        warnings.warn(
            f"The plan gives the tables {bypassing} the {DENSE!r} compute kernel, so they bypass tbe-inductor's fused "
            f"kernel, and only an optimizer of dense parameters trains them. Shard them with compute_kernel={FUSED!r}; "
            "construct_module_sharding_plan chooses that only after apply_optimizer_in_backward.",
            stacklevel=2,
        )


def check_options(infos: Mapping[str, Iterable[Any]]) -> None:
    """Tries each distinct `fused_params` on a meta table, since a rank with no shard would never look at them."""
    tried = []
    for info in (info for of_type in infos.values() for info in of_type):
        if info.param_sharding.compute_kernel == FUSED:
            if info.embedding_config.stash_weights:
                raise ConfigError(f"Table {info.embedding_config.name!r}: stash_weights is not supported.")
            if info.fused_params not in tried:
                tried.append(info.fused_params)
                specs = [(1, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)]
                SplitTableBatchedEmbeddingBagsCodegen(specs, device="meta", **module_arguments(info.fused_params))


def _check_table(table: Any, entry: Any) -> None:
    if table.data_type not in (DataType.FP32, DataType.FP16, DataType.BF16):
        raise ConfigError(
            f"Table {table.name!r}: data_type {table.data_type} is not supported. Use FP32, FP16 or BF16."
        )
    for option in ("use_virtual_table", "enable_embedding_update"):
        if getattr(table, option, False):
            raise ConfigError(f"Table {table.name!r}: {option} is not supported.")
    for shard in entry.sharding_spec.shards if entry.sharding_spec else ():
        Table(shard.shard_sizes[0] or 1, shard.shard_sizes[1], name=table.name)  # for its limits
