"""Refuses a fused update where ranks would drift apart: under FSDP, and for `tbe.optim` under DDP too."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from .._compat import distributed
from ..errors import UsageError
from ..ops import replicated
from ..ops.owners import Owner

# The parameters that each DistributedDataParallel replicates, by id.
_replicated: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()


def refuse_replicas(owners: Sequence[Owner], weights: Sequence[Tensor]) -> None:
    trained = [(owner, weight) for owner, weight in zip(owners, weights, strict=True) if weight.requires_grad]
    for ddp in replicated.seen():
        if ddp not in _replicated:
            _replicated[ddp] = {id(weight): weight for weight in distributed.replicated_by(ddp)}
        _refuse([owner.name for owner, weight in trained if id(weight) in _replicated[ddp]], "DistributedDataParallel")


def refuse_fsdp(modules: Iterable[tuple[str, nn.Module | None]]) -> None:
    """Each comes with its table's name."""
    if distributed.is_running():
        _refuse([name for name, module in modules if module is not None and distributed.is_under_fsdp(module)], "FSDP")


def _refuse(tables: Sequence[str], wrapper: str) -> None:
    if tables:
        raise UsageError(
            f"The tables {tables} have a fused optimizer and are under {wrapper}, so each "
            "rank would update them from its own batch alone. No table was changed. Shard them with TorchRec and "
            "tbe_inductor.interop.torchrec.EmbeddingBagCollectionSharder (or EmbeddingCollectionSharder), or "
            "exclude= them and train them with torch.optim. tbe.optimize() fuses a torch.optim optimizer under DDP."
        )
