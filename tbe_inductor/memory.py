"""Huge pages for tables and their state, and host memory that a GPU can reach."""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import SetupError

_HUGE_PAGE = 2 << 20
_FEW_PAGES = 64 << 10
_MADV_COLLAPSE = 25
_PORTABLE_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped
_libc = functools.cache(lambda: ctypes.CDLL(None))


class _Pinned(NamedTuple):
    device: torch.device
    extent: tuple[int, int]  # the address and the bytes
    release: Callable[[], object]


_pinned: weakref.WeakKeyDictionary[torch.UntypedStorage, _Pinned] = weakref.WeakKeyDictionary()


class _Pages:
    """Memory on huge pages, which is handed out in order, and unmapped when no tensor is left in it."""

    def __init__(self, size: int) -> None:
        # A huge page must be aligned and lie wholly within the mapping, hence the margins. Untouched, they are free.
        self.memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel built without them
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
        known.release()  # its memory has moved, as by `share_memory_()`
    release: Callable[[], object] = bool
    if not tensor.is_pinned():
        if error := int(torch.cuda.cudart().cudaHostRegister(*extent, _PORTABLE_MAPPED)):
            # CUDA keeps the error for whichever launch comes next, and torch has no other way to take it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            raise SetupError(
                f"CUDA could not pin the {storage.nbytes():,} bytes of a host table or its state (error {error}). "
                'Free some memory, copy a memory-mapped table, or use placement="device".'
            )
        release = finalizer = weakref.finalize(storage, _unpin, storage.data_ptr(), device)
        finalizer.atexit = False
    _pinned[storage] = _Pinned(device, extent, release)


def wait_for_gpu(tensor: Tensor) -> None:
    """Makes it safe for the host to read or write a tensor that kernels may be using."""
    if _pinned and (known := _pinned.get(tensor.untyped_storage())):
        torch.cuda.synchronize(known.device)


def _unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def gather_pages(table: Tensor) -> None:
    """Has Linux (6.1 on) move a table that torch allocated onto huge pages. Its address stays the same."""
    if type(table) not in (Tensor, torch.nn.Parameter):
        return
    storage = table.untyped_storage()
    if not (table.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and storage.resizable()) or storage.is_shared():
        return
    # Pages that a forked data loader shares are copied, not moved, so there has to be room for them.
    if 2 * _HUGE_PAGE <= table.nbytes < os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 4:
        _advise(table, _MADV_COLLAPSE)


def is_worth_huge_pages(size: int, device: torch.device) -> bool:
    return size >= 2 * _HUGE_PAGE and device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE")


def ask_for_huge_pages(tensor: Tensor) -> None:
    """For a dense gradient that is yet to be written. Faulting small pages in takes longer than computing it."""
    _advise(tensor, mmap.MADV_HUGEPAGE)


def _advise(tensor: Tensor, advice: int) -> None:
    """It is only advice, so a refusal changes nothing."""
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    start, length = tensor.data_ptr() + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
    _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
