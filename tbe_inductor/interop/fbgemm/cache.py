"""FBGEMM's arguments and methods for managed tables and their cache."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import ConfigError, UsageError
from . import arguments
from .enums import CacheAlgorithm, EmbeddingLocation

_PLACEMENTS = {
    EmbeddingLocation.DEVICE: "device",
    EmbeddingLocation.HOST: "device",
    EmbeddingLocation.MANAGED: "host",
    EmbeddingLocation.MANAGED_CACHING: "cached",
}
_POLICIES = {CacheAlgorithm.LRU: "lru", CacheAlgorithm.LFU: "lfu"}


class Residence(NamedTuple):
    """Where FBGEMM's arguments put the tables. As there, those of the cache matter only if a table is cached."""

    algorithm: Any
    load_factor: float
    sets: int
    enforce_hbm: bool
    unsupported: Mapping[str, Any]  # options that our cache lacks; false where they were not asked for
    ways: int = 32  # of a set

    def resolve(self, locations: Sequence[Any], rows: Sequence[int]) -> tuple[list[str], dict[str, Any]]:
        """Each table's placement, and our module's options for the cache."""
        placements = [arguments.translate("location", location, _PLACEMENTS) for location in locations]
        placements = ["device"] * len(placements) if self.enforce_hbm else placements
        if "cached" not in placements:
            return placements, {"cache": 1.0, "cache_policy": "lru"}
        for name, value in self.unsupported.items():
            if value and name != "cache_assoc":  # which older pickles hold here
                raise ConfigError(f"{name}={value!r} is not supported for a cached table. Leave it out.")
        cached = sum(count for count, placement in zip(rows, placements, strict=True) if placement == "cached")
        fraction = min(1.0, self.sets * self.ways / max(cached, 1)) if self.sets else self.load_factor
        return placements, {
            "cache": fraction,
            "cache_policy": arguments.translate("cache_algorithm", self.algorithm, _POLICIES),
        }


def counters_asked_for(record_cache_metrics: Any, gather_uvm_cache_stats: Any) -> dict[str, Any]:
    """Our cache keeps other counters. That is better said at once than when they are first read."""
    return {
        "record_cache_metrics": any(record_cache_metrics or ()) and record_cache_metrics,
        "gather_uvm_cache_stats": gather_uvm_cache_stats,
    }


class CacheMethods:
    feature_table_map: list[int]
    _lookup: Any

    def cache_stats(self) -> dict[str, int]:
        """`hits`, `misses` and `evictions`, in place of FBGEMM's counters."""
        return self._lookup.cache_stats()

    def reset_cache_states(self) -> None:
        """Empties the cache."""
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
