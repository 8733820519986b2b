"""The lookup in ATen ops, for wherever our kernels cannot go."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import meta
from ..errors import UsageError
from ..meta import Batch
from ..runtime import bounds
from ..spec import Spec, TableSpec
from ..templates import BoundsErrors
from . import decoding


def lookup(spec: Spec, batch: Batch, weights: Sequence[Tensor], row_maps: Sequence[Tensor] = ()) -> Tensor:
    """What the op `lookup` gives, up to the order of its sums. Autograd differentiates it as any ATen code.

    Called eagerly it waits for the device, and raises or warns of a bad batch as the kernels do. A graph of it fails
    in an index instead, and never warns.
    """
    device = meta.device_of(spec, batch, weights)
    meta.check_tables(spec, weights, row_maps, device)
    meta.check_batch(spec, batch, device)
    ids, offsets, scales = batch.indices.long(), batch.offsets.long(), batch.per_sample_weights
    T, N, is_traced = len(spec.features), ids.shape[0], decoding.is_traced()
    sizes = batch.batch_sizes
    counts = [(offsets.shape[0] - 1) // T] * T if sizes is None else meta.bags_per_feature(T, sizes)
    first_bags = [0, *itertools.accumulate(counts)]
    if not is_traced:
        _report(spec, ids, offsets, first_bags, weights[0])
    is_bad = _is_malformed(batch, offsets, first_bags[-1])
    offsets = offsets.clamp(0).minimum(offsets.new_full((), N))

    maps = iter(row_maps)
    map_of = [next(maps) if table.pruning else None for table in spec.tables]
    positions, bag_of = torch.arange(N, device=device), _bag_of_each_id(offsets, N)
    results, places = [], []
    for (_, i), first, B in zip(spec.features, first_bags, counts, strict=False):
        table = spec.tables[i]
        own = positions if T == 1 else positions[offsets[first].item() : offsets[first + B].item()]
        if spec.pooled and table.padding_idx is not None and not table.reads_padding:
            own = _where(own, ids.index_select(0, own) != table.padding_idx)
        is_held = _is_held(table, ids.index_select(0, own))
        if spec.bounds_check == "error":
            is_bad = is_bad | _any(~is_held)
        read, rows = _read(table, weights[i], map_of[i], spec.sparse, ids, _where(own, is_held))
        if scales is not None:
            rows = _weighted(table, rows, scales.index_select(0, read)[:, None])
        if spec.pooled:
            rows = _sums(rows, bag_of.index_select(0, read) - first, B)
        if table.pooling == "mean":
            lengths = _sums(torch.ones_like(own)[:, None], bag_of.index_select(0, own) - first, B)
            rows = rows / lengths.clamp(1).float()
        results.append(rows)
        places.append(read)
    if not spec.pooled:
        results = [_sums(torch.cat(results), torch.cat(places), N)]
    if is_traced:
        results = _failing_if(is_bad, results)
    return _arrange([_stored_as(rows, spec.output_dtype) for rows in results], sizes)


def is_wanted() -> bool:
    """Whether a module is being exported to ONNX, which has no op of ours. Dynamo takes this to be False."""
    if not torch.onnx.is_in_onnx_export():
        return False
    if torch.jit.is_tracing():
        raise UsageError("The tracing ONNX exporter cannot follow a lookup. Pass dynamo=True to torch.onnx.export.")
    return True


def _is_held(table: TableSpec, ids: Tensor) -> Tensor:
    return (ids >= 0) & (ids < table.rows)


def _where(values: Tensor, flags: Tensor) -> Tensor:
    return values.index_select(0, flags.nonzero()[:, 0])


def _any(flags: Tensor) -> Tensor:
    """Exported, `any` is a maximum, which ONNX Runtime takes to be true for no flags."""
    return flags.long().sum() != 0


def _bag_of_each_id(offsets: Tensor, N: int) -> Tensor:
    ends = offsets.new_zeros(N + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    return ends.cumsum(0) - 1


def _read(
    table: TableSpec, weight: Tensor, row_map: Tensor | None, sparse: bool, ids: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Those of `positions` whose ids have a stored row, and the rows as float32."""
    stored = ids.index_select(0, positions)
    if row_map is not None:
        stored = decoding.stored_rows(table, row_map, stored)
        kept = (stored < weight.shape[0]).nonzero()[:, 0]
        positions, stored = positions.index_select(0, kept), stored.index_select(0, kept)
    stored = stored.to(weight.device)  # which may be the host
    if table.format:
        return positions, decoding.decode(table, weight.index_select(0, stored).to(ids.device))
    untrained = None if table.pruning else table.padding_idx
    return positions, F.embedding(stored, weight, untrained, sparse=sparse).to(ids.device, torch.float32)


