"""Recognises pooling that is written by hand, after an unpooled lookup."""

import dataclasses
import math
import re
from collections.abc import Container
from typing import Any

from torch import fx

from ..ops.owners import TERMS
from ..spec import FLOAT_DTYPES
from . import nodes
from .effects import Effects
from .factors import factor_of
from .features import Factor, Feature
from .sizes import Sizes


def with_pooling(feature: Feature, claimed: Container[fx.Node], effects: Effects, sizes: Sizes) -> Feature:
    """The feature up to the sum or mean of its rows, if the rows serve nothing else; otherwise as it is."""
    if feature.is_pooled:
        return feature
    grown = feature
    while not grown.is_pooled:
        users = nodes.readers(grown.result)
        if len(users) != 1 or users[0] in claimed or not (further := _through(grown, users[0], effects)):
            reason = f"they are read by {', '.join(user.name for user in users[:3])}"
            break
        grown = further
    else:
        if not (reason := _obstacle(grown, feature, effects, sizes.including(grown.inputs))):
            return grown
    is_sequence = not nodes.same(math.prod(feature.shape[1:]), 1)
    return dataclasses.replace(feature, notes=(f"not pooled, as {reason}",) if is_sequence else ())


def _obstacle(pooled: Feature, unpooled: Feature, effects: Effects, sizes: Sizes) -> str:
    """What keeps the feature's nodes from becoming one that stands where the last of them does."""
    first, last = pooled.chain[0], pooled.result
    if effects.region[first] != effects.region[last] or effects.writers(pooled.inputs, first, last):
        return "its inputs or the grad mode change before the sum"
    # Only a plain sum hands the gradient on unchanged.
    if pooled.table.owner == TERMS and (pooled.factors or pooled.table != unpooled.table):
        return "max_gradient clamps the gradient of each row"
    shapes = (pooled.shape, nodes.example(last).shape, *(factor.shape for factor in pooled.factors))
    return "" if all(sizes.has(size) for shape in shapes for size in shape) else "no input has the sizes of its view"


def _through(feature: Feature, node: fx.Node, effects: Effects) -> Feature | None:
    """Takes in the only reader of the feature's rows."""
    rows, before, after = feature.result, nodes.tensor(feature.result), nodes.tensor(node)
    if after is None or after.dtype not in FLOAT_DTYPES or after.device != before.device:
        return None
    dim, op = feature.table.spec.dim, nodes.name(node)
    # The ids' shape is that of their rows, less the last dimension. Rows of width 1 need not keep it.
    shape = tuple(before.shape[:-1] if dim > 1 else before.shape)
    grown = dataclasses.replace(feature, chain=[*feature.chain, node], shape=shape)
    if nodes.is_reshape(node, rows):
        return grown if dim == 1 or nodes.same(before.shape[-1:], after.shape[-1:]) else None
    if order := _permutation(node, rows):
        users = nodes.readers(node)
        if len(users) != 1 or nodes.tensor(users[0]) is None or nodes.example(users[0]).dtype not in FLOAT_DTYPES:
            return None
        grown.chain.append(users[0])
        return _pooling(grown, rows, node, order)
    if nodes.same(before.shape, after.shape):
        if op in nodes.CASTS and node.args[0] is rows and after.itemsize > before.itemsize:
            return grown
        if factor := factor_of(node, rows, shape, effects):
            spec = feature.table.spec._replace(masked=feature.table.spec.masked or factor.op in ("drop", "keep"))
            return dataclasses.replace(grown, table=feature.table._replace(spec=spec), factors=(*grown.factors, factor))
    return _pooling(grown, rows, rows, list(range(before.dim())))


def _pooling(feature: Feature, rows: fx.Node, operand: fx.Node, order: list[int]) -> Feature | None:
    """Takes the feature's last node for one that pools `operand`, which is `rows` with its dimensions in `order`."""
    node, shape, rank = feature.result, nodes.example(rows).shape, len(order)
    op, weights = nodes.name(node), None
    if op in ("sum", "mean") and rank:
        dims = nodes.bind(node, lambda input, dim, keepdim=False, *, dtype=None: [dim] if isinstance(dim, int) else dim)
        if not isinstance(dims, list | tuple) or not all(isinstance(dim, int) for dim in dims):
            return None
        pooled = [order[dim] for dim in dims]
    elif rank < 2 or not nodes.same(shape[-1], feature.table.spec.dim):
        return None
    elif op in ("bmm", "matmul") and len(node.args) == 2:
        # [..., 1, L] @ [..., L, D], or the same transposed.
        is_first, pooled = node.args[0] is operand, [rank - 2]
        weights, wanted = node.args[is_first], (*shape[:-1], 1) if is_first else (*shape[:-2], 1, shape[-2])
        if order != [*range(rank - 2), *((rank - 1, rank - 2) if is_first else (rank - 2, rank - 1))]:
            return None
    elif op == "einsum" and operand is rows and (found := _einsum(node, rows)):
        (weights, pooled), wanted = found, shape[:-1]
    else:
        return None

    kept = [dim for dim in order if dim not in pooled]
    if not pooled or max(pooled) >= len(feature.shape) or kept != sorted(kept):
        return None
    if weights is not None:
        if weights is operand or nodes.tensor(weights) is None or not nodes.same(nodes.example(weights).shape, wanted):
            return None
        feature.factors += (Factor("mul", weights, "reshape", feature.shape),)
    if op == "mean":
        if not nodes.known_positive(math.prod(shape[dim] for dim in pooled)):  # torch's mean of nothing is NaN
            return None
        feature.table = feature.table._replace(spec=feature.table.spec._replace(pooling="mean"))
    return dataclasses.replace(feature, pooled_dims=tuple(sorted(pooled)))


def _einsum(node: fx.Node, rows: fx.Node) -> tuple[Any, list[int]] | None:
    """The weights and summed dimensions of `"bl,bld->bd"`, in any letters and with either operand first."""
    equation, *operands = node.args
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    match = re.fullmatch(r"([\w.]+),([\w.]+)->([\w.]+)", str(equation).replace(" ", ""))
    if not match or len(operands) != 2 or operands.count(rows) != 1:
        return None
    own = operands.index(rows)
    unnamed = "0123456789"[: nodes.example(rows).dim() - len(match[1 + own].replace("...", ""))]
    letters, other, result = (match[group].replace("...", unnamed) for group in (1 + own, 2 - own, 3))
    kept = "".join(letter for letter in letters if letter in result)
    if letters[:-1] != other or len(set(letters)) != len(letters) or kept != result or result[-1:] != letters[-1]:
        return None
    return operands[1 - own], [dim for dim, letter in enumerate(other) if letter not in result]


def _permutation(node: fx.Node, rows: fx.Node) -> list[int] | None:
    op, order, rest = nodes.name(node), list(range(nodes.example(rows).dim())), node.args[1:]
    dims: Any = rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest
    if op == "mT" or (op == "getattr" and rest == ("mT",)):
        op, dims = "transpose", (-2, -1)
    if op not in ("transpose", "permute") or node.kwargs or not order or not all(isinstance(d, int) for d in dims):
        return None
    if op == "permute":
        return [order[dim] for dim in dims]
    order[dims[0]], order[dims[1]] = order[dims[1]], order[dims[0]]
    return order
