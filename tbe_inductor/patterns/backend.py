"""The two ways to the patterns: `backend="tbe"` and `tbe.fuse`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from .._compat import graphs
from ..errors import ArgumentTypeError
from ..memory import gather_pages
from ..ops import owners
from . import nodes
from .batching import batch_lookups

_READ_ROWS = ("tbe_inductor::lookup", "embedding", "embedding_bag")


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Inductor, on a graph whose lookups are batched. That comes first, so Inductor's caches key on the result."""
    values = graphs.real_inputs(module, inputs)
    batch_lookups(module)
    pairs = zip(module.graph.find_nodes(op="placeholder"), values, strict=True)
    tables = {node: value for node, value in pairs if _is_table(node, value)}
    for table in tables.values():
        gather_pages(table)
    graphs.skip_hook_guards(node for node, table in tables.items() if owners.of(table))
    return graphs.inductor(module, inputs, mode, options)


def _is_table(node: fx.Node, value: Any) -> bool:
    """Whether an input has rows that are looked up, and lasts. Others may be computed anew for each call."""
    if not isinstance(value, Tensor) or not (isinstance(value, nn.Parameter) or value.dtype == torch.uint8):
        return False
    views = [node, *(user for user in node.users if nodes.name(user) == "detach")]
    return any(nodes.name(user) in _READ_ROWS for view in views for user in view.users)


backend.reset = graphs.reset_inductor  # type: ignore[attr-defined]
graphs.add_backend_entry_point("tbe", f"{__name__}:backend")


def fuse(program: ExportedProgram) -> ExportedProgram:
    """Does for the result of `torch.export.export` what `backend="tbe"` does for a model: batches its lookups.

    Call it before `aoti_compile_and_package`. It returns a new program over the same tensors, and leaves `program` as
    it is.
    """
    if not isinstance(program, ExportedProgram):
        raise ArgumentTypeError(
            f"fuse() takes what torch.export.export returns, not {type(program).__name__}. "
            'For a model, use torch.compile(model, backend="tbe").'
        )
    program, signature = graphs.with_own_graph(program), program.graph_signature
    paths = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    batch_lookups(program.graph_module, paths)
    return program.run_decompositions({})  # tracing again gives the new nodes their metadata
