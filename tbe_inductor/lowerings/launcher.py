"""Launches kernels by adding them to the graph that Inductor is lowering."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from .. import memory
from .._compat import codegen, inductor, map_leaves
from ..launch import Address, Launcher, Length, Size
from ..runtime.loader import backend_for
from ..spec import Spec
from ..templates import BoundsErrors, Source, Variant
from . import cpp, templates

aten = torch.ops.aten
_VIEWS = (aten.reshape.default, aten.slice.Tensor)


@dataclasses.dataclass
class LoweringState:
    """What the lowerings of one graph tell those that come later."""

    backend: str = ""  # set by a review, which may want the kernels of another device
    lookups: list[tuple[Spec, Variant, str]] = dataclasses.field(default_factory=list)  # with their outputs' names
    bounds_errors: list[Any] = dataclasses.field(default_factory=list)  # the lookups' records, once reported
    hosted: list[Any] = dataclasses.field(default_factory=list)  # the tables in host memory that they read

    @staticmethod
    def of_graph() -> "LoweringState":
        return inductor.attributes().setdefault("tbe_notes", LoweringState())


class GraphLauncher(Launcher):
    """Serves one op."""

    def __init__(self, device: torch.device) -> None:
        self.backend, self.device = LoweringState.of_graph().backend or backend_for(device), device
        self.has_words = self.backend == "cpp" and inductor.has_cpp_wrapper()
        self.after: list[Any] = []  # buffers that have to be complete before any launch
        self.aligned: set[str] = set()  # inputs on the CPU that start at a multiple of 16 bytes
        self.into_cat = False  # whether an output's layout is left to the `cat` that it is a piece of
        self._addressed: dict[str, list[Any]] = {}  # by the records that point to them
        self._last: Any = None

    def layout(self, shape: Sequence[Size], dtype: torch.dtype) -> Any:
        return inductor.layout(self.device, dtype, shape)

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Any:
        return inductor.empty(self.layout(shape, dtype))

    def full(self, shape: Sequence[Size], value: int, dtype: torch.dtype) -> Any:
        """By a call of ATen. Inductor would generate a kernel for each, and there may be one for each table."""
        layout = self.layout(shape, dtype)
        fill = functools.partial(self.write_fill, value=value)
        return codegen.boxed(codegen.Statement(self.device, fill, self.after, layout=layout))

    def write_fill(self, wrapper: Any, node: Any, value: int) -> None:
        size = self.estimate(sympy.prod(node.shape)) * node.dtype.itemsize
        if memory.is_worth_huge_pages(size, self.device) and not inductor.has_cpp_wrapper():
            codegen.write_import(wrapper, "from tbe_inductor.memory import ask_for_huge_pages")
            codegen.write_line(wrapper, f"ask_for_huge_pages({node.name})")
        shim = f"AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_{self.device.type}_fill__Scalar({node.name}, {value}));"
        codegen.write_line(wrapper, shim if inductor.has_cpp_wrapper() else f"{node.name}.fill_({value})")

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op in _VIEWS:
            return inductor.lowering_of(op)(codegen.boxed(args[0]), *args[1:])
        return codegen.fallback(op)(*map_leaves(inductor.is_buffer, codegen.boxed, args), **kwargs)

    def contiguous(self, buffer: Any) -> Any:
        return codegen.in_memory(inductor.contiguous(codegen.boxed(buffer)))

    def strided(self, buffer: Any) -> tuple[Any, Sequence[Size]]:
        buffer = codegen.in_memory(buffer)
        return buffer, [inductor.simplify(stride) for stride in inductor.strides_of(buffer)]

    def constant(self, size: Size) -> int:
        return inductor.guard_int(size)

    def estimate(self, size: Size) -> int:
        return codegen.size_hint(size)

    def alignment(self, buffers: Sequence[Any]) -> int:
        """On a GPU, Inductor sees to it that an input which was aligned in the example is so at every call."""

        def of(buffer: Any) -> int:
            offset, itemsize = inductor.offset_of(buffer), buffer.dtype.itemsize
            name = inductor.name_of(buffer)
            is_known = (
                name in self.aligned or not inductor.may_be_unaligned(buffer) or bool(LoweringState.of_graph().backend)
            )
            return math.gcd(16, int(offset) * itemsize) if is_known and offset.is_number else itemsize

        return min(of(codegen.in_memory(buffer)) for buffer in buffers)

    def records(self, rows: Sequence[Sequence[Any]], lasting: bool = False) -> Any:
        rows = [[_in_memory(field) for field in row] for row in rows]
        records = self.words(len(rows) * len(rows[0]))
        (cpp if self.backend == "cpp" else templates).describe(
            self.device, codegen.in_memory(records), rows, self.after
        )
        self._addressed[inductor.name_of(records)] = [f.buffer for row in rows for f in row if isinstance(f, Address)]
        return records

    def errors(self) -> Any:
        count = len(BoundsErrors._fields)
        return self.words(count) if self.backend == "cpp" else self.full([count], 0, torch.int64)

    def words(self, count: int) -> Any:
        """Memory that only our kernels use."""
        if not self.has_words:
            return self.empty([count], torch.int64)
        return codegen.boxed(self.words_by(lambda *_: None, count))

    def words_by(self, write: Any, count: int, inputs: Sequence[Any] = (), sizes: Sequence[Size] = ()) -> Any:
        """The same, as the result of lines that `write` adds."""
        kind = cpp.Words if self.has_words else codegen.Statement
        return kind(self.device, write, inputs, sizes, layout=self.layout([count], torch.int64))

    def run(
        self,
        source: Source,
        arguments: Mapping[str, Any],
        written: Sequence[Any],
        *,
        kernel: str = "",
        programs: Size = 1,
        warps: int = 1,
        output: Sequence[Size] | None = None,
    ) -> Any:
        layout = None
        if output is not None and isinstance(source, Variant):
            layout = self.layout(output, source.inputs.output_dtype)
            if self.into_cat:
                layout = inductor.layout(self.device, layout.dtype, output, is_flexible=True)
            elif self.backend == "triton" and layout.dtype == torch.uint8:  # rows have a trailer, and take no epilogue
                codes = self.empty(output, layout.dtype)
                self.run(source, {**arguments, "output": codes}, [*written, codes], programs=programs)
                return codes
        tensors = [value for value in arguments.values() if inductor.is_buffer(value)]
        others = [buffer for tensor in tensors for buffer in self._addressed.get(inductor.name_of(tensor), ())]
        if self.backend == "cpp":
            self._last = cpp.launch(self.device, source, arguments, [*others, *self.after], written, layout)
        else:
            launch = templates.Launch(f"{kernel or source.op}_kernel", programs, warps)
            self._last = templates.launch(
                self.device, source, launch, arguments, [*others, *self.after], written, layout
            )
        return None if layout is None else codegen.boxed(self._last)

    def check(self, write: Callable[[Any, Any], None], inputs: Sequence[Any]) -> None:
        """Adds lines that may raise, and so come before any update."""
        done = self.words_by(write, 0, inputs)
        done.is_kept = True
        LoweringState.of_graph().bounds_errors.append(done)

    def then(self, write: Callable[[Any, Any], None], inputs: Sequence[Any]) -> None:
        """Adds lines after the last launch, and keeps that from being dropped. For C++, nothing comes between them."""
        if isinstance(self._last, codegen.Statement):
            self._last.writers.append(write)
            self._last.is_kept = True
        else:
            own = [] if list(self._last.shape) != [0] else [self._last]  # reading a lookup would keep it from fusing
            codegen.Statement(self.device, write, [*inputs, *own]).is_kept = True


def _in_memory(field: Any) -> Any:
    if isinstance(field, Address | Length):
        return type(field)(codegen.in_memory(field.buffer))
    field = inductor.simplify(field) if isinstance(field, sympy.Expr) else field
    return int(field) if isinstance(field, int | sympy.Integer) else field
