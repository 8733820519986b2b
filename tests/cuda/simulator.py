"""`torch.compile` for a GPU, on CPU tensors.

Dynamo traces on the CPU, and AOTAutograd on the meta device. The partitioner and Inductor see the graph on cuda:0. The
output code runs on CPU memory: each Triton kernel as its sm_90 PTX, and each ATen fallback as its CPU kernel.

That shows the lowerings, fusion, buffer reuse, partitions and values that a GPU would get, and whether torch would
accept a partition's inputs. It does not show speed, streams, CUDA-graph capture, races between programs, or an access
that is out of bounds but in mapped memory. A kernel runs with its first autotuning candidate, and approximate
instructions are exact. The body of a custom op runs as it does on the CPU, unobserved. A fallback whose CPU kernel
returns other shapes, as `aten._embedding_bag` does, fails the output code's own assertion.
"""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import torch
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import list_mode_options
from torch._inductor.codecache import CudaKernelParamCache, PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

from . import cpp, devices, fake_gpu, output_code
from .memory import DeviceMemory


class _Generated(BaseException):
    """Stops Inductor before it builds C++. It wraps any ordinary exception in one of its own."""


class Simulator:
    device = "cpu"  # of the tensors that it is given

    def __init__(self, build_kernel):
        self.codes = []  # of each graph, as it is compiled; a backward graph is compiled when it first runs
        self.launches = []  # the names of Triton kernels, as they run
        self.syncs = []  # each wait for the GPU, as it happens
        self.ptx = {}  # by the kernel's name
        self._build_kernel = build_kernel
        self._on_host = {}

    def on_host(self, tensor):
        """Keeps the tensor and its views on the CPU, in graphs that are compiled from now on."""
        self._on_host[tensor.untyped_storage()] = True
        return tensor

    def on_device(self, tensor):
        """Puts on the GPU a tensor that would be taken for a handle or a Python float."""
        self._on_host[tensor.untyped_storage()] = False
        return tensor

    def compile(self, fn, dynamic=True, mode=None, options=None, before=None):
        """`before(gm, example_inputs)` may change Dynamo's graph in place, or return another."""
        settings = {**(list_mode_options(mode) if mode else {}), **(options or {})}
        backend = self._backend(functools.partial(self._compile_graph, self._load), settings, before)
        return torch.compile(fn, fullgraph=True, dynamic=dynamic, backend=backend)

    def cpp_source(self, fn, *args, aot=False, dynamic=False, options=None, before=None):
        """The C++ wrapper of the forward graph. That of a backward graph follows it in `codes`.

        As on a GPU, `aot` launches each kernel once on made-up tensors. It takes no dynamic shapes.
        """
        first = len(self.codes)

        def compile_graph(*args, **kwargs):
            with V.set_aot_compilation(aot), contextlib.suppress(_Generated):
                self._compile_graph(self._keep_cpp, *args, **kwargs)
            return make_boxed_func(_stop)

        settings = {
            "cpp_wrapper": True,
            **({"triton.autotune_at_compile_time": True} if aot else {}),
            **(options or {}),
        }
        backend = self._backend(compile_graph, settings, before)
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and not aot),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            contextlib.suppress(_Generated),
        ):
            torch.compile(fn, fullgraph=True, dynamic=dynamic, backend=backend)(*args)
        return self.codes[first]

    def _backend(self, compile_graph, settings, before):
        def backend(gm, example_inputs):
            if before and isinstance(rewritten := before(gm, example_inputs), torch.fx.GraphModule):
                gm = rewritten
            with (
                fake_gpu.compiling(self._load, self._tune),
                devices.moved_to_gpu(gm, example_inputs, self._stays_on_host),
            ):
                return compile_fx(gm, example_inputs, compile_graph, config_patches=settings)

        return backend

    def _compile_graph(self, finish, gm, example_inputs, **options):
        devices.move_fakes(example_inputs)
        with fake_gpu.compiling(finish, self._tune):  # again, since a backward graph is compiled later
            return compile_fx_inner(gm, example_inputs, **options)

    def _stays_on_host(self, tensor):
        is_float_or_handle = (tensor.dtype, tuple(tensor.shape)) in ((torch.float64, ()), (torch.int64, (1,)))
        return self._on_host.get(tensor.untyped_storage(), is_float_or_handle)

    def _load(self, graph):
        code = graph.codegen()[0].value
        self.codes.append(code)
        graph.cache_key, graph.cache_path = PyCodeCache.write(code)
        constants = {**graph.constants, **graph.torchbind_constants, **getattr(graph, "opaque_value_type_classes", {})}
        on_device = [isinstance(value, torch.Tensor) and value.is_cuda for value in graph.example_inputs]
        memory = DeviceMemory(self.syncs)
        names = output_code.stand_ins(memory, self.syncs, self._load_kernel)
        module = output_code.load(code, graph.cache_path, {**constants, **names})

        def call(inputs):
            memory.add_all(itertools.compress(inputs, on_device))
            with memory:
                return module.call(inputs)

        return SimpleNamespace(call=call, runner=getattr(module, "runner", None))

    def _load_kernel(self, name, source):
        kernel = self._build_kernel(name, source)
        self.ptx[name] = kernel.binary.ptx
        CudaKernelParamCache.cache[name] = kernel.binary.cpp_launch

        def run(*arguments, stream):
            # By the kernel's own count, so that its order changes from one step to the next.
            turn = self.launches.count(name) + 1
            self.launches.append(name)
            kernel.launch(arguments, turn)

        return SimpleNamespace(run=run)

    def _tune(self, wrapper):
        code = f"{wrapper.kernel_autotune_defs.getvalue()}\n{wrapper.kernel_autotune_calls.getvalue()}"
        memory = DeviceMemory([])
        with unset_fake_temporarily(), memory:
            output_code.load(code, PyCodeCache.write(code)[1], output_code.stand_ins(memory, [], self._load_kernel))

    def _keep_cpp(self, graph):
        self.codes.append(cpp.unwrap(graph.codegen()[0].value))
        raise _Generated


def _stop(*inputs):
    raise _Generated
