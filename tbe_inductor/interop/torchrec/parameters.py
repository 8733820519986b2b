"""The Parameters that a sharded module shows for its tables."""

from typing import Any

from torch import Tensor, nn
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice


class TableParameter(TableBatchedEmbeddingSlice):
    """A view of a kernel's flat tensor, which `requires_grad_(False)` freezes.

    No lookup reads the view, so autograd's own flag on it would decide nothing. This one is passed on to `shards`, the
    modules that hold what the fused kernel trains. A dense kernel has none, and looks at the flag itself.
    """

    shards: tuple[nn.Module, ...] = ()
    _is_trained = True

    @property
    def requires_grad(self) -> bool:
        return self._is_trained

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> "TableParameter":
        for shard in self.shards:
            shard.requires_grad_(requires_grad)
        self._is_trained = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """None while frozen, so that neither weight decay nor momentum moves the table."""
        return super().grad if self._is_trained else None

    @grad.setter
    def grad(self, value: Any) -> None:
        TableBatchedEmbeddingSlice.grad.fset(self, value)
