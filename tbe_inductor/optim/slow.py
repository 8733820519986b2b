"""Tells the program, once, which tables have a gradient of their own size."""

import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch

from ..errors import SlowPathWarning

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


def warn(message: str, category: type[Warning] = SlowPathWarning) -> None:
    """From the program's own line, as `skip_file_prefixes` does from Python 3.12 on."""
    stack = traceback.extract_stack()[::-1]
    level = next((i for i, entry in enumerate(stack, 1) if not entry.filename.startswith(_LIBRARIES)), 1)
    warnings.warn(message, category, stacklevel=level)


def warn_of_dense(causes: Mapping[str, str], note: str = "") -> None:
    """`causes` is by the table's name."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        by_cause.setdefault(cause, []).append(repr(name))
    sentences = [
        f"Table {names[0]} gets a gradient of its own size, which is slow: {cause}."
        if len(names) == 1
        else f"Tables {', '.join(names)} get gradients of their own size, which is slow. For each, {cause}."
        for cause, names in by_cause.items()
    ]
    warn(" ".join([*sentences, note]).strip())
