"""The private APIs for reading and rewriting the graphs of Dynamo and of `torch.export`."""

import copy
import functools
import importlib.metadata
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends import registry
from torch._dynamo.source import TensorPropertySource
from torch._inductor import config
from torch._inductor.utils import is_using_cudagraph_partition as is_using_cudagraph_partition
from torch._library.utils import zip_schema
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx.operator_schemas import normalize_function
from torch.utils._sympy.functions import FloorDiv as FloorDiv

_HOOKS = re.compile(r"([LG]\[.*)\._(?:forward|backward)(?:_pre)?_hooks\b")


def add_backend_entry_point(name: str, value: str) -> None:
    """For a source tree that is not installed.

    `register_backend` would clash with an installed entry point, which Dynamo registers once it has imported us.
    """
    registry._BACKENDS.setdefault(name, importlib.metadata.EntryPoint(name, value, "torch_dynamo_backends"))


def inductor(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any] | None
) -> Callable[..., Any]:
    """Compiles Dynamo's graph. One for inference loses the inputs that only repeat a size or an offset of another.

    Dynamo reads each of those through three Python calls, which for a loop over many tables outweigh the lookup. It
    writes that code from the graph's inputs as a back end leaves them, unless it gave the back end a copy. A backward
    graph could not do without them. Neither could a CUDA graph with no partitions, whose recording is chosen by them,
    nor output code with no size asserts, which reads no size off a tensor (2.14).
    """
    compile_graph = torch._TorchCompileInductorWrapper(mode, options, None)
    with config.patch(compile_graph.config):
        needs_sizes = (config.triton.cudagraphs and not config.graph_partition) or not config.size_asserts
    placeholders, kept = module.graph.find_nodes(op="placeholder"), []
    may_train = torch.is_grad_enabled() or any(node.target is torch._C._set_grad_enabled for node in module.graph.nodes)
    for node in placeholders:
        source = getattr(node.meta.get("grapharg"), "source", None)
        kept.append(may_train or needs_sizes or bool(node.users) or not isinstance(source, TensorPropertySource))
        if not kept[-1]:
            module.graph.erase_node(node)
    if all(kept):
        return compile_graph(module, list(inputs))
    module.recompile()
    is_whole = not any(isinstance(value, FakeTensor) for value in inputs)  # and no part of one that was cut for DDP
    compiled = compile_graph(module, list(itertools.compress(inputs, kept)))
    if is_whole:
        _forget_bases()
    return lambda *args: compiled(*(itertools.compress(args, kept) if len(args) == len(kept) else args))


def _forget_bases() -> None:
    """Of the inputs that are views, as each table's ids are when they are cut from one tensor.

    Dynamo checks in Python, at every call, that those bases agree in size. One is let go if the program does not read
    it, and no input and no guard has one of its sizes.
    """
    context: Any = torch._guards.TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    if not shapes or not shapes.tracked_fakes:
        return
    if any(isinstance(own.fake, Tensor) and not is_plain(own.fake) for own in shapes.tracked_fakes):
        return  # a subclass has sizes inside it too
    read = {guard.name for guard in context.guards_context.dynamo_guards}

    def is_base(tracked: Any) -> bool:
        return tracked.source.name.endswith("._base") and tracked.source.name not in read

    guarded = {symbol for guard in shapes.guards for symbol in guard.expr.free_symbols}
    used = guarded.union(*(_symbols(tracked.fake) for tracked in shapes.tracked_fakes if not is_base(tracked)))
    shapes.tracked_fakes[:] = [
        tracked for tracked in shapes.tracked_fakes if not is_base(tracked) or _symbols(tracked.fake) & used
    ]


def _symbols(fake: Any) -> set[Any]:
    """Of a number or of a tensor's layout, both as they were made and as they have been replaced since."""
    sizes = [*fake.shape, *fake.stride(), fake.storage_offset()] if is_plain(fake) else [fake]
    nodes: list[Any] = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    return {symbol for node in nodes for symbol in node._expr.free_symbols | node.expr.free_symbols}


