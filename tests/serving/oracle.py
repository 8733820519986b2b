"""What the bytes of a quantised row mean, one element at a time. Imports nothing of the product."""

import struct

import numpy as np


def fp8(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    size = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9
    return -size if byte & 128 else size


def decode_row(row, dtype, dim):
    if dtype == "fp8":
        return [fp8(byte) for byte in row]
    if dtype.startswith("fp"):
        return struct.unpack(f"<{dim}{'f' if dtype == 'fp32' else 'e'}", row)
    bits, (scale, bias), codes = int(dtype[3:]), struct.unpack("<2e", row[:4]), int.from_bytes(row[4:], "little")
    return [scale * (codes >> j * bits & 2**bits - 1) + bias for j in range(dim)]


def decode(rows, dtype, dim, keep=None):
    """The `[ids, dim]` table that stored `rows` stand for. Those of a pruned table are the kept ones, in order."""
    stored = iter(rows.tolist())
    flags = [True] * len(rows) if keep is None else keep.tolist()
    return np.array([decode_row(bytes(next(stored)), dtype, dim) if flag else [0.0] * dim for flag in flags])


def split_output(row, dim):
    """The codes, scale and bias of one feature's uint8 output."""
    return np.array(row[:dim]), *struct.unpack("<2f", bytes(row[dim : dim + 8]))
