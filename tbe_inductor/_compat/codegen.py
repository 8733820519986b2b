"""The private APIs by which a lowering adds kernels and lines to Inductor's output code."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sympy
import torch
from torch._inductor import config, ir, lowering, select_algorithm
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.codecache import LOCK_TIMEOUT, CppPythonBindingsCodeCache, LambdaFuture
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.triton import TritonScheduling, texpr
from torch._inductor.codegen.wrapper import KernelCallLine, WrapperLine, pexpr
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V
from torch.utils import _triton
from torch.utils._filelock import FileLock
from torch.utils._ordered_set import OrderedSet


def in_memory(tensor: Any) -> Any:
    """A node for `tensor` that has a name and a fixed layout."""
    tensor = ir.ExternKernel.realize_input(boxed(tensor))
    ir.as_storage_and_layout(tensor, freeze=True)
    return ir.InputsKernel.unwrap_storage_for_input(tensor)


def boxed(tensor: Any) -> Any:
    """`tensor` as lowerings take it."""
    if isinstance(tensor, ir.TensorBox):
        return tensor
    return ir.TensorBox(tensor) if isinstance(tensor, ir.BaseView | ir.StorageBox) else ir.TensorBox.create(tensor)


def size_of(size: Any) -> Any:
    """An FX example's size, as Inductor has it."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymBool) else sympy.Integer(size)


def size_hint(size: Any) -> int:
    """The size in the example, or a large one if it depends on data. It adds no guard."""
    sizes: Any = V.graph.sizevars
    return (getattr(sizes, "optimization_hint", None) or sizes.size_hint)(sympy.sympify(size), fallback=8192)


def expression(size: Any) -> str:
    """A size, in the language of the wrapper."""
    return (cexpr if V.graph.cpp_wrapper else pexpr)(V.graph.sizevars.simplify(sympy.sympify(size)))


def autotunes(device: torch.device) -> bool:
    """Under `mode="max-autotune"`. A C++ wrapper is tuned when it is built, with no batch to time a lookup on."""
    on_real_tensors = not V.graph.cpp_wrapper and not config.triton.autotune_at_compile_time
    return config.max_autotune and device.type == "cuda" and on_real_tensors


def root_of(wrapper: Any) -> Any:
    """The wrapper of the whole graph, given that of a branch or of a CUDA graph's partition."""
    while parent := getattr(wrapper, "parent_wrapper", None):
        wrapper = parent
    return wrapper


def write_line(wrapper: Any, line: str) -> None:
    wrapper.writeline(line)


def write_at_entry(wrapper: Any, line: str) -> None:
    """First in the whole graph's call, and so outside any CUDA graph."""
    root_of(wrapper).lines.insert(0, line)


def write_header(wrapper: Any, text: str) -> None:
    root_of(wrapper).header.splice(text)


def write_import(wrapper: Any, line: str) -> None:
    root_of(wrapper).add_import_once(line)


def define_cpp_kernel(wrapper: Any, name: str, text: str, declaration: str | None = None) -> None:
    wrapper.define_kernel(name, text, gpu=False, cpp_definition=declaration)


class _SealedCodeCache(CppPythonBindingsCodeCache):
    """Inductor (2.14) links in place, and takes any file of the right name for a finished library."""

    @classmethod
    def load_async(cls, *args: Any, submit_fn: Any = None, **kwargs: Any) -> Any:
        load = super().load_async(*args, **kwargs)  # which builds nothing until it is called
        lock, (builder,) = inspect.getclosurevars(load).nonlocals["worker_fn"].args
        build = functools.partial(_build_sealed, lock, builder)
        wait = submit_fn(build).result if submit_fn else build

        def load_when_built() -> Any:
            wait()
            return load()

        return load_when_built


def _build_sealed(lock: str, builder: Any) -> None:
    """Builds unless the library has the digest noted at the end of its build. Loading half of one can be a SIGBUS."""
    library = Path(builder.get_target_file_path())
    seal = library.with_suffix(".sha256")
    with FileLock(lock, timeout=LOCK_TIMEOUT):
        if library.exists() and seal.exists() and seal.read_bytes() == hashlib.sha256(library.read_bytes()).digest():
            return
        library.unlink(missing_ok=True)  # a linker that outlived its Python may still be writing to it
        builder.build()
        seal.write_bytes(hashlib.sha256(library.read_bytes()).digest())


