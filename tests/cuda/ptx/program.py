"""A PTX kernel that can be launched on CPU memory."""

import ctypes
import struct

from . import machine
from .assembler import Assembler
from .parser import parse

GRID_LIMITS = (2**31 - 1, 65535, 65535)


class KernelError(RuntimeError):
    """A kernel did what would be an error on a GPU."""


class Program:
    def __init__(self, ptx, warps, shared_bytes):
        functions = parse(ptx)
        (entry,) = (function for function in functions if function.is_entry)
        code = Assembler(functions)
        self.name, self.ptx = entry.name, ptx
        self._parameters = [(code.address(parameter), parameter.size) for parameter in entry.parameters]
        self._globals = code.globals  # whose addresses are in the slots
        self._fields = {
            "steps": (machine.Step * len(code.steps))(*code.steps),
            "slots": (ctypes.c_uint64 * len(code.slots))(*code.slots),
            "entry": code.slots[code.slot_for(entry)],
            "slot_count": len(code.slots),
            "local_bytes": code.local_bytes,
            "shared_bytes": shared_bytes,
            "threads": 32 * warps,
        }

    def launch(self, grid, arguments, reverse_programs=False, reverse_threads=False, lockstep=False):
        """Runs a grid of three axes. Arguments are integers, addresses and floats, and any that are left out are 0."""
        if not all(0 <= size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            raise KernelError(f"{self.name}: CUDA cannot launch a grid of {grid}")
        local = bytearray(self._fields["local_bytes"])
        for (start, size), value in zip(self._parameters, arguments, strict=False):
            local[start : start + size] = _encode(value, size)
        launch = machine.Launch(
            **self._fields,
            local=bytes(local),
            grid=tuple(grid),
            reverse_programs=reverse_programs,
            reverse_threads=reverse_threads,
            lockstep=lockstep,
        )
        machine.library().run(ctypes.byref(launch))
        if launch.message:
            line = " ".join(self.ptx.split("\n")[launch.failed_line - 1].split())
            raise KernelError(f"{self.name}: {launch.message.decode()}, at PTX line {launch.failed_line}: {line}")


def _encode(value, size):
    if isinstance(value, float):
        return struct.pack({2: "e", 4: "f", 8: "d"}[size], value)
    return value.to_bytes(size, "little", signed=value < 0)
