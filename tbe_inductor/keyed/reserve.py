"""Zeros that take no memory until they are written."""

import contextlib
import math
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

_FEW_PAGES, _HUGE_PAGE = 64 << 10, 2 << 20
# Without it Linux refuses a mapping that is larger than its memory. Python has the name from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


@torch.inference_mode(False)
def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """On a CPU only the pages that are written count, so a tensor that fills from its start costs what it holds."""
    like, count = torch.empty(0, dtype=dtype, device=device), math.prod(shape)
    if type(like) is not Tensor or not like.is_cpu or count * dtype.itemsize < _FEW_PAGES or sys.platform == "win32":
        return like.new_zeros(tuple(shape))
    memory = mmap.mmap(-1, count * dtype.itemsize + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if count * dtype.itemsize >= _HUGE_PAGE:
        with contextlib.suppress(OSError, AttributeError):  # a system that has no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    offset = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(tuple(shape)).detach()
