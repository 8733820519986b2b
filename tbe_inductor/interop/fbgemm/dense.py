"""FBGEMM's module whose tables are one ordinary Parameter."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...errors import ConfigError
from ...memory import empty_table
from . import arguments
from .base import FlatTables, pooling_options, starts
from .enums import PoolingMode, SparseType


class DenseTableBatchedEmbeddingBagsCodegen(FlatTables):
    """Tables of `(rows, dim)` in the flat Parameter `weights`, which gets a dense gradient."""

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        arguments.refuse(use_mtia=use_mtia)
        shapes = list(zip(*arguments.columns(embedding_specs, "rows", "dim"), strict=True))
        super().__init__(shapes, feature_table_map, weights_precision, pooling_mode, output_dtype)
        if not all(rows for rows, _ in shapes):
            raise ConfigError(f"Each table needs at least one row, but embedding_specs is {shapes}.")
        self.embedding_specs = shapes
        # Kept out of the module tree, since its own tables are meta: each call lends it views of `weights`.
        self._lookups = (self._meta_lookup(arguments.table_names(None, len(shapes)), ["device"] * len(shapes)),)
        self._keys = [name for name, _ in self._lookups[0].named_parameters()]

        self.current_device = arguments.resolve_device(None, "cpu" if use_cpu else "cuda", "use_cpu=True")
        offsets = self.weights_physical_offsets
        self.weights = nn.Parameter(empty_table((offsets[-1],), self._dtype, self.current_device).normal_())
        self._describe_layout()
        self._describe("weights_offsets", [offsets[table] for table in self.feature_table_map])

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        options = pooling_options(self._pooled, feature_requires_grad, batch_size_per_feature_per_rank)
        tables = dict(zip(self._keys, self._carve(self.weights), strict=True))
        batch = indices, offsets, per_sample_weights
        return torch.func.functional_call(self._lookups[0], tables, batch, options, tie_weights=False)

    @property
    def weights_physical_offsets(self) -> list[int]:
        return starts([rows * dim for rows, dim in self._shapes])

    def split_embedding_weights(self) -> list[Tensor]:
        return self._carve(self.weights.detach())

    def _carve(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([rows * dim for rows, dim in self._shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
