"""The device's cache of a table that is in host memory.

Torch keeps no record of a write through `.data` or NumPy. So a lookup copies its batch's rows anew, and other kernels
use the table, unless the program has promised to make no such write. In a cache that is `trusted` a copy lasts: every
kernel probes for it, and an update writes both it and the table.

Either way a cache decides where a row is read, and never what it is. A graph therefore need not know of it. It belongs
to the table's memory, and is made at the first lookup.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _compat
from ..errors import UsageError
from ..memory import pin, wait_for_gpu
from ..meta import check_table
from ..spec import Spec, TableSpec, home_slot
from ..templates import WAYS, CacheRecord
from .launcher import alignment

STATS = ("hits", "misses", "evictions")
RECORD_LENGTH = len(CacheRecord._fields) + 1  # last comes whether the cache is trusted

_lock = threading.RLock()  # a lookup moves rows, so two threads' lookups take turns
_opened: dict["RowCache", None] = {}
_caches: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, "RowCache"]] = weakref.WeakKeyDictionary()
_trusted: weakref.WeakKeyDictionary[torch.UntypedStorage, set[object]] = weakref.WeakKeyDictionary()


class RowCache:
    """The tensors behind a `CacheRecord`. It does not hold the table, which would then never be freed."""

    @torch.inference_mode(False)
    def __init__(self, table: TableSpec, weight: Tensor, device: torch.device) -> None:
        slots = max(1, math.ceil(round(table.cache * len(weight), 6)))
        sets = -(-slots // WAYS)
        self.version = _compat.version(weight)
        self.tags = torch.full((sets, WAYS), -1, dtype=torch.int32, device=device)
        self.ranks = torch.zeros_like(self.tags, dtype=torch.int64)
        self.counts = self.tags.new_zeros(len(weight) if table.cache_policy == "lfu" else 0)
        self.copies = self.tags.new_empty(sets, slots // sets, weight.shape[1], dtype=weight.dtype)
        addresses = map(Tensor.data_ptr, (self.tags, self.ranks, self.counts, self.copies))
        record = (sets, slots // sets, self.copies[0, 0].nbytes, *addresses, 0, 0, 0, 0)
        is_trusted = _key(weight) in _trusted.get(weight.untyped_storage(), ())
        self.record = torch.tensor([*CacheRecord._make(record), is_trusted], dtype=torch.int64, device=device)
        self.address = self.record.data_ptr()
        self.last_use: Any = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def stats(self) -> dict[str, int]:
        record = CacheRecord._make(in_turn([self], self.record.tolist)[:-1])
        return {key: getattr(record, key) for key in STATS}

    def follow(self, weight: Tensor) -> None:
        """Empties the cache if the table has been written to behind its back."""
        with _lock:
            if _compat.version(weight) != self.version:
                self.empty(weight)

    def empty(self, weight: Tensor) -> None:
        in_turn([self], lambda: (self.ranks.zero_(), self.tags.fill_(-1)))
        self.version = _compat.version(weight)


def find(weight: Tensor) -> RowCache | None:
    return _caches.get(weight.untyped_storage(), {}).get(_key(weight)) if _is_real(weight) else None


def of(table: TableSpec, weight: Tensor, device: torch.device) -> RowCache:
    """The cache of `weight` on `device`, ready for a launch."""
    with _lock:
        if (cache := find(weight)) and cache.tags.device == device:
            cache.follow(weight)
            return cache
        check_table(table, weight, device)
        alignment([weight])
        drop(weight)
        if isinstance(weight, nn.Parameter):
            _watch_fused_optimizers()
        return _caches.setdefault(weight.untyped_storage(), {}).setdefault(
            _key(weight), RowCache(table, weight, device)
        )


def trust(weight: Tensor, is_trusted: bool) -> None:
    """Says whether all writes to this memory will be ones that torch records."""
    with _lock:
        keys = _trusted.setdefault(weight.untyped_storage(), set())
        (keys.add if is_trusted else keys.discard)(_key(weight))
        if cache := find(weight):
            cache.empty(weight)  # updates may have passed its copies by
            in_turn([cache], lambda: cache.record[-1].fill_(is_trusted))


def reach_host(spec: Spec, weights: Sequence[Tensor], device: torch.device) -> dict[int, RowCache]:
    """Pins the tables that are in host memory, and gives the caches of those that have one, by their position."""
    if len(weights) != len(spec.tables):
        return {}  # for `check_tables` to refuse
    for i in spec.hosted:
        pin(weights[i], device)
    return {i: of(spec.tables[i], weights[i], device) for i in spec.hosted if spec.tables[i].placement == "cached"}


def total_stats(weights: Iterable[Tensor]) -> dict[str, int]:
    found = [cache.stats() for cache in dict.fromkeys(map(find, weights)) if cache]
    return {key: sum(stats[key] for stats in found) for key in STATS}


def in_turn(caches: Collection[RowCache], work: Callable[[], Any]) -> Any:
    """Does `work` after all that other threads and CUDA streams have begun to do with these caches."""
    if not caches:
        return work()
    with _lock:
        device = next(iter(caches)).tags.device
        if device.type != "cuda":
            return work()
        stream = torch.cuda.current_stream(device)
        for event in {cache.last_use for cache in caches}:
            stream.wait_event(event)
        try:
            return work()
        finally:
            event = stream.record_event()
            for cache in caches:
                cache.last_use = event


def open_for_graph(caches: Collection[RowCache]) -> None:
    """For the kernels of the graph that is `taking_turns`."""
    with _lock:
        _opened.update(dict.fromkeys(caches))
        in_turn(caches, bool)


def taking_turns(graph: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled graph launches kernels by itself, so one that uses a cache has its turn for as long as it runs."""

    @functools.wraps(graph)
    def call(*args: Any) -> Any:
        with _lock:
            try:
                return graph(*args)
            finally:
                in_turn(_opened, bool)  # which marks the end of its kernels on their stream
                _opened.clear()

    return call


