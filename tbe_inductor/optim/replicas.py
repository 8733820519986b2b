"""Refuses to train a table that DDP or FSDP holds. They average `.grad`, and a fused update never makes one."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _compat
from .._compat import distributed
from ..errors import UsageError
from ..modules.stock import StockTable
from .ownership import AnyTable, Seat

# The parameters that each DistributedDataParallel replicates, by id.
_replicated: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()
# The seats that were alive when the heap was last searched, so that one search serves many optimizers.
_searched: weakref.WeakSet[Seat] = weakref.WeakSet()


def refuse_replicas(seats: Sequence[Seat]) -> None:
    if not distributed.is_running():
        return
    if seats and seats[-1] not in _searched:  # a copied or unpickled DDP passes no hook, but its tables have new seats
        _searched.update([seats[-1], *distributed.search_heap(Seat)])
    tables = [table for seat in seats if seat.weight.requires_grad for table in seat.tables]
    refuse_fsdp(tables)
    for ddp in distributed.ddp_modules():
        if ddp not in _replicated:
            _replicated[ddp] = {id(weight): weight for weight in distributed.replicated_by(ddp)}
        ids = _replicated[ddp]
        _refuse(
            [table for table in tables if id(_compat.own_parameters(table).get("weight")) in ids],
            "DistributedDataParallel",
        )


def refuse_fsdp(tables: Sequence[AnyTable]) -> None:
    modules = [table.module if isinstance(table, StockTable) else table for table in tables]
    _refuse([table for table, module in zip(tables, modules, strict=True) if distributed.is_under_fsdp(module)], "FSDP")


def _refuse(tables: Sequence[AnyTable], wrapper: str) -> None:
    if tables:
        raise UsageError(
            f"The tables {[table.name for table in tables]} have a fused optimizer and are under {wrapper}, so each "
            "rank would update them from its own batch alone. No table was changed. Shard them with TorchRec and "
            "tbe_inductor.interop.torchrec.EmbeddingBagCollectionSharder (or EmbeddingCollectionSharder), or "
            "exclude= them and train them with torch.optim."
        )
