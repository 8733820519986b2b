"""The lookup's derivatives, in reverse and forward mode."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _compat
from .._compat import engine
from ..errors import UsageError
from ..meta import Batch
from ..runtime import lookups
from ..spec import Spec
from . import held, library, reference
from . import owners as owner_texts

_dtype_and_flag = operator.attrgetter("dtype", "requires_grad")


class _Call(NamedTuple):
    spec: Spec
    batch: Batch
    weights: Sequence[Tensor]
    owners: str
    row_maps: Sequence[Tensor]
    direct: bool


def lookup(
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    owners: str = "",
    row_maps: Sequence[Tensor] | None = None,
    direct: bool = False,
) -> Tensor:
    """The op's autograd kernel. A `direct` call is one that nothing observes, and it skips the dispatcher."""
    row_maps = row_maps or ()
    if not direct or _compat.in_dual_level():  # a trace can be in a dual level that torch's Python side cannot see
        return _dual_lookup(_Call(spec, batch, weights, owners, row_maps, direct))
    if torch.is_grad_enabled():
        return _primal_lookup(_Call(spec, batch, weights, owners, row_maps, direct))
    return lookups.lookup(spec, batch, weights, row_maps)


def _autograd_kernel(*args: Any) -> Tensor:
    options = library.LookupOptions(*args[6:])
    spec, batch, weights = library.parse(args[:6])
    return lookup(spec, batch, weights, options.owners, options.row_maps)


library.library.impl("lookup", _autograd_kernel, "Autograd")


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
        terms.append(_primal_lookup(exact._replace(weights=tangents, owners="")))
    if scale_tangent is not None:
        terms.append(_primal_lookup(exact._replace(batch=call.batch._replace(per_sample_weights=scale_tangent))))
    return forward_ad.make_dual(output, functools.reduce(torch.add, terms).to(output.dtype), level=0)


@functools.cache
def _for_tangents(spec: Spec) -> Spec:
    """Rounds nothing, and leaves it to the primal lookup to report bad ids."""
    return Spec.parse(dataclasses.replace(spec, output_dtype=torch.float32, bounds_check="ignore").text)


def _primal_lookup(call: _Call) -> Tensor:
    spec, batch, weights, owners, row_maps, direct = call
    if direct:
        plan, caches = lookups.plan_for("lookup", spec, batch, weights, row_maps)
        launch, known_routes = functools.partial(lookups.run_lookup, plan, caches, batch, weights[0]), plan.routes
    else:
        launch, known_routes = functools.partial(_dispatch, call), {}
    if torch.is_grad_enabled():
        if owners not in known_routes:
            known_routes[owners] = _route(tuple(map(_dtype_and_flag, weights)), owners)
        routes, scales = known_routes[owners], batch.per_sample_weights
        if routes.inputs or (scales is not None and scales.requires_grad):
            return _Lookup.apply(launch, call, routes, scales, *map(weights.__getitem__, routes.inputs))
    return launch()


def _dispatch(call: _Call) -> Tensor:
    with _compat.below_autograd():
        return library.lookup(*call.batch, call.spec.text, call.weights, None, "", None, call.row_maps or None)


class _Routes(NamedTuple):
    """Where a lookup's gradient goes."""

    ways: tuple[tuple[str, str], ...]  # each owner's text, and the dtypes of the tables that have it
    inputs: tuple[int, ...]  # those tables, in that order


