"""FBGEMM's enums, with its names and values, for machines that lack it."""

import enum
from typing import Any, TypeVar

import torch

from ...errors import ArgumentTypeError, ConfigError

E = TypeVar("E", bound=enum.Enum)


class _Twin(enum.Enum):
    """Equal to FBGEMM's member of the same name, as the integer enums are, for programs that keep importing those."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, enum.Enum) and (type(other).__name__, other.name) == (type(self).__name__, self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.value if isinstance(self.value, str) else super().__str__()


class EmbeddingLocation(enum.IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(enum.IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(enum.IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self is not PoolingMode.NONE


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CacheAlgorithm(_Twin):
    LRU = 0
    LFU = 1


class EmbOptimType(_Twin):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"


OptimType = EmbOptimType


class SparseType(_Twin):
    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def bit_rate(self) -> int:
        return int(self.value.lstrip("bfimnptx"))

    def is_float(self) -> bool:
        return "f" in self.value

    def as_int(self) -> int:
        return _CODES[self.value]

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        for name, code in _CODES.items():
            if code == ty:
                return SparseType(name)
        raise ConfigError(f"No SparseType has the code {ty}.")

    def as_dtype(self) -> torch.dtype:
        return _DTYPES[self]

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> "SparseType":
        for member, own in _DTYPES.items():
            if own == (torch.uint8 if dtype == torch.int8 else dtype) and member is not SparseType.FP8:
                return member
        raise ConfigError(f"No SparseType stands for {dtype}.")


_CODES = {"fp32": 0, "fp16": 1, "int8": 2, "int4": 3, "int2": 4, "bf16": 5, "fp8": 6, "mx4": 8, "nfp8": 9}
_DTYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
    SparseType.FP8: torch.uint8,
    SparseType.NFP8: torch.float8_e4m3fn,
    SparseType.INT8: torch.uint8,
    SparseType.INT4: torch.quint4x2,
    SparseType.INT2: torch.quint2x4,
    SparseType.MX4: torch.uint8,
}


def member(option: str, kind: type[E], value: Any) -> E:
    """Our member for `value`, which is ours, FBGEMM's own, or the plain code of an integer enum."""
    if isinstance(value, enum.Enum):
        if type(value).__name__ == kind.__name__ and value.name in kind.__members__:
            return kind[value.name]
    elif type(value) is int and value in list(kind):
        return kind(value)
    raise ArgumentTypeError(f"{option} must be a member of {kind.__name__}, not {value!r}.")
