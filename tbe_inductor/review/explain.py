"""`tbe.explain`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from .._compat import dry_run, graphs, own_parameters
from ..errors import ArgumentTypeError
from ..optim.entry import describe_updates
from ..patterns import batch_lookups
from ..patterns.report import Report


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Says what `backend="tbe"` batches in `model(*args, **kwargs)`, why it leaves the rest, and how it trains.

    It calls the model once, and restores its running statistics and the random state. Print the result, or read its
    attributes, which name a table by its module's path.

    Returns:
        fused: For each batched lookup, the list of its tables.
        skipped: For each table whose lookup is left to Inductor, the reason.
        updates: For each table, how it is trained.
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
            name = paths.get(id(own_parameters(table).get("weight")), "").removesuffix(".weight")
            if name and name not in seen:
                report.skip(
                    name, "no graph looks it up: this call does not use it, or uses it in code that runs eagerly"
                )
    report.updates = describe_updates(root)
    return report
