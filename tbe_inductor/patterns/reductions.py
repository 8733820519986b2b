"""Leaves a gather to Inductor where that fuses it with all the work on its rows, and never stores them.

Its own bounds check would abort the process, from inside an OpenMP region. So it gets clamped ids, and ours raises.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import fx

from ..ops import stock
from ..runtime.loader import backend_for
from ..spec import FeatureSpec, Spec
from . import nodes
from .effects import Effects
from .features import Feature

REASON = "its rows are only reduced or combined, and Inductor fuses that with their gather"

_REDUCTIONS = ("sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "cosine_similarity", "pairwise_distance")
_POINTWISE = ("add", "sub", "mul", "div", "neg", "abs", "pow", "square", "expand", "expand_as", *nodes.CASTS)
aten = torch.ops.aten


def is_for_inductor(feature: Feature, effects: Effects) -> bool:
    """Never if a gradient comes back, as a backward needs the rows. An exported program is taken to be for serving."""
    node, length = feature.chain[0], math.prod(feature.shape[dim] for dim in feature.pooled_dims)
    is_exported = "example_value" not in node.meta
    if (feature.trains and not is_exported) or not nodes.same(length, 1) or nodes.name(node) != "embedding":
        return False
    if backend_for(nodes.example(node).device) != "cpp" or effects.writers([feature.ids, node]):
        return False
    is_sequence = not nodes.same(math.prod(feature.shape[1:]), 1)
    return _is_only_reduced(node) or (is_sequence and _is_only_combined(node))


def _is_only_reduced(rows: fx.Node) -> bool:
    return _readers_beyond(rows, _POINTWISE) <= {*_REDUCTIONS}


def _is_only_combined(rows: fx.Node) -> bool:
    """As attention does with a history. With one row a sample, batching the tables gains more than storing costs."""
    readers = _readers_beyond(rows, ()) - {"cat"}
    return bool(readers) and readers <= {*_POINTWISE, *_REDUCTIONS}


def _readers_beyond(rows: fx.Node, passed: Sequence[str]) -> set[str]:
    """The operations that the rows reach, through reshapes and through those that are `passed`."""
    reached, found = [rows], set()
    for source in reached:  # which grows
        for user in nodes.readers(source):
            if nodes.name(user) in passed or nodes.is_reshape(user, source):
                reached += [user] * (user not in reached)
            else:
                found.add(nodes.name(user))
    return found


def leave_to_inductor(graph: fx.Graph, features: list[Feature]) -> None:
    def call(target: object, *args: object) -> fx.Node:
        return graph.call_function(target, args)  # type: ignore[arg-type]

    by_shape: dict[str, list[fx.Node]] = {}  # those of one shape are checked in one loop
    for feature in features:
        with graph.inserting_before(feature.chain[0]):
            clamped = call(aten.clamp.default, feature.ids, 0, feature.table.spec.rows - 1)
            by_shape.setdefault(str(nodes.example(feature.ids).shape), []).append(
                call(aten.ne.Tensor, clamped, feature.ids)
            )
        feature.chain[0].replace_input_with(feature.ids, clamped)

    either = functools.partial(call, aten.logical_or.default)
    names = tuple(FeatureSpec(feature.table.spec.name, i) for i, feature in enumerate(features))
    spec = Spec(tuple(feature.table.spec for feature in features), names, True, torch.float32, "error", False, True)
    with graph.inserting_before(max(feature.chain[0] for feature in features)):
        flags = [call(aten.any.default, functools.reduce(either, own)) for own in by_shape.values()]
        ids, weights = [feature.ids for feature in features], [feature.table.weight for feature in features]
        call(stock.check_gather, functools.reduce(either, flags), ids, weights, spec.text)
