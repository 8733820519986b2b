"""Checks the C++ that Inductor writes for CUDA, against the headers that come with torch and Triton."""

import ast
import importlib.util
import subprocess
import sysconfig
import tempfile
from pathlib import Path

# cuda_fp16.h includes <nv/target>, which these wheels lack, to choose between device code and host code.
NV_TARGET = """
#define NV_UNWRAP(...) __VA_ARGS__
#define NV_IF_ELSE_TARGET(device, on_device, ...) { NV_UNWRAP(__VA_ARGS__) }
"""


def unwrap(code):
    """The C++ in a wrapper. Except for a package, Inductor puts it in the strings of a Python module."""
    if "CppWrapperCodeCache" not in code:
        return code
    strings = {
        node.targets[0].id: node.value.value
        for node in ast.parse(code).body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    return strings["cpp_wrapper_src"]


def check_syntax(source):
    """Raises AssertionError, with the compiler's message, if g++ rejects the source."""
    torch, triton = (Path(importlib.util.find_spec(name).origin).parent for name in ("torch", "triton"))
    with tempfile.TemporaryDirectory() as stubs:
        Path(stubs, "nv").mkdir()
        Path(stubs, "nv", "target").write_text(NV_TARGET)
        folders = [
            torch / "include",
            torch / "include/torch/csrc/api/include",
            triton / "backends/nvidia/include",
            sysconfig.get_path("include"),
            stubs,
        ]
        command = ["g++", "-std=c++20", "-fsyntax-only", "-fopenmp", "-w", "-DUSE_CUDA", "-xc++", "-"]
        command += [f"-I{folder}" for folder in folders]
        result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if result.returncode:
        raise AssertionError(f"g++ rejects the source:\n{result.stderr[:4000]}")
