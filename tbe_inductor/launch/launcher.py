"""What a launch needs from whoever runs it: eager PyTorch, or a graph that Inductor is lowering."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from .._compat.graphs import FloorDiv
from ..templates import Source

Buffer = Any  # a tensor, or Inductor's node for one. Both have `shape` and `dtype`.
Size = Any  # an int, or a sympy expression


class Address(NamedTuple):
    """A field of a record that points to a buffer. Whatever reads the record uses the buffer."""

    buffer: Buffer


class Length(NamedTuple):
    """A field that holds a buffer's length, which an AOT package may find changed at any call."""

    buffer: Buffer


class Launcher(abc.ABC):
    backend: str
    device: torch.device

    @abc.abstractmethod
    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Buffer: ...

    @abc.abstractmethod
    def full(self, shape: Sequence[Size], value: int, dtype: torch.dtype) -> Buffer: ...

    @abc.abstractmethod
    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of an ATen op."""

    @abc.abstractmethod
    def contiguous(self, buffer: Buffer) -> Buffer: ...

    @abc.abstractmethod
    def strided(self, buffer: Buffer) -> tuple[Buffer, Sequence[Size]]:
        """`buffer` in memory, and its strides there."""

    def constant(self, size: Size) -> int:
        """A size that the kernels are specialised on."""
        return size

    def estimate(self, size: Size) -> int:
        """What a size is likely to be. Only speed may depend on it."""
        return size

    @abc.abstractmethod
    def alignment(self, buffers: Sequence[Buffer]) -> int:
        """A number of bytes, 16 at most, that divides every buffer's address."""

    @abc.abstractmethod
    def records(self, rows: Sequence[Sequence[Size | Address | Length]], lasting: bool = False) -> Buffer:
        """Rows of int64 on the device. `lasting` ones may be used again, on any stream."""

    @abc.abstractmethod
    def errors(self) -> Buffer:
        """A record for a launch's `BoundsErrors`. A C++ kernel clears it, and for Triton's it is clear."""

    @abc.abstractmethod
    def run(
        self,
        source: Source,
        arguments: Mapping[str, Any],
        written: Sequence[Buffer],
        *,
        kernel: str = "",
        programs: Size = 1,
        warps: int = 1,
        output: Sequence[Size] | None = None,
    ) -> Buffer:
        """Launches a kernel of `source`. Triton's constants are the arguments whose names are in capitals.

        Args:
            written: All that the kernel writes, through an argument or through a record.
            kernel: Which of a Triton text's kernels, if not the one that is named after the op.
            output: The shape of a new buffer, which is passed as "output" and returned.
        """

    def by_rows(self, grad: Buffer) -> tuple[Buffer, Size]:
        """A gradient with adjacent columns, and its row stride. A slice or an expanded one is not copied whole."""
        grad, strides = self.strided(grad)
        if len(strides) != 2:
            return self.contiguous(grad), 0
        if strides[1] == 1:
            return grad, strides[0]
        if strides[0] == 0:
            return self.contiguous(self.call(torch.ops.aten.slice.Tensor, grad, 0, 0, 1)), 0
        return self.contiguous(grad), grad.shape[1]


def floor_div(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else FloorDiv(size, sympy.Integer(divisor))


def known_divisor(most: int, size: Size) -> int:
    """The largest divisor of `most` that is known to divide `size`."""
    return math.gcd(most, int(size)) if isinstance(size, int | sympy.Integer) else 1
