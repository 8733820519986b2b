"""The lowering of held gradients, which a traced graph takes for dense tensors. What uses one decides what it is.

| Its uses, through copies and sums of such gradients | It is                                      |
|-----------------------------------------------------|--------------------------------------------|
| The `update` of a whole step                        | Never made: the update reads ids and rows  |
| The graph's result, or an `update` on the host      | A `HeldGradient`, which one host call makes |
| Any other                                           | Dense, from `table_grads`                  |
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from .._compat import codegen, graphs, inductor
from ..meta import Batch
from ..ops import held, library, training
from ..ops.owners import decode_dtypes, encode_dtypes
from ..spec import Spec
from .ops import lowers

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.copy.default)


class LookupTerm(NamedTuple):
    """A term of a gradient that only the graph's own update reads."""

    spec: Spec
    batch: Batch
    grad: Any
    table: int


@dataclasses.dataclass(eq=False)
class Terms:
    """Stands in for a lowered tensor."""

    terms: list[LookupTerm]


@lowers(held.table_grads, gives_tensors=False)
def _(*args: Any) -> list[Any]:
    node, (spec, batch, grad, text) = inductor.current_node(), library.parse(args[:7])
    dtypes, uses = decode_dtypes(text), _uses(node.graph)
    tables = [i for i, dtype in enumerate(dtypes) if dtype]
    wanted = {tables[cast(int, user.args[1])]: uses[user] for user in node.users}
    results: dict[int, Any] = {}
    if "update" in wanted.values():
        # The update reads them later, and Inductor takes this op for their last reader.
        written = graphs.written_between(node, node.graph.output_node())
        kept: Any = fx.node.map_arg((*node.args[:3], node.args[5]), lambda source: intact(source, written))
        batch, grad = Batch(kept[0], kept[1], kept[2], batch.batch_sizes), kept[3]
        results.update({i: Terms([LookupTerm(spec, batch, grad, i)]) for i, use in wanted.items() if use == "update"})
    for use, lower in (
        ("host", codegen.fallback(held.table_grads)),
        ("dense", inductor.lowering_of(library.table_grads)),
    ):
        if own := sorted(i for i in wanted if wanted[i] == use):
            found = lower(*args[:6], encode_dtypes([dtype if i in own else None for i, dtype in enumerate(dtypes)]))
            results.update(zip(own, found, strict=True))
    for i, example in zip(tables, node.meta["val"], strict=True):
        if wanted.get(i) == "dense":
            results[i] = inductor.to_device(results[i], example.device)
    return [results.get(i) for i in tables]


def intact(source: fx.Node, written: Sequence[fx.Node]) -> Any:
    """What `source` is lowered to, or a copy if it shares memory with one of `written`."""
    lowered = inductor.lowered(source)
    return inductor.clone(lowered) if graphs.shares_memory(source, written) else lowered


def _uses(graph: fx.Graph) -> dict[fx.Node, str]:
    """Says "update", "host" or "dense" of each gradient, and has Inductor lower their copies and sums to match."""
    if "tbe_uses" in inductor.attributes():
        return inductor.attributes()["tbe_uses"]
    groups: dict[fx.Node, set[fx.Node]] = {}  # of the gradients that are summed, or copies of one another
    for node in graph.nodes:
        sources = _sources(node)
        if node.target is operator.getitem and node.all_input_nodes[0].target is held.table_grads:
            groups[node] = {node}
        elif sources and all(source in groups for source in sources):
            merged = {node}.union(*(groups[source] for source in sources))
            groups.update(dict.fromkeys(merged, merged))

    # Compiled autograd leaves these behind, unused.
    blanks = {u for node in groups for u in node.users if u.target is aten.new_empty_strided.default and not u.users}
    for blank in blanks:
        codegen.replace_lowering(blank, lambda *_, **__: None)
    readers = {node: {u for member in group for u in member.users} - group - blanks for node, group in groups.items()}
    dense = {
        node for node in groups if any(u.op != "output" and u.target is not training.update for u in readers[node])
    }
    native: set[fx.Node] = set()
    for update in graph.find_nodes(op="call_function", target=training.update):
        arguments = graphs.named_arguments(training.update, update.args, update.kwargs)
        is_alone = all(readers.get(grad) == {update} for grad in arguments["grads"])
        if is_alone and not training.TracedStep.parse(arguments["text"]).on_host:
            native.update(member for grad in arguments["grads"] for member in groups[grad])

    uses = {node: "dense" if node in dense else "update" if node in native else "host" for node in groups}
    for node in groups:
        if uses[node] != "dense" and node.target is not operator.getitem:
            if node.target is aten.add.Tensor:
                codegen.replace_lowering(node, lambda a, b: _add(a, b))
            else:
                node.args, node.kwargs = tuple(_sources(node)), {}
                codegen.replace_lowering(node, lambda gradient: gradient)
    return inductor.attributes().setdefault("tbe_uses", uses)


def _add(first: Any, second: Any) -> Any:
    return Terms(first.terms + second.terms) if isinstance(first, Terms) else codegen.fallback(held.add)(first, second)


def _sources(node: fx.Node) -> Sequence[Any]:
    """The tensors of which `node` is the copy or the sum."""
    if node.target is aten.add.Tensor:
        return () if node.kwargs else node.args
    source: Any = node.args[node.target is aten.copy.default] if node.target in _COPIES else None
    return [source] if isinstance(source, fx.Node) and source.meta["val"].dtype == node.meta["val"].dtype else ()
