"""The pass: finds the lookups of a graph, and batches them."""

import functools
import logging
import re
from collections.abc import Callable

from torch import fx

from .._compat import graphs
from ..spec import Spec
from . import layout, nodes, reductions, schedule
from .effects import Effects
from .features import UNUSED, Feature, Skipped, recognise
from .pooling import with_pooling
from .report import Report
from .rewrite import Rewriter
from .sizes import Sizes

log = logging.getLogger("tbe_inductor.patterns")


def batch_lookups(
    module: fx.GraphModule, paths: dict[str, str] | None = None, report: Report | None = None, all_lookups: bool = False
) -> None:
    """Rewrites a graph of Dynamo's or export's in place. `paths` has the path of an input, by its node's name.

    With `all_lookups`, it also takes those that Inductor's own C++ does better.
    """
    # A subgraph's input has the name of the outer graph's.
    paths = {node.name: graphs.source_path(node) for node in module.graph.find_nodes(op="placeholder")} | (paths or {})
    is_explained, report = report is not None, report or Report()
    for child in module.modules():
        if isinstance(child, fx.GraphModule):
            _rewrite(child.graph, functools.partial(_table_name, paths), report, all_lookups or child is not module)
            child.recompile()
    if report.fused or report.skipped:
        is_slower = not is_explained and not {UNUSED, reductions.REASON}.issuperset(report.skipped.values())
        log.log(logging.WARNING if is_slower else logging.INFO, "%s", report)


def _table_name(paths: dict[str, str], weight: fx.Node) -> str:
    while weight.name not in paths and weight.all_input_nodes:  # rows that are computed go by their source
        weight = weight.all_input_nodes[0]
    outer = re.sub("_(true|false)_branch$", "", weight.name)
    return paths.get(outer, outer).removesuffix(".weight")


def _rewrite(graph: fx.Graph, name_of: Callable[[fx.Node], str], report: Report, all_lookups: bool) -> None:
    nodes.follow_writes(graph)
    features = []
    for node in graph.nodes:
        found = recognise(node, name_of)
        if isinstance(found, Skipped):
            report.skip(name_of(found.weight), found.reason)
        elif found:
            features.append(found)
        elif nodes.name(node) == "tbe_inductor::lookup":
            tables = zip(node.args[5], Spec.parse(node.args[4]).tables, strict=True)
            report.add([(name_of(weight), f"batched by its module, as {table.name!r}") for weight, table in tables])
    if not features:
        return

    effects, original = Effects(graph), set(graph.nodes)
    input_sizes = Sizes(graph).including(graph.find_nodes(op="placeholder"))
    features = _grow(features, effects, input_sizes)
    reduced = [feature for feature in features if not all_lookups and reductions.is_for_inductor(feature, effects)]
    features = [feature for feature in features if feature not in reduced]
    for batch in schedule.batches(features, effects):
        sizes = input_sizes.including(node for feature in batch for node in feature.inputs)
        rewriter, end = Rewriter(graph, batch, sizes, effects), batch[-1].result.next
        with graph.inserting_before(end):
            for lookup in layout.lookups(batch, effects, sizes.has):
                rewriter.add(lookup)
                members = set(lookup.features)
                report.add([(name_of(f.table.weight), _describe(f, lookup)) for f in batch if f in members])
        rewriter.finish(end)

    chains = {node for feature in features for node in feature.chain}
    for node in reversed(graph.nodes):
        if not node.users and (node not in original or node in chains or _is_view(node)):
            graph.erase_node(node)
    for feature in reduced:
        report.skip(name_of(feature.table.weight), reductions.REASON)
    if reduced:
        reductions.leave_to_inductor(graph, reduced)


def _grow(features: list[Feature], effects: Effects, sizes: Sizes) -> list[Feature]:
    """Extends each feature over its pooling, and notes whether a gradient can reach it."""
    claimed: set[fx.Node] = set()
    grown = []
    for feature in features:
        feature = with_pooling(feature, claimed, effects, sizes)
        feature.trains = feature.result in effects.gets_gradient and nodes.may_require_grad(feature.result)
        claimed.update(feature.chain)
        grown.append(feature)
    return grown


def _is_view(node: fx.Node) -> bool:
    return bool(node.args) and isinstance(node.args[0], fx.Node) and nodes.is_reshape(node, node.args[0])


def _describe(feature: Feature, lookup: layout.Lookup) -> str:
    spec = feature.table.spec
    kind = "masked " if spec.masked else "weighted " if feature.factors else ""
    words = [kind + spec.pooling if feature.is_pooled else "a row for each id"]
    if any(feature in run.features for run in lookup.runs):
        words.append("written into its cat")
    if feature.table.owner and feature.trains:
        words.append("fused update")
    return "; ".join([", ".join(words), *feature.notes])
