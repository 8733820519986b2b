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

from ..ops import owners, selection
from ..ops.stock import single_spec, stock_lookup
from ..spec import INDEX_DTYPES
from . import nodes
from .features import Feature, recognise
from .totals import take_penalties

aten = torch.ops.aten


def find_fused(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Puts our ops in the place of torch's lookups, indexing and penalties, for the inputs that are our tables.

    No guard is needed: a held gradient is right for any table, and only slower for one that no optimizer of ours has.
    """
    inputs_of = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    owned = {weight: owner for weight, value in inputs_of.items() if (owner := owners.of(value))}
    owned = {weight: owner for weight, owner in owned.items() if owner.placement == "device"}
    if not owned:
        return
    for weight, owner in owned.items():
        _take_lookups(weight, owner, len(inputs_of[weight]))
    penalised = [weight for weight in owned if owners.takes_penalties(inputs_of[weight])]
    take_penalties(module.graph, {weight: tuple(inputs_of[weight].shape) for weight in penalised})
    for weight, owner in owned.items():
        if others := [user for user in weight.users if _is_other_use(user)]:
            owner.other_use, owner.until_watch = owner.other_use or _describe(others[0]), math.inf
    module.recompile()


def _take_lookups(weight: fx.Node, owner: owners.Owner, rows: int) -> None:
    for user in list(weight.users):
        if found := _selection(user, weight):
            ids = _wrapped(user, found.ids, rows) if found.is_subscript else found.ids
            rows_read = nodes.call_before(user, functional.embedding, ids, weight)
            rows_read.meta["stack_trace"] = user.meta.get("stack_trace")
            user.replace_all_uses_with(_columns(user, rows_read, found.columns))
            user.graph.erase_node(user)
            user = rows_read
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


def _is_other_use(node: fx.Node) -> bool:
    is_ours = nodes.name(node).startswith(("tbe_inductor::", "embedding"))
    return not is_ours and getattr(nodes.example(node), "grad_fn", None) is not None


def _describe(node: fx.Node) -> str:
    name = node.args[1] if node.target is getattr else nodes.name(node) or node.name
    places = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return f"`{name}` at {':'.join(places[-1])}" if places else f"`{name}`"


def _selection(node: fx.Node, weight: fx.Node) -> selection.Selection | None:
    found = selection.of(nodes.name(node), node.args, node.kwargs)
    if not found or found.weight is not weight or not isinstance(found.ids, fx.Node):
        return None
    ids, rows = nodes.tensor(found.ids), nodes.tensor(node)
    is_alike = ids is not None and rows is not None and (rows.dim(), rows.device) == (ids.dim() + 1, ids.device)
    return found if is_alike and ids.dtype in INDEX_DTYPES else None


def _columns(before: fx.Node, rows: fx.Node, columns: slice | None) -> fx.Node:
    call = functools.partial(nodes.call_before, before)
    return rows if columns is None else call(aten.contiguous.default, call(operator.getitem, rows, (..., columns)))


def _wrapped(before: fx.Node, ids: fx.Node, rows: int) -> fx.Node:
    """A negative index counts from the end."""
    call = functools.partial(nodes.call_before, before)
    return call(torch.where, call(torch.lt, ids, 0), call(torch.add, ids, rows), ids)
