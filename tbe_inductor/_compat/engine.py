"""The private APIs of the autograd engine and of compiled autograd."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo import compiled_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource, DictGetItemSource
from torch._dynamo.variables import TensorVariable, VariableTracker, builder
from torch._dynamo.variables.builder import wrap_fx_proxy


def in_compiled_pass() -> bool:
    return compiled_autograd.in_compiled_autograd_region and not torch.compiler.is_compiling()


def current_pass() -> object | None:
    """Identifies the backward pass that this thread is working for, if any."""
    if in_compiled_pass():
        return "compiled", threading.get_ident()
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def at_end_of_pass(callback: Callable[[], None], on_failure: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass has succeeded. Only compiled autograd tells of a failure."""
    if isinstance(current_pass(), int):
        torch.autograd.Variable._execution_engine.queue_callback(callback)
        return

    # Compiled autograd (2.14) has no queue for a running graph. It switches itself back on as its pass ends, once.
    module: Any = torch._C._dynamo.compiled_autograd
    switch, thread, handled = module.set_autograd_compiler, threading.get_ident(), sys.exc_info()[1]

    def switch_and_finish(compiler: Any, *args: Any) -> Any:
        if compiler is None or threading.get_ident() != thread:
            return switch(compiler, *args)
        module.set_autograd_compiler = switch
        try:
            (callback if sys.exc_info()[1] is handled else on_failure)()
        finally:
            before = switch(compiler, *args)
        return before

    module.set_autograd_compiler = switch_and_finish


def is_nested() -> bool:
    """In the callback of a pass: whether an `autograd.Function`'s backward is what started that pass."""
    return isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction)


def in_outer_pass(callback: Callable[[], None]) -> None:
    """Runs `callback` when that backward has returned."""

    def forget(*_: object) -> None:
        for hook in hooks:
            hook.remove()

    def once(*_: object) -> None:
        if threading.get_ident() == thread:
            forget()
            callback()

    def restart(*_: object) -> None:
        """The backward has raised instead, and its graph, which was retained, is being run again."""
        if threading.get_ident() == thread:
            forget()

    node, thread, hooks = torch._C._current_autograd_node(), threading.get_ident(), list[Any]()
    hooks.extend((node.register_prehook(restart), node.register_hook(once)))


def is_transformed() -> bool:
    """Whether `torch.func` or `torch.jit.trace` is at work."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def traces_backward() -> bool:
    """Whether Dynamo puts `backward()` into its graph."""
    return getattr(torch._dynamo.config, "trace_autograd_ops", False)


def tracing_backward() -> Any:
    """A context in which Dynamo traces `backward()`."""
    return torch._dynamo.config.patch(trace_autograd_ops=True)


@functools.cache
def mend_traced_grads(held: type, earlier: Any, trigger: type) -> None:
    """Teaches Dynamo's traced `backward()` three things that an eager one knows.

    It may follow a traced `zero_grad()`: Dynamo (2.14) would take its one shared None to come from that `.grad`, in
    this compilation and all later ones. It may add to a `.grad` of the class `held`, which the op `earlier` fetches.
    And it ends by calling `in_graph()` of the Parameters' post-accumulate hooks that are of the class `trigger`.
    """
    read, call = getattr(TensorVariable, "method_attr_grad", lambda *_: None), TensorVariable.call_method

    def read_grad(variable: Any, tx: Any) -> Any:
        found = read(variable, tx)
        if found is None and traces_backward() and isinstance(getattr(_real(variable), "grad", None), held):
            install_guard(AttrSource(variable.source, "grad").make_guard(GuardBuilder.TYPE_MATCH))
            node = tx.output.create_proxy("call_function", earlier, (variable.as_proxy(), False), {})
            found = wrap_fx_proxy(tx, node)
            tx.output.side_effects.store_attr(variable, "grad", found)
        return found if found is None else found.clone()

    def call_triggers_too(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        result, sources = call(variable, tx, name, *args, **kwargs), {}
        for given in list(tx.output.input_source_to_var.values()) if name == "backward" else ():
            for key, hook in (getattr(_real(given), "_post_accumulate_grad_hooks", None) or {}).items():
                if isinstance(hook, trigger):
                    sources[hook] = DictGetItemSource(AttrSource(given.source, "_post_accumulate_grad_hooks"), key)
        for hook, source in sources.items():
            VariableTracker.build(tx, hook, source).call_method(tx, "in_graph", [], {})
        return result

    TensorVariable.method_attr_grad = read_grad  # type: ignore[method-assign, assignment]
    TensorVariable.call_method = call_triggers_too  # type: ignore[method-assign, assignment]


@functools.cache
def before_any_backend(rewrite: Callable[[torch.fx.GraphModule, Any], None]) -> None:
    """Has Dynamo pass each graph and its inputs to `rewrite`, unless it is exporting."""
    call = OutputGraph.call_user_compiler

    def rewrite_first(output: Any, module: torch.fx.GraphModule, inputs: Any) -> Any:
        if not output.export and not torch.compiler._is_exporting_flag:
            rewrite(module, inputs)
        return call(output, module, inputs)

    OutputGraph.call_user_compiler = rewrite_first  # type: ignore[method-assign, assignment]


def _real(variable: Any) -> torch.nn.Parameter | None:
    """The Parameter that one of Dynamo's variables stands for, if it is an input of the graph."""
    argument = variable.as_proxy().node.meta.get("grapharg") if isinstance(variable, TensorVariable) else None
    return argument.example if argument and isinstance(argument.example, torch.nn.Parameter) else None


@functools.cache
def trace_as_plain(*classes: type) -> None:
    """Has Dynamo take these subclasses for a Parameter or a Tensor.

    Otherwise it traces neither `w ** 2` nor a `backward()` to its `.grad` (2.14).
    """
    infer = builder.infer_subclass_type
    builder.infer_subclass_type = lambda value: None if type(value) in classes else infer(value)


def only_inlined(function: Any) -> Any:
    """Dynamo may trace into `function`, but compiles neither it nor its callees when something else calls it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def mark_static(tensor: torch.Tensor) -> None:
    """Has an input treated as a Parameter is: its shape is not symbolic, and a CUDA graph writes to it in place."""
    # `mark_static` would take this for a call in the graph, as Dynamo is at work.
    vars(tensor).update(_dynamo_static_indices=set(range(tensor.dim())), _has_dynamo_dim_marking=True)
    torch._dynamo.mark_static_address(tensor, guard=False)
