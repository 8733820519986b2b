"""Finds the lookups that go round a fused table's module, and its penalties, so that its gradient stays held."""

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ..ops import owners, powers
from ..ops.powers import Power
from ..ops.stock import single_spec, stock_lookup
from ..spec import INDEX_DTYPES
from . import nodes
from .features import Feature, recognise


def find_fused(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Puts our ops in the place of torch's lookups, indexing and penalties, for the inputs that are our tables.

    No guard is needed: a held gradient is right for any table, and only slower for one that no optimizer of ours has.
    """
    for weight, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if (owner := owners.of(value)) and owner.placement == "device":
            _take_lookups(weight, owner, len(value))
            if owners.takes_penalties(value):
                _take_penalties(weight, tuple(value.shape))
            if others := [user for user in weight.users if _is_other_use(user)]:
                owner.other_use, owner.until_watch = owner.other_use or _describe(others[0]), math.inf
            module.recompile()


def _take_lookups(weight: fx.Node, owner: owners.Owner, rows: int) -> None:
    for user in list(weight.users):
        if (ids := _ids_of(user, weight)) is not None:
            ids = _wrapped(user, ids, rows) if user.target is operator.getitem else ids
            user.op, user.target, user.args, user.kwargs = "call_function", functional.embedding, (ids, weight), {}
        is_stock = user.target in (functional.embedding, functional.embedding_bag)
        if (
            is_stock
            and isinstance(own := recognise(user, lambda _: owner.name), Feature)
            and own.table.weight is weight
        ):
            table = own.table.spec._replace(reads_padding=False)
            spec = single_spec(table, own.is_pooled, nodes.example(user).dtype, own.table.sparse)
            scales = own.factors[0].operand if own.factors else None
            user.target, user.kwargs = stock_lookup, {}
            user.args = own.ids, own.offsets, scales, own.has_last_offset, spec, weight, None, owner.text


def _take_penalties(weight: fx.Node, shape: tuple[int, ...]) -> None:
    found = {weight: Power(weight, shape)}
    for node in list(weight.graph.nodes):
        if not any(source in found for source in node.all_input_nodes):
            continue
        # One that has other users may be written to by them.
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda own: found.get(own, own) if own is weight or len(own.users) == 1 else own
        )
        is_simple = nodes.may_require_grad(node) and not nodes.is_in_place(node)
        if is_simple and (power := powers.follow(nodes.name(node), args, kwargs, _is_scalar)):
            found[node] = power
            if power.is_number:
                node.replace_all_uses_with(power.value(functools.partial(_call, node)))
    for node in reversed(found):
        if node is not weight and not node.users:
            node.graph.erase_node(node)


def _is_scalar(value: Any) -> bool:
    example = nodes.example(value)
    if isinstance(example, torch.Tensor):
        return powers.is_scalar(example)
    return isinstance(example, int | float | torch.SymInt | torch.SymFloat)


def _is_other_use(node: fx.Node) -> bool:
    is_ours = nodes.name(node).startswith(("tbe_inductor::", "embedding"))
    return not is_ours and getattr(nodes.example(node), "grad_fn", None) is not None


def _describe(node: fx.Node) -> str:
    name = node.args[1] if node.target is getattr else nodes.name(node) or node.name
    places = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return f"`{name}` at {':'.join(places[-1])}" if places else f"`{name}`"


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
    return _call(before, torch.where, _call(before, torch.lt, ids, 0), _call(before, torch.add, ids, rows), ids)


def _call(before: fx.Node, target: Any, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before), nodes.example(args[0]).fake_mode, torch.enable_grad():
        node = before.graph.call_function(target, args)
        node.meta["example_value"] = target(*fx.node.map_arg(args, nodes.example))
    return node