def skip_hook_guards(weights: Iterable[fx.Node]) -> None:
    """Has Dynamo guard the modules of these Parameters against new hooks as it does stock ones: by default, not at all.

    It traces all of the call of a module that has a `forward` of its own, and so checks its four dicts of hooks.
    """
    context = torch._guards.TracingContext.try_get()
    if context is None or not torch._dynamo.config.skip_nnmodule_hook_guards:
        return
    sources = (getattr(weight.meta.get("grapharg"), "source", None) for weight in weights)
    modules = {source.name.rpartition("._parameters[")[0] for source in sources if source}
    guards = context.guards_context.dynamo_guards.inner
    found = {guard: match for guard in guards if (match := _HOOKS.search(guard.name))}
    hooked = {match[1] for guard, match in found.items() if match[0] != guard.name}  # a guard reaches into the dict
    modules -= hooked
    for guard, match in found.items():
        if match[1] in modules:
            guards.discard(guard)


def real_inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The program's own tensors. A part of a graph that was cut for DDP is compiled with fake ones."""
    sources = (node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder"))
    return [
        source.example if source and isinstance(value, FakeTensor) else value
        for source, value in zip(sources, inputs, strict=True)
    ]


@functools.cache
def spare_from_ddp_cuts(is_spared: Callable[[Any], object]) -> None:
    """Keeps some Parameters from counting towards the buckets at whose ends Dynamo cuts a graph under DDP.

    It looks for `_ddp_ignored` on their fake tensors (2.14), to which nothing copies that.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer

    cut = DDPOptimizer.compile_fn

    @functools.wraps(cut)
    def compile_fn(self: Any, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if is_spared(value):
                node.meta["example_value"]._ddp_ignored = True
        return cut(self, module, inputs, **options)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[method-assign, assignment]


def reset_inductor() -> None:
    """Frees recorded CUDA graphs, as `torch.compiler.reset()` has Inductor's own back end do."""
    if torch.cuda.is_initialized():
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def uncompiled(model: Any) -> Any:
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def schemas(target: Any) -> list[torch.FunctionSchema]:
    """Those of a `torch.ops` operator; none for any other callable."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, overload)._schema for overload in target.overloads()]
    return [target._schema] if isinstance(target, torch._ops.OpOverload) else []


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All the arguments of a call of `op`, in the order of its schema."""
    return normalize_function(op, args, kwargs, normalize_to_only_use_kwargs=True).kwargs  # type: ignore[union-attr]


def written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that `op` declares as mutated."""
    return [value for own in schemas(op) for argument, value in zip_schema(own, args, kwargs) if argument.is_write]


def is_plain(example: Any) -> bool:
    """Whether an example value stands for an ordinary dense tensor, and not a subclass or a `torch.func` wrapper."""
    return type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested


def storage_of(example: Tensor) -> int | None:
    """The same number for tensors that share memory. None, which is all one memory, where that is not known."""
    return example.untyped_storage()._cdata if is_plain(example) else None


def source_path(placeholder: fx.Node) -> str:
    """`bags.0.weight` for the input that Dynamo found at `L['self']._modules['bags']._modules['0']...['weight']`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    words = re.findall(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)", source.name if source else "")
    hidden = ("self", "__self__", "_modules", "_parameters", "_buffers", "_orig_mod")
    return ".".join(word for word in map("".join, words) if word not in hidden) or placeholder.name


def with_own_graph(program: ExportedProgram) -> ExportedProgram:
    """A copy whose graph can be rewritten. It shares the original's tensors."""
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    return program


def written_between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    """What the ops between two nodes of an ATen graph declare as mutated."""
    written: list[fx.Node] = []
    node = first
    while (node := node.next) is not last:
        fx.node.map_arg(written_by(node.target, node.args, node.kwargs), written.append)
    return written


def shares_memory(node: fx.Node, others: Sequence[fx.Node]) -> bool:
    examples = [example for other in (node, *others) if isinstance(example := other.meta.get("val"), Tensor)]
    return isinstance(node.meta.get("val"), Tensor) and storage_of(examples[0]) in map(storage_of, examples[1:])
