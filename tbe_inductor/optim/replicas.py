"""Refuses a fused update where ranks would drift apart: under FSDP, and for `tbe.optim` under DDP too."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _compat
from .._compat import distributed
from ..errors import UsageError
from ..modules.stock import StockTable
from .ownership import AnyTable, TableBinding

# The parameters that each DistributedDataParallel replicates, by id.
_replicated: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()


def refuse_replicas(bindings: Sequence[TableBinding]) -> None:
    if not distributed.is_running():
        return
    tables = [table for binding in bindings if binding.weight.requires_grad for table in binding.tables]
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
    if not distributed.is_running():
        return
    modules = [table.module if isinstance(table, StockTable) else table for table in tables]
    _refuse([table for table, module in zip(tables, modules, strict=True) if distributed.is_under_fsdp(module)], "FSDP")


def _refuse(tables: Sequence[AnyTable], wrapper: str) -> None:
    if tables:
        raise UsageError(
            f"The tables {[table.name for table in tables]} have a fused optimizer and are under {wrapper}, so each "
            "rank would update them from its own batch alone. No table was changed. Shard them with TorchRec and "
            "tbe_inductor.interop.torchrec.EmbeddingBagCollectionSharder (or EmbeddingCollectionSharder), or "
            "exclude= them and train them with torch.optim. tbe.optimize() fuses a torch.optim optimizer under DDP."
        )