def _weighted(table: TableSpec, rows: Tensor, scales: Tensor) -> Tensor:
    if table.masked:
        rows = torch.where(scales == 0, rows.detach().nan_to_num(0, 0, 0), rows)
    return rows * scales


def _sums(rows: Tensor, targets: Tensor, count: int) -> Tensor:
    """Not `index_add`, which exports as a ScatterND, and that is not safe from threads where targets repeat."""
    return rows.new_zeros(count, rows.shape[1]).scatter_add(0, targets[:, None].expand(-1, rows.shape[1]), rows)


def _stored_as(rows: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.uint8:
        return rows.to(dtype)
    if torch.onnx.is_in_onnx_export():
        raise UsageError("ONNX cannot store a float32 scale in 8-bit output. Quantise with a float output_dtype.")
    low, high = rows.detach().aminmax(dim=1, keepdim=True)
    codes = ((rows.detach() - low) * (torch.full_like(low, 255) / (high - low + 1e-8))).round().to(dtype)
    return torch.cat([codes, decoding.reinterpret(torch.cat([(high - low) / 255, low], 1), dtype)], 1)


def _arrange(features: list[Tensor], batch_sizes: Sequence[int] | None) -> Tensor:
    if batch_sizes is None:
        return torch.cat(features, 1)
    ranks = len(batch_sizes) // len(features)
    pieces = [rows.split(list(batch_sizes[t * ranks : (t + 1) * ranks])) for t, rows in enumerate(features)]
    return torch.cat([piece.flatten() for of_rank in zip(*pieces, strict=True) for piece in of_rank])


def _wrong_offsets(offsets: Tensor, N: int) -> Tensor:
    position = torch.arange(offsets.shape[0], device=offsets.device)
    decreases = offsets < offsets.index_select(0, (position - 1).clamp(0))
    is_last = position == offsets.shape[0] - 1
    return decreases | (offsets > N) | ((position == 0) & (offsets != 0)) | (is_last & (offsets != N))


def _is_malformed(batch: Batch, offsets: Tensor, bags: int) -> Tensor:
    """The lengths are compared as tensors, since ONNX keeps none of a graph's assertions."""
    N, given_bags, scales, _ = batch.sizes()
    differ = (offsets.new_full((), given_bags - bags) != 0) | (offsets.new_full((), scales - N) != 0)
    return differ | _any(_wrong_offsets(offsets, N))


def _failing_if(is_bad: Tensor, results: list[Tensor]) -> list[Tensor]:
    """Reads beyond a tensor of one element. A runtime that answers that with 0, and no error, gives NaN."""
    is_good = results[0].new_ones(1).index_select(0, is_bad.long()[None]) == 1
    return [torch.where(is_good & ~is_bad, rows, math.nan) for rows in results]


def _report(spec: Spec, ids: Tensor, offsets: Tensor, first_bags: list[int], first_table: Tensor) -> None:
    """Finds what a kernel would record."""
    found, T = BoundsErrors(*bounds.NONE)._replace(total_ids=len(ids)), len(spec.features)
    if len(wrong := _wrong_offsets(offsets, len(ids)).nonzero()):
        at = int(wrong[0])
        found = found._replace(
            bad_offsets=len(wrong),
            offset_position=at,
            offset_value=int(offsets[at]),
            offset_before=int(offsets[at - 1]) if at else 0,
            offset_feature=sum(first < at for first in first_bags[1:T]),
        )
    elif spec.bounds_check != "ignore":
        starts = offsets[first_bags].tolist()
        pieces = zip(spec.features, ids.tensor_split(starts[1:T]), strict=True)
        if len(wrong := torch.cat([~_is_held(spec.tables[i], own) for (_, i), own in pieces]).nonzero()):
            at = int(wrong[0])
            t = sum(start <= at for start in starts[1:T])
            found = found._replace(
                bad_ids=len(wrong), id_position=at, id_value=int(ids[at]), id_feature=t, first_id=starts[t]
            )
    if found.bad_offsets or found.bad_ids:
        bounds.report(spec, found, first_table)