def load_cpp(types: Sequence[str], text: str) -> Any:
    """The function `kernel` of `text`. What a killed process left of its library is built again."""
    return _SealedCodeCache.load_pybinding(types, text)


def load_cpp_async(types: Sequence[str], text: str) -> Any:
    """The same for output code, which builds its kernels side by side, and then waits for them all."""
    if get_compile_threads() <= 1:
        return load_cpp(types, text)
    return LambdaFuture(_SealedCodeCache.load_pybinding_async(types, text, submit_fn=AsyncCompile.submit))


def call_cpp_kernel(wrapper: Any, name: str, arguments: Sequence[str], types: Sequence[str], device: Any) -> None:
    wrapper.generate_kernel_call(name, arguments, device=device, triton=False, arg_types=types)


def name_for(kind: str, identity: str) -> str:
    return f"{kind}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def define_once(wrapper: Any, kind: str, identity: str, define: Callable[[str], None]) -> str:
    """A name for `identity` in the output code. `define` is called with it the first time."""
    name = name_for(kind, identity)
    if name not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[name] = name
        define(name)
    return name


def with_bases(name: str) -> set[str]:
    """A buffer, and all those of which it is a view."""
    buffer = V.graph.name_to_buffer.get(name)
    return {name}.union(*map(with_bases, buffer.get_inputs_that_alias_output() if buffer else ()))


def mark_written(node: Any, buffers: Iterable[Any]) -> None:
    layouts = ((ir.NoneLayout(device=buffer.get_device()), buffer) for buffer in _distinct(buffers))
    node.mutation_outputs = [*node.mutation_outputs, *(ir.MutationOutput(*own, node) for own in layouts)]


def replace_lowering(node: torch.fx.Node, function: Callable[..., Any]) -> None:
    """Has Inductor lower `node`, when it gets there, by calling `function` with its arguments."""
    vars(function)["_inductor_lowering_function"] = True
    node.target = function


def origin(node: torch.fx.Node) -> Any:
    """A context in which new kernels are named after `node` too."""
    return ir.IRNode.current_origins(OrderedSet([node]))


def fallback(op: Any) -> Callable[..., Any]:
    """Lowers to a call of `op`. The C++ wrapper (2.14) would paste JSON between quotes as it is."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        if V.graph.cpp_wrapper:
            _mend_lists_of_one()
            args = tuple(
                quote(arg, safe="") if isinstance(arg, str) and arg.startswith(("{", "[")) else arg for arg in args
            )
        return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)

    return lower


@functools.cache
def _mend_lists_of_one() -> None:
    """The C++ wrapper (2.11) takes an op's list of one tensor for that tensor. It passes over a result with no name."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    write = CppWrapperCpu.generate_fallback_kernel_with_runtime_lookup_python

    def write_list(wrapper: Any, name: str, kernel: str, op: Any, args: Any, results: Any, outputs: Any) -> None:
        is_list = op.namespace == "tbe_inductor" and str(op._schema).endswith("-> Tensor[]")
        write(wrapper, name, kernel, op, args, [*results, None] if is_list else results, outputs)

    if torch.__version__ < "2.14":
        CppWrapperCpu.generate_fallback_kernel_with_runtime_lookup_python = write_list  # type: ignore[method-assign, assignment]


class Statement(ir.ExternKernel):
    """Lines of the wrapper that read `inputs` and `sizes`. With a `layout`, it is a new buffer that they fill."""

    def __init__(
        self,
        device: torch.device,
        write: Callable[[Any, "Statement"], None],
        inputs: Iterable[Any] = (),
        sizes: Iterable[Any] = (),
        written: Iterable[Any] = (),
        layout: Any = None,
    ) -> None:
        symbolic = [size for size in sizes if isinstance(size, sympy.Expr)]
        super().__init__(None, layout or ir.NoneLayout(device=device), list(map(in_memory, inputs)), symbolic)
        self.writers, self.is_kept = [write], False
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        mark_written(self, written)

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def has_side_effects(self) -> bool:
        return self.is_kept

    def codegen(self, wrapper: Any) -> None:
        if self.should_allocate() and self.name in V.graph.removed_buffers:  # nothing reads it, but the lines write it
            V.graph.removed_buffers.remove(self.get_name())
            wrapper.codegen_allocation(self)
        for write in self.writers:
            write(wrapper, self)


