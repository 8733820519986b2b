"""Sparse gradients, as `nn.EmbeddingBag(sparse=True)` gives them: one uncoalesced row for each id.

They are rows of the output's gradient and involve no table's data, so they are gathered with torch's own kernels.
"""

import itertools

import torch
from torch import Tensor

from ..launch import locate_bags
from ..meta import Batch, bags_per_feature
from ..runtime.launcher import launcher_for
from ..spec import Spec, TableSpec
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
    """Does for all ids at once what it can, as an op of torch's takes longer than one table's rows."""
    check_backward(spec, batch, grad)
    table_dtypes, offsets, indices = decode_dtypes(dtypes), batch.offsets.long(), batch.indices.long()
    lengths = offsets.diff()
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    if shortest < 0 or int(offsets[0]) or int(offsets[-1]) != len(indices):
        # Only on a GPU, where the forward's error is still to be raised.
        offsets, lengths, shortest = torch.zeros_like(offsets), torch.zeros_like(lengths), 0
    first_bags = _first_bags(spec, batch)
    starts = first_bags if shortest == longest == 1 else offsets[first_bags].tolist()
    bags = None if shortest == longest == 1 else torch.repeat_interleave(lengths, output_size=starts[-1])
    places = None
    if batch.batch_sizes is not None:
        places = locate_bags(launcher_for(grad.device), [(spec, batch)])["row_offsets"]
        grad = grad.contiguous()

    parts: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for t, (feature, start, end) in enumerate(zip(spec.features, starts, starts[1:], strict=False)):
        table, dtype = spec.tables[feature.table], table_dtypes[feature.table]
        if not dtype:
            continue
        ids, bag = indices[start:end], slice(start, end) if bags is None else bags[start:end]
        if not spec.pooled or start == end:
            values = grad[start:end] if start < end else grad.new_empty(0, table.dim)
        elif places is not None:
            values = grad.unfold(0, table.dim, 1).index_select(0, places[bag])
        else:
            values = grad.narrow(1, spec.columns[t], table.dim)
            values = values if isinstance(bag, slice) else values.index_select(0, bag - first_bags[t])

        scale = None if batch.per_sample_weights is None else batch.per_sample_weights[start:end]
        if table.pooling == "mean" and not isinstance(bag, slice):
            pads = table.padding_idx is not None and not table.reads_padding
            counts = lengths - bag[ids == table.padding_idx].bincount(minlength=len(lengths)) if pads else lengths
            scale = (1 if scale is None else scale) / counts[bag]
        if scale is not None:
            values = values * scale[:, None]
            values = values.masked_fill_(scale[:, None] == 0, 0) if table.masked else values
        if (kept := _trained(table, ids)) is not None:
            ids, values = ids.index_select(0, kept), values.index_select(0, kept)
        parts.setdefault(feature.table, []).append((ids, values if values.dtype == dtype else values.to(dtype)))

    grads = []
    for position in sorted(parts):
        all_ids, rows = zip(*parts[position], strict=True)
        is_own = len(rows) == 1 and rows[0].untyped_storage() is not grad.untyped_storage()
        grads.append(_sparse(torch.cat(all_ids), rows[0] if is_own else torch.cat(rows), spec.tables[position].rows))
    return grads


def _trained(table: TableSpec, ids: Tensor) -> Tensor | None:
    """The positions of the ids that have a row to train; None if all have."""
    low, high = map(int, ids.aminmax()) if len(ids) else (0, 0)
    padding_idx = -1 if table.padding_idx is None else table.padding_idx
    if low >= 0 and high < table.rows and not low <= padding_idx <= high:
        return None
    return ((ids >= 0) & (ids < table.rows) & (ids != padding_idx)).nonzero()[:, 0]


table_grads = define_batched(
    "sparse_table_grads(..., Tensor grad, str dtypes) -> Tensor[]", gather, _fake, on_host=True
)


# The sum of two such gradients, in a graph that looks a table up twice. See the lowering of `table_grads`.
add = torch.library.custom_op(
    "tbe_inductor::add_sparse", lambda a, b: a + b, mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
)
add.register_fake(lambda a, b: _no_rows(a, a.shape[0], a.shape[1], a.dtype))
