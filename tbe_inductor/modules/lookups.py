"""The pooled and the unpooled lookup module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.symbolic import may_be_tracing
from ..errors import ArgumentTypeError, ShapeError
from ..meta import Batch, bags_per_feature, check_ids
from . import symbolic
from .base import Lookup
from .packing import pack

BatchSizes = Sequence[Sequence[int]] | Tensor


class EmbeddingBags(Lookup):
    """Looks bags of ids up in many tables at once, and pools each bag into one row.

    Args:
        tables: A `tbe.Table` for each table. Their modules are in `self.tables`, by name.
        features: Feature name to table name, in the order of input and output. By default each table has one
            feature, of its own name.
        output_dtype: float32, float16 or bfloat16. Sums are accumulated in float32 and rounded once.
        bounds_check: An id outside its table raises under "error". Under "warn" and "ignore" it reads as a zero row.
        sparse: Whether tables that no `tbe.optim` optimizer trains get sparse gradients.
        cache: The fraction of its rows that each table with `placement="cached"` keeps on the device.
        cache_policy: Whether the least recently ("lru") or the least frequently ("lfu") used row is evicted.
        device: Where lookups run, and where ids and outputs are.
    """

    _pooled = True

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        batch_sizes: BatchSizes | None = None,
        feature_requires_grad: Sequence[bool] | Tensor | None = None,
    ) -> Tensor:
        """Returns `[B, sum of the features' widths]`; with `batch_sizes`, 1-D by rank, feature, bag and column.

        Args:
            indices: `[N]` ids, by feature and then by bag. A module of one feature also takes `[B, L]`, and no offsets.
            offsets: `[T * B + 1]`; bag b of feature t is `indices[offsets[t * B + b] : offsets[t * B + b + 1]]`.
            per_sample_weights: Factors of the rows, of the shape of `indices`.
            batch_sizes: `[T][ranks]` numbers of bags, where features differ in them.
            feature_requires_grad: `[T]` flags. The per-sample weights of a feature flagged 0 get a zero gradient.
        """
        if may_be_tracing() and (tracer := symbolic.tracer_of(self, indices, offsets, per_sample_weights, batch_sizes)):
            arguments = indices, offsets, per_sample_weights, batch_sizes, feature_requires_grad
            return symbolic.record(tracer, "_own_forward", self, *arguments)
        if offsets is None:
            indices, offsets, per_sample_weights = self._as_bags(indices, per_sample_weights)
        batch = Batch(indices, offsets, None, self._flatten(batch_sizes))
        if feature_requires_grad is not None and len(feature_requires_grad) != len(self._dims):
            raise ShapeError(
                f"feature_requires_grad has {len(feature_requires_grad)} entries, but needs {len(self._dims)} flags, "
                "one per feature."
            )
        if per_sample_weights is not None:
            if not isinstance(per_sample_weights, Tensor) or not per_sample_weights.is_floating_point():
                found = per_sample_weights.dtype if isinstance(per_sample_weights, Tensor) else type(per_sample_weights)
                raise ArgumentTypeError(f"per_sample_weights must be a floating-point tensor, not {found}.")
            if per_sample_weights.dtype != torch.float32 or feature_requires_grad is not None:
                _check_before_copying(per_sample_weights)
            weights = per_sample_weights.float()
            if feature_requires_grad is not None:
                weights = self._detach_features(weights, batch, feature_requires_grad)
            batch = Batch(indices, offsets, weights, batch.batch_sizes)
        return self._look_up(batch)

    def pack(self, features: Any, *, batch_sizes: BatchSizes | None = None) -> tuple[Tensor, ...]:
        """Builds `(indices, offsets)` from a dict of each feature's `(ids, lengths)`, or from a KeyedJaggedTensor.

        The per-sample weights of a KeyedJaggedTensor that has some come third.
        """
        sizes = self._flatten(batch_sizes)
        return pack(self._feature_names, features, None if sizes is None else bags_per_feature(len(self._dims), sizes))

    def prefetch(self, indices: Tensor, offsets: Tensor, *, batch_sizes: BatchSizes | None = None) -> None:
        """Brings the rows of a later lookup into the cached tables' caches. No result depends on it."""
        self._prefetch(Batch(indices, offsets, None, self._flatten(batch_sizes)))

    def split(self, output: Tensor) -> dict[str, Tensor]:
        """A `[B, dim]` view of `output` for each feature."""
        if isinstance(output, fx.Proxy):
            return symbolic.record(output.tracer, "_own_split", self, output)
        if output.dim() != 2 or output.shape[1] != sum(self._dims):
            raise ShapeError(f"split() takes this module's output, [B, {sum(self._dims)}], not {tuple(output.shape)}.")
        return dict(zip(self._feature_names, output.split(list(self._dims), dim=1), strict=True))

    _own_forward, _own_split = forward, split  # what a traced graph calls, whatever a subclass overrides

    def _as_bags(self, ids: Tensor, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        _check_one_feature(self, ids)
        if ids.dim() != 2:
            raise ShapeError(f"Without offsets, indices must be [B, L], a bag in each row, not {tuple(ids.shape)}.")
        if isinstance(weights, Tensor):
            if weights.shape != ids.shape:
                raise ShapeError(
                    f"per_sample_weights has shape {tuple(weights.shape)}, but indices has {tuple(ids.shape)}."
                )
            weights = weights.reshape(-1)
        return ids.reshape(-1), torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1], weights

    def _flatten(self, batch_sizes: BatchSizes | None) -> list[int] | None:
        if batch_sizes is None:
            return None
        sizes = batch_sizes.tolist() if isinstance(batch_sizes, Tensor) else batch_sizes
        if not isinstance(sizes, list | tuple) or not all(isinstance(ranks, list | tuple) for ranks in sizes):
            raise ArgumentTypeError(
                "batch_sizes must hold a list for each feature, of its number of bags on each rank."
            )
        if len(sizes) != len(self._dims) or any(len(ranks) != len(sizes[0]) for ranks in sizes):
            raise ShapeError(
                f"batch_sizes has rows of lengths {[len(ranks) for ranks in sizes]}, "
                f"but needs {len(self._dims)} rows, one per feature, all of one length."
            )
        flat = [size for ranks in sizes for size in ranks]
        if not all(isinstance(size, int | torch.SymInt) for size in flat):
            raise ArgumentTypeError(f"batch_sizes must hold Python integers, or be an integer tensor, not {sizes}.")
        return flat

    def _detach_features(self, weights: Tensor, batch: Batch, flags: Sequence[bool] | Tensor) -> Tensor:
        T, offsets, sizes = len(self._dims), batch.offsets, batch.batch_sizes
        wanted = torch.as_tensor(flags).view(T).to(weights.device, non_blocking=True) != 0
        if not isinstance(offsets, Tensor) or offsets.dim() != 1 or weights.dim() != 1:
            return weights  # for the lookup to refuse
        if statically_known_true(offsets.shape[0] == 0) or offsets.device != weights.device:
            return weights
        if sizes is None:
            first_bags = torch.arange(1, T) * ((offsets.shape[0] - 1) // T)
        else:
            first_bags = torch.tensor(sizes).view(T, -1).sum(1).cumsum(0)[:-1].clamp(0, offsets.shape[0] - 1)
        first_ids = offsets[first_bags.to(offsets.device, non_blocking=True)].long()
        feature = torch.searchsorted(first_ids, torch.arange(weights.shape[0], device=weights.device), right=True)
        return torch.where(wanted[feature], weights, weights.detach())


class Embeddings(Lookup):
    """Looks ids up in many tables of one width, without pooling. The arguments are those of `EmbeddingBags`."""

    _pooled = False

    def forward(self, indices: Tensor, offsets: Tensor | None = None, per_sample_weights: None = None) -> Tensor:
        """Returns `[N, dim]`: the row of each id. `offsets` says which feature an id belongs to.

        A module of one feature needs no offsets. It then takes ids of any shape, and adds a dimension to that.
        """
        if may_be_tracing() and (tracer := symbolic.tracer_of(self, indices, offsets)):
            return symbolic.record(tracer, "_own_forward", self, indices, offsets, per_sample_weights)
        if offsets is not None:
            return self._look_up(Batch(indices, offsets, per_sample_weights, None))
        _check_one_feature(self, indices)
        flat = indices.reshape(-1)
        offsets = torch.arange(2, device=flat.device) * flat.shape[0]
        return self._look_up(Batch(flat, offsets, per_sample_weights, None)).view(*indices.shape, self._dims[0])

    _own_forward = forward


def _check_one_feature(module: Lookup, ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise ArgumentTypeError(f"indices must be a tensor, not {type(ids).__name__}. See pack().")
    if len(module._dims) != 1:
        raise ArgumentTypeError(
            f"This module has {len(module._dims)} features, so it needs offsets to tell their ids apart. See pack()."
        )


def _check_before_copying(per_sample_weights: Tensor) -> None:
    if not torch.compiler.is_compiling():  # a graph has the lookup's own check
        check_ids(per_sample_weights.numel(), bool)
