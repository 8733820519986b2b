"""One lowering for each op that reads or writes a table."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from .. import runtime
from .._compat import V, graphs, ir, lowering, pytree
from ..meta import Batch
from ..ops import library, sparse, stock, variants
from ..runtime.loader import backend_for
from ..spec import Spec
from ..templates import Inputs, Variant
from .epilogue import absorb
from .node import OWN_OUTPUT, DeferredKernel, GeneratedKernel


def _lowers(op: Any) -> Callable[[Callable[..., Any]], None]:
    """Registers a lowering that takes `(spec, batch, inputs, *rest)`."""

    def register(function: Callable[..., Any]) -> None:
        @lowering.register_lowering(op, type_promotion_kind=None)
        def lower(*args: Any, **kwargs: Any) -> Any:
            spec, batch, *rest = library.parse(list(graphs.named_arguments(op, args, kwargs).values()))
            inputs = Inputs.of(backend_for(batch.indices.get_device()), batch, spec.output_dtype)
            return function(spec, batch, inputs, *rest)

    return register


def _size(example: torch.Tensor) -> list[Any]:
    return [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in example.shape]


def _outputs() -> Any:
    """Empty buffers for what the op being lowered returns, as its fake kernel described them."""

    def empty(example: torch.Tensor) -> Any:
        return lowering.empty_strided(_size(example), None, dtype=example.dtype, device=example.device)

    examples = V.graph.current_node.meta["val"]
    return empty(examples) if isinstance(examples, torch.Tensor) else [empty(example) for example in examples]


def _reading(op: str, spec: Spec, weights: list[Any], inputs: Inputs) -> Variant:
    return variants.reading(op, spec, (weight.get_dtype() for weight in weights), inputs)


@_lowers(library.lookup)
def _(spec: Spec, batch: Batch, inputs: Inputs, weights: list[Any], *options: Any) -> Any:
    *_, row_maps = options
    example = V.graph.current_node.meta["val"]
    spec, result = absorb(V.graph.current_node, spec)
    variant = _reading("lookup", spec, weights, inputs._replace(dense_dtype=spec.output_dtype))
    # Inductor places a buffer that has no layout yet inside the `cat` that it is for. Kernels take any row stride.
    is_piece = [user.target for user in result.users] == [torch.ops.aten.cat.default]
    is_free = is_piece and spec.pooled and not inputs.ragged and not V.graph.cpp_wrapper
    layout = ir.FlexibleLayout(example.device, spec.output_dtype, _size(example))
    arguments = (spec, batch, weights, OWN_OUTPUT, list(row_maps or ()))
    return ir.TensorBox.create(
        GeneratedKernel(variant, runtime.lookup, arguments, [], layout if is_free else layout.as_fixed())
    )


class _Prefetch(GeneratedKernel):
    def has_side_effects(self) -> bool:
        return True


@_lowers(library.prefetch)
def _(spec: Spec, batch: Batch, inputs: Inputs, weights: list[Any], row_maps: Sequence[Any] | None) -> None:
    arguments = (spec, batch, weights, list(row_maps or ()))
    _Prefetch(_reading("prefetch", spec, weights, inputs), runtime.prefetch, arguments, [])


@_lowers(library.weight_grad)
def _(spec: Spec, batch: Batch, inputs: Inputs, weights: list[Any], grad: Any, row_maps: Sequence[Any] | None) -> Any:
    output, variant = _outputs(), _reading("weight_grad", spec, weights, inputs)
    arguments = (spec, batch, weights, grad, output, list(row_maps or ()))
    GeneratedKernel(variant, runtime.weight_grad, arguments, [output])
    return output


@_lowers(library.update)
def _(spec: Spec, batch: Batch, inputs: Inputs, grad: Any, kinds: str, handle: Any, members: Any) -> None:
    arguments = (spec, batch, grad, kinds, handle, members)
    DeferredKernel(variants.updating([(spec, kinds)], inputs), runtime.submit, arguments, [handle])


@_lowers(library.table_grads)
def _(spec: Spec, batch: Batch, inputs: Inputs, grad: Any, kinds: str) -> list[Any]:
    outputs, variant = _outputs(), variants.updating([(spec, kinds)], inputs)
    GeneratedKernel(variant, runtime.table_grads, (spec, batch, grad, kinds, outputs), outputs)
    return outputs


class _DirectCall(ir.FallbackKernel):
    """Calls the op's function itself, as the dispatcher takes a microsecond for each item of its lists."""

    def get_kernel_name(self) -> str:
        return "tbe_stock.pack_features" if self.op_overload is stock.pack else "torch.stack"

    def codegen(self, wrapper: Any) -> None:
        wrapper.add_import_once("from tbe_inductor.ops import stock as tbe_stock")
        super().codegen(wrapper)


@lowering.register_lowering(stock.pack, type_promotion_kind=None)
def _(*args: Any) -> Any:
    return pytree.tree_map(ir.TensorBox.create, _DirectCall.create(stock.pack, *args))


@lowering.register_lowering(stock.join_handles, type_promotion_kind=None)
def _(handles: list[Any]) -> Any:
    return ir.TensorBox.create(_DirectCall.create(stock.join_handles, handles))


@lowering.register_lowering(sparse.table_grads, type_promotion_kind=None)
def _(*args: Any, **kwargs: Any) -> Any:
    """Touches no table, so it stays a call. But Inductor (2.14) expects a dense sum of two sparse gradients."""
    sources = list(V.graph.current_node.users)
    for node in sources:
        if node.target is torch.ops.aten.add.Tensor and node.meta["val"].is_sparse:
            node.target = _ADD_SPARSE
        if node.target in (operator.getitem, _ADD_SPARSE):
            sources += node.users
    return lowering.fallback_handler(sparse.table_grads, add_to_fallback_set=False)(*args, **kwargs)


_ADD_SPARSE = torch.ops.tbe_inductor.add_sparse.default
lowering.make_fallback(_ADD_SPARSE, warn=False)
