"""Launches kernels at once, on tensors."""

import array
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import memory
from ..errors import ShapeError
from ..launch import Address, Launcher, Length
from ..templates import BoundsErrors, Source, Variant, triton_parameters
from . import bounds, loader

# Given no limit, ptxas spills a few registers to fit one more warp.
_NVIDIA_OPTIONS = {"maxnreg": 255}


class EagerLauncher(Launcher):
    def __init__(self, backend: str, device: torch.device) -> None:
        self.backend, self.device = backend, device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def full(self, shape: Sequence[int], value: int, dtype: torch.dtype) -> Tensor:
        buffer = self.empty(shape, dtype)
        if memory.is_worth_huge_pages(buffer.nbytes, self.device):
            memory.ask_for_huge_pages(buffer)
        return buffer.fill_(value)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def contiguous(self, buffer: Tensor) -> Tensor:
        return buffer.contiguous()

    def strided(self, buffer: Tensor) -> tuple[Tensor, Sequence[int]]:
        return buffer, buffer.stride()

    def alignment(self, buffers: Sequence[Tensor]) -> int:
        return alignment(buffers)

    def records(self, rows: Sequence[Sequence[Any]], lasting: bool = False) -> Tensor:
        fields = array.array("q", [field if type(field) is int else _resolve(field) for row in rows for field in row])
        # A copy that does not block is ordered on one stream only.
        return torch.frombuffer(fields, dtype=torch.int64).to(self.device, non_blocking=not lasting)

    def errors(self) -> Tensor:
        if self.backend == "cpp":
            return bounds.of_thread.record
        return self.full([len(BoundsErrors._fields)], 0, torch.int64)

    def run(
        self,
        source: Source,
        arguments: Mapping[str, Any],
        written: Sequence[Tensor],
        *,
        kernel: str = "",
        programs: int = 1,
        warps: int = 1,
        output: Sequence[int] | None = None,
    ) -> Tensor | None:
        if output is not None and isinstance(source, Variant):
            arguments = {**arguments, "output": self.empty(output, source.inputs.output_dtype)}
        if self.backend == "cpp":
            loader.load(source)(*map(arguments.__getitem__, source.parameters))
        else:
            name, options = f"{kernel or source.op}_kernel", {} if torch.version.hip or warps > 1 else _NVIDIA_OPTIONS
            values = {parameter: arguments[parameter] for parameter in triton_parameters(source, name)}
            with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                getattr(loader.load(source), name)[(programs,)](**values, num_warps=warps, **options)
        return arguments.get("output")


def launcher_for(device: torch.device) -> EagerLauncher:
    return _interned(loader.backend_for(device), device)


_interned = functools.cache(EagerLauncher)


def alignment(tensors: Sequence[Tensor]) -> int:
    addresses = list(map(Tensor.data_ptr, tensors))
    if 0 in addresses:
        raise ShapeError("A table or its state has no memory. Call to_empty() on a module from the meta device.")
    return math.gcd(16, *addresses)


def _resolve(field: Address | Length) -> int:
    return field.buffer.data_ptr() if isinstance(field, Address) else len(field.buffer)
