"""The text of the kernels on keyed tables, less the lines that an earlier one has too."""

import pytest

import tbe_inductor as tbe
from tbe_inductor.templates import KeyKernel, render

from ..templates.test_snapshots import SNAPSHOTS


@pytest.mark.parametrize(("backend", "suffix"), [("cpp", "cpp"), ("triton", "py")])
def test_generated_source(backend, suffix):
    lines, seen = [], set()
    for op in ("map_ids", "upkeep", "relink", *["hash_rows"] * (backend == "cpp")):
        own = render(KeyKernel(op, backend)).splitlines()
        lines += [f"======== {op} ========", *(line for line in own if line not in seen), ""]
        seen.update(own)
    tbe.testing._assert_expected("\n".join(lines), SNAPSHOTS / f"keyed.{suffix}.expect")