@functools.lru_cache(maxsize=1024)
def _route(tables: tuple[tuple[torch.dtype, bool], ...], owners: str) -> _Routes:
    texts = owners.split(",") if owners else [""] * len(tables)
    wanted = [text if is_trained else None for text, (_, is_trained) in zip(texts, tables, strict=True)]
    ways, inputs = [], []
    for way in sorted(text for text in set(wanted) if text is not None):
        inputs += [i for i, own in enumerate(wanted) if own == way]
        dtypes = [dtype if own == way else None for (dtype, _), own in zip(tables, wanted, strict=True)]
        ways.append((way, owner_texts.encode_dtypes(dtypes)))
    return _Routes(tuple(ways), tuple(inputs))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, launch: Callable[[], Tensor], call: _Call, routes: _Routes, scales: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        ctx.call = call.spec, call.spec.text, call.batch.batch_sizes, call.direct
        ctx.routes, ctx.inputs, ctx.tables = routes, inputs, (call.weights, call.row_maps)
        # Only the per-sample weights' gradient reads the rows, so only it is spoilt by an update in between.
        ctx.save_for_backward(*call.batch[:3], *((*call.weights, *call.row_maps) if ctx.needs_input_grad[3] else ()))
        return launch()

    @staticmethod
    @engine.only_inlined  # compiled autograd traces it; backward() may also have been called from a compiled function
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _compat.in_dual_level():
            raise UsageError("A lookup's backward has no tangent. Call backward() after leaving forward-mode AD.")
        (spec, text, batch_sizes, direct), is_traced = ctx.call, torch.compiler.is_dynamo_compiling()
        indices, offsets, scales, *tables = ctx.saved_tensors
        batch, ops = Batch(indices, offsets, scales, batch_sizes), torch.ops.tbe_inductor
        if not is_traced and _compat.is_batched(grad):
            return None, None, None, *_batched_grads(ctx, spec, batch, grad)

        grads: list[Tensor | None] = [None]
        if tables:
            weights, row_maps = tables[: len(spec.tables)], tables[len(spec.tables) :] or None
            grads[0] = ops.weight_grad.default(indices, offsets, None, batch_sizes, text, weights, grad, row_maps)
        if torch.is_grad_enabled():
            return None, None, None, *_differentiable_grads(ctx, spec, batch, grad, grads[0])
        is_plain = not is_traced and direct and _compat.is_plain_call(grad) and not _compat.is_lazy(grad)
        for way, dtypes in ctx.routes.ways:
            if not way:
                op = ops.sparse_table_grads if spec.sparse else ops.table_grads
                grads += _at_home(op.default(*batch, text, grad, dtypes), ctx.inputs[len(grads) - 1 :])
            elif is_plain:
                grads += held.keep(spec, batch, grad, dtypes, way)
            else:
                grads += ops.held_table_grads.default(*batch, text, grad, dtypes, way, grads[0])
        return None, None, None, *grads


def _at_home(grads: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Tensor]:
    return [grad.to(table.device) for grad, table in zip(grads, tables, strict=False)]


def _differentiable_grads(ctx: Any, spec: Spec, batch: Batch, grad: Tensor, of_scales: Tensor | None) -> list[Any]:
    """Under `create_graph`, where no gradient is held."""
    scales, ops = batch.per_sample_weights, torch.ops.tbe_inductor
    sources = grad, scales, *ctx.inputs
    grads = [None if of_scales is None else _NoDoubleBackward.apply(of_scales, *sources)]
    for way, dtypes in ctx.routes.ways:
        if way and not (scales is not None and scales.requires_grad):
            found = _TableGrads.apply(grad, spec, batch, dtypes)
        else:
            op = ops.sparse_table_grads if spec.sparse and not way else ops.table_grads
            found = [_NoDoubleBackward.apply(own, *sources) for own in op.default(*batch, spec.text, grad, dtypes)]
        grads += _at_home(found, ctx.inputs[len(grads) - 1 :])
    return grads


def _batched_grads(ctx: Any, spec: Spec, batch: Batch, grad: Tensor) -> list[Any]:
    """For a backward under `vmap`, as with `is_grads_batched`. Torch's own ops know how to batch."""
    scales: list[Any] = [batch.per_sample_weights] * ctx.needs_input_grad[3]
    with torch.enable_grad():
        output = reference.lookup(spec, batch, *ctx.tables)
    grads = torch.autograd.grad(output, [*scales, *ctx.inputs], grad, create_graph=torch.is_grad_enabled())
    return [*[None] * (not scales), *grads]


class _TableGrads(torch.autograd.Function):
    """Under `create_graph`. The tables' gradients are linear in the output's, and the transpose is the lookup."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, spec: Spec, batch: Batch, dtypes: str) -> tuple[Tensor, ...]:
        ctx.call = spec, batch, owner_texts.decode_dtypes(dtypes)
        return tuple(library.table_grads(*batch, spec.text, grad, dtypes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (spec, batch, dtypes), given = ctx.call, iter(grads)
        pairs = zip(spec.tables, dtypes, strict=True)
        tables = [next(given).contiguous() if dtype else grads[0].new_zeros(t.rows, t.dim) for t, dtype in pairs]
        # A padding row has no gradient, even where the lookup reads it.
        specs = tuple(table._replace(reads_padding=False) for table in spec.tables)
        output = library.lookup(*batch, dataclasses.replace(spec, tables=specs).text, tables)
        if not spec.pooled and (padding := spec.tables[0].padding_idx) is not None and len(spec.tables) == 1:
            output = output.masked_fill((batch.indices == padding)[:, None], 0)
        return output, None, None, None


class _NoDoubleBackward(torch.autograd.Function):
    """Unlike `once_differentiable`, this also raises when only the tables or the per-sample weights need a gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor | None) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise UsageError("Double backward through a lookup is not supported. Detach its gradient first.")
