"""Splits a batch into lookups, and lays each one's output out as the `cat` or `stack` that follows would."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import fx

from . import nodes
from .effects import Effects
from .features import Feature


class Run(NamedTuple):
    """Neighbouring pieces of a `cat` or a `stack`, each of which is a feature's result, reshaped."""

    join: fx.Node
    first: int  # the position of its first piece
    features: tuple[Feature, ...]
    by_bag: bool  # whether the features take turns bag by bag, or each is whole


@dataclasses.dataclass
class Lookup:
    blocks: list[tuple[Feature, ...]]  # its features in order; those of a run are one block
    by_bag: bool  # the output is [B, widths]; otherwise it is flat, one feature after another
    runs: list[Run]

    @property
    def features(self) -> list[Feature]:
        return [feature for block in self.blocks for feature in block]


def pieces(join: fx.Node) -> tuple[list[fx.Node], int]:
    """The tensors of a `cat` or a `stack`, and its dimension; no tensors if it is another node."""
    default = {"cat": 0, "stack": 0, "hstack": 1}.get(nodes.name(join))
    found = None if default is None else nodes.bind(join, lambda tensors, dim=default: (tensors, dim))
    if (
        not found
        or nodes.tensor(join) is None
        or not isinstance(found[0], list | tuple)
        or not isinstance(found[1], int)
    ):
        return [], 0
    rank = nodes.example(join).dim()
    examples = [nodes.example(piece) for piece in found[0]]
    if any(piece is None or piece.dim() != rank - (nodes.name(join) == "stack") for piece in examples):
        return [], 0  # cat lets an empty 1-D tensor pass
    return list(found[0]), found[1] % rank


def lookups(batch: list[Feature], effects: Effects, has_size: Callable[[Any], bool]) -> list[Lookup]:
    """One, unless features differ in their gradient's kind or their bounds check, or fill `cat`s of unequal bags."""
    wanted = [f.table.sparse for f in batch if gets_gradient(f)] or [False]
    sparse = _grouped(batch, lambda f: f.table.sparse if gets_gradient(f) else wanted[0])
    checks = [feature.table.bounds_check for feature in batch]
    groups = [group for own in sparse for group in _grouped(own, lambda f: checks.index(f.table.bounds_check))]
    return [lookup for features in groups for lookup in _arrange(features, _runs(features, effects, has_size))]


def gets_gradient(feature: Feature) -> bool:
    return feature.trains and nodes.example(feature.table.weight).requires_grad


def _arrange(features: list[Feature], runs: list[Run]) -> list[Lookup]:
    placed: dict[Feature, Run] = {}
    for run in sorted(runs, key=lambda run: (not run.by_bag, -len(run.features))):
        if len(set(run.features)) == len(run.features) > 1 and placed.keys().isdisjoint(run.features):
            placed.update(dict.fromkeys(run.features, run))

    def lookup(members: list[Feature], by_bag: bool) -> Lookup:
        blocks = dict.fromkeys(placed[f].features if f in placed else (f,) for f in members)
        served = [run for run in runs if run.by_bag == by_bag and len(run.features) > 1 and run.features in blocks]
        return Lookup(list(blocks), by_bag, served)

    whole = [f for f in features if f in placed and not placed[f].by_bag]
    groups = _grouped([f for f in features if f not in whole], lambda feature: feature.bags)
    joined = [group for group in groups if any(feature in placed for feature in group)]
    loose = [group for group in groups if group not in joined]
    if not whole and len(loose) == 1:
        joined += [loose.pop()]
    flat = [*whole, *itertools.chain(*loose)]
    return [lookup(group, True) for group in joined] + ([lookup(flat, False)] if flat else [])


def _grouped(features: Iterable[Feature], key: Callable[[Feature], Any]) -> list[list[Feature]]:
    groups: list[tuple[Any, list[Feature]]] = []
    for feature in features:
        own = key(feature)
        if (group := next((members for other, members in groups if nodes.same(own, other)), None)) is None:
            groups.append((own, group := []))
        group.append(feature)
    return [members for _, members in groups]


def _runs(features: list[Feature], effects: Effects, has_size: Callable[[Any], bool]) -> list[Run]:
    views: dict[fx.Node, Feature] = {}
    for feature in features:
        pending = [feature.result]
        for view in pending:
            pending += [user for user in view.users if nodes.is_reshape(user, view)]
        if set(feature.chain).issuperset(effects.writers(pending)):
            region = effects.region[feature.result]
            views.update({view: feature for view in pending if effects.region.get(view) == region})

    runs = []
    for join in dict.fromkeys(user for view in views for user in view.users):
        tensors, dim = pieces(join)

        def is_by_bag(piece: fx.Node, join: fx.Node = join, dim: int = dim) -> bool | None:
            """None for a piece that no lookup can write in place."""
            if piece not in views or effects.region[join] != effects.region[piece]:
                return None
            shape = nodes.example(piece).shape
            if not all(map(has_size, shape)) or nodes.example(piece).dtype != nodes.example(join).dtype:
                return None
            outer = math.prod(shape[:dim])
            if nodes.same(outer, views[piece].bags):
                return True
            return False if nodes.same(outer, 1) else None

        for by_bag, group in itertools.groupby(enumerate(tensors), key=lambda item: is_by_bag(item[1])):
            positions, members = zip(*group, strict=True)
            if by_bag is not None:
                runs.append(Run(join, positions[0], tuple(views[piece] for piece in members), by_bag))
    return runs
