"""The entries of a delta, and the checks that need no model.

| Key                    | Tensor                                                                    |
|------------------------|---------------------------------------------------------------------------|
| `format_version`       | 1                                                                         |
| `position`             | The stream's random number, the delta's number in it, and whether it is full |
| `checksum`             | A CRC-32 of all other entries, with their keys, dtypes and shapes         |
| `rows/<table>/size`    | The table's rows, or 0 if it has keys                                     |
| `rows/<table>/ids`     | The ids whose rows have changed                                           |
| `rows/<table>/values`  | Those rows                                                                |
| `rows/<table>/removed` | The ids that have lost their rows                                         |
| `whole/<name>`         | Any other parameter or buffer                                             |
"""

import ctypes
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError

FORMAT_VERSION = 1


class Position(NamedTuple):
    stream: int
    number: int
    is_full: int


class Rows(NamedTuple):
    size: Tensor
    ids: Tensor
    values: Tensor
    removed: Tensor


def sealed(position: Position, tables: Mapping[str, Rows], others: Mapping[str, Tensor]) -> dict[str, Tensor]:
    delta = {
        "format_version": torch.tensor(FORMAT_VERSION, device="cpu"),
        "position": torch.tensor(position, device="cpu"),
    }
    for name, rows in tables.items():
        delta.update({f"rows/{name}/{part}": tensor.cpu() for part, tensor in rows._asdict().items()})
    delta.update({f"whole/{name}": tensor for name, tensor in others.items()})
    return {**delta, "checksum": torch.tensor(checksum(delta), device="cpu")}


def opened(delta: Any) -> tuple[Position, dict[str, Rows], dict[str, Tensor]]:
    is_flat = isinstance(delta, Mapping) and all(isinstance(k, str) and _is_dense(v) for k, v in delta.items())
    if not is_flat or not {"format_version", "position", "checksum"} <= delta.keys():
        raise refusal("it is not the whole of a dict that DeltaStream.next() returned")
    if (version := delta["format_version"].tolist()) != FORMAT_VERSION:
        raise refusal(f"its format_version is {version}, and this tbe-inductor reads {FORMAT_VERSION}. Upgrade it")
    if delta["checksum"].tolist() != checksum({key: own for key, own in delta.items() if key != "checksum"}):
        raise refusal("its checksum is wrong, so it has been cut short or damaged. Fetch it again")
    names = dict.fromkeys(key[5:].rpartition("/")[0] for key in delta if key.startswith("rows/"))
    tables = {name: Rows(*(delta[f"rows/{name}/{part}"] for part in Rows._fields)) for name in names}
    others = {key[6:]: tensor for key, tensor in delta.items() if key.startswith("whole/")}
    return Position(*delta["position"].tolist()), tables, others


def checksum(entries: Mapping[str, Tensor]) -> int:
    total = 0
    for key in sorted(entries):
        tensor = entries[key].cpu().contiguous()
        total = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), total)
    return total


def refusal(reason: str) -> CheckpointError:
    return CheckpointError(f"The delta cannot be applied: {reason}. Nothing was changed.")


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
