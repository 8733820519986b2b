"""Recognises pooling that is written by hand, after an unpooled lookup."""

import dataclasses
import re
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from ..rules import Rule
from ..spec import FLOAT_DTYPES
from . import nodes
from .features import Factor, Feature


def with_pooling(feature: Feature, claimed: Container[fx.Node], is_sound: Callable[[Feature], bool]) -> Feature:
    """The feature up to the sum or mean of its rows, if the rows serve nothing else; otherwise as it is."""
    grown: Feature | None = feature
    while grown and not grown.is_pooled:
        users = nodes.readers(grown.result)
        grown = _through(grown, users[0]) if len(users) == 1 and users[0] not in claimed else None
    return grown if grown and _clamps_alike(grown, feature) and is_sound(grown) else feature


def _clamps_alike(pooled: Feature, unpooled: Feature) -> bool:
    """`max_gradient` clamps the gradient of the lookup's output, and only a plain sum hands that on unchanged."""
    rule = pooled.table.rule
    is_plain_sum = pooled.factors == unpooled.factors and pooled.table == unpooled.table
    return not rule or Rule.by_key[rule].max_gradient is None or is_plain_sum


def _through(feature: Feature, node: fx.Node) -> Feature | None:
    """Takes in the only reader of the feature's rows."""
    rows, before, after = feature.result, nodes.tensor(feature.result), nodes.tensor(node)
    if after is None or after.dtype not in FLOAT_DTYPES or after.device != before.device:
        return None
    dim = feature.table.spec.dim
    # The ids' shape is that of their rows, less the last dimension. Rows of width 1 need not keep it.
    shape = tuple(before.shape[:-1] if dim > 1 else before.shape)
    grown = dataclasses.replace(feature, chain=[*feature.chain, node], shape=shape)
    op = nodes.name(node)
    if op in ("sum", "mean"):
        return _reduction(grown, node, op, before.dim())
    has_rows = nodes.same(before.shape[-1:], [dim])
    if has_rows and op in ("bmm", "matmul"):
        return _product(grown, *node.args) if len(node.args) == 2 and node.args[1] is rows else None
    if has_rows and op == "einsum":
        return _einsum(grown, node, rows)
    if has_rows and _is_transpose(node) and len(users := nodes.readers(node)) == 1:
        (product,) = users
        if nodes.name(product) in ("bmm", "matmul") and len(product.args) == 2 and product.args[0] is node:
            grown.chain.append(product)
            return _product(grown, product.args[1], rows, weights_dim=-2)
    if nodes.same(before.shape, after.shape):
        if op in nodes.CASTS and node.args[0] is rows and after.itemsize > before.itemsize:
            return grown
        if factor := _factor(node, op, rows, dim):
            spec = feature.table.spec._replace(masked=feature.table.spec.masked or factor.op in ("drop", "keep"))
            return dataclasses.replace(grown, table=feature.table._replace(spec=spec), factors=(*grown.factors, factor))
    keeps_rows = dim == 1 or nodes.same(before.shape[-1:], after.shape[-1:])
    if nodes.is_reshape(node, rows) and keeps_rows and (not feature.factors or nodes.same(before.shape, after.shape)):
        return grown
    return None


def _reduction(feature: Feature, node: fx.Node, op: str, rank: int) -> Feature | None:
    dims = nodes.bind(node, lambda input, dim, keepdim=False, *, dtype=None: [dim] if isinstance(dim, int) else dim)
    if not isinstance(dims, list | tuple) or not dims or not all(isinstance(dim, int) for dim in dims) or not rank:
        return None
    dims = tuple(sorted(dim % rank for dim in dims))
    if dims[-1] >= len(feature.shape):  # along the row
        return None
    if op == "mean":
        if not nodes.known_positive(nodes.product(feature.shape[dim] for dim in dims)):  # torch's mean of none is NaN
            return None
        feature.table = feature.table._replace(spec=feature.table.spec._replace(pooling="mean"))
    return dataclasses.replace(feature, pooled_dims=dims)


def _product(feature: Feature, weights: Any, rows: Any, weights_dim: int = -1) -> Feature | None:
    """`[..., 1, L] @ [..., L, D]`, or the same transposed."""
    found, shape = nodes.tensor(weights), nodes.example(rows).shape[:-1]
    if found is None or weights in feature.chain or nodes.tensor(feature.result) is None or not shape:
        return None
    if not nodes.same(found.shape, (*shape[:-1], 1, shape[-1]) if weights_dim == -1 else (*shape, 1)):
        return None
    factors = (*feature.factors, Factor("mul", weights, "reshape"))
    return dataclasses.replace(feature, factors=factors, pooled_dims=(len(shape) - 1,))


