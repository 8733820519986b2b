"""`torch.vmap` of a lookup is a loop of lookups, so each has the kernels' numbers, errors and way for its gradient."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..errors import ShapeError
from . import library, stock


def _loop(op: Any, info: Any, dims: Any, *args: Any) -> tuple[Tensor, int]:
    if not info.batch_size:
        raise ShapeError("torch.vmap of a lookup needs at least one entry along the mapped dimension.")
    columns = [_entries(arg, dim, info.batch_size) for arg, dim in zip(args, dims, strict=True)]
    return torch.stack([op(*entry) for entry in zip(*columns, strict=True)]), 0


def _entries(arg: Any, dim: Any, count: int) -> list[Any]:
    if isinstance(dim, int):  # one `unbind`, since the gradient of each `select` would be as large as the whole
        return [entry.contiguous() for entry in arg.unbind(dim)]
    if dim and isinstance(dim, list):
        return list(map(list, zip(*(_entries(*pair, count) for pair in zip(arg, dim, strict=True)), strict=True)))
    return [arg] * count


def loop_over(*ops: Any) -> None:
    for op in ops:
        torch.library.register_vmap(op, functools.partial(_loop, op), lib=library.library)


loop_over(library.lookup, stock.stock_lookup)
