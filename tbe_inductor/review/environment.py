"""What a bug report needs. It has to work where nothing else does."""

import importlib.metadata
import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from .. import _compat
from ..templates import digest

_PACKAGES = ("triton", "numpy", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu")
_VARIABLES = """
    TBE_BACKEND TRITON_INTERPRET CXX OMP_NUM_THREADS ATEN_CPU_CAPABILITY CUDA_VISIBLE_DEVICES TORCHINDUCTOR_CACHE_DIR
    TORCHINDUCTOR_CPP_WRAPPER TORCHINDUCTOR_FREEZING TORCH_COMPILE_DISABLE
""".split()


def report() -> str:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    facts = {
        "tbe-inductor": f"{sys.modules[__name__.partition('.')[0]].__version__}, sources {digest()[:12]}",
        "torch": f"{_version('torch')}, for CUDA {torch.version.cuda}, ROCm {torch.version.hip}",
        **{name: _version(name) for name in _PACKAGES},
        "Python": platform.python_version(),
        "Python.h": "found" if Path(sysconfig.get_path("include"), "Python.h").exists() else "not found",
        "system": platform.platform(),
        "CPU": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
        "huge pages": _huge_pages(),
        "C++ compiler": _compiler(),
        "GPUs": "; ".join(f"{gpu.name} ({gpu.major}.{gpu.minor})" for gpu in gpus) or "none",
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    width = max(map(len, facts))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in facts.items())


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _compiler() -> str:
    try:
        return subprocess.check_output([_compat.find_cpp_compiler(), "--version"], text=True).partition("\n")[0]
    except (_compat.InvalidCxxCompiler, OSError, subprocess.SubprocessError):
        return "not found"


def _huge_pages() -> str:
    try:
        return Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text().strip()
    except OSError:
        return "unknown"
