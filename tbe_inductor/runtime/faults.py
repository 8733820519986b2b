"""Turns the faults that kernels record into errors and warnings.

On a CPU the record is read right after the launch. Reading it on a GPU would synchronise, so there it is mirrored
to pinned memory in the background, and whichever later call finds it there raises.
"""

import array
import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import IdError, IdWarning, OffsetsError, UsageError
from ..memory import wait_for_gpu
from ..spec import Spec
from ..templates import Faults


class _Thread(threading.local):
    """A thread's record for CPU launches, which Python can read without a call into torch."""

    def __init__(self) -> None:
        self.fields = array.array("q", _NONE)
        self.record = torch.frombuffer(self.fields, dtype=torch.int64)


_NONE = array.array("q", [0] * len(Faults._fields))
_thread = _Thread()


def is_asynchronous(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def record_for(tensor: Tensor) -> Tensor:
    """A clear record on `tensor`'s device. On a CPU, `take` reads it after the launch."""
    if is_asynchronous(tensor):
        return tensor.new_zeros(len(_NONE), dtype=torch.int64)
    _thread.fields[:] = _NONE  # an interrupt may have come between a launch and its `take`
    return _thread.record


def take() -> Faults | None:
    """What this thread's last CPU launch found."""
    fields = _thread.fields
    if fields == _NONE:
        return None
    found, fields[:] = Faults(*fields), _NONE
    return found


def _raise_errors(faults: Faults, spec: Spec) -> None:
    if faults.bad_offsets:
        raise OffsetsError(_describe_offsets(faults, spec))
    if faults.bad_ids and spec.bounds_check == "error":
        raise IdError(
            f"{_describe_id(faults, spec)}. Fix the ids or enlarge the table; "
            'bounds_check="warn" or "ignore" reads such ids as zero rows.'
        )


def raise_after_backward(record: Tensor, specs: Sequence[Spec]) -> None:
    """Raises a backward kernel's fault. On a GPU the forward has recorded the same one, for a later call to raise."""
    if is_asynchronous(record) or not (found := take()):
        return
    if len(specs) > 1:
        raise UsageError("The ids or offsets of a lookup were overwritten before its backward. No table was changed.")
    _raise_errors(found, specs[0])


class Log:
    """The faults of one module's lookups."""

    raised: ClassVar[int] = 0  # errors that any log has raised late

    def __init__(self, spec: Spec, ids: Tensor) -> None:
        self.spec, self.warned, self.asynchronous = spec, False, is_asynchronous(ids)
        if self.asynchronous:
            with torch.inference_mode(False):
                self.record = record_for(ids)
                self.mirror = torch.zeros(len(_NONE), dtype=torch.int64, device="cpu", pin_memory=ids.is_cuda)

    def before_launch(self) -> Tensor:
        """Raises any fault that has arrived, and returns the record for this launch to write."""
        seen = Faults(*self.mirror.tolist())
        if seen.bad_offsets or (seen.bad_ids and not self.warned):
            self.synchronise()
        return self.record

    def after_launch(self) -> None:
        self.mirror.copy_(self.record, non_blocking=True)

    def synchronise(self) -> None:
        if not self.asynchronous:
            return
        if self.record.is_cuda:
            torch.cuda.synchronize(self.record.device)
        found = Faults(*self.record.tolist())
        self.record.zero_()
        self.mirror.zero_()
        if any(found):
            Log.raised += bool(found.bad_offsets or self.spec.bounds_check == "error")
            self.report(found)

    def report(self, faults: Faults) -> None:
        _raise_errors(faults, self.spec)
        if not self.warned:
            self.warned = True
            message = f"{_describe_id(faults, self.spec)}. Such ids read as zero rows; this module will not warn again."
            warnings.warn(message, IdWarning, stacklevel=2)


# A compiled graph sees tensors and not modules, so a module is known by the storage of its first table.
_logs: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, Log]] = weakref.WeakKeyDictionary()


def log_of(spec: Spec, first_table: Tensor, ids: Tensor) -> Log:
    logs = _logs.setdefault(first_table.untyped_storage(), {})
    key = spec, ids.device  # a table in host memory can be looked up on any device
    return logs.get(key) or logs.setdefault(key, Log(spec, ids))


def synchronise(tables: Iterable[Tensor]) -> None:
    """Waits for the lookups on these tables, and raises any fault that they recorded."""
    for table in tables:
        if type(table) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
            wait_for_gpu(table)
            for log in _logs.get(table.untyped_storage(), {}).values():
                log.synchronise()


def _describe_id(faults: Faults, spec: Spec) -> str:
    rows = spec.tables[spec.features[faults.id_feature].table].rows
    return (
        f"indices[{faults.id_position}] is {faults.id_value}, but {spec.label(faults.id_feature)} has {rows} rows, "
        f"so its ids go from 0 to {rows - 1} ({faults.bad_ids} out of range in all)"
    )


def _describe_offsets(faults: Faults, spec: Spec) -> str:
    if faults.offset_position == 0 and faults.offset_value != 0:
        problem = "must start at 0"
    elif faults.offset_value < faults.offset_before:
        problem = f"must not decrease, and the one before is {faults.offset_before}"
    else:
        problem = f"must end at the number of ids, which is {faults.total_ids}"
    return (
        f"offsets[{faults.offset_position}] is {faults.offset_value}, in the bags of "
        f"{spec.label(faults.offset_feature)}, but offsets {problem}. They are the running sum of the bags' lengths; "
        "pack() builds them. -1 marks a feature whose own lengths or offsets do not span its ids."
    )
