"""Lays out a PTX module for the machine: every operand becomes a slot, and every variable gets an address."""

import ctypes
import re

from . import instructions, machine
from .machine import Space
from .parser import Function, Label, Register, Variable

GARBAGE = 0x7FF8DEAD_7FC17FC1  # NaN as a float of 16, 32 or 64 bits, and no valid address


class Assembler:
    def __init__(self, functions):
        self.steps = []
        self.slots = [0] * len(machine.SPECIAL_REGISTERS)
        self.local_bytes = 0
        self.globals = []
        self._slot_of = {name: slot for slot, name in enumerate(machine.SPECIAL_REGISTERS)}
        self._addresses = {}
        for self.function in functions:
            self.place(self.function)
            for item in self.function.body:
                if isinstance(item, Label):
                    self.place(item)
                else:
                    self._assemble(item)

    def _assemble(self, instruction):
        self.instruction = instruction
        guard = instruction.guard or "1"
        self._guard = {"guard": self.slot(guard.lstrip("!")), "negated": guard.startswith("!")}
        try:
            instructions.lower(self, instruction)
        except (LookupError, ValueError) as error:
            text = f"{'.'.join([instruction.name, *instruction.modifiers])} {', '.join(instruction.operands)}"
            raise NotImplementedError(f"The simulator does not know this PTX instruction: {text}") from error

    def emit(self, operation, kind, *sources, into=None, **fields):
        """Adds a step, and returns the slot of its result. Operands are PTX text or slots."""
        result = self.slot_for(object()) if into is None else self.slot(into)
        fields.update(zip("abcd", map(self.slot, sources), strict=False))
        fields = {**self._guard, "line": self.instruction.line, **fields}
        self.steps.append(machine.Step(machine.operations()[operation], kind, result=result, **fields))
        return result

    def place(self, target):
        """Makes jumps to `target` land on the next step."""
        self.slots[self.slot_for(target)] = len(self.steps)

    def slot_for(self, key, value=GARBAGE):
        if key not in self._slot_of:
            self._slot_of[key] = len(self.slots)
            self.slots.append(value)
        return self._slot_of[key]

    def constant(self, value):
        return self.slot_for(value % 2**64, value % 2**64)

    def slot(self, operand):
        if isinstance(operand, int):
            return operand
        operand = operand.strip("{} \t\n")
        if operand in machine.SPECIAL_REGISTERS or operand == "_":
            return self.slot_for(operand)
        if operand[0] in "-0123456789":
            is_float = operand[:2].lower() in ("0f", "0d")
            return self.constant(int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0))
        if operand[0] == "!":
            return self.emit("not", instructions.PREDICATE, operand[1:])
        scope = self.instruction.scope
        match scope.get(operand) or scope[re.sub(r"\d+$", "", operand)]:
            case Register() as family:
                return self.slot_for((family, operand))
            case Variable() as variable:
                return self.constant(self.address(variable))
            case Label() | Function() as target:
                return self.slot_for(target)

    def address(self, variable):
        if variable not in self._addresses:
            self._addresses[variable] = self._allocate(variable)
        return self._addresses[variable]

    def _allocate(self, variable):
        space = instructions.SPACES[variable.space]
        if space == Space.SHARED:
            return 0  # Triton has one array there
        if space == Space.LOCAL:
            start = self.local_bytes
            self.local_bytes += -(-variable.size // 16) * 16
            return start
        self.globals.append(ctypes.create_string_buffer(variable.data, max(variable.size, 32)))
        return ctypes.addressof(self.globals[-1])
