"""Huge pages for tables, their state, and large outputs."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ALWAYS_FRESH = 32 << 20  # glibc maps an allocation of this size anew each time


def empty_table(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """`torch.empty`, on huge pages where Linux offers them: with small pages nearly every row read misses the TLB."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if (
        type(tensor) is not Tensor
        or not tensor.is_cpu
        or tensor.nbytes < _HUGE_PAGE
        or not hasattr(mmap, "MADV_HUGEPAGE")
    ):
        return tensor
    # A huge page must be aligned and lie wholly within the mapping, hence the margins. Untouched, they take no memory.
    memory = mmap.mmap(-1, tensor.nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(memory, dtype=dtype, count=tensor.numel(), offset=offset).view(shape).detach()


def prepare_output(tensor: Tensor) -> None:
    """Asks for huge pages under a large output, as faulting small ones in takes longer than the lookup."""
    if tensor.nbytes >= _ALWAYS_FRESH and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, length = tensor.data_ptr() + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