def _einsum(feature: Feature, node: fx.Node, rows: fx.Node) -> Feature | None:
    """`"bl,bld->bd"`, with any letters, either operand first, and any of the ids' dimensions summed."""
    equation, *operands = node.args
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    match = re.fullmatch(r"(\w+),(\w+)->(\w+)", equation.replace(" ", "")) if isinstance(equation, str) else None
    if not match or operands.count(rows) != 1:
        return None
    own = operands.index(rows)
    letters, other, weights = match[1 + own], match[2 - own], operands[1 - own]
    dims = tuple(dim for dim, letter in enumerate(other) if letter not in match[3])
    kept = "".join(letter for letter in letters if letter in match[3])
    fits = nodes.tensor(weights) is not None and nodes.same(
        nodes.example(weights).shape, nodes.example(rows).shape[:-1]
    )
    if not (fits and dims and letters[:-1] == other and len(set(letters)) == len(letters)):
        return None
    if kept != match[3] or kept[-1] != letters[-1]:
        return None
    return dataclasses.replace(feature, factors=(*feature.factors, Factor("mul", weights, "reshape")), pooled_dims=dims)


def _is_transpose(node: fx.Node) -> bool:
    """Of the last two dimensions."""
    op, rank, rest = nodes.name(node), nodes.example(node).dim(), node.args[1:]
    dims = rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest
    if op == "getattr":
        return rest == ("mT",)
    if op not in ("transpose", "permute") or not all(isinstance(dim, int) for dim in dims):
        return False
    dims = [dim % rank for dim in dims]
    return sorted(dims) == [rank - 2, rank - 1] if op == "transpose" else dims == [*range(rank - 2), rank - 1, rank - 2]


def _factor(node: fx.Node, op: str, rows: fx.Node, dim: int) -> Factor | None:
    def is_zero(value: Any) -> bool:
        if not isinstance(value, fx.Node):
            return value == 0
        return nodes.name(value) in ("zeros_like", "zeros", "new_zeros") and len(value.users) == 1

    signatures: dict[str, Callable[..., Any]] = {
        "mul": lambda input, other: ("mul", other if input is rows else input),
        "div": lambda input, other: input is rows and ("div", other),
        "masked_fill": lambda input, mask, value: input is rows and is_zero(value) and ("drop", mask),
        "where": lambda mask, input, other: (
            is_zero(other if input is rows else input) and ("keep" if input is rows else "drop", mask)
        ),
    }
    if op not in signatures or (op == "where" and node.op == "call_method"):
        return None
    kind, operand = nodes.bind(node, signatures[op]) or (None, None)
    if kind is None or operand is rows or (nodes.written(node) and node.args[0] is not rows):
        return None
    if isinstance(nodes.example(operand), int | float | torch.SymInt | torch.SymFloat):
        return Factor(kind, operand, "broadcast")
    if (found := nodes.tensor(operand)) is None:
        return None
    if dim == 1 or not found.dim():
        return Factor(kind, operand, "broadcast")
    return Factor(kind, operand, "column") if _has_equal_columns(operand) else None


def _has_equal_columns(node: Any) -> bool:
    """Whether a tensor is one column, or copies of one: a mask that was expanded or repeated to the rows' width."""
    found = nodes.tensor(node)
    if found is None or not found.dim() or nodes.same(found.shape[-1], 1):
        return found is not None
    op, tensors = nodes.name(node), node.all_input_nodes
    if op in ("expand", "expand_as", "broadcast_to", "repeat", "tile", *nodes.CASTS, "bool", "long", "contiguous"):
        tensors = node.args[:1]
    elif op == "repeat_interleave":
        tensors = [nodes.bind(node, lambda input, repeats, dim, *, output_size=None: None if dim is None else input)]
    elif op not in (
        "invert",
        "bitwise_not",
        "logical_not",
        "eq",
        "ne",
        "gt",
        "lt",
        "ge",
        "le",
        "sub",
        "rsub",
        "mul",
        "div",
    ):
        return False
    # With one reader, nothing else can have written to single columns of it.
    return len(nodes.readers(node)) == 1 and bool(tensors) and all(map(_has_equal_columns, tensors))
