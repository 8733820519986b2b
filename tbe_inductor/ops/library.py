"""Defines the ops that read tables, with their fake and eager kernels. Each starts with the batch and the spec."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, meta
from ..errors import ShapeError, UsageError
from ..launch import PendingGradient, Target, UpdatePlan
from ..meta import Batch
from ..rules import GRADIENT
from ..runtime import cache, lookups
from ..runtime.launcher import launcher_for
from ..runtime.loader import cpu_stamp
from ..runtime.update import raise_errors
from ..spec import Spec, TableSpec
from ..templates import digest
from .owners import decode_dtypes

library = torch.library.Library("tbe_inductor", "DEF")

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_BATCH = "Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[]? batch_sizes, str spec"


class LookupOptions(NamedTuple):
    """The arguments of `lookup` that follow `weights`. Saved programs name the two handles, which are unused."""

    handle: Tensor | None = None
    owners: str = ""
    other_handles: Sequence[Tensor] | None = None
    row_maps: Sequence[Tensor] | None = None  # one for each pruned table, in the order of the tables


def stamp_caches() -> None:
    """Inductor's caches see neither templates nor lowerings, and would serve another version's kernels."""
    _compat.add_to_cache_keys("tbe_inductor", f"{digest()} {cpu_stamp()} {os.environ.get('TBE_BACKEND')}")


def define(
    schema: str,
    eager: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    differentiable: bool = False,
    on_host: bool = False,
) -> Any:
    """With no `fake`, the op is traced through. One that is `differentiable` is given its autograd kernel later.

    One that may stay a call `on_host` cannot be replayed by a CUDA graph.
    """

    def fake_kernel(*args: Any) -> Any:
        stamp_caches()  # tracing comes before the keys are made
        return fake and fake(*args)

    name = schema.partition("(")[0]
    library.define(schema, tags=(*_TAGS, torch.Tag.cudagraph_unsafe) if on_host else _TAGS)
    library.impl(name, eager, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"tbe_inductor::{name}", fake_kernel, lib=library)
    if fake and not differentiable:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.tbe_inductor, name).default


def define_batched(schema: str, eager: Callable[..., Any], fake: Callable[..., Any], **options: bool) -> Any:
    """Defines an op whose kernels take `(spec, batch, *rest)`, where `schema` has `...` for the first two."""
    schema = schema.replace("...", _BATCH)
    return define(schema, lambda *args: eager(*parse(args)), lambda *args: fake(*parse(args)), **options)


def parse(args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments of such an op, as `(spec, batch, *rest)`."""
    return Spec.parse(args[4]), Batch(*args[:4]), *args[5:]


def trained_tables(spec: Spec, dtypes: str) -> list[tuple[TableSpec, torch.dtype]]:
    """The tables that `dtypes` gives a gradient."""
    return [(table, dtype) for table, dtype in zip(spec.tables, decode_dtypes(dtypes), strict=True) if dtype]


def launch_table_grads(launcher: Any, spec: Spec, batch: Batch, grad: Any, dtypes: str) -> tuple[list[Any], Any, Any]:
    """Launches `table_grads`. Returns its outputs, its plan and its bounds errors."""
    outputs = {
        number: launcher.full([table.rows, table.dim], 0, dtype)
        for number, (table, dtype) in enumerate(zip(spec.tables, decode_dtypes(dtypes), strict=True))
        if dtype
    }
    gradients = [
        PendingGradient(spec, batch, grad, tuple(n if n in outputs else None for n in range(len(spec.tables))))
    ]
    plan = UpdatePlan(launcher, gradients, {number: Target(output, GRADIENT) for number, output in outputs.items()})
    return list(outputs.values()), plan, plan.run(*plan.bind(gradients, launcher.full([1], 0, torch.float64)))


def check_backward(spec: Spec, batch: Batch, grad: Tensor, *_: object) -> None:
    meta.check_batch(spec, batch, grad.device)
    meta.check_dense(spec, batch, grad)


def _check_forward(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor] | None = None
) -> None:
    device = meta.device_of(spec, batch, weights)
    meta.check_tables(spec, weights, row_maps or (), device)
    meta.check_batch(spec, batch, device)


def _eager_prefetch(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor] | None = None
) -> None:
    lookups.prefetch(spec, batch, weights, row_maps or ())


