"""The private APIs of the autograd engine and of compiled autograd."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo import compiled_autograd
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.fx import traceback

_OWN_USES = 2 if torch.__version__ < "2.14" else 1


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


def has_inputs() -> bool:
    """Whether the running pass is `torch.autograd.grad`, or a `backward()` that was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid() and isinstance(current_pass(), int)


def is_asked_for(leaf: torch.Tensor) -> bool:
    """Whether `torch.autograd.grad` is to return the gradient of `leaf`. The engine then refuses this question."""
    try:
        with torch.enable_grad():
            if leaf.requires_grad:
                torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)
    except RuntimeError:
        return True
    return False


def listed(leaves: Sequence[torch.Tensor]) -> list[bool] | None:
    """In a pass that has inputs: which of `leaves` are among them. None if it is `torch.autograd.grad`."""
    runs = torch._C._will_engine_execute_node
    try:
        pending, accumulates = [torch._C._current_autograd_node()], False
        while pending and not accumulates:
            node = pending.pop()
            accumulates = hasattr(node, "variable")
            pending += [child for child, _ in node.next_functions if child is not None and runs(child)]
        with torch.enable_grad():
            nodes = [
                torch.autograd.graph.get_gradient_edge(leaf).node if leaf.requires_grad else None for leaf in leaves
            ]
        return [node is not None and runs(node) for node in nodes] if accumulates else None
    except RuntimeError:  # it has met a leaf of `torch.autograd.grad`
        return None


def is_transformed() -> bool:
    """Whether `torch.func` or `torch.jit.trace` is at work."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def is_shared(grad: Any) -> bool:
    """In a backward: whether another node is yet to get this gradient, so that a `.grad` could become a view of it.

    One that the caller of `backward()` supplied has many more references from Python, and does not count.
    """
    return grad._use_count() > _OWN_USES and sys.getrefcount(grad) <= 8 and grad.is_contiguous()


def traces_backward() -> bool:
    """Whether Dynamo puts `backward()` into its graph."""
    return getattr(torch._dynamo.config, "trace_autograd_ops", False)


def tracing_backward() -> Any:
    """A context in which Dynamo traces `backward()`."""
    return torch._dynamo.config.patch(trace_autograd_ops=True)


@functools.cache
def mend_traced_grads() -> None:
    """Lets a traced `backward()` follow a traced `zero_grad()`.

    Dynamo (2.14) would take its one shared None to come from that `.grad`, in this compilation and all later ones.
    """
    read = getattr(TensorVariable, "method_attr_grad", None)

    def read_a_copy(*args: Any) -> Any:
        found = read(*args)  # type: ignore[misc]
        return found.clone() if type(found) is ConstantVariable else found

    if read:
        TensorVariable.method_attr_grad = read_a_copy  # type: ignore[method-assign, assignment]


def is_in_traced_step() -> bool:
    """While a backward is traced: whether the program called it, and not AOTAutograd to make a backward graph."""
    return traces_backward() and traceback.current_meta.get("partitioner_tag") != "is_backward"


def only_inlined(function: Any) -> Any:
    """Dynamo may trace into `function`, but compiles neither it nor its callees when something else calls it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def mark_static(tensor: torch.Tensor) -> None:
    """Has an input treated as a Parameter is: its shape is not symbolic, and a CUDA graph writes to it in place."""
    # `mark_static` would take this for a call in the graph, as Dynamo is at work.
    vars(tensor).update(_dynamo_static_indices=set(range(tensor.dim())), _has_dynamo_dim_marking=True)
    torch._dynamo.mark_static_address(tensor, guard=False)
