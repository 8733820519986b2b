"""Finds a model's kernels by a dry run of a forward and a backward pass, in which none of them is launched."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._compat import dry_run, graphs, leaves, map_leaves
from ..errors import ArgumentTypeError
from ..optim import optimized
from ..optim.discovery import find_tables
from ..patterns import batch_lookups
from ..spec import check_choice
from .fused import lookup_texts
from .launches import Launches
from .undo import Undo

_BACKENDS = {"cuda": "triton", "cpu": "cpp"}


def kernels(model: nn.Module, *args: Any, target: str = "cuda", **kwargs: Any) -> dict[str, str]:
    """The source of each kernel that `model(*args, **kwargs)` and its backward run, in the order of their launches.

    Stock tables are batched as `backend="tbe"` batches them, and a lookup has its compiled epilogue.
    Under `torch.no_grad()` there is no backward. The model, its optimizers, the arguments and the random generators
    are left as they were.

    Args:
        target: "cuda" for the Triton kernels or "cpu" for the C++ ones, wherever the model is. Nothing is compiled.

    Returns:
        The texts by op: "lookup", "prefetch", "weight_grad", "table_grads", "update" and "sweep", and for tables
        with keys "map_ids" and "upkeep". A second is "lookup_2".
    """
    check_choice("target", target, _BACKENDS)
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"kernels() takes an nn.Module, not {type(model).__name__}. Wrap the call in one.")
    model = graphs.uncompiled(model)
    # Detached, so that the backward stays out of any graph that made the arguments.
    args, kwargs = map_leaves(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), (args, kwargs))
    rules = dict.fromkeys(table.optimizer._tbe for table in find_tables(model) if table.optimizer is not None)
    inputs, engines = _tensors((args, kwargs)), optimized.engines()
    launches = Launches(_BACKENDS[target], [*rules, *engines])
    backend = functools.partial(_batched, launches)
    with Undo(model, inputs) as undo, dry_run.traced(model, backend) as traced, _DryRun(launches, undo):
        outputs = [output for output in _tensors(traced(*args, **kwargs)) if output.requires_grad]
        sources = [tensor for tensor in itertools.chain(model.parameters(), inputs) if tensor.requires_grad]
        if outputs and sources and torch.is_grad_enabled():
            torch.autograd.grad(outputs, sources, list(map(torch.ones_like, outputs)), allow_unused=True)

    texts: dict[str, list[str]] = collections.defaultdict(list)
    found = {}
    for op, text in launches.texts():
        if text not in texts[op]:
            texts[op].append(text)
            found[op if len(texts[op]) == 1 else f"{op}_{len(texts[op])}"] = text
    return found


def listing(texts: dict[str, str], target: str) -> str:
    """The kernels as one text, each under its name."""
    comment = "//" if target == "cpu" else "#"
    return "\n\n".join(f"{comment} ==== {name} ===={text}" for name, text in texts.items())


class _DryRun(dry_run.Interceptor):
    """Hands our ops to `launches`, and runs all others."""

    def __init__(self, launches: Launches, undo: Undo) -> None:
        super().__init__()
        self.launches, self.undo = launches, undo

    @torch.compiler.disable
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in Launches.OPS:
            return self.launches.stand_in(op, *args)
        self.undo.before(op, args, kwargs or {})
        return op(*args, **kwargs or {})


def _batched(launches: Launches, graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    batch_lookups(graph, all_lookups=launches.backend != "cpp")
    texts = lookup_texts(graph, inputs, launches.backend)

    def run(*args: Any) -> Any:
        launches.fused = {spec: iter(own) for spec, own in texts.items()}
        return graph.forward(*args)

    return run


def _tensors(tree: Any) -> list[Tensor]:
    """Also looks into objects that pytree does not know, such as a dataclass of outputs."""
    found: list[Tensor] = []
    pending, seen = [tree], set()
    while pending:
        for leaf in leaves(pending.pop()):
            if isinstance(leaf, Tensor):
                found.append(leaf)
            elif id(leaf) not in seen and hasattr(leaf, "__dict__") and not callable(leaf):
                seen.add(id(leaf))
                pending.append(vars(leaf))
    return found
