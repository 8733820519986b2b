import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tbe_inductor.review.offline import Usage

pytest.importorskip("triton")

ROW_READERS = {"lookup_kernel", "weight_grad_kernel", "sum_chunks_kernel", "update_kernel"}


@pytest.fixture(scope="module", params=["sm_80", "sm_90", "sm_100", "gfx942"])
def cases(request):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.templates.offline", request.param]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {case: list(map(Usage._make, usages)) for case, usages in json.loads(result.stdout).items()}


def test_every_kernel_compiles_and_has_no_float_atomic(cases):
    usages = [usage for usages in cases.values() for usage in usages]
    others = {f"{name}_kernel" for name in ("collect", "begin_step", "list_uses", "admit")}
    assert {usage.kernel for usage in usages} == ROW_READERS | others
    assert all(usage.registers and not usage.float_atomics for usage in usages)


def test_the_main_variants_do_not_spill(cases):
    main = {case: usages for case, usages in cases.items() if case != "everything"}
    assert not [(case, usage) for case, usages in main.items() for usage in usages if usage.spilled_bytes]


def test_rows_are_loaded_16_bytes_at_a_time_where_their_width_allows(cases):
    """Integer rows do not allow it: they follow a header of 4 bytes."""
    widths = {case: {u.load_bytes for u in usages if u.kernel in ROW_READERS} for case, usages in cases.items()}
    expected = {"odd": {4}} | {case: {16} for case in ("plain", "narrow", "clipped", "cached", "fp8")}
    assert {case: widths[case] for case in expected} == expected
