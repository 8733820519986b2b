"""Gathers features into batches, by moving each up to an earlier one where that cannot change a result."""

from collections.abc import Iterable

from torch import fx

from . import nodes
from .features import Feature


class Effects:
    """All that ties a graph's nodes to their places, beside their arguments. Dynamo's graphs are not functional."""

    def __init__(self, graph: fx.Graph) -> None:
        self.writes = {node: written for node in graph.nodes if (written := nodes.written(node))}
        self.region: dict[fx.Node, int] = {}  # within one, autograd and autocast stay on or off
        switches = 0
        for node in graph.nodes:
            self.region[node] = switches = switches + nodes.switches_mode(node)
        self.gets_gradient: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            passes_it_on = nodes.may_require_grad(node) and not self.gets_gradient.isdisjoint(nodes.readers(node))
            if passes_it_on or node.op == "output" or node in self.writes:
                self.gets_gradient.add(node)

    def overwrites(self, sources: Iterable[fx.Node], after: fx.Node, before: fx.Node) -> bool:
        """Whether a node between these two may write to the memory of `sources`."""
        between = [written for writer, written in self.writes.items() if after < writer < before]
        return bool(between) and not nodes.memory(list(sources)).isdisjoint(set().union(*between))

    def is_whole(self, feature: Feature) -> bool:
        """Whether the feature's nodes can be replaced by one that stands where the last of them does."""
        first, last = feature.chain[0], feature.result
        return self.region[first] == self.region[last] and not self.overwrites(feature.inputs, first, last)


def batches(features: list[Feature], effects: Effects) -> list[list[Feature]]:
    """Afterwards no node that reads a feature's result comes before the result of the last feature of its batch."""
    results = {feature.result for feature in features}
    found: list[list[Feature]] = []
    for feature in sorted(features, key=lambda feature: feature.result):
        for batch in found:
            if moves := _moves(feature, batch, results, effects):
                for node in reversed(moves):
                    batch[-1].result.append(node)
                batch.append(feature)
                break
        else:
            found.append([feature])
    return found


def _moves(feature: Feature, batch: list[Feature], results: set[fx.Node], effects: Effects) -> list[fx.Node] | None:
    """The nodes that have to move up behind `batch` for the feature to join it; None if one of them cannot."""
    last, own, other = batch[-1].result, nodes.example(feature.result), nodes.example(batch[0].result)
    if (own.dtype, own.device) != (other.dtype, other.device):
        return None
    moves = {feature.result: None}
    pending = [feature.result]
    for node in pending:
        if effects.region[node] != effects.region[last] or not (node in feature.chain or nodes.is_movable(node)):
            return None
        sources = [source for source in node.all_input_nodes if source not in feature.chain]
        if effects.overwrites(sources, last, node):
            return None
        for source in node.all_input_nodes:
            if source in results and not source < batch[0].result:
                return None
            if source > last and source not in moves:
                moves[source] = None
                pending.append(source)
    return sorted(moves)
