"""Sparse gradients, as `nn.EmbeddingBag(sparse=True)` gives them: one uncoalesced row for each id.

They are rows of the output's gradient and involve no table's data, so they are gathered with torch's own kernels.
"""

import torch
from torch import Tensor

from ..meta import Batch
from ..runtime import ragged
from ..runtime.update import decode_kinds
from ..spec import Spec
from .library import check_backward, define


def _sparse(ids: Tensor, values: Tensor, rows: int) -> Tensor:
    return torch.sparse_coo_tensor(ids[None], values, (rows, values.shape[1]), check_invariants=False)


def _no_rows(like: Tensor, rows: int, dim: int, dtype: torch.dtype) -> Tensor:
    return _sparse(like.new_empty(0, dtype=torch.int64), like.new_empty(0, dim, dtype=dtype), rows)


def _fake(spec: Spec, batch: Batch, grad: Tensor, kinds: str) -> list[Tensor]:
    check_backward(spec, batch, grad)
    return [
        _no_rows(grad, table.rows, table.dim, kind.dtype)
        for table, kind in zip(spec.tables, decode_kinds(spec, kinds), strict=True)
        if kind
    ]


@torch.no_grad()
def _eager(spec: Spec, batch: Batch, grad: Tensor, kinds: str) -> list[Tensor]:
    check_backward(spec, batch, grad)
    table_kinds = decode_kinds(spec, kinds)
    located = ragged.locate_bags([(spec, batch)])
    offsets, flat_grad, scales = batch.offsets.long(), grad.reshape(-1), ragged.sample_weights(batch)
    if not ragged.has_sound_offsets(batch):
        offsets = torch.zeros_like(offsets)  # only on a GPU, where the forward's error is still to be raised
    bag_of = torch.repeat_interleave(offsets.diff())
    id_starts = offsets[located["bag_starts"]].tolist()

    parts: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for t, feature in enumerate(spec.features):
        table = spec.tables[feature.table]
        if not table_kinds[feature.table]:
            continue
        position = torch.arange(id_starts[t], id_starts[t + 1], device=grad.device)
        if table.padding_idx is not None:
            position = position[batch.indices[position] != table.padding_idx]
        ids, bag, scale = batch.indices[position].long(), bag_of[position], scales[position]
        if table.pooling == "mean":
            lengths = offsets.diff() if table.reads_padding else bag.bincount()
            scale = scale / lengths[bag]
        source = located["row_offsets"][bag] if spec.pooled else position * table.dim
        kept = (ids >= 0) & (ids < table.rows)
        windows = flat_grad.unfold(0, table.dim, 1) if len(ids) else flat_grad.new_empty(0, table.dim)
        values = windows.index_select(0, source[kept]) * scale[kept, None]
        if table.masked:
            values.masked_fill_(scale[kept, None] == 0, 0)
        parts.setdefault(feature.table, []).append((ids[kept], values))

    grads = []
    for position_of_table, (table, kind) in enumerate(zip(spec.tables, table_kinds, strict=True)):
        if kind:
            ids, values = (torch.cat(tensors) for tensors in zip(*parts[position_of_table], strict=True))
            grads.append(_sparse(ids, values.to(kind.dtype), table.rows))
    return grads


table_grads = define("sparse_table_grads(..., Tensor grad, str kinds) -> Tensor[]", _fake, _eager)


# The sum of two such gradients, in a graph that looks a table up twice. See the lowering of `table_grads`.
add = torch.library.custom_op(
    "tbe_inductor::add_sparse", lambda a, b: a + b, mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
)
add.register_fake(lambda a, b: _no_rows(a, a.shape[0], a.shape[1], a.dtype))
