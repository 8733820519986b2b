"""Defines the ops, with their fake and eager kernels.

An op on tables starts with the batch and the spec's text. `kinds` is `runtime.update.encode_kinds`.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, meta, runtime
from ..meta import Batch
from ..runtime.loader import cpu_stamp
from ..runtime.update import decode_kinds
from ..spec import Spec, TableSpec
from ..templates import digest

library = torch.library.Library("tbe_inductor", "DEF")

# Replaying a CUDA graph would skip the host's part of a launch, which polls for faults and submits updates.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout)
_BATCH = "Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[]? batch_sizes, str spec"


class _LookupOptions(NamedTuple):
    """The arguments of `lookup` that follow `weights`. The first three are for its backward."""

    handle: Tensor | None = None  # of the tables' container; stock tables have none, and it is then one of `members`
    rules: str = ""  # the key of each table's rule, or "" for none
    members: Tensor | None = None  # each stock table's own handle
    row_maps: Sequence[Tensor] | None = None  # one for each pruned table, in the order of the tables


def _stamp_caches() -> None:
    """Inductor's caches see neither templates nor lowerings, and would serve another version's kernels."""
    _compat.add_to_cache_keys("tbe_inductor", f"{digest()} {cpu_stamp()} {os.environ.get('TBE_BACKEND')}")


_stamp_caches()


def define(
    schema: str, eager: Callable[..., Any], fake: Callable[..., Any] | None = None, differentiable: bool = False
) -> Any:
    """With no `fake`, the op is traced through. One that is `differentiable` is given its autograd kernel later."""
    name = schema.partition("(")[0]
    library.define(schema, tags=_TAGS)
    library.impl(name, eager, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"tbe_inductor::{name}", fake, lib=library)
    if fake and not differentiable:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.tbe_inductor, name).default


def define_batched(
    schema: str, eager: Callable[..., Any], fake: Callable[..., Any], differentiable: bool = False
) -> Any:
    """Defines an op whose kernels take `(spec, batch, *rest)`, where `schema` has `...` for the first two."""

    def fake_kernel(*args: Any) -> Any:
        _stamp_caches()  # TBE_BACKEND may have changed, and tracing comes before the keys are made
        return fake(*parse(args))

    return define(schema.replace("...", _BATCH), lambda *args: eager(*parse(args)), fake_kernel, differentiable)


def parse(args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments of such an op, as `(spec, batch, *rest)`."""
    return Spec.parse(args[4]), Batch(*args[:4]), *args[5:]


def trained_tables(spec: Spec, kinds: str) -> list[tuple[TableSpec, torch.dtype]]:
    """The tables that `kinds` gives a gradient, with their dtypes."""
    return [(table, kind.dtype) for table, kind in zip(spec.tables, decode_kinds(spec, kinds), strict=True) if kind]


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
    runtime.prefetch(None, spec, batch, weights, row_maps or ())


def fake_lookup(spec: Spec, batch: Batch, weights: Sequence[Tensor], *options: Any) -> Tensor:
    _check_forward(spec, batch, weights, _LookupOptions(*options).row_maps)
    return batch.indices.new_empty(meta.output_shape(spec, batch), dtype=spec.output_dtype)


def _eager_lookup(spec: Spec, batch: Batch, weights: Sequence[Tensor], *options: Any) -> Tensor:
    return runtime.lookup(None, spec, batch, weights, None, _LookupOptions(*options).row_maps or ())


def _fake_weight_grad(spec: Spec, batch: Batch, weights: Sequence[Tensor], grad: Tensor, *_: object) -> Tensor:
    check_backward(spec, batch, grad)
    return grad.new_empty(batch.indices.shape, dtype=torch.float32)


def _eager_weight_grad(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], grad: Tensor, row_maps: Sequence[Tensor] | None = None
) -> Tensor:
    output = _fake_weight_grad(spec, batch, weights, grad)
    runtime.weight_grad(None, spec, batch, weights, grad, output, row_maps or ())
    return output


def _eager_update(
    spec: Spec, batch: Batch, grad: Tensor, kinds: str, handle: Tensor, members: Tensor | None = None
) -> None:
    check_backward(spec, batch, grad)
    runtime.submit(None, spec, batch, grad, kinds, handle, members)


def _fake_table_grads(spec: Spec, batch: Batch, grad: Tensor, kinds: str) -> list[Tensor]:
    check_backward(spec, batch, grad)
    return [grad.new_empty(table.rows, table.dim, dtype=dtype) for table, dtype in trained_tables(spec, kinds)]


@torch.no_grad()
def _eager_table_grads(spec: Spec, batch: Batch, grad: Tensor, kinds: str) -> list[Tensor]:
    outputs = _fake_table_grads(spec, batch, grad, kinds)
    runtime.table_grads(None, spec, batch, grad, kinds, outputs)
    return outputs


lookup = define_batched(
    'lookup(..., Tensor[] weights, Tensor? handle=None, str rules="", Tensor? members=None, '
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

# The fused backward and optimizer. Tables and state are reached through `handle`, not passed: torch 2.11 forbids a
# compiled backward to mutate a Parameter, and 2.14 copies it under checkpointing. Declaring `handle` as written
# keeps the op from being dropped as dead, or merged with an equal one.
update = define_batched(
    "update(..., Tensor grad, str kinds, Tensor(a!) handle, Tensor? members=None) -> ()", _eager_update, check_backward
)

# Dense gradients, for tables that no fused optimizer trains.
table_grads = define_batched(
    "table_grads(..., Tensor grad, str kinds) -> Tensor[]", _eager_table_grads, _fake_table_grads
)
