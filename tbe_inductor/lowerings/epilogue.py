"""Moves the pointwise work that follows a lookup into its kernel. Inductor cannot, as the kernel is not its own."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, fx

from ..rules.operations import DERIVED, PRIMITIVES, Program, Value
from ..rules.rule import Node, Scope
from ..spec import FLOAT_DTYPES, Spec

_CAST = torch.ops.prims.convert_element_type.default
_MOST_STEPS = 64


def absorb(lookup: fx.Node, spec: Spec) -> tuple[Spec, fx.Node]:
    """The spec of a lookup that also does the most such work of which only the end is needed, and that end's node.

    The nodes that did the work become aliases of the lookup, so Inductor generates nothing for them.
    """
    f = Program()
    values = {lookup: f.add(Node("input", (), Scope.ELEMENT, "values"))}
    pending, absorbed = set(lookup.users), []
    while pending and len(f.positions) < _MOST_STEPS:
        node = min(pending)
        if (value := _translate(f, node, values)) is None or any(step.op == "pow" for step in f.positions):
            break
        values[node] = value
        pending.remove(node)
        if not pending and node.meta["val"].dtype in FLOAT_DTYPES:
            absorbed = list(values)[1:]
        pending.update(node.users)
    if not absorbed:
        return spec, lookup
    last = absorbed[-1]
    epilogue = tuple((op, args, value) for op, args, _, value in list(f.positions)[1 : values[last].position + 1])
    for node in absorbed:
        node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (node.all_input_nodes[0],), {}
    return Spec.parse(dataclasses.replace(spec, epilogue=epilogue, output_dtype=last.meta["val"].dtype).text), last


def _translate(f: Program, node: fx.Node, values: dict[fx.Node, Value]) -> Value | None:
    """None unless the node is a pointwise function of `values` and of numbers, which a kernel can compute."""
    target: Any = node.target
    result, exact = node.meta.get("val"), (torch.float32, torch.bool)
    # A value that has been rounded is an end, as the kernel computes in float32.
    if not isinstance(result, Tensor) or not all(
        n in values and n.meta["val"].dtype in exact for n in node.all_input_nodes
    ):
        return None
    args: Any = fx.node.map_arg(node.args, values.__getitem__)
    if target is _CAST:
        return args[0] if result.dtype in FLOAT_DTYPES else None
    if (
        result.dtype not in exact
        or torch.Tag.pointwise not in getattr(target, "tags", ())
        or set(node.kwargs) - {"alpha"}
    ):
        return None
    op = target.overloadpacket.__name__
    if (op == "add" and result.dtype == torch.bool) or op not in (*DERIVED, *PRIMITIVES):
        return None
    try:
        return f.value(DERIVED[op](f, *args, **node.kwargs)) if op in DERIVED else f(op, *args)
    except TypeError:  # another overload
        return None
