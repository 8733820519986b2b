"""Float rows to the bytes of a quantised row. The bytes are those that FBGEMM's inference module holds."""

import torch
from torch import Tensor

from ..errors import QuantizationError
from ..ops.decoding import FLOATS, reinterpret, shifts
from ..spec import FORMATS, TableSpec

_LARGEST_FP8 = 240  # that FBGEMM writes; it reads up to 480


def check_range(table: TableSpec, values: Tensor, ids: Tensor) -> None:
    """Refuses a value that is not finite, or that a float16 element, scale or bias could not hold."""
    limit = torch.finfo(FLOATS.get(table.format, torch.float16)).max
    if not (fits := values.abs() <= limit).all():
        row, column = (~fits).nonzero()[0].tolist()
        raise QuantizationError(
            f"Row {int(ids[row])} of table {table.name!r} has {float(values[row, column])} in column {column}, but "
            f"{table.format} takes finite values up to ±{limit:g}. Repair the row, or leave it out: by keep=, or "
            "in a table with keys by remove()."
        )


def encode(table: TableSpec, values: Tensor) -> Tensor:
    """float32 `[n, dim]` to uint8 `[n, row_bytes]`."""
    if table.format in FLOATS:
        return reinterpret(values.to(FLOATS[table.format]), torch.uint8)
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
    packed = (codes << shifts(bits, codes.device)).sum(2, dtype=torch.uint8)
    return torch.cat([reinterpret(torch.cat([scale, bias], 1).half(), torch.uint8), packed], 1)


def prepacked_bytes(table: TableSpec) -> int:
    """The length of a row from `torch.ops.quantized.embedding_bag_*_prepack`. Its 8-bit scale and bias are float32."""
    return table.row_bytes + 4 * (table.format == "int8")


def from_prepacked(table: TableSpec, rows: Tensor) -> Tensor:
    codes, trailer = rows.tensor_split([table.row_bytes - 4], dim=1)
    if table.format == "int8":
        trailer = reinterpret(reinterpret(trailer, torch.float32).half(), torch.uint8)
    return torch.cat([trailer, codes], 1)
