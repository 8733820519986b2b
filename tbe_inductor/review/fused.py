"""The text of lookups that a compiled graph gives an epilogue. Inductor lowers the graph, and compiles nothing."""

import re
from collections.abc import Sequence
from typing import Any

from torch import fx

from .._compat import dry_run
from ..lowerings.launcher import LoweringState
from ..ops import library
from ..spec import Spec
from ..templates import render

_LOOKUPS = (library.lookup, library.lookup.overloadpacket)
# What Inductor puts before a kernel depends on the GPU and on torch's version.
_PREAMBLE = re.compile(
    r"\n+import triton\nimport triton\.language as tl\n\nfrom torch\._inductor.*?@triton\.jit\n", re.DOTALL
)


def lookup_texts(module: fx.GraphModule, inputs: Sequence[Any], backend: str) -> dict[Spec, list[str | None]]:
    """For each lookup of Dynamo's graph, in order: its text if it has an epilogue, or else None."""
    lookups = [node for node in module.graph.nodes if node.target in _LOOKUPS]
    if all(user.op == "output" for node in lookups for user in node.users):
        return {}
    texts: dict[Spec, list[str | None]] = {}

    def read(graph: Any) -> None:
        lookups = LoweringState.of_graph().lookups
        fused = dry_run.fused_templates(graph) if backend == "triton" else {}
        for spec, variant, name in lookups:
            text = render(variant) if variant.inputs.epilogue else fused.get(name)
            texts.setdefault(spec, []).append(text and _PREAMBLE.sub("\n\n\n@triton.jit\n", text))

    def prepare() -> None:
        LoweringState.of_graph().backend = backend

    dry_run.lower_forward(module, inputs, backend == "triton", prepare, read)
    return texts
