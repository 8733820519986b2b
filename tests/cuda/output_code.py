"""Reads Inductor's Python output code, and loads it so that it runs on the CPU."""

import ast
import contextlib
import re
from types import ModuleType, SimpleNamespace

import torch
from torch._inductor.async_compile import AsyncCompile

from .memory import poisoned


def partitions(code):
    """How many CUDA graphs the code is cut into."""
    return sum(function.name != "call" for function in _functions(code))


def calls(code):
    """The dotted names that the partitions and `call` call, in the order of the text."""
    nodes = [node for function in _functions(code) for node in ast.walk(function) if isinstance(node, ast.Call)]
    return [ast.unparse(node.func) for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset))]


def _functions(code):
    functions = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.FunctionDef))
    return [function for function in functions if re.fullmatch(r"call|partition_\d+", function.name)]


def load(code, path, names):
    """Runs the code as a module in which `names` keep their values, whatever it imports or assigns."""
    module = ModuleType("output_code")
    module.__file__ = path
    for statement in ast.parse(code).body:
        vars(module).update(names)
        exec(compile(ast.Module([statement], []), path, "exec"), vars(module))
    return module


def stand_ins(memory, syncs, load_kernel):
    """What takes the place of each name through which output code reaches a GPU."""

    class Compiler(AsyncCompile):
        def triton(self, name, source, device_str="cuda"):
            return load_kernel(name, source)

    def event(*args, **kwargs):
        return SimpleNamespace(record=_nothing, wait=_nothing, synchronize=lambda: syncs.append("Event.synchronize"))

    cuda = SimpleNamespace(
        _DeviceGuard=contextlib.nullcontext,
        set_device=_nothing,
        synchronize=lambda *device: syncs.append("torch.cuda.synchronize"),
        Event=event,
    )
    patched_torch = ModuleType("torch")
    vars(patched_torch).update(cuda=cuda, Event=event, __getattr__=lambda name: getattr(torch, name))
    return {
        "torch": patched_torch,
        "async_compile": Compiler(),
        "get_raw_stream": lambda device: 0,
        "empty_strided_cuda": lambda *layout: memory.add(poisoned(*layout)),
        "empty_strided_cpu": poisoned,
        "empty_strided_cpu_pinned": poisoned,
    }


def _nothing(*args):
    pass
