"""Points a message at the program's own line, and not at one of ours or of torch's."""

import inspect
import os
import traceback
import warnings
from pathlib import Path

import torch

_LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (inspect.getfile(torch), __file__))


def _in_program() -> tuple[int, traceback.FrameSummary]:
    """How far up the stack that is from our caller."""
    stack = traceback.extract_stack()[-2::-1]
    return next(((i, own) for i, own in enumerate(stack) if not own.filename.startswith(_LIBRARIES)), (0, stack[0]))


def program_line() -> str:
    _, found = _in_program()
    return f"{found.filename}:{found.lineno}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """As `skip_file_prefixes` does from Python 3.12 on."""
    warnings.warn(message, category, stacklevel=_in_program()[0] + 1)
