"""Triton kernels, as Inductor's templates. It compiles and launches them, and fuses what follows into a lookup."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from .._compat import codegen, inductor
from ..launch import Address, Length, Size
from ..templates import SCAN, Entry, Source, render, render_with, triton_parameters

_NARROW = ("T", "N", "count", "parts", "info_B_num_bits")  # integers that have 32 bits, as in an eager launch
_LOOKUP_WARPS = (1, 2, 4)  # that share a tile: more of them need fewer registers each
_MOST_ADDRESSES = 128  # of one launch. A kernel's arguments have 4 KB.


class Launch(NamedTuple):
    kernel: str
    programs: Size
    warps: int


class Global(NamedTuple):
    """An argument that is an integer which the output code defines."""

    name: str


def launch(
    device: torch.device,
    source: Source,
    shape: Launch,
    arguments: Mapping[str, Any],
    others: Sequence[Any],
    written: Sequence[Any],
    layout: Any,
) -> Any:
    """With a `layout`, the node is a lookup's output, and the template is the lookup's kernel. Others call theirs."""
    values = {name: arguments[name] for name in triton_parameters(source, shape.kernel) if name in arguments}
    tensors = {name: value for name, value in values.items() if inductor.is_buffer(value)}
    scalars = {name: value for name, value in values.items() if name not in tensors}

    def text(kernel: codegen.TemplateKernel) -> str:
        lines = [kernel.def_kernel(*tensors)]
        for name, value in scalars.items():
            if name.isupper() and name not in _NARROW:
                lines.append(f"    {name}: tl.constexpr = {value}")
            else:
                number = kernel.global_text(value.name) if isinstance(value, Global) else kernel.size_text(value)
                lines.append(f"    {name} = tl.cast({number}, tl.int{32 if name in _NARROW else 64})")
        if layout is not None:
            return render_with(source, Entry("\n".join(lines), kernel.text_of_store))
        return "\n".join([render(source), *lines, f"    {shape.kernel}({', '.join(values)})\n"])

    inputs = [*tensors.values()], others, scalars.values()
    # A lookup writes to no table, so it can be run again and again.
    warps = _LOOKUP_WARPS if layout is not None and codegen.autotunes(device) else [shape.warps]
    return codegen.triton_template(device, text, *inputs, written, shape.programs, warps, layout)


def describe(device: torch.device, records: Any, rows: Sequence[Sequence[Any]], after: Sequence[Any]) -> None:
    """Fills `records` by kernels that have its numbers in their text, as a graph has no constant that stays ours."""
    rows = [[field.buffer.shape[0] if isinstance(field, Length) else field for field in row] for row in rows]
    step = min(_MOST_ADDRESSES // max(1, *(sum(isinstance(field, Address) for field in row) for row in rows)), SCAN)
    for first in range(0, len(rows), step):
        _describe_rows(device, records, first, rows[first : first + step], after)


def _describe_rows(
    device: torch.device, records: Any, first: int, rows: Sequence[Sequence[Any]], after: Sequence[Any]
) -> None:
    width, fields = len(rows[0]), [field for row in rows for field in row]
    buffers = {id(field.buffer): field.buffer for field in fields if isinstance(field, Address)}
    names = {key: f"buffer{number}" for number, key in enumerate(buffers)}

    def text(kernel: codegen.TemplateKernel) -> str:
        lines = ["# tbe-inductor describe: writes records, whose addresses and sizes only this call knows."]
        lines += [kernel.def_kernel("records", *names.values()), f"    i = tl.arange(0, {SCAN}).to(tl.int64)"]
        for column in range(width):
            for row, count, value, step in _progressions([row[column] for row in rows]):
                target = f"records + {(first + row) * width + column}"
                if count > 1:
                    lines.append(f"    tl.store({target} + {width} * i, {value} + {step} * i, i < {count})")
                elif isinstance(value, Address):
                    lines.append(f"    tl.store({target}, {names[id(value.buffer)]}.to(tl.int64))")
                else:
                    lines.append(f"    tl.store({target}, tl.cast({kernel.size_text(value)}, tl.int64))")
        return "\n".join([*lines, ""])

    sizes = [field for field in fields if isinstance(field, sympy.Expr)]
    codegen.triton_template(device, text, [records, *buffers.values()], after, sizes, [records], 1, [1])


def _progressions(column: Sequence[Any]) -> Iterator[tuple[int, int, Any, int]]:
    """`(first row, rows, first value, step)` of each run of numbers that rise evenly. Other fields stand alone."""
    row = 0
    while row < len(column):
        end, step = row + 1, 0
        while end < len(column) and isinstance(column[row], int) and isinstance(column[end], int):
            if end > row + 1 and column[end] - column[end - 1] != step:
                break
            end, step = end + 1, column[end] - column[end - 1]
        yield row, end - row, column[row], step
        row = end
