"""The lookup's derivatives, in reverse and forward mode."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _compat, runtime
from ..errors import UsageError
from ..meta import Batch
from ..rules import GRADIENT
from ..runtime import calls
from ..runtime.lookups import launch_lookup
from ..runtime.update import encode_kinds
from ..spec import Spec
from . import library, sparse

_dtype_and_flag = operator.attrgetter("dtype", "requires_grad")


class _Call(NamedTuple):
    spec: Spec
    batch: Batch
    weights: Sequence[Tensor]
    handle: Tensor | None
    rules: str
    members: Tensor | None
    row_maps: Sequence[Tensor]
    direct: bool


def lookup(
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    handle: Tensor | None = None,
    rules: str = "",
    members: Tensor | None = None,
    row_maps: Sequence[Tensor] | None = None,
    direct: bool = False,
) -> Tensor:
    """The op's autograd kernel. A `direct` call is one that nothing observes, and it skips the dispatcher."""
    row_maps = row_maps or ()
    if not direct or _compat.in_dual_level():  # a trace can be in a dual level that torch's Python side cannot see
        return _dual_lookup(_Call(spec, batch, weights, handle, rules, members, row_maps, direct))
    if torch.is_grad_enabled():
        return _primal_lookup(_Call(spec, batch, weights, handle, rules, members, row_maps, direct))
    return runtime.lookup(None, spec, batch, weights, None, row_maps)


library.library.impl("lookup", lambda *args: lookup(Spec.parse(args[4]), Batch(*args[:4]), *args[5:]), "Autograd")


def _dual_lookup(call: _Call) -> Tensor:
    """The lookup is linear in the tables and in the per-sample weights, so its tangent is two more lookups."""
    duals = [forward_ad.unpack_dual(weight, level=0) for weight in call.weights]
    scales, scale_tangent = None, None
    if call.batch.per_sample_weights is not None:
        scales, scale_tangent = forward_ad.unpack_dual(call.batch.per_sample_weights, level=0)
    if scale_tangent is None and all(tangent is None for _, tangent in duals):
        return _primal_lookup(call)

    call = call._replace(batch=call.batch._replace(per_sample_weights=scales), weights=[p for p, _ in duals])
    output, exact, terms = _primal_lookup(call), call._replace(spec=_for_tangents(call.spec)), []
    if any(tangent is not None for _, tangent in duals):
        tangents = [torch.zeros_like(primal) if tangent is None else tangent.contiguous() for primal, tangent in duals]
        terms.append(_primal_lookup(exact._replace(weights=tangents, handle=None, rules="")))
    if scale_tangent is not None:
        terms.append(_primal_lookup(exact._replace(batch=call.batch._replace(per_sample_weights=scale_tangent))))
    return forward_ad.make_dual(output, functools.reduce(torch.add, terms).to(output.dtype), level=0)


@functools.cache
def _for_tangents(spec: Spec) -> Spec:
    """Rounds nothing, and leaves it to the primal lookup to report bad ids."""
    return Spec.parse(dataclasses.replace(spec, output_dtype=torch.float32, bounds_check="ignore").text)


def _primal_lookup(call: _Call) -> Tensor:
    spec, batch, weights, _, rules, _, row_maps, direct = call
    if direct:
        checked, caches = calls.check("lookup", None, spec, batch, weights, row_maps)
        launch, known_routes = functools.partial(launch_lookup, checked, caches, batch, weights), checked.routes
    else:
        launch, known_routes = functools.partial(_dispatch, call), {}
    if torch.is_grad_enabled():
        if rules not in known_routes:
            known_routes[rules] = _route(tuple(map(_dtype_and_flag, weights)), rules)
        routes, scales = known_routes[rules], batch.per_sample_weights
        if routes.inputs or (scales is not None and scales.requires_grad):
            return _Lookup.apply(launch, call, routes, scales, *map(weights.__getitem__, routes.inputs))
    return launch()


def _dispatch(call: _Call) -> Tensor:
    with _compat.below_autograd():
        return library.lookup(*call.batch, call.spec.text, call.weights, None, "", None, call.row_maps or None)


class _Routes(NamedTuple):
    fused: str  # the kinds of the tables that a fused optimizer trains, or ""
    ordinary: str  # the kinds of those that get a gradient, or ""
    inputs: list[int]  # the tables that autograd is told of


@functools.lru_cache(maxsize=1024)
def _route(tables: tuple[tuple[torch.dtype, bool], ...], rules: str) -> _Routes:
    dtypes, wanted = zip(*tables, strict=True)
    keys = rules.split(",") if rules else [""] * len(tables)
    fused = [key if want else "" for key, want in zip(keys, wanted, strict=True)]
    ordinary = [GRADIENT.key if want and not key else "" for key, want in zip(keys, wanted, strict=True)]
    # Each input costs the engine microseconds, and fused tables get no gradient, so the first stands for them all.
    inputs = [i for i, key in enumerate(ordinary) if key] + [i for i, key in enumerate(fused) if key][:1]
    fused_kinds, ordinary_kinds = (encode_kinds(dtypes, keys) if any(keys) else "" for keys in (fused, ordinary))
    return _Routes(fused_kinds, ordinary_kinds, inputs)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, launch: Callable[[], Tensor], call: _Call, routes: _Routes, scales: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        ctx.call = call.spec, call.batch.batch_sizes, call.handle, call.members, call.direct
        ctx.routes, ctx.inputs = routes, inputs
        # Only the per-sample weights' gradient reads the rows, so only it is spoilt by an update in between.
        ctx.save_for_backward(*call.batch[:3], *((*call.weights, *call.row_maps) if ctx.needs_input_grad[3] else ()))
        return launch()

    @staticmethod
    @torch.compiler.disable  # backward() may have been called from a compiled function
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _compat.in_dual_level():
            raise UsageError("A lookup's backward has no tangent. Call backward() after leaving forward-mode AD.")
        (spec, batch_sizes, handle, members, direct), (fused, ordinary, _) = ctx.call, ctx.routes
        indices, offsets, per_sample_weights, *tables = ctx.saved_tensors
        weights, row_maps = tables[: len(spec.tables)], tables[len(spec.tables) :]
        batch = Batch(indices, offsets, per_sample_weights, batch_sizes)

        grads: list[Tensor | None] = [None]
        if weights:
            grads[0] = library.weight_grad(
                indices, offsets, None, batch_sizes, spec.text, weights, grad, row_maps or None
            )
        if ordinary:
            found = (sparse.table_grads if spec.sparse else library.table_grads)(*batch, spec.text, grad, ordinary)
            grads += [g.to(table.device) for g, table in zip(found, ctx.inputs, strict=False)] if spec.hosted else found
        if fused:
            grads.append(None)
            if direct and _compat.is_plain_call(grad) and not _compat.is_lazy(grad):
                runtime.submit(None, spec, batch, grad, fused, handle, members)
            else:
                library.update(*batch, spec.text, grad, fused, handle, members)
        if torch.is_grad_enabled():
            sources = (grad, per_sample_weights, *ctx.inputs)
            grads = [g if g is None else _NoDoubleBackward.apply(g, *sources) for g in grads]
        return None, None, None, *grads


class _NoDoubleBackward(torch.autograd.Function):
    """Unlike `once_differentiable`, this also raises when only the tables or the per-sample weights need a gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise UsageError("Double backward through a lookup is not supported. Detach its gradient first.")
