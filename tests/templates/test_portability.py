"""The C++ for CPUs that the tests may not run on, compiled as far as assembly."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import tbe_inductor as tbe

# The machine, Inductor's options for it, and how an instruction on a whole register of floats is written.
TARGETS = {
    "avx512": ("x86_64", "-DCPU_CAPABILITY_AVX512 -march=skylake-avx512", r"\t{}\w*\t.*%zmm"),
    "neon": ("aarch64", "-DCPU_CAPABILITY_NEON", r"\t{}\w*\tv\d+\.4s"),
}
# The instructions that add a float row, that widen bytes, and that add a row of codes.
INSTRUCTIONS = {"avx512": ("vaddps", "vpmovzxbd", "vfmadd"), "neon": ("fadd", "uxtl", "fmla")}


@pytest.mark.parametrize(("target", "lanes"), [("avx512", 16), ("neon", 4)])
def test_rows_are_summed_at_the_full_width_of_the_cpu(target, lanes):
    machine, options, pattern = TARGETS[target]
    compiler = shutil.which(f"{machine}-linux-gnu-g++")
    if compiler is None or (target == "avx512" and platform.machine() != machine):  # torch's sleef.h is for one machine
        pytest.skip(f"needs g++ for {machine}")
    bags = tbe.quantize(tbe.EmbeddingBags([tbe.Table(9, 64), tbe.Table(9, 64)]), {"0": "fp32", "1": "int8"})
    source = tbe.kernels(bags, torch.arange(2), torch.arange(3), target="cpu")["lookup"]
    command = [compiler, *options.split(), "-std=c++20", "-O3", "-fno-tree-loop-vectorize", "-fopenmp", "-DNDEBUG"]
    command += ["-w", "-I", Path(torch.__file__).parent / "include", "-S", "-o", "-", "-x", "c++", "-"]
    assembly = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout

    floats, codes = (
        re.search(rf"^\w+visit_bagsILi64E{weight}[\w.]+:$.*?\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL)[0]
        for weight in ("f", "NS_5Codes")
    )
    for body, instruction in zip((floats, codes, codes), INSTRUCTIONS[target], strict=True):
        assert len(re.findall(pattern.format(instruction), body)) >= 64 // lanes, instruction
