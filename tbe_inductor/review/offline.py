"""Compiles the Triton kernels for a GPU that need not be there, and reads what they use from the result."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

from ..errors import ConfigError, SetupError
from ..runtime import loader


class Usage(NamedTuple):
    """What one compiled kernel asks of the GPU."""

    kernel: str
    dim: int | None  # the width of row that it was compiled for, if only one
    registers: int  # of each thread
    spilled_bytes: int
    load_bytes: int  # its widest load of rows; 16 is the most
    float_atomics: int
    warps: int = 0  # that fit on one of NVIDIA's multiprocessors
    in_flight: int = 0  # bytes of rows that one of them loads before it waits for any


def compile_for(architecture: str, step: Callable[[], object]) -> list[Usage]:
    """Runs `step` on CPU tensors, with each Triton kernel compiled for `architecture` in place of its launch.

    The launches are the real ones, so Triton specialises the kernels as it would on that GPU. Their outputs are
    garbage, and the patches are the whole process's: this is for a model that is made for the purpose.
    """
    nvidia, amd = re.fullmatch(r"sm_?(\d{2,3})", architecture), re.fullmatch(r"gfx(9|1\d)[0-9a-f]{2}", architecture)
    if not nvidia and not amd:
        raise ConfigError(f"A GPU architecture is named like sm_90 or gfx942, not {architecture!r}.")
    triton = _import_triton()
    if nvidia:
        target = triton.backends.compiler.GPUTarget("cuda", int(nvidia[1]), 32)
    else:
        target = triton.backends.compiler.GPUTarget("hip", architecture, 64 if architecture[3] == "9" else 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: architecture, get_current_stream=lambda _: 0
    )
    usages: dict[str, Usage] = {}
    run = triton.JITFunction.run

    def compile_only(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        kernel = run(function, *args, warmup=True, **kwargs)
        counts = (
            _read_cubin(kernel.asm, triton.knobs.nvidia, kwargs["num_warps"]) if nvidia else _read_amdgcn(kernel.asm)
        )
        name = re.sub(r"\d+_kernel", "_kernel", kernel.name)  # an update has these for each type of row
        dims = re.findall(r"\bD=(\d+)", function.src) if name != kernel.name else []
        usages[kernel.hash] = Usage(name, int(dims[0]) if dims else None, *counts)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        patches.enter_context(mock.patch.object(triton.JITFunction, "run", compile_only))
        patches.enter_context(mock.patch.object(loader, "backend_for", return_value="triton"))
        patches.enter_context(mock.patch.object(torch.version, "hip", None if nvidia else architecture))
        step()
    return list(usages.values())


def _import_triton() -> Any:
    try:
        import triton  # type: ignore[import-untyped]
    except ImportError:
        raise SetupError("Compiling for a GPU needs Triton, which is for Linux: pip install triton.") from None
    if triton.knobs.runtime.interpret:
        raise SetupError("Triton cannot compile for a GPU while it interprets. Unset TRITON_INTERPRET.")
    return triton


def _read_cubin(asm: dict[str, Any], tools: Any, warps: int) -> tuple[int, ...]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(asm["cubin"])
        file.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.check_output([tools.nvdisasm.path, file.name], text=True, stderr=subprocess.DEVNULL)
    # Rows have elements of 32 bits or fewer, and no cache operator. Addresses, ids and records are wider.
    loads = re.findall(r"ld\.global(?:\.v(\d))?\.[bfsu](8|16|32)\b", asm["ptx"])
    widest = max((int(lanes or 1) * int(bits) // 8 for lanes, bits in loads), default=0)
    atomics = re.findall(r"(?:atom|red)\.global\S*\.b?f(?:16|32|64)", asm["ptx"])
    registers = _number("REG:", usage)
    # A multiprocessor has four parts of 16,384 registers, given out 256 at a time, and holds 32 programs or 64 warps.
    fitting = min(4 * (16384 // (256 * -(-registers // 8))), 32 * warps, 64) // warps * warps
    return registers, _number("STACK:", usage), widest, len(atomics), fitting, bytes_in_flight(code, widest)


def bytes_in_flight(code: str, load_bytes: int) -> int:
    """The most that a warp has asked for by loads of this width, and not yet used.

    It reads straight down the SASS, and takes all lanes for active.
    """
    wanted = {16: "LDG.E.128", 8: "LDG.E.64", 4: "LDG.E", 2: "LDG.E.U16", 1: "LDG.E.U8"}.get(load_bytes)
    pending: list[set[int]] = []
    most = 0
    for opcode, operands in re.findall(r"/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([\w.]+)(.*);", code):
        registers = list(map(int, re.findall(r"\bR(\d+)", operands)))
        pending = [targets for targets in pending if targets.isdisjoint(registers)]
        if opcode == wanted:
            pending.append({*range(registers[0], registers[0] + max(load_bytes // 4, 1))})
            most = max(most, len(pending))
    return 32 * load_bytes * most


def _read_amdgcn(asm: dict[str, Any]) -> tuple[int, int, int, int]:
    # The assembly's loads have no type, so rows are told from records one step earlier, in LLVM's IR.
    types = re.findall(r"= load (.*?), ptr addrspace\(1\)", asm["llir"])
    types += re.findall(r"call (.*?) @llvm\.amdgcn\.raw\.ptr\.buffer\.load", asm["llir"])
    loads = re.findall(r"(?:<(\d+) x )?(float|i32|half|bfloat|i16|i8)\b", " ".join(types))
    sizes = {"float": 4, "i32": 4, "half": 2, "bfloat": 2, "i16": 2, "i8": 1}
    widest = max((min(int(lanes or 1) * sizes[element], 16) for lanes, element in loads), default=0)
    code = asm["amdgcn"]
    atomics = re.findall(r"(?:global|buffer|flat)_atomic_\w*f(?:16|32|64)", code)
    return _number(r"\.vgpr_count:", code), _number(r"\.private_segment_fixed_size:", code), widest, len(atomics)


def _number(label: str, text: str) -> int:
    return int(re.findall(rf"{label}\s*(\d+)", text)[0])
