"""Reads quantised rows and row maps with ATen ops."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..spec import FORMATS, TableSpec, home_slot

NO_ROW = 2**32 - 1
FLOATS = {"fp32": torch.float32, "fp16": torch.float16}

# By byte. No code is infinite or NaN, so this is not torch's float8_e4m3fn.
_FP8 = [s * math.ldexp(m + 8 * (e > 0), max(e, 1) - 10) for s in (1, -1) for e in range(16) for m in range(8)]


def decode(table: TableSpec, rows: Tensor) -> Tensor:
    """uint8 `[n, row_bytes]` to float32 `[n, dim]`."""
    if table.format in FLOATS:
        return _floats(rows, FLOATS[table.format])
    if table.format == "fp8":
        return _by_number(_FP8, rows.int())
    bits = FORMATS[table.format]
    scale, bias = header(rows).split(1, dim=1)
    codes = rows[:, 4:]
    if bits < 8:  # onnxscript 0.7 has no `>>`, and makes a shifted uint8 signed
        codes = (codes[..., None].int().bitwise_right_shift(shifts(bits, rows.device).int()) & (2**bits - 1)).flatten(1)
    return codes[:, : table.dim].float() * scale + bias


def header(rows: Tensor) -> Tensor:
    """The `[n, 2]` scales and biases of integer rows."""
    return _floats(rows[:, :4], torch.float16)


def shifts(bits: int, device: torch.device) -> Tensor:
    """Where the codes of a byte start."""
    return torch.tensor(range(0, 8, bits), dtype=torch.uint8, device=device)


def reinterpret(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype, in a copy, since a view needs aligned rows."""
    return rows.new_empty(rows.shape).copy_(rows).view(dtype)


def is_traced() -> bool:
    """Whether tensors have no values to branch on."""
    return torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export()


def stored_rows(table: TableSpec, row_map: Tensor, ids: Tensor) -> Tensor:
    """The stored row of each int64 id, or `NO_ROW` for a pruned one."""
    if row_map.dim() == 1:
        return unsigned(row_map.index_select(0, ids))
    if is_traced():  # a graph cannot probe until it finds. ONNX Runtime makes this array once, as it loads the model.
        places = unsigned(row_map[:, 0]).clamp(max=table.rows)
        return stored_rows(table, row_map.new_full((table.rows + 1,), -1).scatter(0, places, row_map[:, 1]), ids)
    rows, slot = torch.full_like(ids, NO_ROW), home_slot(ids, len(row_map))
    probing = torch.arange(len(ids), device=ids.device)
    for probes in range(len(row_map)):
        key, row = unsigned(row_map[(slot[probing] + probes) % len(row_map)]).unbind(1)
        found = key == ids[probing]
        rows[probing[found]] = row[found]
        if not len(probing := probing[~found & (key != NO_ROW)]):
            break
    return rows


def unsigned(words: Tensor) -> Tensor:
    return words.long() & NO_ROW


def _floats(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Little-endian bytes of `dtype`, as float32."""
    if not torch.onnx.is_in_onnx_export():
        return reinterpret(rows, dtype).float()
    # ONNX cannot reinterpret bytes. A mantissa times a power of two is exact, and its integer division is not.
    size, fraction_bits = dtype.itemsize, 23 if dtype == torch.float32 else 10
    word = sum((rows[:, byte::size].long() * 256**byte for byte in range(1, size)), rows[:, ::size].long())
    fraction, sign_and_exponent = word % 2**fraction_bits, word.bitwise_right_shift(fraction_bits)
    top = 2 ** (8 * size - 1 - fraction_bits) - 1
    units = [math.ldexp(1, max(exponent, 1) - top // 2 - fraction_bits) for exponent in range(top)] + [math.inf]
    exponent = sign_and_exponent % (top + 1)
    mantissa = torch.where(exponent == 0, fraction, fraction + 2**fraction_bits).float()
    values = mantissa * _by_number([*units, *(-unit for unit in units)], sign_and_exponent)
    return values.masked_fill((exponent == top) & (fraction != 0), math.nan)


def _by_number(values: list[float], numbers: Tensor) -> Tensor:
    return F.embedding(numbers, torch.tensor(values, dtype=torch.float32, device=numbers.device)[:, None])[..., 0]
