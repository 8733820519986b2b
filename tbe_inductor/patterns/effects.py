"""All that ties a graph's nodes to their places, beside their arguments. Dynamo's graphs are not functional."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from .._compat import graphs, leaves
from . import nodes

_SWITCHES = re.compile("^_?(set|enter|exit|push|pop)_|nesting|autocast|stream|event|saved_tensors")
_SEES_STRIDES = re.compile("^$|::|view|stride|contiguous|storage|data_ptr|getattr|_like|clone|^to$")
_Memory = set[int | None]


class Effects:
    def __init__(self, graph: fx.Graph) -> None:
        self.writes = {node: written for node in graph.nodes if (written := _written(node))}
        self.region: dict[fx.Node, int] = {}  # within one, autograd and autocast stay on or off
        switches = 0
        for node in graph.nodes:
            called = nodes.name(node) or getattr(node.target, "__name__", "")
            if node.op == "call_function" and _SWITCHES.search(called):
                switches += 1
            self.region[node] = switches

        self.gets_gradient: set[fx.Node] = set()
        wanted = memory(graph.find_nodes(op="placeholder"))  # a gradient may come back to what is written here
        for node in reversed(graph.nodes):
            passes_it_on = nodes.may_require_grad(node) and not self.gets_gradient.isdisjoint(nodes.readers(node))
            if passes_it_on or not nodes.name(node) or not wanted.isdisjoint(self.writes.get(node, ())):
                self.gets_gradient.add(node)
                wanted |= memory(list(filter(nodes.may_require_grad, node.all_input_nodes)))

    def writers(self, sources: Iterable[fx.Node], after: Any = None, before: Any = None) -> list[fx.Node]:
        """The nodes, in all the graph or between two, that may write to the memory of `sources`."""
        between = [writer for writer in self.writes if after is None or after < writer < before]
        read = memory(list(sources)) if between else set()
        return [writer for writer in between if not read.isdisjoint(self.writes[writer])]

    def depends_on_layout(self, node: fx.Node) -> bool:
        """Whether the node's memory is written to, leaves the graph, or is read by an operation that sees strides."""
        own, aliases = memory(node), [node]
        for alias in aliases:  # which grows
            for user in alias.users:
                if _SEES_STRIDES.search(nodes.name(user)):
                    return True
                aliases += [user] * (not own.isdisjoint(memory(user)))
        return bool(self.writers([node]))


def memory(values: Any) -> _Memory:
    """The storages behind a node, or a structure of them."""
    examples = leaves([nodes.example(node) for node in leaves(values)])
    return {graphs.storage_of(found) for found in examples if isinstance(found, Tensor)}


def is_repeatable(node: fx.Node) -> bool:
    """Whether the node is a known operation that draws no random numbers."""
    name = nodes.name(node)
    if not node.op.startswith("call") or nodes.is_idle_dropout(node):
        return True
    op: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    tags = [tag for overload in (op.overloads() if graphs.schemas(op) else ()) for tag in getattr(op, overload).tags]
    return not re.search("^$|dropout|gumbel", name) and torch.Tag.nondeterministic_seeded not in tags


def _written(node: fx.Node) -> _Memory:
    if not node.op.startswith("call") or nodes.is_idle_dropout(node):
        return set()
    schemas = graphs.schemas(node.target)
    if re.search("^$|batch_norm|instance_norm", nodes.name(node)) or _renorms(node):
        return memory(node.all_input_nodes)
    if nodes.is_in_place(node):
        return memory(node.args[:1]) or memory(node.all_input_nodes)
    if schemas and all(schema.is_mutable for schema in schemas):
        return memory(node.all_input_nodes)
    if getattr(node.target, "__module__", None) == "torch.nn.functional":  # `inplace` may be positional
        return memory(node.all_input_nodes) & memory(node)
    return memory(node.kwargs.get("out"))


def _renorms(node: fx.Node) -> bool:
    if node.target not in (torch.nn.functional.embedding, torch.nn.functional.embedding_bag):
        return False
    return inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("max_norm") is not None
