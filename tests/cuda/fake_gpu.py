"""Has Inductor compile for an H100 that is not there."""

import contextlib
import functools
import os
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, output_code, scheduler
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
        # Partitions are called as they are, with no capture.
        (output_code, "cudagraph_post_compile", None),
        (output_code, "cudagraph_partition_post_compile", None),
    ]
    replacements = [
        *((owner, name, _returning(answer)) for owner, name, answer in answers),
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


def _returning(answer):
    return lambda *args, **kwargs: answer


def _on_cpu(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        with CudaOnCpu():
            return function(*args, **kwargs)

    return call
