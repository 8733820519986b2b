"""Gathers features into batches, by moving each up to an earlier one where that cannot change a result."""

from torch import fx

from . import nodes
from .effects import Effects, is_repeatable, memory
from .features import Feature


class _Blocked(Exception):
    """Says why a feature cannot join a batch."""


def batches(features: list[Feature], effects: Effects) -> list[list[Feature]]:
    """Afterwards no node that reads a feature's result comes before the result of the last feature of its batch."""
    results = {feature.result: feature for feature in features}
    found: list[list[Feature]] = []
    for feature in sorted(features, key=lambda feature: feature.result):
        reason = None
        for batch in found:
            try:
                moves = _moves(feature, batch, results, effects)
            except _Blocked as blocked:
                reason = blocked
                continue
            for node in reversed(moves):
                batch[-1].result.append(node)
            batch.append(feature)
            break
        else:
            found.append([feature])
            if reason:
                feature.notes += (f"starts a batch, as {reason}",)
    return found


def _moves(feature: Feature, batch: list[Feature], results: dict[fx.Node, Feature], effects: Effects) -> list[fx.Node]:
    """The nodes that have to move up behind `batch` for the feature to join it: all that shapes its inputs."""
    last, own, other = batch[-1].result, nodes.example(feature.result), nodes.example(batch[0].result)
    if (own.dtype, own.device) != (other.dtype, other.device):
        raise _Blocked("its result has another dtype or device")
    moves, pending = {feature.result}, [feature.result]
    for node in pending:
        if effects.region[node] != effects.region[last]:
            raise _Blocked("autograd or autocast is switched before it")
        if not is_repeatable(node):
            raise _Blocked(f"it needs {node.name}, which is random or unknown")
        for source in (*node.all_input_nodes, *effects.writers(node.all_input_nodes, last, node)):
            if source in results and not source < batch[0].result:
                raise _Blocked(f"it depends on {results[source].table.spec.name}")
            if source > last and source not in moves:
                moves.add(source)
                pending.append(source)

    # A write may move only past nodes that cannot see it. The batch's own inputs are read at its end.
    for writer in moves.intersection(effects.writes).difference(feature.chain):
        passed, node = [source for member in batch for source in member.inputs], last.next
        while node is not writer:
            passed += [] if node in moves else node.all_input_nodes
            node = node.next
        if not effects.writes[writer].isdisjoint(memory(passed)):
            raise _Blocked(f"{writer.name} writes to its inputs")
    return sorted(moves)
