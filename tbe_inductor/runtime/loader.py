"""Chooses a back end, and compiles kernel text with Inductor's code caches."""

import contextlib
import functools
import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from ..errors import SetupError
from ..templates import Source, cpp_types, render

_CPU = torch.device("cpu")
backend_setting = _compat.environment_reader("TBE_BACKEND")


def backend_for(device: torch.device) -> str:
    if device == _CPU and not backend_setting():  # `device.type` and `os.environ` are slow
        return "cpp"
    if device.type != "cpu":
        if device.type == "cuda":
            return "triton"
        raise SetupError(f"There are no kernels for {device.type} tensors. Move the module to a CPU or a CUDA device.")
    backend = os.environ.get("TBE_BACKEND") or "cpp"
    if backend not in ("cpp", "triton"):
        raise SetupError(f"TBE_BACKEND must be 'cpp' or 'triton', not {backend!r}.")
    if backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("TBE_BACKEND=triton runs CPU tensors in Triton's interpreter. Set TRITON_INTERPRET=1 too.")
    return backend


def require_cpp_toolchain() -> None:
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
    features = ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        features = next((line for line in info if line.startswith(("flags", "Features"))), "")
    if sys.platform == "darwin":  # where `platform.processor()` is "arm" for all of Apple's
        features = subprocess.run(
            ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True
        ).stdout
    cpu = platform.machine() + (features or platform.processor())  # the last starts a process, and this runs at import
    return f"// For CPU {hashlib.sha256(cpu.encode()).hexdigest()[:12]}\n"


@functools.cache
def load(source: Source) -> Any:
    """The C++ function, or the module of Triton kernels."""
    if source.backend == "triton":
        return _compat.load_python(render(source))
    require_cpp_toolchain()
    try:
        return _compat.load_cpp(cpp_types(source), render(source) + cpu_stamp())
    except _compat.CppCompileError as error:
        if Path(sysconfig.get_path("include"), "Python.h").exists():
            raise
        raise SetupError("Python.h was not found, and the CPU kernels need it. Install python3-dev.") from error
