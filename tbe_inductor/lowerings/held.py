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
from ..launch import PendingGradient
from ..meta import Batch
from ..ops import held, library, training
from ..ops.owners import HELD, decode_dtypes, encode_dtypes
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
    node, (spec, batch, grad, text, way) = inductor.current_node(), library.parse(args[:8])
    dtypes, uses = decode_dtypes(text), _uses(node.graph)
    tables = [i for i, dtype in enumerate(dtypes) if dtype]
    wanted = {tables[cast(int, user.args[1])]: uses[user] for user in node.users}
    results: dict[int, Any] = {}
    if "update" in wanted.values():
        # The update reads them later, and Inductor takes this op for their last reader.
        written = graphs.written_between(node, node.graph.output_node())
        kept: Any = fx.node.map_arg((*node.args[:3], node.args[5]), lambda source: intact(source, written))
        batch, grad = Batch(kept[0], kept[1], kept[2], batch.batch_sizes), kept[3]
        terms = {i: Terms([LookupTerm(spec, batch, grad, i)]) for i, use in wanted.items() if use == "update"}
        results.update(terms)
    for use, lower in (
        ("host", lambda *own: codegen.fallback(held.table_grads)(*own, way)),
        ("dense", inductor.lowering_of(library.table_grads)),
    ):
        if own := sorted(i for i in wanted if wanted[i] == use):
            found = lower(*args[:6], encode_dtypes([dtype if i in own else None for i, dtype in enumerate(dtypes)]))
            results.update(zip(own, found, strict=True))
    if "host" not in wanted.values():
        node.target = library.table_grads  # Inductor asks a kernel's node whether it has to stay out of CUDA graphs
    for i, example in zip(tables, node.meta["val"], strict=True):
        if wanted.get(i) == "dense":
            results[i] = inductor.to_device(results[i], example.device)
    return [results.get(i) for i in tables]


@lowers(held.earlier, gives_tensors=False)
def _(weight: Any, is_zeroed: bool, _: bool) -> Any:
    use = _uses(inductor.graph())[inductor.current_node()]
    if use == "update":
        return Terms([])
    return codegen.fallback(held.earlier)(weight, is_zeroed, use == "dense")


@lowers(held.penalty_grad)
def _(weight: Any, power: int, coefficient: Any, total: Any) -> Any:
    if _uses(inductor.graph())[inductor.current_node()] != "dense":
        return codegen.fallback(held.penalty_grad)(weight, power, coefficient, total)
    rows = inductor.lowering_of(aten.sign.default)(weight) if power == 1 else weight
    return inductor.lowering_of(aten.mul.Tensor)(rows, coefficient)


@lowers(held.outlasting, gives_tensors=False)
def _(grads: list[Any]) -> list[Any]:
    found: list[Any] = [None if isinstance(grad, Terms) else grad for grad in grads]
    numbers = [number for number, grad in enumerate(grads) if isinstance(grad, Terms)]
    examples = inductor.current_node().meta["val"]
    for spec, batch, grad, tables, _ in by_lookup(numbers, [grads[number] for number in numbers]):
        dtypes = encode_dtypes([None if number is None else examples[number].dtype for number in tables])
        made = codegen.fallback(held.table_grads)(*batch, spec.text, grad, dtypes, HELD)
        for number, own in zip([number for number in tables if number is not None], made, strict=True):
            found[number] = own if found[number] is None else codegen.fallback(held.add)(found[number], own)
    return found


def by_lookup(numbers: Sequence[int], grads: Sequence[Terms]) -> list[PendingGradient]:
    """A gradient for each lookup, or several if a table has its part twice."""
    found: list[PendingGradient] = []
    for number, terms in zip(numbers, grads, strict=True):
        for spec, batch, grad, table in terms.terms:
            fits = (i for i, own in enumerate(found) if own.batch is batch and own.tables[table] is None)
            if (position := next(fits, len(found))) == len(found):
                found.append(PendingGradient(spec, batch, grad, (None,) * len(spec.tables)))
            tables = found[position].tables
            found[position] = found[position]._replace(tables=(*tables[:table], number, *tables[table + 1 :]))
    return found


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
        is_made = node.target is operator.getitem and node.all_input_nodes[0].target is held.table_grads
        if is_made or node.target in (held.earlier, held.penalty_grad):
            groups[node] = {node}
        elif sources and all(source in groups for source in sources):
            merged = {node}.union(*(groups[source] for source in sources))
            groups.update(dict.fromkeys(merged, merged))

    # Compiled autograd leaves these behind, unused.
    blanks = {u for node in groups for u in node.users if u.target is aten.new_empty_strided.default and not u.users}
    for blank in blanks:
        codegen.replace_lowering(blank, lambda *_, **__: None)
    readers = {node: {u for member in group for u in member.users} - group - blanks for node, group in groups.items()}
    dense = {node for node in groups if not all(map(_takes_held, readers[node]))}

    def is_only_stepped(grad: fx.Node, update: fx.Node) -> bool:
        """Whether it is the sum of this graph's lookups alone, and nothing but `update` needs it as a tensor."""
        if grad not in groups or any(u is not update and u.target is not held.outlasting for u in readers[grad]):
            return False
        is_for_host = any(
            member.target is held.penalty_grad or (member.target is held.earlier and not member.args[1])
            for member in groups[grad]
        )
        return not is_for_host and any(member.target is operator.getitem for member in groups[grad])

    native: set[fx.Node] = set()
    for update in graph.find_nodes(op="call_function", target=training.update):
        arguments = graphs.named_arguments(training.update, update.args, update.kwargs)
        on_host = training.TracedStep.parse(arguments["text"]).on_host
        if not on_host and all(is_only_stepped(grad, update) for grad in arguments["grads"]):
            native.update(member for grad in arguments["grads"] for member in groups[grad])

    uses = {node: "dense" if node in dense else "update" if node in native else "host" for node in groups}
    for node in groups:
        if uses[node] == "dense" or not _sources(node):
            continue
        if node.target is not aten.add.Tensor:
            node.args, node.kwargs = tuple(_sources(node)), {}
            codegen.replace_lowering(node, lambda gradient: gradient)
        elif uses[node] == "update":
            codegen.replace_lowering(node, lambda first, second: Terms(first.terms + second.terms))
        else:
            node.target = held.add  # by whose tag Inductor keeps it out of CUDA graphs
    return inductor.attributes().setdefault("tbe_uses", uses)


inductor.keep_as_call(held.add)


def _takes_held(node: fx.Node) -> bool:
    if node.target is held.outlasting:
        return all(user.op == "output" for result in node.users for user in result.users)
    return node.op == "output" or node.target is training.update


def _sources(node: fx.Node) -> Sequence[Any]:
    """The tensors of which `node` is the copy or the sum."""
    if node.target is aten.add.Tensor:
        return () if node.kwargs else node.args
    source: Any = node.args[node.target is aten.copy.default] if node.target in _COPIES else None
    return [source] if isinstance(source, fx.Node) and source.meta["val"].dtype == node.meta["val"].dtype else ()
