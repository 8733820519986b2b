"""Launches a Triton kernel of the output code as Inductor's launcher would, but on the CPU."""

import torch
from torch._inductor.runtime.triton_heuristics import GridExpr

from .ptx import KernelError, Program


class Kernel:
    def __init__(self, binary):
        self.binary = binary
        self.program = Program(binary.ptx, binary.warps, binary.shared_bytes)
        self._grid = GridExpr.from_meta(binary.inductor_meta, binary.blocks)

    def launch(self, arguments, turn):
        """`turn` picks the order of programs and threads. It repeats after four."""
        given = dict(zip(self.binary.arguments, arguments, strict=True))
        values = [self._value(name, kind, given[name]) for name, kind in self.binary.parameters.items()]
        # Each program of a split scan waits for those before it.
        reverse_programs = turn % 4 in (1, 2) and self.binary.inductor_meta["grid_type"] != "SplitScanGrid"
        # Where a tile is smaller than its program, several threads load each element. Inductor's in-place kernels
        # count on their doing so before one of them stores it. A handwritten kernel must have a barrier for that.
        lockstep = not self.binary.is_handwritten
        self.program.launch(self._grid.eval_slow(given), values, reverse_programs, turn % 2 == 1, lockstep)

    def _value(self, name, kind, value):
        if kind.startswith("*"):
            return value.data_ptr() if isinstance(value, torch.Tensor) else value
        if kind.startswith("fp"):
            return float(value)
        if kind == "i32" and not -(2**31) <= value < 2**31:
            raise KernelError(f"{self.program.name}: {name}={value} does not fit its 32 bits")
        return int(value)
