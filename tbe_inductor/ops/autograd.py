"""The lookup's derivatives, in reverse and forward mode."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _compat
from .._compat import engine
from ..errors import UsageError
from ..launch import PendingGradient
from ..meta import Batch
from ..runtime import backward_queue, lookups
from ..spec import Spec
from . import held, library, training
from . import owners as owner_texts

_HELD = "held_table_grads"
_dtype_and_flag = operator.attrgetter("dtype", "requires_grad")


class _Call(NamedTuple):
    spec: Spec
    batch: Batch
    weights: Sequence[Tensor]
    handles: Sequence[Tensor | None]
    owners: str
    row_maps: Sequence[Tensor]
    direct: bool


def lookup(
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    handle: Tensor | None = None,
    owners: str = "",
    other_handles: Sequence[Tensor] | None = None,
    row_maps: Sequence[Tensor] | None = None,
    direct: bool = False,
) -> Tensor:
    """The op's autograd kernel. A `direct` call is one that nothing observes, and it skips the dispatcher."""
    row_maps = row_maps or ()
    if not direct or _compat.in_dual_level():  # a trace can be in a dual level that torch's Python side cannot see
        return _dual_lookup(_Call(spec, batch, weights, (handle, *(other_handles or ())), owners, row_maps, direct))
    if torch.is_grad_enabled():
        return _primal_lookup(_Call(spec, batch, weights, (handle, *(other_handles or ())), owners, row_maps, direct))
    return lookups.lookup(spec, batch, weights, row_maps)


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
        terms.append(_primal_lookup(exact._replace(weights=tangents, owners="")))
    if scale_tangent is not None:
        terms.append(_primal_lookup(exact._replace(batch=call.batch._replace(per_sample_weights=scale_tangent))))
    return forward_ad.make_dual(output, functools.reduce(torch.add, terms).to(output.dtype), level=0)


@functools.cache
def _for_tangents(spec: Spec) -> Spec:
    """Rounds nothing, and leaves it to the primal lookup to report bad ids."""
    return Spec.parse(dataclasses.replace(spec, output_dtype=torch.float32, bounds_check="ignore").text)


def _primal_lookup(call: _Call) -> Tensor:
    spec, batch, weights, _, owners, row_maps, direct = call
    if direct:
        plan, caches = lookups.plan_for("lookup", spec, batch, weights, row_maps)
        launch, known_routes = functools.partial(lookups.run_lookup, plan, caches, batch, weights[0]), plan.routes
    else:
        launch, known_routes = functools.partial(_dispatch, call), {}
    if torch.is_grad_enabled():
        if owners not in known_routes:
            sizes = None if batch.batch_sizes is None else len(batch.batch_sizes)
            known_routes[owners] = _route(spec, sizes, tuple(map(_dtype_and_flag, weights)), owners)
        routes, scales = known_routes[owners], batch.per_sample_weights
        if routes.inputs or (scales is not None and scales.requires_grad):
            return _Lookup.apply(launch, call, routes, scales, *map(weights.__getitem__, routes.inputs))
    return launch()


def _dispatch(call: _Call) -> Tensor:
    with _compat.below_autograd():
        return library.lookup(*call.batch, call.spec.text, call.weights, None, "", None, call.row_maps or None)


class _Fused(NamedTuple):
    """The tables of a lookup that one fused optimizer trains."""

    slot: int
    tables: tuple[int | None, ...]
    call: str  # for `submit`
    dtypes: str


class _Routes(NamedTuple):
    """Where a lookup's gradient goes."""

    spec_text: str
    fused: tuple[_Fused, ...]
    gradients: tuple[tuple[str, str], ...]  # each op that gives tables a gradient, with their dtypes
    inputs: tuple[int, ...]  # the tables that autograd is told of: those, and then the fused ones


