"""Recognises weights and masks: operations on looked-up rows that treat all of a row alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from . import nodes
from .effects import Effects
from .features import Factor

_COPIES = ("expand", "expand_as", "broadcast_to", "repeat", "tile", "bool", "long", "contiguous", *nodes.CASTS)
_POINTWISE = "invert bitwise_not logical_not eq ne gt lt ge le sub rsub mul div".split()


def factor_of(node: fx.Node, rows: fx.Node, shape: tuple[Any, ...], effects: Effects) -> Factor | None:
    """`shape` is that of the ids."""

    def is_zero(value: Any) -> bool:
        if not isinstance(value, fx.Node):
            return value == 0
        op = nodes.name(value)
        is_literal = op in ("tensor", "scalar_tensor") and value.args == (0,)
        return (is_literal or op in ("zeros", "zeros_like", "new_zeros")) and not effects.writers([value])

    def where(condition: Any, input: Any, other: Any) -> Any:
        if node.op == "call_method":
            condition, input = input, condition
        return is_zero(other if input is rows else input) and ("keep" if input is rows else "drop", condition)

    signatures: dict[str, Callable[..., Any]] = {
        "mul": lambda input, other: ("mul", other if input is rows else input),
        "div": lambda input, other: input is rows and ("div", other),
        "masked_fill": lambda input, mask, value: input is rows and is_zero(value) and ("drop", mask),
        "where": where,
    }
    op = nodes.name(node)
    kind, operand = (op in signatures and nodes.bind(node, signatures[op])) or (None, None)
    if kind is None or operand is rows or (nodes.is_in_place(node) and node.args[0] is not rows):
        return None
    if isinstance(nodes.example(operand), int | float | torch.SymInt | torch.SymFloat):
        return Factor(kind, operand, "broadcast", shape)
    if (found := nodes.tensor(operand)) is None:
        return None
    if len(shape) == nodes.example(rows).dim() or not found.dim():
        return Factor(kind, operand, "broadcast", shape)
    return Factor(kind, operand, "column", shape) if _has_equal_columns(operand, effects) else None


def _has_equal_columns(node: Any, effects: Effects) -> bool:
    """Whether a tensor is one column, or copies of one: a mask that was expanded or repeated to the rows' width."""
    found = nodes.tensor(node)
    if found is None or not found.dim() or nodes.same(found.shape[-1], 1):
        return found is not None
    op, sources = nodes.name(node), node.all_input_nodes
    if op in _COPIES:
        sources = node.args[:1]
    elif op == "repeat_interleave":
        sources = [nodes.bind(node, lambda input, repeats, dim, *, output_size=None: None if dim is None else input)]
    elif op not in _POINTWISE:
        return False
    return bool(sources) and not effects.writers([node]) and all(_has_equal_columns(s, effects) for s in sources)
