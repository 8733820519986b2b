"""Chooses a back end, and compiles kernel text with Inductor's code caches."""

import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from .._compat import codegen
from ..errors import SetupError
from ..templates import Source, cpp_types, render

_CPU = torch.device("cpu")
_NOT_THE_KIND = ("num_", "l1d_", "l2_")
backend_setting = _compat.environment_reader("TBE_BACKEND")


def unsupported_device(device: torch.device) -> str:
    """Why tensors on `device` cannot be looked up on this system. Empty if they can, or have no values to look up."""
    if device.type == "meta":
        return ""
    if sys.platform == "win32":
        return "there are no kernels for Windows"
    return "" if device.type in ("cpu", "cuda") else f"there are no kernels for {device.type} tensors"


def _require_kernels(device: torch.device) -> None:
    if reason := "meta tensors have no values" if device.type == "meta" else unsupported_device(device):
        raise SetupError(
            f"The tables cannot be looked up: {reason}. Use a CPU or a CUDA device, under Linux (or WSL) or macOS."
        )


def backend_for(device: torch.device) -> str:
    if device == _CPU and not backend_setting() and sys.platform != "win32":  # `device.type` and `os.environ` are slow
        return "cpp"
    _require_kernels(device)
    if device.type == "cuda":
        return "triton"
    backend = os.environ.get("TBE_BACKEND") or "cpp"
    if backend not in ("cpp", "triton"):
        raise SetupError(f"TBE_BACKEND must be 'cpp' or 'triton', not {backend!r}.")
    if backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("TBE_BACKEND=triton runs CPU tensors in Triton's interpreter. Set TRITON_INTERPRET=1 too.")
    return backend


def require_cpp_toolchain() -> None:
    _require_kernels(_CPU)
    try:
        _compat.find_cpp_compiler()
    except _compat.InvalidCxxCompiler:
        raise SetupError(
            "No C++ compiler was found, and the CPU kernels are compiled on first use. Install one "
            "(Debian or Ubuntu: `apt install g++`; macOS: `xcode-select --install`), or name it in CXX."
        ) from None


@functools.cache
def cpu_stamp() -> str:
    """A comment that ties C++ to this kind of CPU. Inductor compiles with `-march=native`, and keys on those words."""
    # Counts of cores and sizes of caches are left out, so that machines of one kind share their kernels.
    cpu = repr(sorted(item for item in torch.cpu.get_capabilities().items() if not item[0].startswith(_NOT_THE_KIND)))
    return f"// For CPU {hashlib.sha256(cpu.encode()).hexdigest()[:12]}\n"


@functools.cache
def load(source: Source) -> Any:
    """The C++ function, or the module of Triton kernels."""
    if source.backend == "triton":
        if not importlib.util.find_spec("triton"):
            raise SetupError("Triton was not found, and the GPU kernels need it. Install the one that torch asks for.")
        return _compat.load_python(render(source))
    require_cpp_toolchain()
    try:
        return codegen.load_cpp(cpp_types(source), render(source) + cpu_stamp())
    except _compat.CppCompileError as error:
        if Path(sysconfig.get_path("include"), "Python.h").exists():
            raise
        raise SetupError("Python.h was not found, and the CPU kernels need it. Install python3-dev.") from error