def _distinct(buffers: Iterable[Any]) -> list[Any]:
    return list({buffer.get_name(): buffer for buffer in map(in_memory, buffers)}.values())


class _EmptyTrial(WrapperLine):
    """Takes a kernel's place in the script by which a build launches each kernel once, to get its binary.

    Inductor would make up every argument at its full size, tables too, and the kernel would follow made-up addresses.
    A launch of no programs compiles the same binary, and reads nothing.
    """

    def __init__(self, call: Any) -> None:
        self.call = call

    def codegen(self, code: Any) -> None:
        call, wrapper = self.call, self.call.wrapper
        if call.kernel_name in wrapper.kernel_autotune_names:
            return
        wrapper.kernel_autotune_names.add(call.kernel_name)
        *arguments, _, _, _ = map(self._argument, call.call_args, call.arg_types)  # the grid comes last
        index = call.device.index
        launch = f"{call.kernel_name}.run({', '.join(arguments)}, 0, 1, 1, stream=get_raw_stream({index}))"
        wrapper.kernel_autotune_calls.writeline(f"with {V.graph.device_ops.device_guard(index)}: {launch}")

    def _argument(self, value: Any, kind: Any) -> str:
        if not isinstance(kind, torch.dtype):
            return "0"
        if V.graph.is_unspec_arg(value):  # a number on the host, which is passed by value
            return f"torch.zeros((), dtype={kind}).item()"
        return f"torch.empty(1, dtype={kind}, device='{self.call.device}')"


class TemplateKernel(select_algorithm.TritonTemplateKernel):
    warp_choices: Sequence[int] = ()
    written: Sequence[str] = ()

    def jit_lines(self) -> str:
        """With several numbers of warps, Inductor times each at the first call, on copies of what the kernel writes."""
        lines = super().jit_lines()
        if not self.warp_choices[1:]:
            return lines
        configs = [{"num_warps": warps, "num_stages": 1} for warps in self.warp_choices]
        metas = dict(re.findall(r"(triton_meta|inductor_meta)=(.*),\n", lines))
        written = [self.args.input_buffers[name] for name in self.written]
        return (
            f"@triton_heuristics.user_autotune(\n    configs={configs},\n    filename=__file__,\n"
            f"    triton_meta={metas['triton_meta']},\n"
            f"    inductor_meta={metas['inductor_meta']} | {{'mutated_arg_names': {written}}},\n)\n@triton.jit\n"
        )

    def call_kernel(self, name: str, *args: Any, **kwargs: Any) -> None:
        wrapper: Any = V.graph.wrapper_code
        first = len(wrapper.lines)
        super().call_kernel(name, *args, **kwargs)
        if config.triton.autotune_at_compile_time:
            (call,) = (line for line in wrapper.lines[first:] if isinstance(line, KernelCallLine))
            wrapper.lines.insert(first, _EmptyTrial(call))

    @property
    def index_dtype(self) -> str:
        """Also the type of the sizes that it is passed, of which we form addresses."""
        return "tl.int64"

    def size_text(self, size: Any) -> str:
        return texpr(self.rename_indexing(sympy.sympify(size)))

    def global_text(self, name: str) -> str:
        """Passes an integer that the output code defines."""
        return self.args.size(sympy.Symbol(name, integer=True))

    def text_of_store(self, indices: Any, values: str, mask: str, indent: int, shape: Sequence[int]) -> str:
        sizes: Any = tuple(map(str, shape))
        return self.store_output(indices, values, mask, indent_width=indent, val_shape=sizes)


@select_algorithm.SymbolicGridFn
def _grid(programs: Any, meta: Any) -> tuple[Any, int, int]:
    return programs, 1, 1


