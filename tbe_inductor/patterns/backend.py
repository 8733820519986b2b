"""The three ways to the patterns: `backend="tbe"`, `tbe.fuse` and `tbe.explain`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from .._compat import dry_run, graphs
from ..errors import ArgumentTypeError
from ..memory import gather_pages
from ..ops import library
from .batching import batch_lookups
from .report import Report


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Inductor, on a graph whose lookups are batched. That comes first, so Inductor's caches key on the result."""
    batch_lookups(module)
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(value, nn.Parameter) and any(user.target is library.lookup for user in node.users):
            gather_pages(value)
    return graphs.inductor(module, inputs, mode, options)


backend.reset = graphs.reset_inductor  # type: ignore[attr-defined]
graphs.add_backend_entry_point("tbe", f"{__name__}:backend")


def fuse(program: ExportedProgram) -> ExportedProgram:
    """A program that batches the lookups of `program`, and shares its tensors. `program` stays as it is."""
    if not isinstance(program, ExportedProgram):
        raise ArgumentTypeError(
            f"fuse() takes what torch.export.export returns, not {type(program).__name__}. "
            'For a model, use torch.compile(model, backend="tbe").'
        )
    program, signature = graphs.with_own_graph(program), program.graph_signature
    batch_lookups(program.graph_module, {**signature.inputs_to_parameters, **signature.inputs_to_buffers})
    return program.run_decompositions({})  # tracing again gives the new nodes their metadata


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Says what `backend="tbe"` batches in `model(*args, **kwargs)`, and why it leaves the rest.

    It calls the model once, and restores its running statistics and the random state.
    """
    if not callable(model):
        raise ArgumentTypeError(f"explain() takes a model and its arguments, not {type(model).__name__}.")
    model, report = graphs.uncompiled(model), Report()
    root = model if isinstance(model, nn.Module) else nn.Module()
    paths = {id(tensor): path for path, tensor in itertools.chain(root.named_buffers(), root.named_parameters())}

    def collect(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        batch_lookups(module, {node.name: paths[id(x)] for node, x in placeholders if id(x) in paths}, report)
        return module.forward

    norms = [module for module in root.modules() if getattr(module, "track_running_stats", False)]
    saved = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    try:
        with (
            dry_run.traced(model, collect) as traced,
            torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())),
        ):
            traced(*args, **kwargs)
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)

    seen = {*itertools.chain(*report.fused), *report.skipped}
    for table in root.modules():
        if isinstance(table, nn.Embedding | nn.EmbeddingBag):
            name = paths.get(id(table.weight), "").removesuffix(".weight")
            if name and name not in seen:
                report.skip(
                    name, "no graph looks it up: this call does not use it, or uses it in code that runs eagerly"
                )
    return report
