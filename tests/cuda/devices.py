"""Moves the graphs of one compilation from the CPU to the GPU, by way of the meta device.

Autograd's engine asks the CUDA driver about any CUDA tensor, even a fake one. So AOTAutograd traces on the meta device,
which unlike the CPU tells the device's tensors from the host's, and its graph moves on before Inductor's first pass.
"""

import contextlib
import contextvars
import dataclasses
import operator
from unittest import mock

import torch
from torch._inductor import compile_fx
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

CPU, META, CUDA = torch.device("cpu"), torch.device("meta"), torch.device("cuda", 0)
_tensor = torch.tensor


@contextlib.contextmanager
def moved_to_gpu(gm, example_inputs, stays_on_host):
    """For compiling a Dynamo graph. Dynamo has written each `x.device` as a constant; the string "cpu" is kept."""
    _replace_device(gm, CPU, META)
    tensors = [value for value in (*example_inputs, *gm.parameters(), *gm.buffers()) if isinstance(value, torch.Tensor)]
    moved = {tensor.untyped_storage() for tensor in tensors if not stays_on_host(tensor)}
    describer = torch._guards.TracingContext.get().fake_mode.fake_tensor_converter.meta_converter.describer
    describe, joint_passes = describer.describe_tensor, compile_fx._recursive_joint_graph_passes

    def describe_on_meta(tensor, **options):
        description = describe(tensor, **options)
        return dataclasses.replace(description, device=META) if tensor.untyped_storage() in moved else description

    def joint_passes_on_gpu(graph, *args, **options):
        _replace_device(graph, META, CUDA)
        # Patterns are traced once for the process, with real tensors on this device.
        options.update({"input_device": CPU} if "input_device" in options else {})
        return joint_passes(graph, *args, **options)

    with (
        mock.patch.object(describer, "describe_tensor", describe_on_meta),
        mock.patch.object(compile_fx, "_recursive_joint_graph_passes", joint_passes_on_gpu),
        mock.patch.object(torch, "tensor", _tensor_with_values),
    ):
        yield


class _DeviceThreadEngine:
    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        if not torch._C._is_multithreading_enabled():  # as under AOTAutograd: the pass stays on its caller's thread
            return self._engine.run_backward(*args, **kwargs)
        return contextvars.Context().run(self._engine.run_backward, *args, **kwargs)


def backward_on_device_thread():
    """A GPU's backward runs on a thread of autograd's, which inherits no ContextVar, and so none of torch's config."""
    variable = torch.autograd.Variable
    return mock.patch.object(variable, "_execution_engine", _DeviceThreadEngine(variable._execution_engine))


def move_fakes(values):
    for value in pytree.tree_leaves(values):
        if isinstance(value, FakeTensor) and value.fake_device == META:
            value.fake_device = CUDA


def _replace_device(gm, old, new):
    def replace(value):
        return new if isinstance(value, torch.device) and value == old else value

    for module in gm.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in module.graph.nodes:
            move_fakes(node.meta.get("val"))
            _keep_values(node)
            if not node.kwargs.get("pin_memory"):
                node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), replace)
        module.recompile()


def _keep_values(node):
    """A tensor that is made of a Python list loses its values on the meta device, so it is made on the CPU."""
    if node.target is _tensor or (node.target is torch.as_tensor and isinstance(node.args[0], list | tuple)):
        node.target = _tensor_with_values
    elif node.target == "new_tensor":
        node.op, node.target = "call_function", _new_tensor_with_values
    elif node.target in (operator.getitem, operator.setitem):
        indexed, index, *value = node.args
        with node.graph.inserting_before(node):
            parts = [
                node.graph.call_function(_tensor, (part,)) if isinstance(part, list) else part
                for part in (index if isinstance(index, tuple) else [index])
            ]
        node.args = indexed, tuple(parts) if isinstance(index, tuple) else parts[0], *value


def _tensor_with_values(data, *, device=None, **options):
    return _tensor(data, **options).to(META) if device == META else _tensor(data, device=device, **options)


def _new_tensor_with_values(like, data, **options):
    return _tensor_with_values(data, **{"dtype": like.dtype, "device": like.device, **options})
