"""Sparse gradients, as `nn.EmbeddingBag(sparse=True)` gives them: one uncoalesced row for each id.

They are rows of the output's gradient and involve no table's data, so they are gathered with torch's own kernels.
"""

import itertools

import torch
from torch import Tensor

from ..launch import locate_bags
from ..meta import Batch, bags_per_feature
from ..runtime.launcher import launcher_for
from ..spec import Spec
from .library import check_backward, define_batched, trained_tables
from .owners import decode_dtypes


def is_valid(spec: Spec, batch: Batch) -> bool:
    """Whether a lookup of `batch` raises no error. Synchronises."""
    if not (valid := _has_valid_offsets(batch)) or spec.bounds_check != "error":
        return valid
    counts = batch.offsets[_first_bags(spec, batch)].diff()
    rows = counts.new_tensor([spec.tables[feature.table].rows for feature in spec.features], dtype=torch.int64)
    return bool(((batch.indices >= 0) & (batch.indices < rows.repeat_interleave(counts))).all())


def _has_valid_offsets(batch: Batch) -> bool:
    offsets = batch.offsets
    return bool(offsets[0] == 0 and offsets[-1] == batch.indices.shape[0] and (offsets.diff() >= 0).all())


def _first_bags(spec: Spec, batch: Batch) -> list[int]:
    T = len(spec.features)
    return [0, *itertools.accumulate(bags_per_feature(T, batch.batch_sizes or [(len(batch.offsets) - 1) // T] * T))]


def _sparse(ids: Tensor, values: Tensor, rows: int) -> Tensor:
    return torch.sparse_coo_tensor(ids[None], values, (rows, values.shape[1]), check_invariants=False)


def _no_rows(like: Tensor, rows: int, dim: int, dtype: torch.dtype) -> Tensor:
    return _sparse(like.new_empty(0, dtype=torch.int64), like.new_empty(0, dim, dtype=dtype), rows)


def _fake(spec: Spec, batch: Batch, grad: Tensor, dtypes: str) -> list[Tensor]:
    check_backward(spec, batch, grad)
    return [_no_rows(grad, table.rows, table.dim, dtype) for table, dtype in trained_tables(spec, dtypes)]


@torch.no_grad()
def gather(spec: Spec, batch: Batch, grad: Tensor, dtypes: str) -> list[Tensor]:
    check_backward(spec, batch, grad)
    table_dtypes, offsets = decode_dtypes(dtypes), batch.offsets.long()
    located = locate_bags(launcher_for(grad.device), [(spec, batch)])
    if not _has_valid_offsets(batch):
        offsets = torch.zeros_like(offsets)  # only on a GPU, where the forward's error is still to be raised
    lengths, id_starts = offsets.diff(), offsets[_first_bags(spec, batch)].tolist()
    bags = torch.repeat_interleave(lengths)
    sources = (
        located["row_offsets"][bags] if spec.pooled else torch.arange(len(bags), device=grad.device) * spec.dims[0]
    )
    flat_grad, indices = grad.reshape(-1), batch.indices.long()

    parts: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for feature, start, end in zip(spec.features, id_starts, id_starts[1:], strict=False):
        table, dtype = spec.tables[feature.table], table_dtypes[feature.table]
        if not dtype:
            continue
        ids, bag, source = indices[start:end], bags[start:end], sources[start:end]
        scale = None if batch.per_sample_weights is None else batch.per_sample_weights[start:end]
        if table.pooling == "mean":
            pads = table.padding_idx is not None and not table.reads_padding
            counts = lengths - bag[ids == table.padding_idx].bincount(minlength=len(lengths)) if pads else lengths
            scale = (1 if scale is None else scale) / counts[bag]
        kept = (ids >= 0) & (ids < table.rows) & (ids != (-1 if table.padding_idx is None else table.padding_idx))
        if not kept.all():
            ids, source, scale = ids[kept], source[kept], None if scale is None else scale[kept]
        windows = flat_grad.unfold(0, table.dim, 1) if len(ids) else flat_grad.new_empty(0, table.dim)
        values = windows.index_select(0, source)
        if scale is not None:
            values = values.float().mul_(scale[:, None])
            values = values.masked_fill_(scale[:, None] == 0, 0) if table.masked else values
        parts.setdefault(feature.table, []).append((ids, values.to(dtype)))

    grads = []
    for position in sorted(parts):
        all_ids, rows = zip(*parts[position], strict=True)
        grads.append(_sparse(torch.cat(all_ids), torch.cat(rows) if rows[1:] else rows[0], spec.tables[position].rows))
    return grads


table_grads = define_batched(
    "sparse_table_grads(..., Tensor grad, str dtypes) -> Tensor[]", gather, _fake, on_host=True
)


# The sum of two such gradients, in a graph that looks a table up twice. See the lowering of `table_grads`.
add = torch.library.custom_op(
    "tbe_inductor::add_sparse", lambda a, b: a + b, mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
)
add.register_fake(lambda a, b: _no_rows(a, a.shape[0], a.shape[1], a.dtype))
