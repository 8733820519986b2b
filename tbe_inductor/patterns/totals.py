"""Finds the penalties on a graph's tables, and has them computed by the op whose gradient is held."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ..ops import powers
from ..ops.powers import Power
from . import nodes
from .effects import Effects


def take_penalties(graph: fx.Graph, shapes: Mapping[fx.Node, tuple[int, ...]]) -> None:
    """`shapes` are those of the inputs that are such tables."""
    found = {weight: Power(weight, shape) for weight, shape in shapes.items()}
    starts: dict[fx.Node, fx.Node] = {}  # the first node on the way from a table to each
    effects = functools.cache(lambda: Effects(graph))

    def as_power(own: fx.Node) -> Any:
        """A node that has other users may be written to by them."""
        return found.get(own, own) if own in shapes or len(own.users) == 1 else own

    for node in list(graph.nodes):
        if found.keys().isdisjoint(node.all_input_nodes) or not nodes.may_require_grad(node) or nodes.is_in_place(node):
            continue
        name, (args, kwargs) = nodes.name(node), fx.node.map_arg((node.args, node.kwargs), as_power)
        if power := _joined(node, *args[:1]) if name == "cat" else powers.follow(name, args, kwargs, _is_scalar):
            found[node], starts[node] = power, min(starts.get(own, node) for own in node.all_input_nodes)
            if power.is_number and not _is_written(effects(), power, starts[node]):
                node.replace_all_uses_with(power.value(functools.partial(nodes.call_before, node)))
    for node in reversed(starts):
        if not node.users:
            graph.erase_node(node)


def _joined(cat: fx.Node, pieces: Any = ()) -> Power | None:
    """Of flat tables and other vectors, as `parameters_to_vector` makes."""
    whole, tables = nodes.tensor(cat), [own for own in pieces if type(own) is Power]
    if whole is None or whole.dim() != 1 or type(whole.shape[0]) is not int or whole.dtype != torch.float32:
        return None
    others = [nodes.tensor(own) for own in pieces if type(own) is not Power]
    is_plain = all(own is not None and own.dtype == whole.dtype for own in others)
    is_bare = tables and all(own.is_view and not own.pieces for own in tables)
    return Power(cat, tuple(whole.shape), pieces=tuple(pieces)) if is_plain and is_bare else None


def _is_written(effects: Effects, power: Power, start: fx.Node) -> bool:
    """Whether what a penalty is taken from may change after `start`, and before the graph's own backward."""
    first = next((writer for writer in effects.writers(power.sources) if start < writer), None)
    return first is not None and first.target is not torch.autograd.grad


def _is_scalar(value: Any) -> bool:
    example = nodes.example(value)
    if isinstance(example, torch.Tensor):
        return powers.is_scalar(example)
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat)
