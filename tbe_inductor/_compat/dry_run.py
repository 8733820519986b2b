"""The private torch APIs for running a model only to see what it would do."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import compile_fx, config
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import Placeholder
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Interceptor(TorchDispatchMode):
    """A dispatch mode under which Dynamo still traces, and which sees the ops of its graphs when they run."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def keeping_versions(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(t for t in tensors if not t.is_inference()))


@contextlib.contextmanager
def traced(model: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`model` under Dynamo. Past its limit of recompilations Dynamo would run a frame as it is, unseen by `backend`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # Dynamo keeps graphs, and what it has learnt of sizes, by code object.
    call.__code__ = call.__code__.replace()
    limits = torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
    with limits, torch.compiler.set_stance(force_backend=backend):  # for parts that were compiled on their own
        yield torch.compile(call, backend=backend, dynamic=False)


class _Lowered(BaseException):
    """Stops Inductor, which wraps any ordinary exception in one of its own."""


def lower_forward(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    keeps_cuda: bool,
    prepare: Callable[[], None],
    read: Callable[[GraphLowering], None],
) -> None:
    """Takes Dynamo's graph through AOTAutograd and Inductor's passes, and lowers its forward between two callbacks."""
    moved: list[tuple[Any, Any]] = []

    class Stopping(GraphLowering):
        is_dry_run = True

        def __init__(self, graph: fx.GraphModule, example_inputs: Any = None, **options: Any) -> None:
            moved.extend(_move_to_cpu(graph, example_inputs, ("cpu", "cuda") if keeps_cuda else ("cpu",)))
            super().__init__(graph, example_inputs, **options)

        def run(self, *args: Any, **_: Any) -> Any:
            prepare()
            super().run(*args)
            read(self)
            raise _Lowered

    # Folding takes every result on the meta device for a constant.
    folds = config.joint_graph_constant_folding and not any(getattr(value, "is_meta", False) for value in inputs)
    try:
        with (
            contextlib.suppress(_Lowered),
            mock.patch.object(compile_fx, "GraphLowering", Stopping),
            torch._functorch.config.patch(enable_autograd_cache=False),
            config.patch(fx_graph_cache=False, joint_graph_constant_folding=folds),
        ):
            compile_fx.compile_fx(copy.deepcopy(module), list(inputs))
    finally:
        for fake, device in moved:
            fake.fake_device = device


def _move_to_cpu(graph: fx.GraphModule, examples: Sequence[Any], kept: Sequence[str]) -> list[tuple[Any, Any]]:
    """Returns each example that was moved, with its device."""

    def place(device: torch.device) -> torch.device:
        return device if device.type in kept else torch.device("cpu")

    values = pytree.tree_leaves([examples, [node.meta.get("val") for node in graph.graph.nodes]])
    moved = [(value, value.fake_device) for value in values if isinstance(value, FakeTensor)]
    for fake, device in moved:
        fake.fake_device = place(device)
    for node in graph.graph.nodes:
        node.args, node.kwargs = pytree.tree_map_only(torch.device, place, (node.args, dict(node.kwargs)))
    return moved


def fused_templates(graph: GraphLowering) -> dict[str, str]:
    """The source of each Triton template into which Inductor fuses other nodes, by the name of its buffer."""
    graph.init_wrapper_code()
    graph.scheduler = scheduler = Scheduler(graph.operations)
    sources = {}
    for node in scheduler.nodes:
        if node.is_template() and len(node.get_nodes()) > 1:
            prologue, template, epilogue = node.get_prologue_template_epilogue(list(node.get_nodes()))
            device: Any = node.get_device()
            with graph.set_current_device(device):
                backend: Any = scheduler.get_backend(device)
                source = backend.codegen_template(template, epilogue, prologue, only_gen_src_code=True)
            sources[template.node.get_name()] = source.replace(str(Placeholder.KERNEL_NAME), "lookup_kernel")  # type: ignore[union-attr]
    return sources
