"""Has Inductor compile for an H100 that is not there."""

import contextlib
import functools
import os
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.codecache import CudaKernelParamCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _triton

from .memory import CudaOnCpu

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)
CONFIG = {
    # A cached graph would be loaded without the stand-ins, here or in a later test.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_local_cache": False,
    "compile_threads": 1,
    "shape_padding": False,  # which times matrix products
}
_pool = weakref.WeakSet()  # the memory that CUDA graphs have returned


@contextlib.contextmanager
def compiling(finish, tune):
    """Inside, `finish(graph)` makes a lowered graph's module, and `tune(wrapper)` runs its autotuning block."""
    answers = [
        (torch.cuda, "current_device", 0),
        (torch.cuda, "get_device_capability", (H100.major, H100.minor)),
        (torch.cuda, "get_device_properties", H100),
        (torch.cuda, "is_bf16_supported", True),
        (CudaInterface, "get_device_properties", H100),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface.Worker, "get_device_properties", H100),
        (scheduler, "has_triton", True),
        (compile_fx, "has_triton", True),
        (_triton, "triton_hash_with_backend", "SIMULATED"),
        (triton_helpers, "set_driver_to_gpu", None),
    ]
    replacements = [
        *((owner, name, _returning(answer)) for owner, name, answer in answers),
        (compile_fx, "cudagraphify", _uncaptured),
        (GraphLowering, "compile_to_module", lambda graph: finish(graph)),
        (GraphLowering, "codegen_with_cpp_wrapper", lambda graph: finish(graph)),
        (GraphLowering, "constant_name", lambda graph, name, device: name),  # in place of a copy on the device
        (PythonWrapperCodegen, "generate_and_run_autotune_block", lambda wrapper: tune(wrapper)),
        # Constant folding computes with real tensors.
        (UniformValueConstantFolder, "__init__", _on_cpu(UniformValueConstantFolder.__init__)),
        (UniformValueConstantFolder, "run", _on_cpu(UniformValueConstantFolder.run)),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.enter_context(mock.patch.dict(os.environ))  # loading a template sets TRITON_CACHE_DIR
        stack.enter_context(mock.patch.dict(CudaKernelParamCache.cache))
        stack.enter_context(config.patch(CONFIG))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.callback(DeviceProperties.create.cache_clear)
        yield


def _uncaptured(partition, static_input_idxs=(), *, mutated_input_idxs=(), **_):
    """Calls a partition with no capture, but makes the demands that CUDA-graph trees make of its inputs."""

    def call(inputs):
        for position, value in enumerate(inputs):
            if not isinstance(value, torch.Tensor):
                assert isinstance(value, int | torch.Generator), f"a CUDA graph is given a {type(value).__name__}"
                continue
            storage = value.untyped_storage()
            storage.data_ptr()  # which raises for a tensor with no memory, such as a held gradient
            stays = position in static_input_idxs or storage in _pool
            assert stays or position not in mutated_input_idxs, "torch captures no graph that writes to a copied input"
        outputs = partition(inputs)
        _pool.update(value.untyped_storage() for value in outputs if isinstance(value, torch.Tensor))
        return outputs

    return call


def _returning(answer):
    return lambda *args, **kwargs: answer


def _on_cpu(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        with CudaOnCpu():
            return function(*args, **kwargs)

    return call
