"""Compiles Inductor's Triton kernels to sm_90 PTX, in a process of its own.

Triton reads TRITON_INTERPRET as it defines `tl.sum` and the like, so a process that has it set can never compile.
"""

import os
import pickle
import subprocess
import sys
import traceback
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock


class Binary(NamedTuple):
    ptx: str
    warps: int
    shared_bytes: int
    arguments: list[str]  # of `run`, in the output code
    parameters: dict[str, str]  # of the PTX, with Triton's types
    blocks: dict[str, int]
    is_handwritten: bool  # a template, or a user's kernel
    inductor_meta: dict
    cpp_launch: dict  # what a C++ wrapper needs to launch the cubin


class CompilationError(Exception):
    pass


class TritonWorker:
    """The parent's end. The process starts with the first kernel."""

    def __init__(self):
        self._process = None

    def compile(self, name, source):
        if self._process is None:
            environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-c", f"import {__name__} as worker; worker.serve()"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        try:
            _send((name, source), self._process.stdin)
            reply = pickle.load(self._process.stdout)
        except BaseException:
            self.close()  # or the next kernel would get this one's reply
            raise
        if isinstance(reply, CompilationError):
            raise reply
        return reply

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
        while sys.stdin.buffer.peek(1):
            name, source = pickle.load(sys.stdin.buffer)
            try:
                reply = _compile(name, source)
            except Exception:
                reply = CompilationError(f"Triton could not compile {name}:\n{traceback.format_exc()}")
            _send(reply, replies)


def _send(message, pipe):
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _compile(name, source):
    from torch._inductor import config
    from torch._inductor.codecache import CudaKernelParamCache, PyCodeCache

    tuner = getattr(PyCodeCache.load(source), name)
    first = tuner.configs[0]
    with config.patch(use_static_cuda_launcher=False):
        result = tuner._precompile_config(first)
    kernel, names = result.kernel, tuner.fn.arg_names
    constexprs = [parameter.num for parameter in tuner.fn.params if parameter.is_constexpr]
    _, arguments, _ = result._get_arg_lists(names, constexprs)
    signature = result.compile_meta["signature"]
    parameters = {name: signature[name] for name in names if signature.get(name, "constexpr") != "constexpr"}
    scratch = {key: getattr(kernel.metadata, f"{key}_size", None) for key in ("global_scratch", "profile_scratch")}
    if any(scratch.values()):
        raise NotImplementedError("The simulator gives a kernel no scratch memory.")
    launcher = SimpleNamespace(bin=kernel, config=first, def_args=arguments, call_args=list(parameters), **scratch)
    tuner.save_gpu_kernel(0, launcher)
    return Binary(
        ptx=kernel.asm["ptx"],
        warps=kernel.metadata.num_warps,
        shared_bytes=kernel.metadata.shared,
        arguments=list(arguments),
        parameters=parameters,
        blocks=first.kwargs,
        is_handwritten=tuner.heuristic_type.name in ("TEMPLATE", "USER_AUTOTUNE"),
        inductor_meta=tuner.inductor_meta,
        cpp_launch=CudaKernelParamCache.get(tuner.inductor_meta["kernel_name"]),
    )