@functools.lru_cache(maxsize=1024)
def _route(spec: Spec, sizes: int | None, tables: tuple[tuple[torch.dtype, bool], ...], text: str) -> _Routes:
    owners = owner_texts.parse(text) if text else [None] * len(tables)
    ordinary = "sparse_table_grads" if spec.sparse else "table_grads"
    ways = [
        None if not wanted else ordinary if not owner else owner.slot if owner.in_backward else _HELD
        for owner, (_, wanted) in zip(owners, tables, strict=True)
    ]
    fused, gradients, inputs = [], [], []
    for way in sorted(set(ways) - {None}, key=lambda way: (isinstance(way, int), way)):
        inputs += [i for i, own in enumerate(ways) if own == way]
        dtypes = owner_texts.encode_dtypes(
            [d if own == way else None for (d, _), own in zip(tables, ways, strict=True)]
        )
        if isinstance(way, int):
            numbers = tuple(o.number if o and own == way else None for o, own in zip(owners, ways, strict=True))
            fused.append(_Fused(way, numbers, training.describe(spec, sizes, numbers), dtypes))
        else:
            gradients.append((str(way), dtypes))
    return _Routes(spec.text, tuple(fused), tuple(gradients), tuple(inputs))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, launch: Callable[[], Tensor], call: _Call, routes: _Routes, scales: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        ctx.call = call.spec, call.batch.batch_sizes, call.handles, call.direct
        ctx.routes, ctx.inputs, ctx.weights = routes, inputs, call.weights
        # Only the per-sample weights' gradient reads the rows, so only it is spoilt by an update in between.
        ctx.save_for_backward(*call.batch[:3], *((*call.weights, *call.row_maps) if ctx.needs_input_grad[3] else ()))
        return launch()

    @staticmethod
    @engine.only_inlined  # compiled autograd traces it; backward() may also have been called from a compiled function
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _compat.in_dual_level():
            raise UsageError("A lookup's backward has no tangent. Call backward() after leaving forward-mode AD.")
        (spec, batch_sizes, handles, direct), (text, fused, gradients, _) = ctx.call, ctx.routes
        indices, offsets, per_sample_weights, *tables = ctx.saved_tensors
        weights, row_maps = tables[: len(spec.tables)], tables[len(spec.tables) :]
        batch, ops = Batch(indices, offsets, per_sample_weights, batch_sizes), torch.ops.tbe_inductor

        grads: list[Tensor | None] = [None]
        if weights:
            grads[0] = ops.weight_grad.default(
                indices, offsets, None, batch_sizes, text, weights, grad, row_maps or None
            )
        is_traced = torch.compiler.is_dynamo_compiling()
        is_plain = not is_traced and direct and _compat.is_plain_call(grad) and not _compat.is_lazy(grad)
        if not is_traced and not is_plain and engine.traces_backward():
            engine.mend_traced_grads()
        sources = (grad, per_sample_weights, *ctx.inputs) if torch.is_grad_enabled() else ()
        if sources and grads[0] is not None:
            grads[0] = _NoDoubleBackward.apply(grads[0], *sources)
        for op, dtypes in gradients:
            if op == _HELD and not sources:
                grads += (
                    held.keep(spec, batch, grad, dtypes)
                    if is_plain
                    else ops.held_table_grads.default(*batch, text, grad, dtypes, grads[0])
                )
                continue
            if op == _HELD and not (per_sample_weights is not None and per_sample_weights.requires_grad):
                found = _TableGrads.apply(grad, spec, batch, dtypes)
            else:
                found = getattr(ops, "table_grads" if op == _HELD else op).default(*batch, text, grad, dtypes)
                found = [_NoDoubleBackward.apply(g, *sources) for g in found] if sources else found
            grads += [g.to(table.device) for g, table in zip(found, ctx.inputs[len(grads) - 1 :], strict=False)]
        # Compiled autograd cannot add one None to another (2.14), and a table's hook has to be given a gradient.
        if is_traced or engine.in_compiled_pass() or _compat.has_gradient_hooks(ctx.inputs[len(grads) - 1 :]):
            for part in fused:
                grads += ops.held_table_grads.default(*batch, text, grad, part.dtypes)
                _submit(handles[part.slot], [], [], [], [])
            return None, None, None, *grads
        grads += [None] * (len(ctx.inputs) + 1 - len(grads))
        kept = grad.clone() if fused and engine.is_shared(grad) else grad
        for part in fused:
            handle, gradient = handles[part.slot], PendingGradient(spec, batch, kept, part.tables)
            if is_plain:
                backward_queue.submit(backward_queue.named_by(handle), [gradient])
            elif engine.is_fake(grad):
                backward_queue.defer(_submit_traced, [(handle, part, gradient, ctx.weights, grads[0])])
            else:
                _submit(handle, [], [], [gradient], [part.call])
        return None, None, None, *grads


def _submit(
    handle: Tensor,
    tables: list[Tensor],
    after: list[Tensor],
    gradients: Sequence[PendingGradient],
    calls: Sequence[str],
) -> None:
    vectors = [[gradient.batch[position] for gradient in gradients] for position in range(3)]
    sizes = [size for gradient in gradients for size in gradient.batch.batch_sizes or ()]
    grads = [gradient.grad for gradient in gradients]
    torch.ops.tbe_inductor.submit.default(handle, tables, after, *vectors, sizes, grads, "[" + ",".join(calls) + "]")


@torch.no_grad()
def _submit_traced(items: Sequence[tuple[Tensor, _Fused, PendingGradient, Sequence[Tensor], Any]]) -> None:
    """At the end of a pass that is being traced: one `submit` for each optimizer, with all that the pass has for it."""
    for handle in {id(item[0]): item[0] for item in items}.values():
        _, parts, gradients, weights, results = zip(*(item for item in items if item[0] is handle), strict=True)
        tables = []
        if engine.is_in_traced_step():
            pairs = (zip(part.tables, own, strict=True) for part, own in zip(parts, weights, strict=True))
            by_number = dict(itertools.chain.from_iterable(pairs))
            tables = [by_number[number] for number in training.written_numbers(gradients)]
        _submit(
            handle,
            tables,
            [result for result in results if result is not None and tables],
            gradients,
            [part.call for part in parts],
        )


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
