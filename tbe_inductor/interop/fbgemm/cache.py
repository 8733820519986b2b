"""FBGEMM's arguments and methods for managed tables and their cache."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import UsageError
from . import arguments
from .enums import CacheAlgorithm, EmbeddingLocation

_PLACEMENTS = {
    EmbeddingLocation.DEVICE: "device",
    EmbeddingLocation.HOST: "device",
    EmbeddingLocation.MANAGED: "host",
    EmbeddingLocation.MANAGED_CACHING: "cached",
}
_POLICIES = {CacheAlgorithm.LRU: "lru", CacheAlgorithm.LFU: "lfu"}
_WAYS = 32  # of one of FBGEMM's sets
_UNSUPPORTED = {
    "cache_reserved_memory": 0.0,
    "cache_precision": None,
    "cache_assoc": _WAYS,
    "record_cache_metrics": None,
    "gather_uvm_cache_stats": False,
}


class Residence(NamedTuple):
    """Where FBGEMM's arguments put the tables. As there, those of the cache matter only if a table is cached."""

    algorithm: Any
    load_factor: float
    sets: int
    enforce_hbm: bool
    others: Mapping[str, Any]

    def resolve(self, locations: Sequence[Any], rows: Sequence[int]) -> tuple[list[str], dict[str, Any]]:
        """Each table's placement, and our module's options for the cache."""
        placements = [arguments.translate("location", location, _PLACEMENTS) for location in locations]
        placements = ["device"] * len(placements) if self.enforce_hbm else placements
        if "cached" not in placements:
            return placements, {"cache": 1.0, "cache_policy": "lru"}
        arguments.refuse(self.others, _UNSUPPORTED)
        cached = sum(count for count, placement in zip(rows, placements, strict=True) if placement == "cached")
        fraction = min(1.0, self.sets * _WAYS / max(cached, 1)) if self.sets else self.load_factor
        return placements, {
            "cache": fraction,
            "cache_policy": arguments.translate("cache_algorithm", self.algorithm, _POLICIES),
        }


def take_cache_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _UNSUPPORTED if name in options}


class CacheMethods:
    feature_table_map: list[int]
    _lookup: Any

    def cache_stats(self) -> dict[str, int]:
        """`hits`, `misses` and `evictions`, in place of FBGEMM's counters."""
        return self._lookup.cache_stats()

    def reset_cache_states(self) -> None:
        """Empties the cache. Updated rows are written home first."""
        for table in self._lookup.tables.values():
            table.write_back(empty=True)

    def get_cache_miss_counter(self) -> Tensor:
        return self._counters(2)

    def get_table_wise_cache_miss(self) -> Tensor:
        return self._counters(max(self.feature_table_map) + 1)

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        return self._counters(6)

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        print(f"Cache statistics: {self.cache_stats()}")

    def reset_uvm_cache_stats(self) -> None:
        self._counters(0)

    def _counters(self, length: int) -> Tensor:
        if self._lookup._is_cached:
            raise UsageError("Our cache does not keep FBGEMM's counters. Read cache_stats(), which never resets.")
        return torch.zeros(length, dtype=torch.int64)
