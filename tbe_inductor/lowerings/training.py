"""The lowerings of the ops that carry a gradient to an optimizer.

A graph that holds both a `submit` and the `update` that takes its gradients launches the update's kernels itself. Any
other cannot know what else the pass will bring, so its `submit` stays a call, and the host launches them.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .._compat import V, codegen, graphs, lowering, pytree
from ..launch import PendingGradient, Target, UpdatePlan, connected
from ..ops import training
from ..ops.training import TracedStep
from ..rules import Rule
from . import checks
from .launcher import GraphLauncher, Notes
from .ops import lowers

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.as_strided.default, aten.alias.default, aten.reshape.default, aten.view.default)


@lowers(training.submit)
def _(handle: Any, tables: list[Any], *arguments: Any) -> None:
    node = V.graph.current_node
    taker, sources = _taker(node), list(_arguments(node).values())[2:]
    last = taker or next(reversed(V.graph.graph.nodes))
    kept = fx.node.map_arg(sources, lambda source: _intact(source, node, last))
    if taker is None:
        for buffer in pytree.tree_leaves(kept):  # they are read after the graph has returned
            if hasattr(buffer, "get_name"):
                V.graph.never_reuse_buffers.update(codegen.with_bases(codegen.in_memory(buffer).get_name()))
        _call_host(training.submit, handle, tables, *kept)
    elif taker.target is training.update:
        Notes.of_graph().gradients.setdefault(taker, []).extend(training.gradients_of(*kept))


@lowers(training.update)
def _(handle: Any, weights: list[Any], state: list[Any], seeds: list[Any], hypers: Any, text: str) -> None:
    step, notes = TracedStep.parse(text), Notes.of_graph()
    if step.on_host and not step.in_backward:
        _call_host(training.update, handle, weights, state, seeds, hypers, text)
    targets, tensors, remaining_seeds = {}, iter(state), iter(seeds)
    for (number, key, first_hyper), weight in zip(step.tables, weights, strict=True):
        rule = Rule.by_key[key]
        count, *own = itertools.islice(tensors, 1 + len(rule.state))
        seed = next(remaining_seeds) if rule.stochastic_rounding else None
        targets[number] = Target(weight, rule, count, own, seed, first_hyper)
    for gradients in connected(notes.gradients.pop(V.graph.current_node, [])):
        _update(gradients, targets, hypers)


@lowers(training.discard)
def _(handle: Any, on_host: bool) -> None:
    if on_host:
        _call_host(training.discard, handle, on_host)


def _update(gradients: Sequence[PendingGradient], targets: dict[int, Target], hypers: Any) -> None:
    launcher = GraphLauncher(gradients[0].grad.get_device())
    launcher.after += Notes.of_graph().checked  # a bad batch of any lookup raises before any table changes
    plan = UpdatePlan(launcher, gradients, targets)
    checks.report_backward(launcher, plan.specs, plan.run(*plan.bind(gradients, launcher.contiguous(hypers))))


def _call_host(op: Any, *args: Any) -> None:
    """The handle comes first and is on the CPU, so the call stays out of CUDA graphs."""
    codegen.fallback(op)(*args)
    call: Any = next(node for node in reversed(V.graph.operations) if getattr(node, "op_overload", None) is op)
    if not V.graph.is_backward:  # no op names these as written, and the lookups that read them have to come first
        call.mutation_outputs += [codegen.mutation(call, table) for table in Notes.of_graph().hosted]


def _taker(submit: fx.Node) -> fx.Node | None:
    """The `update` that applies these gradients, or the `discard` that drops them, if the graph can do that alone."""
    handle = _source(_arguments(submit)["handle"])
    ops = (training.submit, training.update, training.discard)
    later = [node for node in _after(submit) if node.target in ops and _source(_arguments(node)["handle"]) is handle]
    taker = next((node for node in later if node.target is not training.submit), None)
    if taker is None or taker.target is training.discard:
        return None if taker is None or _arguments(taker)["on_host"] else taker
    arguments = _arguments(taker)
    step, weights = TracedStep.parse(arguments["text"]), set(map(_source, arguments["weights"]))
    if step.in_backward:  # the update belongs here, and can wait only while nothing could tell
        between = itertools.takewhile(lambda node: node is not taker, _after(submit))
        if any(n.target not in _COPIES and not weights.isdisjoint(map(_source, n.all_input_nodes)) for n in between):
            return None
    return None if step.on_host else taker


def _intact(source: fx.Node, submit: fx.Node, last: fx.Node) -> Any:
    """What `source` is lowered to, or a copy if that may change before it is read at `last`.

    Inductor takes `submit` for its last reader. And a graph's result may become a `.grad`, which hooks write to.
    """
    lowered, example = V.graph.env[source], source.meta.get("val")
    if not isinstance(example, torch.Tensor):
        return lowered
    shared = graphs.written_between(submit, last)
    if last.op == "output" and source in _arguments(submit)["grads"]:
        shared += last.all_input_nodes
    examples = [node.meta.get("val") for node in shared]
    if graphs.storage_of(example) in (graphs.storage_of(own) for own in examples if isinstance(own, torch.Tensor)):
        lowered = lowering.clone(lowered)
    return codegen.boxed(codegen.in_memory(lowered))


def _arguments(node: fx.Node) -> dict[str, Any]:
    return graphs.named_arguments(node.target, node.args, node.kwargs)


def _after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "output":
        yield node


def _source(node: fx.Node) -> fx.Node:
    """The input of which `node` is a copy or a view."""
    while node.target in _COPIES:
        node = node.all_input_nodes[0]
    return node
