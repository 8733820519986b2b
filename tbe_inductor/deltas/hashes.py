"""64 bits for each row of a tensor, by which a stream tells what has changed. They are never stored."""

import torch
from torch import Tensor

from ..memory import reserved_zeros
from ..runtime.launcher import launcher_for
from ..templates import KeyKernel

_CHUNK = 1 << 22  # words that torch's ops take at a time
_PIECE = 1024  # bytes of a tensor that is not a table
_MIX = 0xD6E8FEB86659FD93 - 2**64


def of_rows(rows: Tensor) -> Tensor:
    data = rows.detach().contiguous().view(torch.uint8)
    hashes = reserved_zeros([len(data)], torch.int64, data.device)  # on huge pages, which are quicker to fault in
    if not data.numel():
        return hashes
    if data.is_cpu and (launcher := launcher_for(data.device)).backend == "cpp":
        arguments = {"data": data, "hashes": hashes, "count": len(data), "row_bytes": data.shape[1]}
        launcher.run(KeyKernel("hash_rows", "cpp"), arguments, [hashes])
        return hashes
    words = data if data.shape[1] % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    keys, step = _mix(torch.arange(1, words.shape[1] + 1, device=data.device)), max(_CHUNK // words.shape[1], 1)
    for part, target in zip(words.split(step), hashes.split(step), strict=True):
        torch.sum(_mix(part + keys), 1, out=target)
    return hashes


def of_whole(tensor: Tensor) -> Tensor:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    whole = len(data) // _PIECE * _PIECE
    return torch.cat([of_rows(data[:whole].view(-1, _PIECE)), of_rows(data[None, whole:])])


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x = (x ^ (x >> 32 & 0xFFFFFFFF)) * _MIX
    return x ^ (x >> 32 & 0xFFFFFFFF)
