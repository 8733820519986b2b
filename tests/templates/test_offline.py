import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.torch_version import TorchVersion

from tbe_inductor.review.offline import Usage

from ..rig import slow

IS_OLD = TorchVersion(pytest.importorskip("triton").__version__) < "3.8"  # see docs/kernels.md#on-a-gpu

# Every case for one GPU of each make. NVIDIA's others differ in their last stage only.
TARGETS = ["sm_90", "gfx942", "sm_80 plain cached fp8", "sm_100 plain cached fp8"]


@pytest.fixture(scope="module", params=["sm_90 plain cached", *map(slow, TARGETS)])
def target(request):
    return request.param.split()


@pytest.fixture(scope="module")
def cases(target):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.templates.offline", *target]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {case: list(map(Usage._make, usages)) for case, usages in json.loads(result.stdout).items()}


def test_every_kernel_compiles_and_has_no_float_atomic(cases):
    usages = [usage for usages in cases.values() for usage in usages]
    names = {usage.kernel.removesuffix("_kernel") for usage in usages} - {"weight_grad", "locate_bags"}
    assert names - {"begin_sweep", "sweep"} == {
        "lookup",
        "collect",
        "begin_step",
        "sum_chunks",
        "update",
        "list_uses",
        "admit",
    }
    assert ("sweep" in names) == ("optimized" in cases)
    assert all(usage.registers and not usage.float_atomics for usage in usages)


def test_the_main_variants_do_not_spill(cases):
    main = {case: usages for case, usages in cases.items() if case != "everything"}
    assert not [(case, usage) for case, usages in main.items() for usage in usages if usage.spilled_bytes > 8 * IS_OLD]


def test_a_multiprocessor_has_32_kb_of_rows_in_flight(cases, target):
    """In `plain` a program takes one row of each bag at a time, so that its figure holds for one-hot bags too."""
    for case in cases.keys() & {"plain", "int8", "int4", "fp8"} if target[0] == "sm_90" else ():
        readers = [usage for usage in cases[case] if usage.kernel in ("lookup_kernel", "update_kernel")]
        assert min(usage.warps * usage.in_flight for usage in readers) >= 32 << 10, case
    assert max(usage.registers for usage in cases["plain"]) <= (224 if IS_OLD else 65536 // (12 * 32))


def test_rows_are_loaded_16_bytes_at_a_time_where_their_width_allows(cases, target):
    """Integer rows do not allow it: they follow a header of 4 bytes."""
    expected = {"plain": 16, "narrow": 16, "clipped": 16, "optimized": 16, "cached": 16, "fp8": 16, "odd": 4}
    amd = target == ["gfx942"]
    readers = {"lookup_kernel", "weight_grad_kernel", "update_kernel", "sweep_kernel"}
    readers |= set() if amd else {"sum_chunks_kernel"}  # it reads only gradients, which Triton 3.6 loads singly there
    for case in cases.keys() & expected:
        widths = {usage.load_bytes for usage in cases[case] if usage.kernel in readers}
        assert widths == {expected[case]}, case
