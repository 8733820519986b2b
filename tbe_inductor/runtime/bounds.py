"""Turns the bounds errors that kernels record into exceptions and warnings.

On a CPU the record is read right after the launch. Reading it on a GPU would synchronise, so there a kernel copies it
to a log in pinned memory, and whichever later call finds it there raises.
"""

import array
import ctypes
import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .._compat import is_plain
from ..errors import IdError, IdWarning, OffsetsError, UsageError
from ..memory import wait_for_gpu
from ..spec import Spec
from ..templates import BoundsErrors, LogHeader

_HEADER, _FIELDS = len(LogHeader._fields), len(BoundsErrors._fields)
NONE = array.array("q", [0] * _FIELDS)


class _Thread(threading.local):
    """A thread's record for eager C++ launches, which Python can read without a call into torch."""

    def __init__(self) -> None:
        self.fields = array.array("q", NONE)
        self.record = torch.frombuffer(self.fields, dtype=torch.int64)


of_thread = _Thread()
# A graph sees tensors and not modules, so a module is known by the storage of its first table.
_warned: weakref.WeakKeyDictionary[torch.UntypedStorage, set[Spec]] = weakref.WeakKeyDictionary()
_logs: dict[tuple[Spec, torch.device], "Log"] = {}


def is_asynchronous(device: torch.device) -> bool:
    return device.type != "cpu"


def report(spec: Spec, fields: Sequence[int], first_table: Tensor) -> None:
    """Raises what a lookup on a CPU has found, or warns of it once."""
    found = BoundsErrors(*fields)
    _raise(spec, found)
    if spec not in (warned := _warned.setdefault(first_table.untyped_storage(), set())):
        warned.add(spec)
        _warn(spec, found)


def report_backward(specs: Sequence[Spec], fields: Sequence[int]) -> None:
    """Raises what a backward kernel on a CPU has found. On a GPU the forward has logged the same."""
    if len(specs) > 1:
        raise UsageError("The ids or offsets of a lookup were overwritten before its backward. No table was changed.")
    _raise(specs[0], BoundsErrors(*fields))


def refuse_ids(spec: Spec, ids: Sequence[Tensor]) -> None:
    """Raises for the first id that is outside its table. Each feature has its own `ids`."""
    outside = [((own < 0) | (own >= table.rows)).flatten() for own, table in zip(ids, spec.tables, strict=True)]
    t = next(t for t, own in enumerate(outside) if own.any())
    position, count = int(outside[t].nonzero()[0]), int(torch.cat(outside).sum())
    found = {"bad_ids": count, "id_position": position, "id_value": int(ids[t].flatten()[position]), "id_feature": t}
    _raise(spec, BoundsErrors(*NONE)._replace(**found))


class Log:
    """Where a GPU leaves the errors of the lookups with one spec. Graphs hold its address, so it is never freed."""

    raised: ClassVar[int] = 0  # errors that any log has raised

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._memory = torch.zeros(_HEADER + _FIELDS, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.address = self._memory.data_ptr()
        self.fields = (ctypes.c_int64 * len(self._memory)).from_address(self.address)

    def take(self) -> None:
        """Raises what the log holds, which it does if its first field is set."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        found, self.fields[0] = BoundsErrors(*self.fields[_HEADER:]), 0
        Log.raised += bool(found.bad_offsets or self.spec.bounds_check == "error")
        _raise(self.spec, found)
        self.fields[1] = True
        _warn(self.spec, found)


def log_of(spec: Spec, device: torch.device) -> Log:
    return _logs.get((spec, device)) or _logs.setdefault((spec, device), Log(spec, device))


def warn_again(spec: Spec) -> None:
    """For a new module, which shares its logs with any that had the same spec."""
    for log in list(_logs.values()):
        if log.spec.text == spec.text:
            log.fields[1] = False


def synchronise(tables: Iterable[Tensor]) -> None:
    """Waits for the lookups on these tables, and raises any error that they logged."""
    if torch.compiler.is_compiling():
        return
    tables = list(filter(is_plain, tables))
    for table in tables:
        wait_for_gpu(table)
    for device in {table.device for table in tables if table.is_cuda} & {device for _, device in list(_logs)}:
        torch.cuda.synchronize(device)
    for log in list(_logs.values()):
        if log.fields[0] and log.fields[0] in map(Tensor.data_ptr, tables):
            log.take()


def _raise(spec: Spec, found: BoundsErrors) -> None:
    if found.bad_offsets:
        raise OffsetsError(_describe_offsets(spec, found))
    if spec.bounds_check == "error":
        option = "" if spec.stock else '; bounds_check="warn" or "ignore" reads such ids as zero rows'
        raise IdError(f"{_describe_id(spec, found)}. Fix the ids or enlarge the table{option}.")


def _warn(spec: Spec, found: BoundsErrors) -> None:
    message = f"{_describe_id(spec, found)}. Such ids read as zero rows; this module will not warn again."
    warnings.warn(message, IdWarning, stacklevel=3)


def _describe_id(spec: Spec, found: BoundsErrors) -> str:
    rows = spec.tables[spec.features[found.id_feature].table].rows
    place = f"{spec.ids_label(found.id_feature)}[{found.id_position - found.first_id * spec.stock}]"
    return (
        f"{place} is {found.id_value}, but {spec.label(found.id_feature)} has {rows} rows, "
        f"so its ids go from 0 to {rows - 1} ({found.bad_ids} out of range in all)"
    )


def _describe_offsets(spec: Spec, found: BoundsErrors) -> str:
    if spec.stock:
        return (
            f"The offsets of {spec.label(found.offset_feature)} must start at 0, must not decrease, and must not pass "
            "the number of its ids. With include_last_offset=True, the last must be that number."
        )
    if found.offset_position == 0 and found.offset_value != 0:
        problem = "must start at 0"
    elif found.offset_value < found.offset_before:
        problem = f"must not decrease, and the one before is {found.offset_before}"
    else:
        problem = f"must end at the number of ids, which is {found.total_ids}"
    return (
        f"offsets[{found.offset_position}] is {found.offset_value}, in the bags of "
        f"{spec.label(found.offset_feature)}, but offsets {problem}. They are the running sum of the bags' lengths; "
        "pack() builds them. -1 marks a feature whose own lengths or offsets do not span its ids."
    )
