"""What the two training adapters share: tables that lie back to back in flat buffers, under FBGEMM's names."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...errors import CheckpointError, ConfigError
from ...modules import EmbeddingBags, Embeddings
from ...spec import Table
from . import arguments
from .attributes import Attributes
from .enums import PoolingMode, SparseType, member


class FlatTables(Attributes, nn.Module):
    _ignored_keys: ClassVar[Sequence[str]] = ()  # that FBGEMM's state dict may have, and this one's lacks

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None,
        weights_precision: Any,
        pooling_mode: Any,
        output_dtype: Any,
    ) -> None:
        super().__init__()
        self.feature_table_map = arguments.feature_tables(feature_table_map, len(shapes))
        self.weights_precision = member("weights_precision", SparseType, weights_precision)
        self.pooling_mode = member("pooling_mode", PoolingMode, pooling_mode)
        self._dtype = arguments.translate("weights_precision", weights_precision, arguments.FLOATS)
        self._output_dtype = arguments.translate("output_dtype", output_dtype, arguments.FLOATS)
        self._shapes, self._pooled = list(shapes), self.pooling_mode != PoolingMode.NONE
        self._layout: dict[str, Tensor] = {}

    @property
    def output_dtype(self) -> int:
        """As in FBGEMM, a `SparseType`'s code."""
        return SparseType.from_dtype(self._output_dtype).as_int()

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(dim for _, dim in self._shapes)

    @property
    def mixed_D(self) -> bool:
        return len(set(self.dims)) > 1

    @property
    def total_hash_size(self) -> int:
        return sum(rows for rows, _ in self._shapes)

    @property
    def total_hash_size_bits(self) -> int:
        return self.total_hash_size.bit_length()

    def split_embedding_weights(self) -> list[Tensor]:
        """A `[rows, dim]` view of each table, outside autograd."""
        raise NotImplementedError

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weight in self.split_embedding_weights():
            weight.uniform_(min_val, max_val)

    def _meta_lookup(
        self, names: Sequence[str], placements: Sequence[str], **options: Any
    ) -> EmbeddingBags | Embeddings:
        """Our module for these tables, on the meta device."""
        pooling = "mean" if self.pooling_mode == PoolingMode.MEAN else "sum"
        # Row-wise sharding can leave a rank no rows of a table. One padding row, never trained, stands in for none.
        tables = [
            Table(
                rows or 1,
                dim,
                name=name,
                pooling=pooling,
                padding_idx=None if rows else 0,
                dtype=self._dtype,
                placement=placement,
            )
            for name, (rows, dim), placement in zip(names, self._shapes, placements, strict=True)
        ]
        features = {str(feature): names[table] for feature, table in enumerate(self.feature_table_map)}
        module = EmbeddingBags if self._pooled else Embeddings
        return module(tables, features=features, output_dtype=self._output_dtype, device="meta", **options)

    def _describe_layout(self) -> None:
        rows, dims = zip(*self._shapes, strict=True)
        first_rows, feature_dims = starts(rows), [dims[table] for table in self.feature_table_map]
        self.total_D, self.max_D = sum(feature_dims), max(dims)
        self._describe("D_offsets", starts(feature_dims), torch.int32)
        self._describe("feature_dims", feature_dims)
        self._describe("hash_size_cumsum", [first_rows[table] for table in (*self.feature_table_map, -1)])

    def _describe(self, name: str, values: Sequence[int], dtype: torch.dtype = torch.int64) -> None:
        """Adds one of FBGEMM's index buffers. No kernel reads them: they say how a state dict's buffers divide."""
        self._layout[name] = torch.tensor(values, dtype=dtype, device="cpu")
        self.register_buffer(name, self._layout[name].clone())

    def _apply(self, *args: Any, **kwargs: Any) -> "FlatTables":
        super()._apply(*args, **kwargs)
        for name, values in self._layout.items():  # to_empty() has dropped them
            setattr(self, name, values.clone())
        return self

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        own = set(self.state_dict())
        if strict and (odd := sorted((own - set(state_dict)) | (set(state_dict) - own - set(self._ignored_keys)))):
            raise CheckpointError(
                f"Only one of the module and the state dict has the keys {odd}. No table was changed."
            )
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in set(self._ignored_keys) - set(self.state_dict()):
            state_dict.pop(prefix + name, None)
        self._check_state_dict(state_dict, prefix)  # torch would copy what fits before it reports what does not
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_state_dict(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        for name, own in itertools.chain(self.named_parameters(recurse=False), self.named_buffers(recurse=False)):
            stored = state_dict.get(prefix + name, own)
            if not isinstance(stored, Tensor) or stored.shape != own.shape:
                found = f"has shape {tuple(own.shape)}, but the state dict holds {getattr(stored, 'shape', stored)}"
            elif name in self._layout and stored.tolist() != own.tolist():
                found = f"is {own.tolist()}, but the state dict holds {stored.tolist()}"
            else:
                continue
            raise CheckpointError(
                f"{prefix}{name} {found}. Construct the module with the tables, features and optimizer that it was "
                "saved with. None of its tables was changed."
            )


def starts(sizes: Sequence[int]) -> list[int]:
    """Where each of `sizes` starts when they lie back to back, and last their total."""
    return [0, *itertools.accumulate(sizes)]


def pooling_options(pooled: bool, feature_requires_grad: Any, batch_sizes: Any) -> dict[str, Any]:
    """Two arguments of FBGEMM's `forward`, as those of ours."""
    if pooled:
        return {"feature_requires_grad": feature_requires_grad, "batch_sizes": batch_sizes}
    if batch_sizes is not None or feature_requires_grad is not None:
        raise ConfigError("pooling_mode=NONE takes neither batch_size_per_feature_per_rank nor feature_requires_grad.")
    return {}
