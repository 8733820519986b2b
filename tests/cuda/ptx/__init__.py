"""Runs PTX on the CPU: `parser` reads it, `assembler` reduces it to scalar steps, and `machine.cpp` takes them."""

from .program import KernelError, Program

__all__ = ["KernelError", "Program"]
