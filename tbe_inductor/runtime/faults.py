"""Turns the faults that kernels record into errors and warnings.

On a CPU the record is read right after the launch. Reading it on a GPU would synchronise, so there it is mirrored
to pinned memory in the background, and whichever later call finds it there raises.
"""

import warnings
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..errors import IdError, IdWarning, OffsetsError, UsageError
from ..spec import Spec
from ..templates import Faults


def new_record(device: torch.device) -> Tensor:
    return torch.zeros(len(Faults._fields), dtype=torch.int64, device=device)


def is_asynchronous(device: torch.device) -> bool:
    return device.type != "cpu"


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
    if is_asynchronous(record.device) or not any(fields := record.tolist()):
        return
    if len(specs) > 1:
        raise UsageError("The ids or offsets of a lookup were overwritten before its backward. No table was changed.")
    _raise_errors(Faults(*fields), specs[0])


class Log:
    """The faults of one module's lookups."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.warned = False
        self.pending: tuple[Tensor, Tensor] | None = None  # the record on the device, and its mirror
        if is_asynchronous(device):
            with torch.inference_mode(False):
                mirror = new_record(torch.device("cpu"))
                self.pending = new_record(device), mirror.pin_memory() if device.type == "cuda" else mirror

    def before_launch(self) -> Tensor:
        """Raises any fault that has arrived, and returns the record for this launch to write."""
        if self.pending is None:
            return new_record(self.device)
        seen = Faults(*self.pending[1].tolist())
        if seen.bad_offsets or (seen.bad_ids and not self.warned):
            self.synchronise()
        return self.pending[0]

    def after_launch(self, record: Tensor) -> None:
        if self.pending is None:
            self._report(record.tolist())
        else:
            self.pending[1].copy_(record, non_blocking=True)

    def synchronise(self) -> None:
        if self.pending is None:
            return
        record, mirror = self.pending
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        fields = record.tolist()
        record.zero_()
        mirror.zero_()
        self._report(fields)

    def _report(self, fields: list[int]) -> None:
        if not any(fields):
            return
        faults = Faults(*fields)
        _raise_errors(faults, self.spec)
        if not self.warned:
            self.warned = True
            message = f"{_describe_id(faults, self.spec)}. Such ids read as zero rows; this module will not warn again."
            warnings.warn(message, IdWarning, stacklevel=2)


# A compiled graph sees tensors and not modules, so a module is known by the storage of its first table.
_logs: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Spec, Log]] = weakref.WeakKeyDictionary()


def log_of(spec: Spec, first_table: Tensor) -> Log:
    logs = _logs.setdefault(first_table.untyped_storage(), {})
    return logs.get(spec) or logs.setdefault(spec, Log(spec, first_table.device))


def synchronise(tables: Iterable[Tensor]) -> None:
    """Waits for the lookups on these tables, and raises any fault that they recorded."""
    for table in tables:
        if type(table) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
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
        f"offsets[{faults.offset_position}] is {faults.offset_value}, in the bags of {spec.label(faults.offset_feature)}, "
        f"but offsets {problem}. They are the running sum of the bags' lengths; pack() builds them."
    )
