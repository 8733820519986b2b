"""The lookup's derivatives, in reverse and forward mode."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _compat
from ..errors import UsageError
from ..meta import Batch
from ..rules import GRADIENT
from ..runtime.launch import encode_kinds
from ..spec import Spec
from . import library, sparse


def lookup(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], handle: Tensor | None = None, rules: str = ""
) -> Tensor:
    """The op's autograd kernel."""
    # A trace can be inside a dual level that torch's Python side does not know of.
    if _compat.in_dual_level() or type(batch.indices) is not Tensor:
        output = _dual_lookup(spec, batch, weights, handle, rules)
        if output is not None:
            return output
    return _primal_lookup(spec, batch, weights, handle, rules)


def _primal_lookup(spec: Spec, batch: Batch, weights: Sequence[Tensor], handle: Tensor | None, rules: str) -> Tensor:
    if torch.is_grad_enabled() and _compat.any_requires_grad(weights, batch.per_sample_weights):
        return _Lookup.apply((spec, batch, handle, rules), batch.per_sample_weights, *weights)
    return _below_autograd(spec, batch, weights)


def _below_autograd(spec: Spec, batch: Batch, weights: Sequence[Tensor]) -> Tensor:
    with _compat.below_autograd():
        if _compat.is_plain_call(batch.indices, batch.offsets, batch.per_sample_weights, *weights):
            return library.eager_lookup(spec, batch, weights)
        return library.lookup(*batch, spec.text, weights)


def _dual_lookup(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], handle: Tensor | None, rules: str
) -> Tensor | None:
    """The lookup is linear in the tables and in the per-sample weights, so its tangent is two more lookups."""
    duals = [forward_ad.unpack_dual(weight, level=0) for weight in weights]
    scales, scale_tangent = None, None
    if batch.per_sample_weights is not None:
        scales, scale_tangent = forward_ad.unpack_dual(batch.per_sample_weights, level=0)
    if scale_tangent is None and all(tangent is None for _, tangent in duals):
        return None

    batch, primals = batch._replace(per_sample_weights=scales), [primal for primal, _ in duals]
    output = _primal_lookup(spec, batch, primals, handle, rules)
    exact = _for_tangents(spec)
    terms = []
    if any(tangent is not None for _, tangent in duals):
        tangents = [torch.zeros_like(primal) if tangent is None else tangent.contiguous() for primal, tangent in duals]
        terms.append(_primal_lookup(exact, batch, tangents, None, ""))
    if scale_tangent is not None:
        terms.append(_primal_lookup(exact, batch._replace(per_sample_weights=scale_tangent), primals, handle, rules))
    return forward_ad.make_dual(output, functools.reduce(torch.add, terms).to(output.dtype), level=0)


@functools.cache
def _for_tangents(spec: Spec) -> Spec:
    """Rounds nothing, and leaves it to the primal lookup to report bad ids."""
    return Spec.parse(dataclasses.replace(spec, output_dtype=torch.float32, bounds_check="ignore").text)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, per_sample_weights: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.spec, batch, ctx.handle, ctx.rules = call
        ctx.batch_sizes, ctx.weights = batch.batch_sizes, weights
        # Only the per-sample weights' gradient reads the rows, so only it is spoilt by an update in between.
        ctx.save_for_backward(*batch[:3], *(weights if ctx.needs_input_grad[1] else ()))
        return _below_autograd(ctx.spec, batch, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _compat.in_dual_level():
            raise UsageError("A lookup's backward has no tangent. Call backward() after leaving forward-mode AD.")
        spec, (indices, offsets, per_sample_weights, *saved_weights) = ctx.spec, ctx.saved_tensors
        batch = Batch(indices, offsets, per_sample_weights, ctx.batch_sizes)
        fused, ordinary = _split_kinds(tuple([w.dtype for w in ctx.weights]), ctx.rules, ctx.needs_input_grad[2:])

        grads: list[Tensor | None] = [None] * (1 + len(ctx.weights))
        with torch.no_grad():
            if saved_weights:
                grads[0] = library.weight_grad(*batch, spec.text, saved_weights, grad)
            if fused:
                library.update(*batch, spec.text, grad, fused, ctx.handle)
            if ordinary:
                results = iter(
                    (sparse.table_grads if spec.sparse else library.table_grads)(*batch, spec.text, grad, ordinary)
                )
                grads[1:] = [next(results) if kind else None for kind in ordinary.split(",")]
        if torch.is_grad_enabled():
            sources = (grad, per_sample_weights, *ctx.weights)
            grads = [g if g is None else _NoDoubleBackward.apply(g, *sources) for g in grads]
        return None, *grads


@functools.lru_cache(maxsize=1024)
def _split_kinds(dtypes: tuple[torch.dtype, ...], rules: str, wanted: tuple[bool, ...]) -> tuple[str, str]:
    """The kinds of the tables that a fused optimizer trains, and of those that get a gradient; "" if none do."""
    keys = rules.split(",") if rules else [""] * len(dtypes)
    fused = tuple(key if want else "" for key, want in zip(keys, wanted, strict=True))
    ordinary = tuple(GRADIENT.key if want and not key else "" for key, want in zip(keys, wanted, strict=True))
    return encode_kinds(dtypes, fused) if any(fused) else "", encode_kinds(dtypes, ordinary) if any(ordinary) else ""


class _NoDoubleBackward(torch.autograd.Function):
    """Unlike `once_differentiable`, this also raises when only the tables or the per-sample weights need a gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise UsageError("Double backward through a lookup is not supported. Detach its gradient first.")


library.library.impl("lookup", lambda *args: lookup(Spec.parse(args[4]), Batch(*args[:4]), *args[5:]), "Autograd")
