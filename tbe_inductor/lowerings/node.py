"""The IR nodes of generated kernels."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from .._compat import V, ir, pexpr, pytree
from ..meta import Batch
from ..runtime.loader import cpu_stamp, require_cpp_toolchain
from ..spec import Spec
from ..templates import Variant, cpp_types, render
from . import package

OWN_OUTPUT = object()


class GeneratedKernel(ir.ExternKernel):
    """Defines `variant`'s kernel, and calls `launcher(kernel, *arguments)`, which writes to the buffers `written`.

    With a `layout` the node is a buffer itself, which is passed in place of the argument `OWN_OUTPUT`.
    """

    def __init__(
        self,
        variant: Variant,
        launcher: Callable[..., Any],
        arguments: Sequence[Any],
        written: Sequence[Any],
        layout: Any = None,
    ) -> None:
        if V.graph.cpp_wrapper:
            arguments = package.admit(variant, arguments)
        if variant.inputs.backend == "cpp":
            require_cpp_toolchain()
        self.variant, self.launcher = variant, launcher
        self.arguments = pytree.tree_map_only(ir.IRNode, self._buffer, list(arguments))
        leaves = pytree.tree_leaves(self.arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, ir.IRNode)]
        sizes = [leaf for leaf in leaves if isinstance(leaf, sympy.Expr)]
        super().__init__(None, layout or ir.NoneLayout(device=tensors[0].get_device()), tensors, sizes)
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [
            ir.MutationOutput(ir.NoneLayout(device=buffer.get_device()), self._buffer(buffer), self)
            for buffer in written
        ]

    @classmethod
    def _buffer(cls, tensor: Any) -> Any:
        return cls.unwrap_storage_for_input(cls.realize_input(tensor))

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def codegen(self, wrapper: Any) -> None:
        values = [self if argument is OWN_OUTPUT else argument for argument in self.arguments]
        if V.graph.cpp_wrapper:
            package.write_lookup(wrapper, self.variant, values)
            return
        wrapper.add_import_once("from tbe_inductor import runtime as tbe_runtime")
        source, backend = render(self.variant), self.variant.inputs.backend
        if backend == "cpp":
            loader = f"async_compile.cpp_pybinding({cpp_types(self.variant)!r}, r'''{source}{cpu_stamp()}''')"
        else:
            loader = f"tbe_runtime.load_triton(r'''{source}''')"
        kernel = f"tbe_runtime.Kernel({backend!r}, {self.variant.key!r}, {_define(wrapper, self.variant.op, loader)})"
        arguments = ", ".join(self._expression(wrapper, value) for value in values)
        wrapper.writeline(f"tbe_runtime.{self.launcher.__name__}({kernel}, {arguments})")

    def _reference(self, tensor: Any) -> str:
        return tensor.codegen_reference()

    def _expression(self, wrapper: Any, value: Any) -> str:
        if isinstance(value, ir.IRNode):
            return self._reference(value)
        if isinstance(value, Spec):
            return _define(wrapper, "spec", f"tbe_runtime.Spec.parse({value.text!r})")
        if isinstance(value, list | tuple):
            items = ", ".join(self._expression(wrapper, item) for item in value)
            return f"tbe_runtime.Batch({items})" if isinstance(value, Batch) else f"[{items}]"
        return pexpr(V.graph.sizevars.simplify(value)) if isinstance(value, sympy.Expr) else repr(value)


class DeferredKernel(GeneratedKernel):
    """A kernel that reads its arguments at the end of the backward pass, after the graph has returned.

    Inductor takes them to be dead by then. Their memory is kept from reuse, and one that the graph itself writes to,
    as it does when it has made a scatter work in place, is copied.
    """

    def has_side_effects(self) -> bool:
        return True

    def _reference(self, tensor: Any) -> str:
        memory = _with_bases(tensor.get_name())
        V.graph.never_reuse_buffers.update(memory)
        overwritten = any(not memory.isdisjoint(_with_bases(name)) for name in V.graph.mutated_buffers)
        is_handle = tensor.get_name() in self.mutation_outputs[0].get_mutation_names()
        return tensor.codegen_reference() + (".clone()" if overwritten and not is_handle else "")


def _with_bases(name: str) -> set[str]:
    """A buffer, and all those of which it is a view."""
    buffer = V.graph.name_to_buffer.get(name)
    return {name}.union(*map(_with_bases, buffer.get_inputs_that_alias_output() if buffer else ()))


def _define(wrapper: Any, kind: str, expression: str) -> str:
    """Assigns `expression` at the top of the output code, once however often it is used."""
    name = f"tbe_{kind}_{hashlib.sha256(expression.encode()).hexdigest()[:8]}"
    if name not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[name] = name
        wrapper.define_kernel(name, expression, gpu=False)
    return name