def fake_lookup(spec: Spec, batch: Batch, weights: Sequence[Tensor], *options: Any) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # a module would have called the decomposition
        raise UsageError("ONNX has no op for this program's lookup. Give torch.onnx.export the module itself.")
    _check_forward(spec, batch, weights, LookupOptions(*options).row_maps)
    return batch.indices.new_empty(meta.output_shape(spec, batch), dtype=spec.output_dtype)


def _eager_lookup(spec: Spec, batch: Batch, weights: Sequence[Tensor], *options: Any) -> Tensor:
    return lookups.lookup(spec, batch, weights, LookupOptions(*options).row_maps or ())


def _fake_weight_grad(spec: Spec, batch: Batch, weights: Sequence[Tensor], grad: Tensor, *_: object) -> Tensor:
    check_backward(spec, batch, grad)
    return grad.new_empty(batch.indices.shape, dtype=torch.float32)


def _eager_weight_grad(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], grad: Tensor, row_maps: Sequence[Tensor] | None = None
) -> Tensor:
    check_backward(spec, batch, grad)
    return lookups.weight_grad(spec, batch, weights, grad, row_maps or ())


def _fake_table_grads(spec: Spec, batch: Batch, grad: Tensor, dtypes: str) -> list[Tensor]:
    check_backward(spec, batch, grad)
    return [grad.new_empty(table.rows, table.dim, dtype=dtype) for table, dtype in trained_tables(spec, dtypes)]


@torch.no_grad()
def _eager_table_grads(spec: Spec, batch: Batch, grad: Tensor, dtypes: str) -> list[Tensor]:
    check_backward(spec, batch, grad)
    outputs, plan, errors = launch_table_grads(launcher_for(grad.device), spec, batch, grad, dtypes)
    raise_errors(plan, errors)
    return outputs


def _open_caches(spec_text: str, weights: Sequence[Tensor], device: torch.device, is_aligned: bool) -> list[Tensor]:
    spec = Spec.parse(spec_text)
    device = torch.device("cpu") if device.type == "cpu" else device  # the C++ wrapper gives it an index
    for i in spec.hosted if is_aligned and device.type != "cpu" else ():
        if weights[i].data_ptr() % 16:
            raise ShapeError(
                f"Table {spec.tables[i].name!r} must start at a multiple of 16 bytes. Call .clone() on it."
            )
    caches = cache.reach_host(spec, weights, device)
    cache.open_for_graph(caches.values())
    return [own.record for own in caches.values()] or [torch.empty(0, dtype=torch.int64, device=device)]


def _fake_open_caches(spec_text: str, weights: Sequence[Tensor], device: torch.device, _: bool) -> list[Tensor]:
    lengths = [cache.RECORD_LENGTH for table in Spec.parse(spec_text).tables if table.placement == "cached"]
    return [torch.empty(length, dtype=torch.int64, device=device) for length in lengths or [0]]


# A saved program finds arguments by name, so the names stay. `LookupOptions` says what the last four are.
lookup = define_batched(
    'lookup(..., Tensor[] weights, Tensor? handle=None, str rules="", Tensor[]? members=None, '
    "Tensor[]? row_maps=None) -> Tensor",
    _eager_lookup,
    fake_lookup,
    differentiable=True,
)

# Brings rows into their caches. It changes no value that a graph can see, so it mutates nothing and is only kept alive.
prefetch = define_batched(
    "prefetch(..., Tensor[] weights, Tensor[]? row_maps=None) -> ()", _eager_prefetch, _check_forward
)
torch.fx.node.has_side_effect(prefetch)

# The gradient of the per-sample weights.
weight_grad = define_batched(
    "weight_grad(..., Tensor[] weights, Tensor grad, Tensor[]? row_maps=None) -> Tensor",
    _eager_weight_grad,
    _fake_weight_grad,
)

# Only a lowering calls this. It pins the tables that are in host memory, and gives the record of each cached one.
open_caches = define(
    "open_caches(str spec, Tensor[] weights, Device device, bool is_aligned) -> Tensor[]",
    _open_caches,
    _fake_open_caches,
    on_host=True,
)

# Dense gradients, for tables that no fused optimizer trains.
table_grads = define_batched(
    "table_grads(..., Tensor grad, str dtypes) -> Tensor[]", _eager_table_grads, _fake_table_grads
)
