"""The two ways to the patterns: `backend="tbe"` and `tbe.fuse`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from .._compat import graphs
from ..errors import ArgumentTypeError
from ..memory import gather_pages
from ..ops import library
from .batching import batch_lookups
from .indexing import find_fused


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Inductor, on a graph whose lookups are batched. That comes first, so Inductor's caches key on the result."""
    find_fused(module, inputs)
    batch_lookups(module)
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(value, nn.Parameter) and any(user.target is library.lookup for user in node.users):
            gather_pages(value)
    return graphs.inductor(module, inputs, mode, options)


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
    batch_lookups(program.graph_module, paths, all_lookups=True)
    return program.run_decompositions({})  # tracing again gives the new nodes their metadata