def hand_to_host(weight: Tensor, to_write: bool = False) -> None:
    """Waits for the kernels that may be using a table in host memory, and empties its cache if it is to be written."""
    if torch.compiler.is_dynamo_compiling():
        raise UsageError("A table in host memory cannot be read whole inside a compiled graph. Read it outside.")
    if _is_real(weight):
        wait_for_gpu(weight)
    if to_write and (cache := find(weight)):
        cache.empty(weight)


def drop(weight: Tensor) -> None:
    """Gives the cache's memory back."""
    with _lock:
        if find(weight):
            hand_to_host(weight)
            del _caches[weight.untyped_storage()][_key(weight)]


def overwrite(weight: Tensor, rows: Tensor, values: Tensor) -> None:
    """Writes rows of a table that no optimizer trains. Only those rows leave its cache."""
    cache = find(weight)

    def write() -> None:
        hand_to_host(weight)
        if cache:
            cache.follow(weight)
        weight[rows] = values
        if cache:
            cache.version, wanted = _compat.version(weight), rows.to(cache.tags.device)
            sets = home_slot(wanted, len(cache.tags))
            found, way = (cache.tags[sets] == wanted.int()[:, None]).nonzero(as_tuple=True)
            cache.tags[sets[found], way], cache.ranks[sets[found], way] = -1, 0

    in_turn([cache] if cache else [], write)


def _key(weight: Tensor) -> object:
    return weight.storage_offset(), weight.shape, weight.dtype


def _is_real(weight: Tensor) -> bool:
    return _compat.is_plain(weight)


@functools.cache
def _watch_fused_optimizers() -> None:
    """`torch.optim`'s `fused=True` changes a Parameter and leaves its version alone (2.14)."""

    def note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and _caches:  # in this order, or Dynamo guards on weak keys
            stepped = [p for group in optimizer.param_groups if group.get("fused") for p in group["params"]]
            torch.autograd.graph.increment_version([p for p in stepped if p.grad is not None and find(p)])

    register_optimizer_step_post_hook(note_step)


def count_hooks() -> int:
    """The global post-step hooks that caches have registered. They do nothing for a `tbe.optim` optimizer."""
    return _watch_fused_optimizers.cache_info().currsize
