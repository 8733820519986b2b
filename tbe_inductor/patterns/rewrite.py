"""Replaces the features of a lookup by one call of our op."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..ops import library, owners, stock
from ..spec import FeatureSpec, Spec
from . import nodes
from .columns import Stretch, shared_casts
from .effects import Effects
from .features import Feature, Table
from .layout import Lookup, Run, gets_gradient, pieces
from .sizes import Sizes

aten = torch.ops.aten


class Rewriter:
    """Serves one batch. New nodes go at the graph's point of insertion, which is right behind the batch."""

    def __init__(self, graph: fx.Graph, batch: Sequence[Feature], sizes: Sizes, effects: Effects) -> None:
        self.graph, self.size, self.effects = graph, sizes, effects
        self.parts: dict[Feature | Run, fx.Node] = {}  # of the lookups' outputs
        self.columns = shared_casts(batch, effects)
        self.casts: dict[Stretch, fx.Node] = {}

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(target, args, kwargs)

    def reshape(self, node: fx.Node, shape: Sequence[Any]) -> fx.Node:
        if nodes.example(node) is not None and nodes.same(nodes.example(node).shape, shape):
            return node
        return self.call(aten.reshape.default, node, list(map(self.size, shape)))

    def add(self, lookup: Lookup) -> None:
        output = self._look_up(lookup.features, lookup.by_bag)

        def extent(features: Sequence[Feature]) -> Any:
            return sum(f.table.spec.dim * (1 if lookup.by_bag else f.bags) for f in features)

        def split(whole: fx.Node, groups: Sequence[Sequence[Feature]]) -> list[fx.Node]:
            """Not slices, whose gradients would each be as large as the whole."""
            if len(groups) == 1:
                return [whole]
            parts = self.call(aten.split_with_sizes.default, whole, [self.size(extent(g)) for g in groups], -1)
            return [self.call(operator.getitem, parts, position) for position in range(len(groups))]

        for block, whole in zip(lookup.blocks, split(output, lookup.blocks), strict=True):
            for feature, part in zip(block, split(whole, [[feature] for feature in block]), strict=True):
                self.parts[feature] = self.reshape(part, nodes.example(feature.result).shape)
            for run in lookup.runs:
                if run.features == block:
                    self.parts[run] = self.reshape(whole, _shape_of(run))

    def _look_up(self, features: list[Feature], by_bag: bool) -> fx.Node:
        positions: dict[tuple[Table, bool], int] = {}
        feature_specs = [
            FeatureSpec(_name_of(f), positions.setdefault((f.table, f.trains), len(positions))) for f in features
        ]
        tables = [table if trains else self._detached(table) for table, trains in positions]
        spec = Spec(
            tuple(table.spec for table in tables),
            tuple(feature_specs),
            pooled=True,
            output_dtype=nodes.example(features[0].result).dtype,
            bounds_check=features[0].table.bounds_check,
            sparse=any(f.table.sparse and gets_gradient(f) for f in features),
            stock=True,
        )
        ids = list(map(self._ids, features))
        bags = [self.size(feature.bags) for feature in features]
        lengths = [self.size(math.prod(f.shape[dim] for dim in f.pooled_dims)) for f in features]
        packed = self.call(stock.pack, ids, [feature.offsets for feature in features], bags, lengths)
        batch: list[Any] = [self.call(operator.getitem, packed, position) for position in range(2)]
        batch += [self._weights(features), None if by_bag else bags]
        weights, row_maps = [table.weight for table in tables], [table.row_map for table in tables if table.row_map]
        owned = owners.join([table.owner for table in tables])
        return self.call(library.lookup, *batch, spec.text, weights, None, owned, None, row_maps or None)

    def _ids(self, feature: Feature) -> fx.Node:
        if feature not in self.columns or _is_permuted(feature):
            return self._by_bag(feature, feature.ids)
        stretch, column = self.columns[feature]
        if stretch not in self.casts:
            columns = self.call(aten.slice.Tensor, stretch.matrix, 1, stretch.start, stretch.end)
            self.casts[stretch] = self.call(aten.to.dtype, columns, stretch.dtype)
        return self.call(aten.select.int, self.casts[stretch], 1, column)

    def _detached(self, table: Table) -> Table:
        """In a batch it would get a gradient of zeros, where PyTorch gives it none."""
        return Table(self.call(aten.detach.default, table.weight), table.spec, row_map=table.row_map)

    def _by_bag(self, feature: Feature, per_id: fx.Node) -> fx.Node:
        """Flattens a tensor that has an element for each id, with the ids of each bag together."""
        if _is_permuted(feature):
            per_id = self.call(aten.permute.default, self.reshape(per_id, feature.shape), _bags_first(feature))
        return self.reshape(per_id, [math.prod(feature.shape)])

    def _weights(self, features: list[Feature]) -> fx.Node | None:
        if not any(feature.factors for feature in features):
            return None
        parts = []
        for is_weighted, group in itertools.groupby(features, key=lambda feature: bool(feature.factors)):
            if is_weighted:
                parts += [self._by_bag(feature, self._weights_of(feature)) for feature in group]
            else:
                parts.append(self._ones(features[0], [sum(math.prod(feature.shape) for feature in group)]))
        return self.call(aten.cat.default, parts)

    def _ones(self, like: Feature, shape: Sequence[Any]) -> fx.Node:
        return self.call(aten.new_ones.default, like.ids, list(map(self.size, shape)), dtype=torch.float32)

    def _weights_of(self, feature: Feature) -> fx.Node:
        current = feature.factors[0].shape
        weights = self._ones(feature, current)
        masks = [factor for factor in feature.factors[:-1] if factor.op in ("keep", "drop")]
        # Masks come again at the end, or an infinite factor would give a masked id's row a gradient of NaN.
        for op, operand, fit, shape in (*feature.factors, *masks):
            weights, current = weights if nodes.same(current, shape) else self.reshape(weights, shape), shape
            if fit == "column":
                operand = self.call(aten.select.int, operand, -1, 0)
            elif fit == "reshape":
                operand = self.reshape(operand, shape)
            if op == "keep":
                operand = self.call(aten.logical_not.default, operand)
            if op in ("keep", "drop"):
                weights = self.call(aten.masked_fill.Scalar, weights, operand, 0)
            else:
                weights = self.call(aten.mul.Tensor if op == "mul" else aten.div.Tensor, weights, operand)
        return weights if feature.trains else self.call(aten.detach.default, weights)

    def finish(self, end: fx.Node) -> None:
        """Makes the graph use the new nodes, which stand before `end`.

        Nodes are changed in place, as other batches refer to them.
        """
        runs = [run for run in self.parts if isinstance(run, Run)]
        for join in dict.fromkeys(run.join for run in runs):
            self._join(join, [run for run in runs if run.join is join])
        for feature, part in self.parts.items():
            if isinstance(feature, Feature):
                end.prepend(feature.result)
                self._replace(feature.result, part)

    def _replace(self, node: fx.Node, part: fx.Node) -> None:
        """By a copy, if the model could tell that `part` is a piece of a wider tensor."""
        if self.effects.depends_on_layout(node):
            _become(node, aten.clone.default, part, memory_format=torch.contiguous_format)
        else:
            _become(node, aten.alias.default, part)

    def _join(self, join: fx.Node, runs: list[Run]) -> None:
        tensors, dim = pieces(join)
        if nodes.name(join) == "stack":
            with self.graph.inserting_before(join):
                tensors = [self.call(aten.unsqueeze.default, tensor, dim) for tensor in tensors]
        for run in sorted(runs, key=lambda run: -run.first):
            tensors[run.first : run.first + len(run.features)] = [self.parts[run]]
        if len(tensors) == 1:
            self._replace(join, tensors[0])
        else:
            _become(join, aten.cat.default, tensors, dim)


def _become(node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, kwargs


def _bags_first(feature: Feature) -> list[int]:
    return sorted(range(len(feature.shape)), key=lambda dim: dim in feature.pooled_dims)


def _is_permuted(feature: Feature) -> bool:
    return _bags_first(feature) != list(range(len(feature.shape)))


def _name_of(feature: Feature) -> str:
    return f"input.permute{tuple(_bags_first(feature))}" if _is_permuted(feature) else feature.table.spec.name


def _shape_of(run: Run) -> list[Any]:
    tensors, dim = pieces(run.join)
    shapes = [list(nodes.example(piece).shape) for piece in tensors[run.first : run.first + len(run.features)]]
    if nodes.name(run.join) == "stack":
        return [*shapes[0][:dim], len(shapes), *shapes[0][dim:]]
    return [*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]]
