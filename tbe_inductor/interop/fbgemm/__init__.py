"""FBGEMM's table-batched embedding modules under their own names, on our kernels. FBGEMM need not be installed."""

from .dense import DenseTableBatchedEmbeddingBagsCodegen
from .enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from .inference import IntNBitTableBatchedEmbeddingBagsCodegen
from .training import SplitTableBatchedEmbeddingBagsCodegen
from .writeback import UserEnabledConfigDefinition

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "EmbOptimType",
    "EmbeddingLocation",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "OptimType",
    "PoolingMode",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "UserEnabledConfigDefinition",
    "WeightDecayMode",
]
