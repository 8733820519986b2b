"""Huge pages for tables and their state, and host memory that a GPU can reach."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._compat import is_plain
from .errors import SetupError

_HUGE_PAGE = 2 << 20
_FEW_PAGES = 64 << 10
_MADV_COLLAPSE = 25
_PROT_NONE = 0
# Without it Linux refuses a mapping that is larger than its memory. Python has the name from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_PORTABLE_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped
# A container's limit, its use, and that use by kind with the prefix of the kinds' names: under cgroup v2, and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_"),
)
_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
_libc = functools.cache(lambda: ctypes.CDLL(None))


class _Pinned(NamedTuple):
    device: torch.device
    extent: tuple[int, int]  # the address and the bytes
    release: weakref.finalize | None  # None if someone else pinned it


_pinned: weakref.WeakKeyDictionary[torch.UntypedStorage, _Pinned] = weakref.WeakKeyDictionary()


class _Pages:
    """Memory on huge pages, which is handed out in order, and unmapped when no tensor is left in it."""

    def __init__(self, size: int, flags: int = 0) -> None:
        # A huge page must be aligned and lie wholly within the mapping, hence the margins. Untouched, they are free.
        self.memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | flags)
        if size >= _HUGE_PAGE:
            with contextlib.suppress(OSError, AttributeError):  # a system that has none
                self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.next = -torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        self.end = self.next + size

    def take(self, like: Tensor) -> Tensor:
        offset = self.next
        self.next += like.nbytes + -like.nbytes % mmap.PAGESIZE  # CUDA pins whole pages, and each only once
        return (
            torch.frombuffer(self.memory, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape).detach()
        )


_shared = threading.local()  # the pages that tables smaller than one are filling


def empty_table(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """`torch.empty`, on huge pages where Linux offers them: with small pages nearly every row read misses the TLB."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if (
        type(tensor) is not Tensor
        or not tensor.is_cpu
        or tensor.nbytes < _FEW_PAGES
        or not hasattr(mmap, "MADV_HUGEPAGE")
    ):
        return tensor
    if tensor.nbytes >= _HUGE_PAGE:
        return _Pages(tensor.nbytes).take(tensor)
    pages = getattr(_shared, "pages", None)
    if pages is None or pages.next + tensor.nbytes > pages.end:
        pages = _shared.pages = _Pages(4 * _HUGE_PAGE)
    return pages.take(tensor)


@torch.inference_mode(False)
def reserved_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """On a CPU only the pages that are written count, so a tensor that fills from its start costs what it holds."""
    like, size = torch.empty(0, dtype=dtype, device=device), math.prod(shape) * dtype.itemsize
    if type(like) is not Tensor or not like.is_cpu or size < _FEW_PAGES or sys.platform == "win32":
        return like.new_zeros(tuple(shape))
    return _Pages(size, _NO_RESERVE).take(like.new_empty(tuple(shape), device="meta"))


def home(placement: str, device: torch.device) -> torch.device:
    """Where a table is, if its lookups run on `device`."""
    return device if placement == "device" or device.type == "meta" else torch.device("cpu")


def pin(tensor: Tensor, device: torch.device) -> None:
    """Lets kernels on `device` use a CPU tensor's address. `pin_memory()` would copy it, into a power of two bytes."""
    if device.type != "cuda" or not tensor.is_cpu:
        return
    storage = tensor.untyped_storage()
    extent = storage.data_ptr(), storage.nbytes()
    if known := _pinned.get(storage):
        if known.extent == extent:
            return
        del _pinned[storage]  # its memory has moved, as by `share_memory_()`
        if known.release:
            known.release()
    release = None
    if not tensor.is_pinned():
        if error := int(torch.cuda.cudart().cudaHostRegister(*extent, _PORTABLE_MAPPED)):
            # CUDA keeps the error for whichever launch comes next, and torch has no other way to take it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            raise SetupError(
                f"CUDA could not pin the {storage.nbytes():,} bytes of a host table or its state (error {error}). "
                'Free some memory, copy a memory-mapped table, or use placement="device".'
            )
        release = weakref.finalize(storage, _unpin, storage.data_ptr(), device)
        release.atexit = False
    if _address_on(device, extent[0]) != extent[0]:
        if release:
            release()
        # Records, caches and the log of errors all name a table by the host's address.
        raise SetupError(
            f"{device} sees pinned memory at another address than the host does, as many ROCm systems do, so it cannot "
            'reach tables with placement="host" or "cached". Use placement="device".'
        )
    _pinned[storage] = _Pinned(device, extent, release)
    _watch_forks()