def triton_template(
    device: torch.device,
    source: Callable[[TemplateKernel], str],
    tensors: Sequence[Any],
    others: Iterable[Any],
    sizes: Iterable[Any],
    written: Iterable[Any],
    programs: Any,
    warps: Sequence[int],
    layout: Any = None,
) -> Any:
    """A launch of the template whose `def_kernel` names `tensors`, and which reaches `others` by their addresses.

    This is what `TritonTemplate.generate` builds, without loading the kernel for a benchmark that must never run.
    With no `layout`, the template's own output is empty, so that Inductor fuses nothing into it.
    """
    tensors, written = list(map(in_memory, tensors)), _distinct(written)

    def make_kernel(output: Any, hint_override: Any = None) -> tuple[TemplateKernel, Callable[[], Any]]:
        name, defines = str(Placeholder.KERNEL_NAME), "INDEX_DTYPE: tl.constexpr = tl.int64\n"
        sizes = [sympy.sympify(programs)]
        kernel = TemplateKernel(name, tuple(tensors), output, defines, 1, warps[0], _grid, {}, sizes)
        kernel.warp_choices, kernel.written = warps, [buffer.get_name() for buffer in written]
        return kernel, lambda: select_algorithm.PartialRender(source(kernel), kernel.render_hooks)

    if device.type == "cpu":
        _schedule_triton_on_cpu()
    layout = layout or ir.FixedLayout(device, torch.int64, [sympy.S.Zero])
    node = ir.TritonTemplateBuffer(layout, [*tensors, *_distinct(others)], make_kernel, written or None)
    node.subgraph_inps = [size for size in (*sizes, programs) if isinstance(size, sympy.Expr)]
    return node


def _is_triton(node: Any) -> bool:
    return isinstance(node.get_template_node(), ir.TritonTemplateBuffer)


def _is_interpretable(node: Any) -> bool:
    """The interpreter has no libdevice, and truncates to bfloat16 (3.8)."""
    plain = (
        "load store output constant index_expr to_dtype add sub mul truediv neg abs where masked relu maximum minimum"
    )
    known = {*plain.split(), "lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_not"}
    return known.issuperset(node._body.op_counts) and node.node.get_dtype() != torch.bfloat16


class _CppAndTriton(CppScheduling):
    """Gives Triton the templates and their epilogues. `cpu_backend="triton"` would interpret the dense layers too."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        self.triton = TritonScheduling(scheduler)
        self.interprets = not getattr(V.graph, "is_dry_run", False)

    def can_fuse_vertical(self, first: Any, second: Any) -> bool:
        if _is_triton(first):
            sizes = (sympy.prod(node.group[1][0]) for node in (first, second))
            is_pointwise = not second.is_template() and not second.is_reduction() and next(sizes) == next(sizes)
            return is_pointwise and (not self.interprets or all(map(_is_interpretable, second.get_nodes())))
        return not _is_triton(second) and super().can_fuse_vertical(first, second)

    def can_fuse_horizontal(self, first: Any, second: Any) -> bool:
        return not _is_triton(first) and not _is_triton(second) and super().can_fuse_horizontal(first, second)

    def codegen_template(self, node: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if not _is_triton(node):
            return super().codegen_template(node, *args, **kwargs)
        self.flush()
        node.group = node.group[0], self.triton.group_fn(node._sizes)
        with config.patch(cpu_backend="triton"):
            return self.triton.codegen_template(node, *args, **kwargs)


@functools.cache
def _schedule_triton_on_cpu() -> None:
    """For Triton's interpreter, which has no driver to name in a cache key. Other graphs compile as before."""
    common.init_backend_registration()
    device: Any = common.device_codegens["cpu"]
    stock, stock_hash = device.scheduling, _triton.triton_hash_with_backend

    def scheduling(scheduler: Any) -> Any:
        has_templates = any(isinstance(op, ir.TritonTemplateBuffer) for op in getattr(V.graph, "operations", ()))
        return (_CppAndTriton if has_templates else stock)(scheduler)

    device.scheduling = scheduling
    _triton.triton_hash_with_backend = stock_hash if torch.cuda.is_available() else lambda: "interpreter"  # type: ignore[assignment]
