import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_the_triton_kernels_compile():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.serving.offline", "cuda", "90"]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = {(k["case"], k["kernel"].removesuffix("_kernel")): k for k in map(json.loads, result.stdout.splitlines())}
    assert {name for case, name in kernels if case == "everything"} == {"list_uses", "admit", "lookup"}
    assert not any(kernel["spilled"] for (case, _), kernel in kernels.items() if case != "everything")
    assert all(kernels["cached_training", name]["wide_loads"] for name in ("lookup", "update"))