def _address_on(device: torch.device, address: int) -> int | None:
    """Where kernels find pinned memory. None if the runtime cannot say."""
    found = ctypes.c_void_p()
    with torch.cuda.device(device):
        error = _device_pointer_function()(ctypes.byref(found), ctypes.c_void_p(address), 0)
    return None if error else found.value


@functools.cache
def _device_pointer_function() -> Any:
    """`torch.cuda.cudart()` lacks it. A library's handle also finds the symbols of the runtime that it is linked to."""
    runtime = "hip" if torch.version.hip else "cuda"
    return getattr(ctypes.CDLL(f"libc10_{runtime}.so"), f"{runtime}HostGetDevicePointer")


@functools.cache
def _watch_forks() -> None:
    """Linux copies pinned pages at once in a fork, so each worker of a data loader would get its own tables.

    They are withheld only while a fork lasts: memory that has gone back to malloc must reach later children.
    """
    withheld: list[tuple[int, int]] = []

    def withhold() -> None:
        withheld[:] = [
            _huge_pages_within(*known.extent)
            for storage, known in list(_pinned.items())
            if known.release and known.extent[0] == storage.data_ptr() and not storage.is_shared()
        ]
        for extent in withheld:
            _advise(*extent, mmap.MADV_DONTFORK)

    def restore() -> None:
        for extent in withheld:
            _advise(*extent, mmap.MADV_DOFORK)

    def forget() -> None:
        # With nothing else mapped in its place, reading a table faults, and freeing it unmaps nothing of another's.
        for start, length in withheld:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            _libc().mmap(ctypes.c_void_p(start), ctypes.c_size_t(length), _PROT_NONE, flags, -1, ctypes.c_long(0))
        for known in _pinned.values():
            if known.release:
                known.release.detach()  # a forked child cannot call CUDA
        _pinned.clear()

    os.register_at_fork(before=withhold, after_in_parent=restore, after_in_child=forget)


def wait_for_gpu(tensor: Tensor) -> None:
    """Makes it safe for the host to read or write a tensor that kernels may be using."""
    if _pinned and (known := _pinned.get(tensor.untyped_storage())):
        torch.cuda.synchronize(known.device)


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def gather_pages(table: Tensor) -> None:
    """Has Linux (6.1 on) move a table that torch allocated onto huge pages. Its address stays the same."""
    if not is_plain(table):
        return
    storage = table.untyped_storage()
    if not (table.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and storage.resizable()) or storage.is_shared():
        return
    # Pages that a forked data loader shares are copied, not moved, so there has to be room for them.
    if not _HUGE_PAGE // 2 <= table.nbytes < _available_bytes() // 4:
        return
    _advise(*_huge_pages_within(table.data_ptr(), table.nbytes), _MADV_COLLAPSE)
    # Its ends are most of a small table, and usually share their huge pages with the next one, which notices nothing.
    for end in (table.data_ptr(), table.data_ptr() + table.nbytes - 1):
        _advise(end - end % _HUGE_PAGE, _HUGE_PAGE, _MADV_COLLAPSE)


def _available_bytes() -> int:
    """What Linux could give this process, by dropping cached files too, within its container's limit."""
    available = 0
    with contextlib.suppress(OSError):
        available = _total(_MEMINFO, "MemAvailable:") << 10
    for limit, used, parts, prefix in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # no limit is "max"
            free = int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text())
            available = min(available, free + _total(_CGROUP / parts, f"{prefix}(?:in)?active_file"))
    return available


def _total(path: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)))


def is_worth_huge_pages(size: int, device: torch.device) -> bool:
    return size >= 2 * _HUGE_PAGE and device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE")


def ask_for_huge_pages(tensor: Tensor) -> None:
    """For a dense gradient that is yet to be written. Faulting small pages in takes longer than computing it."""
    _advise(*_huge_pages_within(tensor.data_ptr(), tensor.nbytes), mmap.MADV_HUGEPAGE)


def empty_like(like: Tensor) -> Tensor:
    """Contiguous, and on huge pages. Unlike `empty_table` it is in torch's own memory, which the program may resize."""
    tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    if is_worth_huge_pages(tensor.nbytes, tensor.device):
        ask_for_huge_pages(tensor)
    return tensor


def _huge_pages_within(address: int, size: int) -> tuple[int, int]:
    """Their address and bytes. What lies beside them may be shared with other allocations."""
    skipped = -address % _HUGE_PAGE
    return address + skipped, max(size - skipped, 0) // _HUGE_PAGE * _HUGE_PAGE


def _advise(start: int, length: int, advice: int) -> None:
    """It is only advice, so a refusal changes nothing."""
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
