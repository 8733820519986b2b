"""Finds the lookups that go round a fused table's module, so that they too give it a held gradient."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..ops import owners
from ..spec import INDEX_DTYPES
from . import nodes
from .features import FUSED


def find_fused(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Marks the tables among a Dynamo graph's inputs, and makes `F.embedding` of `weight[ids]` and `index_select`.

    No guard is needed: a held gradient is right for any table, and only slower for one that no optimizer of ours has.
    """
    for weight, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if (owner := owners.of(value)) and owner.placement == "device":
            weight.meta[FUSED] = owner.text, owner.name
            for user in list(weight.users):
                if (ids := _ids_of(user, weight)) is not None:
                    if user.target is operator.getitem:
                        ids = _wrapped(user, ids, len(value))
                    user.op, user.target = "call_function", torch.nn.functional.embedding
                    user.args, user.kwargs = (ids, weight), {}


def _ids_of(node: fx.Node, weight: fx.Node) -> fx.Node | None:
    found: Any = None
    if node.target is operator.getitem:
        found = node.args
        if isinstance(found[1], tuple) and found[1][1:] in ((), (slice(None),), (Ellipsis,)):
            found = found[0], found[1][0] if found[1] else None
    elif nodes.name(node) == "index_select":
        found = nodes.bind(node, lambda input, dim, index: (input, index) if dim in (0, -2) else None)
    if not found or found[0] is not weight or not isinstance(found[1], fx.Node) or nodes.tensor(found[1]) is None:
        return None
    ids = nodes.example(found[1])
    is_alike = nodes.tensor(node) is not None and nodes.example(node).dim() == ids.dim() + 1
    return found[1] if is_alike and ids.dtype in INDEX_DTYPES and ids.device == nodes.example(weight).device else None


def _wrapped(before: fx.Node, ids: fx.Node, rows: int) -> fx.Node:
    """A negative index counts from the end."""
    graph, example = before.graph, nodes.example(ids)

    def call(target: Any, *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        with example.fake_mode:
            node.meta["example_value"] = target(*fx.node.map_arg(args, nodes.example))
        return node

    with graph.inserting_before(before):
        return call(torch.where, call(torch.lt, ids, 0), call(torch.add, ids, rows), ids)
