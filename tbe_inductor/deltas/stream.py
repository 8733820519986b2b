"""The trainer's side of deltas."""

import secrets
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from ..modules import check
from ..modules.keyed_table import Keyed
from ..modules.placement import PlacedTable
from ..serving.table import QuantizedTable
from . import envelope, hashes
from .contents import contents_of, unwrapped


class _Sent(NamedTuple):
    """A table as the last delta left it."""

    hashes: Tensor
    ids: Tensor | None = None  # of each row, if it has keys
    is_taken: Tensor | None = None


class DeltaStream:
    """Tells what has changed in `model`, whoever wrote it. It keeps a hash of each row, and compares.

    Args:
        model: One with float tables, stock or ours, or a compiled or DDP wrapper of it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._stream, self._number = unwrapped(model), secrets.randbits(63), 0
        if quantised := [name for name, own in self._model.named_modules() if isinstance(own, QuantizedTable)]:
            raise ConfigError(f"The tables {quantised} are quantised. Give DeltaStream the model that is trained.")
        self._layout: dict[str, Any] | None = None
        self._tables: dict[str, _Sent] = {}
        self._others: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new stream. Going on from a checkpoint would give two different deltas the same number."""
        return DeltaStream, (self._model,)

    @torch.no_grad()
    def next(self, full: bool = False) -> dict[str, Tensor]:
        """What has changed since the last call, as a flat dict of CPU tensors. Call it between steps.

        Args:
            full: Whether to give the whole model, as the first call does. Any copy of the model can start from that.
        """
        check(self._model)
        tables, others, _ = contents_of(self._model)
        tensors = {**others, **{name: table.weight for name, table in tables.items()}}
        layout = {name: (own.shape, own.dtype, own.device) for name, own in tensors.items()}
        full = full or layout != self._layout
        changed, sent = {}, {}
        for name, table in tables.items():
            if isinstance(table, PlacedTable):
                table.write_back()
            compare = _compare_by_id if isinstance(table, Keyed) else _compare
            rows, sent[name] = compare(table, None if full else self._tables[name])
            if full or len(rows.ids) or len(rows.removed):
                changed[name] = rows
        prints = {name: hashes.of_whole(tensor) for name, tensor in others.items()}
        whole = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in others.items()
            if full or not prints[name].equal(self._others[name])
        }
        delta = envelope.sealed(envelope.Position(self._stream, self._number, int(full)), changed, whole)
        self._layout, self._tables, self._others, self._number = layout, sent, prints, self._number + 1
        return delta


def _compare(table: Any, sent: _Sent | None) -> tuple[envelope.Rows, _Sent]:
    weight = table.weight.detach()
    now = hashes.of_rows(weight)
    ids = torch.arange(len(now), device=now.device) if sent is None else (now != sent.hashes).nonzero().view(-1)
    return envelope.Rows(ids.new_tensor(len(now)), ids, weight.index_select(0, ids), ids.new_empty(0)), _Sent(now)


def _compare_by_id(table: Keyed, sent: Any) -> tuple[envelope.Rows, _Sent]:
    index, weight = table.id_index(), table.weight.detach()
    top = max(index.header.top, 0 if sent is None else len(sent.ids))
    now: Any = _Sent(hashes.of_rows(weight[:top]), index.ids[:top].clone(), index.uses[:top] > 0)
    is_due, removed = now.is_taken.clone(), now.ids[:0]
    if sent is not None:
        old = len(sent.ids)
        stays = sent.is_taken & now.is_taken[:old] & (sent.ids == now.ids[:old])
        is_due[:old] &= ~(stays & (sent.hashes == now.hashes[:old]))
        removed = sent.ids[sent.is_taken & ~stays]
    removed = removed[index.find(removed) < 0]  # an id may have come back, to another row
    rows = is_due.nonzero()[:, 0]
    return envelope.Rows(rows.new_tensor(0), now.ids[rows], weight.index_select(0, rows), removed), now
