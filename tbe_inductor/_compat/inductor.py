"""The private APIs of the graph that Inductor is lowering, and of its buffers. A buffer has `shape` and `dtype`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V


def register(op: Any, function: Callable[..., Any], gives_tensors: bool = True) -> None:
    lowering.register_lowering(op, type_promotion_kind=None)(function)
    if not gives_tensors:  # which the registered wrapper would insist on
        lowering.lowerings[op] = function


def keep_as_call(op: Any) -> None:
    lowering.make_fallback(op, warn=False)


def lowering_of(op: Any) -> Callable[..., Any]:
    return lowering.lowerings[op]


def graph() -> fx.Graph:
    return V.graph.graph


def current_node() -> fx.Node:
    return V.graph.current_node


def lowered(node: fx.Node) -> Any:
    return V.graph.env[node]


def attributes() -> dict[str, Any]:
    """A place for what has to last as long as this graph's lowering."""
    return vars(V.graph)


def has_cpp_wrapper() -> bool:
    return V.graph.cpp_wrapper


def is_package() -> bool:
    return V.graph.aot_mode


def is_backward() -> bool:
    return V.graph.is_backward


def inputs() -> dict[str, Any]:
    """By name, in order. One that is not a tensor is None."""
    return {name: V.graph.graph_inputs_original.get(name) for name in V.graph.graph_inputs}


def last_call(op: Any) -> Any:
    return next(node for node in reversed(V.graph.operations) if getattr(node, "op_overload", None) is op)


def disable_cudagraphs(reason: str) -> None:
    V.graph.disable_cudagraphs_reason = reason


def keep_from_reuse(names: Iterable[str]) -> None:
    V.graph.never_reuse_buffers.update(names)


def simplify(size: Any) -> Any:
    return V.graph.sizevars.simplify(size)


def guard_int(size: Any) -> int:
    return V.graph.sizevars.guard_int(size)


def is_buffer(value: object) -> bool:
    return isinstance(value, ir.IRNode)


def is_constant(buffer: Any) -> bool:
    return isinstance(buffer, ir.ConstantBuffer)


def is_input(buffer: Any) -> bool:
    """Itself, and not a view of one."""
    return isinstance(buffer, ir.InputBuffer) and buffer.get_name() in V.graph.graph_inputs


def may_be_unaligned(buffer: Any) -> bool:
    return buffer.get_name() in V.graph.unaligned_buffers


def name_of(buffer: Any) -> str:
    """Of its memory. It is empty while the buffer has none."""
    return buffer.maybe_get_name() or ""


def reference(buffer: Any) -> str:
    """An expression for it in the output code."""
    return buffer.codegen_reference()


def device_of(buffer: Any) -> torch.device:
    return buffer.get_device()


def strides_of(buffer: Any) -> Sequence[Any]:
    return buffer.get_stride()


def offset_of(buffer: Any) -> sympy.Expr:
    return sympy.sympify(buffer.get_layout().offset)


def layout(device: torch.device, dtype: torch.dtype, shape: Sequence[Any], is_flexible: bool = False) -> Any:
    """A contiguous one, unless it is left to the buffer's user."""
    sizes = list(map(sympy.sympify, shape))
    if is_flexible:
        return ir.FlexibleLayout(device, dtype, sizes)
    return ir.FixedLayout(device, dtype, sizes, ir.FlexibleLayout.contiguous_strides(sizes))


def empty(like: Any) -> Any:
    """A buffer of that layout."""
    return lowering.empty_strided(like.size, like.stride, dtype=like.dtype, device=like.device)


def contiguous(buffer: Any) -> Any:
    return ir.ExternKernel.require_contiguous(buffer)


def clone(buffer: Any) -> Any:
    return lowering.clone(buffer)


def to_device(buffer: Any, device: torch.device) -> Any:
    return lowering.to_device(buffer, device)


def cat_in_place(pieces: Sequence[Any], dim: int) -> Any:
    """Pieces whose layout is flexible are written straight into the result."""
    return ir.TensorBox(ir.ConcatKernel.create(pieces, dim))
