"""Pins the kernels of a model in a test."""

import difflib
import os
from pathlib import Path
from typing import Any

from torch import nn

from .errors import UsageError
from .review.capture import kernels, listing

__all__ = ["assert_expected_kernels"]


def assert_expected_kernels(
    model: nn.Module, *args: Any, path: str | os.PathLike[str], target: str = "cuda", **kwargs: Any
) -> None:
    """Fails with a diff unless the file at `path` holds `tbe.kernels(model, *args, target=target, **kwargs)`.

    With `EXPECTTEST_ACCEPT=1` in the environment it writes the file instead, as an expecttest does.
    """
    __tracebackhide__ = True
    found = kernels(model, *args, target=target, **kwargs)
    if not found:
        raise UsageError("The model ran no tbe-inductor kernel, so there is nothing to pin. tbe.explain() says why.")
    _assert_expected(listing(found, target), Path(path))


def _assert_expected(actual: str, path: Path) -> None:
    __tracebackhide__ = True
    expected = path.read_text(encoding="utf-8") if path.exists() else None
    if actual == expected:
        return
    if os.environ.get("EXPECTTEST_ACCEPT", "") not in ("", "0"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(actual, encoding="utf-8", newline="\n")
        return
    if expected is None:
        raise AssertionError(f"There is no snapshot at {path}. Run the test with EXPECTTEST_ACCEPT=1 to write it.")
    diff = "".join(difflib.unified_diff(expected.splitlines(True), actual.splitlines(True), str(path), "generated"))
    raise AssertionError(f"The kernels have changed. To accept this, run the test with EXPECTTEST_ACCEPT=1.\n{diff}")
