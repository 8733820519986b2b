"""The lowerings of the ops that carry a gradient to an optimizer.

A graph that holds both a `submit` and the `update` that takes its gradients launches the update's kernels itself. Any
other cannot know what else the pass will bring, so its `submit` stays a call, and the host launches them.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .._compat import codegen, graphs, inductor, leaves
from ..launch import PendingGradient, SweepPlan, Target, UpdatePlan, connected
from ..ops import held, training
from ..ops.owners import encode_dtypes
from ..ops.training import TracedStep
from ..rules import Rule
from . import checks
from .held import Terms, intact
from .launcher import GraphLauncher, LoweringState
from .ops import lowers

aten = torch.ops.aten
_VIEWS = (aten.as_strided.default, aten.alias.default, aten.reshape.default, aten.view.default)
_COPIES = (aten.clone.default, *_VIEWS)


@lowers(training.submit)
def _(handle: Any, tables: list[Any], after: list[Any], *arguments: Any) -> None:
    node = inductor.current_node()
    taker, sources = _taker(node), list(_arguments(node).values())[3:]
    last = taker or inductor.graph().output_node()
    kept = fx.node.map_arg(sources, lambda source: _kept(source, node, last))
    if taker is None:
        for buffer in leaves(kept):  # they are read after the graph has returned
            if inductor.is_buffer(buffer):
                inductor.keep_from_reuse(codegen.with_bases(inductor.name_of(codegen.in_memory(buffer))))
        _call_host(training.submit, handle, tables, after, *kept)
    else:
        LoweringState.of_graph().gradients.setdefault(taker, []).extend(training.gradients_of(*kept))


@lowers(training.update)
def _(
    handle: Any, weights: list[Any], state: list[Any], seeds: list[Any], grads: list[Any], hypers: Any, text: str
) -> None:
    step, gradients = TracedStep.parse(text), LoweringState.of_graph().gradients.pop(inductor.current_node(), [])
    targets, sweeps, tensors, remaining_seeds = {}, [], iter(state), iter(seeds)
    for table, weight in zip(step.tables, weights, strict=True):
        rule, count = Rule.by_key[table.rule], next(tensors) if table.is_counted else None
        own, seed = [next(tensors) for _ in rule.state], next(remaining_seeds) if rule.stochastic_rounding else None
        target = targets[table.number] = Target(weight, rule, count, own, seed, table.first_hyper)
        if table.sweep:
            sweeps.append((target._replace(rule=Rule.by_key[table.sweep]), table.visits_all))

    if not all(isinstance(grad, Terms) for grad in grads):
        for spec, batch, grad, numbers in gradients:  # they have to be part of the same update
            dtypes = encode_dtypes([None if n is None else targets[n].weight.dtype for n in numbers])
            grads = [
                *grads,
                *GraphLauncher(inductor.device_of(grad)).call(held.table_grads, *batch, spec.text, grad, dtypes),
            ]
            step = step._replace(graded=[*step.graded, *(n for n in numbers if n is not None)])
        _call_host(training.update, handle, weights, state, seeds, grads, hypers, step.text)
        return
    for group in connected([*gradients, *_gradients_of(step.graded, grads)]):
        _update(group, targets, hypers)
    if sweeps:
        launcher = GraphLauncher(inductor.device_of(hypers))
        SweepPlan(launcher, sweeps).run(launcher.contiguous(hypers))


def _gradients_of(numbers: Sequence[int], grads: Sequence[Terms]) -> list[PendingGradient]:
    """One for each lookup, unless a table has its part twice."""
    found: list[PendingGradient] = []
    for number, (spec, batch, grad, table) in (
        (n, term) for n, terms in zip(numbers, grads, strict=True) for term in terms.terms
    ):
        position = next((i for i, g in enumerate(found) if g.batch is batch and g.tables[table] is None), len(found))
        if position == len(found):
            found.append(PendingGradient(spec, batch, grad, (None,) * len(spec.tables)))
        tables = found[position].tables
        found[position] = found[position]._replace(tables=(*tables[:table], number, *tables[table + 1 :]))
    return found


def _update(gradients: Sequence[PendingGradient], targets: dict[int, Target], hypers: Any) -> None:
    launcher = GraphLauncher(inductor.device_of(gradients[0].grad))
    launcher.after += (
        LoweringState.of_graph().bounds_errors
    )  # a bad batch of any lookup raises before any table changes
    plan = UpdatePlan(launcher, gradients, targets)
    checks.report_backward(launcher, plan.specs, plan.run(*plan.bind(gradients, launcher.contiguous(hypers))))


def _call_host(op: Any, *args: Any) -> None:
    """The handle comes first and is on the CPU, so the call stays out of CUDA graphs."""
    codegen.fallback(op)(*args)
    if not inductor.is_backward():  # no op names these as written, and the lookups that read them have to come first
        codegen.mark_written(inductor.last_call(op), LoweringState.of_graph().hosted)


def _taker(submit: fx.Node) -> fx.Node | None:
    """The `update` that can apply these gradients. They are due here, and can wait only while nothing could tell."""
    handle = _source(_arguments(submit)["handle"])
    updates = (node for node in _after(submit) if node.target is training.update)
    taker = next((node for node in updates if _source(_arguments(node)["handle"]) is handle), None)
    if taker is None or TracedStep.parse(_arguments(taker)["text"]).on_host:
        return None
    weights = {_source(table, _VIEWS) for table in _arguments(submit)["tables"]}
    between = itertools.takewhile(lambda node: node is not taker, _after(submit))
    readers = (node for node in between if node.target not in _VIEWS)
    return None if any(_source(read, _VIEWS) in weights for node in readers for read in node.all_input_nodes) else taker


def _kept(source: fx.Node, submit: fx.Node, last: fx.Node) -> Any:
    """What `source` is lowered to, or a copy if that may change before it is read at `last`.

    Inductor takes `submit` for its last reader. And a graph's result may become a `.grad`, which hooks write to.
    """
    if not isinstance(source.meta.get("val"), torch.Tensor):
        return inductor.lowered(source)
    shared = graphs.written_between(submit, last)
    if last.op == "output" and source in _arguments(submit)["grads"]:
        shared += last.all_input_nodes
    return codegen.boxed(codegen.in_memory(intact(source, shared)))


def _arguments(node: fx.Node) -> dict[str, Any]:
    return graphs.named_arguments(node.target, node.args, node.kwargs)


def _after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "output":
        yield node


def _source(node: fx.Node, through: Sequence[Any] = _COPIES) -> fx.Node:
    """The input of which `node` is a copy or a view."""
    while node.target in through:
        node = node.all_input_nodes[0]
    return node
