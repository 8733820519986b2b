import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["cuda 80", "cuda 90", "cuda 100", "hip gfx942"])
def test_the_triton_kernels_compile(target):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.templates.offline", *target.split()]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    names = {kernel["kernel"].removesuffix("_kernel") for kernel in kernels if kernel["bytes"]}
    assert names == {"lookup", "weight_grad", "collect", "begin_step", "sum_chunks", "update"}
    if target.startswith("cuda"):
        assert not any(kernel["float_atomics"] for kernel in kernels)
        plain = {kernel["kernel"]: kernel for kernel in kernels if kernel["case"] == "plain"}
        assert not any(kernel["spilled"] for kernel in plain.values())
        assert all(plain[f"{name}_kernel"]["wide_loads"] for name in ("lookup", "sum_chunks", "update"))
