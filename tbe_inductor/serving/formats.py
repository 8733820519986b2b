"""Float rows to the bytes of a quantised row, and back. The bytes are those that FBGEMM's inference module holds."""

import torch
from torch import Tensor

from ..errors import QuantizationError
from ..spec import FORMATS, TableSpec

_FLOATS = {"fp32": torch.float32, "fp16": torch.float16}
_LARGEST_FP8 = 240  # that FBGEMM writes; it reads up to 480


def check_range(table: TableSpec, values: Tensor, ids: Tensor) -> None:
    """Refuses a value that is not finite, or that a float16 element, scale or bias could not hold."""
    limit = torch.finfo(_FLOATS.get(table.format, torch.float16)).max
    if not (fits := values.abs() <= limit).all():
        row, column = (~fits).nonzero()[0].tolist()
        raise QuantizationError(
            f"Row {int(ids[row])} of table {table.name!r} has {float(values[row, column])} in column {column}, but "
            f"{table.format} takes finite values up to ±{limit:g}. Repair the row, or prune it with keep=."
        )


def encode(table: TableSpec, values: Tensor) -> Tensor:
    """float32 `[n, dim]` to uint8 `[n, row_bytes]`."""
    if table.format in _FLOATS:
        return _as(values.to(_FLOATS[table.format]), torch.uint8)
    if table.format == "fp8":
        return values.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)

    bits = FORMATS[table.format]
    top, (bias, high) = 2**bits - 1, values.aminmax(dim=1, keepdim=True)
    if bits == 8:  # the codes are chosen first, and scale and bias narrowed afterwards
        scale, steps = (high - bias) / top, torch.full_like(bias, top) / (high - bias + 1e-8)
    else:
        bias = bias.half().float()
        scale = ((high - bias) / top).half().float()
        scale = scale.masked_fill(scale == 0, 1)
        steps = 1 / scale
    codes = (values - bias).mul_(steps).round_().clamp_(0, top).to(torch.uint8)
    codes = torch.nn.functional.pad(codes, (0, -table.dim % (8 // bits))).unflatten(1, (-1, 8 // bits))
    packed = (codes << _shifts(bits, codes.device)).sum(2, dtype=torch.uint8)
    return torch.cat([_as(torch.cat([scale, bias], 1).half(), torch.uint8), packed], 1)


def decode(table: TableSpec, rows: Tensor) -> Tensor:
    if table.format in _FLOATS:
        return _as(rows, _FLOATS[table.format]).float()
    if table.format == "fp8":
        size = (rows & 0x7F).view(torch.float8_e4m3fn).float().nan_to_num(480)
        return torch.where(rows < 0x80, size, -size)
    bits = FORMATS[table.format]
    scale, bias = header(rows).split(1, dim=1)
    codes = (rows[:, 4:, None] >> _shifts(bits, rows.device)) & (2**bits - 1)
    return codes.flatten(1)[:, : table.dim] * scale + bias


def header(rows: Tensor) -> Tensor:
    """The `[n, 2]` scales and biases of integer rows."""
    return _as(rows[:, :4], torch.float16).float()


def prepacked_bytes(table: TableSpec) -> int:
    """The length of a row from `torch.ops.quantized.embedding_bag_*_prepack`. Its 8-bit scale and bias are float32."""
    return table.row_bytes + 4 * (table.format == "int8")


def from_prepacked(table: TableSpec, rows: Tensor) -> Tensor:
    codes, trailer = rows.tensor_split([table.row_bytes - 4], dim=1)
    if table.format == "int8":
        trailer = _as(_as(trailer, torch.float32).half(), torch.uint8)
    return torch.cat([trailer, codes], 1)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _as(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype, in a copy, since a view needs aligned rows."""
    return rows.new_empty(rows.shape).copy_(rows).view(dtype)
