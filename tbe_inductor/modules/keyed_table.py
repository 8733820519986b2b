"""A table that takes raw ids."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from .._compat import distributed
from ..errors import ArgumentTypeError, CheckpointError, ConfigError, UsageError
from ..keyed import mapping, saving
from ..keyed.id_index import IdIndex, new_index
from ..launch.id_map import Layout
from ..memory import reserved_zeros
from ..ops import held
from ..ops.owners import Owner
from ..runtime import bounds
from ..spec import INDEX_DTYPES, Keys, Table
from .placement import PlacedTable
from .table import EmbeddingTable


class Follower(Protocol):
    """Keeps something for each row, as an optimizer does."""

    def before_rows_change_hands(self, table: "Keyed") -> None: ...


# Not on the tables, whose copies and pickles have none of these.
_followers: weakref.WeakKeyDictionary["Keyed", weakref.WeakSet[Follower]] = weakref.WeakKeyDictionary()
_vacated: weakref.WeakKeyDictionary["Keyed", list[tuple[float, Tensor]]] = weakref.WeakKeyDictionary()
_versions: WeakIdKeyDictionary = WeakIdKeyDictionary()  # of the indexes. Our own writes leave them alone.


def _is_overwritten(index: Tensor) -> bool:
    version = _versions.get(index)
    return version is not None and version != _compat.version(index) and not distributed.is_running()  # DDP copies it


@torch.compiler.assume_constant_result
def _was_overwritten(index: Tensor) -> bool:
    return _is_overwritten(index)


class Keyed(PlacedTable):
    """What float and quantised tables with keys share. The buffer `index` takes ids to the rows of `weight`."""

    keys: Keys
    name: str
    index: Tensor
    # Only the state dict has these, but torch.distributed.checkpoint wants an attribute for each of its keys.
    format_version = places = uses = seen = counters = sketch = None

    def _start(self, keys: Keys, seed: int) -> None:
        self.keys, self._first_seed, self._layout = keys, seed, Layout.of(len(self.weight), keys)
        self.register_buffer("index", new_index(self._layout, seed, self.weight.device), persistent=False)
        self._note_index()

    def _note_index(self) -> None:
        if not self.index.is_inference():
            _versions[self.index] = _compat.version(self.index)

    def refuse_if_overwritten(self) -> None:
        """Code that copies or averages a model's tensors by position does not know that rows change hands."""
        is_overwritten = _was_overwritten if torch.compiler.is_dynamo_compiling() else _is_overwritten
        if is_overwritten(_compat.own_buffers(self)["index"]):
            raise UsageError(
                f"The index of table {self.name!r} was overwritten, as AveragedModel does, so its rows may be those of "
                "other ids. Copy a table with keys by load_state_dict() or a delta, and leave it out of any average."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_index()

    def ids(self) -> Tensor:
        """The ids that have a row, in ascending order."""
        index = self.id_index()
        return index.ids[index.taken()].sort().values

    def remove(self, ids: Tensor) -> None:
        """Takes these ids out, if they are in. Other ids can have their rows after the next step, or the next delta."""
        if not isinstance(ids, Tensor) or ids.dtype not in INDEX_DTYPES:
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise ArgumentTypeError(f"The ids for table {self.name!r} must be an int32 or int64 tensor, not {found}.")
        index = self.id_index()
        rows = index.find(ids.flatten()).unique()
        index.unlink(rows := rows[rows >= 0])
        if not self.training or not self.weight.is_floating_point():
            _vacated.setdefault(self, []).extend([(time.monotonic(), rows)] * bool(len(rows)))

    def stats(self) -> dict[str, int]:
        """How many `rows` have an id, and how many ids were `admitted`, `evicted` and, at each sighting, `refused`."""
        header = self.id_index().header
        mapping.warn_if_full([self.name], [self.index])
        return {"rows": header.live, "admitted": header.admitted, "evicted": header.evicted, "refused": header.refused}

    def id_index(self) -> IdIndex:
        return IdIndex(self.index, self._layout)

    def add_follower(self, follower: Follower) -> None:
        _followers.setdefault(self, weakref.WeakSet()).add(follower)

    @torch.inference_mode()
    def exchange_rows(self, removed: Tensor, ids: Tensor, rows: Tensor, grace: float) -> None:
        """Takes ids out, and stores `rows` for distinct `ids`, for which there has to be room.

        Another thread may have mapped an id, and be about to read its row. So that goes to no other id for `grace`
        seconds: rows that have been vacant for longer come first, and if they are too few, this waits.
        """
        self._tell_followers()
        index, ids, rows = self.id_index(), ids.to(self.device), rows.to(self.device, self.weight.dtype)
        gone = index.find(removed)
        index.unlink(gone := gone[gone >= 0])
        now = time.monotonic()
        recent = _vacated[self] = [own for own in [*_vacated.get(self, ()), (now, gone)] if own[0] + grace > now]
        places = index.find(ids)
        is_new = places < 0
        count, vacant, top = int(is_new.sum()), index.vacant(), index.header.top
        is_recent = torch.isin(vacant, torch.cat([gone[:0], *(own.to(gone.device) for _, own in recent)]))
        unused = torch.arange(top, min(top + count, len(self.weight)), device=self.device)
        safe = torch.cat([vacant[~is_recent], unused])
        if len(safe) < count:
            time.sleep(max(grace + max(when for when, own in recent if len(own)) - time.monotonic(), 0))
        places[is_new] = torch.cat([safe, vacant[is_recent]])[:count]
        self.weight[places] = rows
        index.link(ids[is_new], places[is_new])
        index.free_vacant()

    def check_stored(self, state: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        return saving.checked(self.name, self.weight, state, prefix)

    def _tell_followers(self) -> None:
        for follower in list(_followers.get(self, ())):
            follower.before_rows_change_hands(self)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        index = self.index
        super()._apply(convert, recurse)
        if index.is_meta and not self.index.is_meta:
            self.index = new_index(self._layout, self._first_seed, self.index.device)
        elif self.index is not index:  # `to_empty()` leaves garbage, and `type()` converts integers too
            self.index = index.to(self.index.device)
        if self.index is not index:
            self._note_index()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.index.is_meta:
            entries = dict.fromkeys(saving.NAMES, self.index[:0]) | {"weight": self.weight.detach()}
        elif type(self.index) is not Tensor:  # a tracer's, which has no values
            entries = {"weight": self.weight.detach()}
        else:
            if not keep_vars:  # by which a load asks for the keys
                self.refuse_if_overwritten()
            bounds.synchronise([self.weight])
            mapping.warn_if_full([self.name], [self.index])
            entries = saving.saved(self.id_index(), None if keep_vars else self.weight)
        entries.update({"weight": self.weight} if keep_vars else {})
        destination.update({prefix + key: own for key, own in entries.items()})

    def _load_from_state_dict(
        self, state: Mapping[str, Any], prefix: str, metadata: Any, _: bool, missing: Any, unexpected: Any, *rest: Any
    ) -> None:
        if not (keys := {key for key in state if key.startswith(prefix)}):
            return missing.append(prefix + "weight")
        stored = self.check_stored(state, prefix)
        unexpected += sorted(keys - {prefix + key for key in stored})
        if self.weight.is_meta:
            if not metadata.get("assign_to_params_buffers"):
                raise CheckpointError(f"Table {self.name!r} has no memory to copy into. Pass assign=True.")
            weight = reserved_zeros(self.weight.shape, stored["weight"].dtype, stored["weight"].device)
            is_float = weight.is_floating_point()
            self.weight = nn.Parameter(weight, self.weight.requires_grad) if is_float else weight
            self._start(self.keys, self._first_seed)
        self._tell_followers()
        self._note_index()
        return saving.restore(self.id_index(), self.weight, stored)


class KeyedTable(Keyed, EmbeddingTable):
    """A table of `EmbeddingBags` or `Embeddings` that has `keys`. Which row of `weight` an id has is its own affair."""

    def __init__(self, name: str, table: Table, device: torch.device | str | None, seed: int) -> None:
        PlacedTable.__init__(self, table.placement, device)
        self.name, self.padding_idx = name, None
        self.weight = nn.Parameter(reserved_zeros((table.rows, table.dim), table.dtype, self._home()))
        self._start(table.keys, seed)  # type: ignore[arg-type]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Takes all ids out. Each gets the same first values again."""
        if not self.index.is_meta:
            self._tell_followers()
            index = self.id_index()
            self.weight[: index.header.top] = 0
            index.clear(index.header.seed)

    @torch.inference_mode()
    def clear_vacant(self, state: Iterable[tuple[Tensor, float]] = ()) -> None:
        """Undoes what a write to all of `weight`, as by `nn.init`, has done to the rows that have no id.

        A penalty would count them, and they would build up `state`, each of which comes with its first value.
        """
        if self.index.is_meta:
            return
        index = self.id_index()
        top, vacant = index.header.top, index.vacant()
        for tensor, first in ((self.weight.data, 0.0), *state):
            tensor[vacant] = first
            if (tensor[top:][-1:] != first).any():  # or this would touch memory that is only reserved
                tensor[top:] = first

    def attach(self, owner: Owner | None, optimizer: Any = None) -> None:
        super().attach(owner, optimizer)
        self.clear_vacant()

    def _tell_followers(self) -> None:
        super()._tell_followers()
        held.expire(self.weight.grad)

    def _claim(self, weight: Tensor) -> None:
        if weight is not self.weight and not self.weight.is_meta and _compat.own_buffers(self).get("index") is not None:
            raise ConfigError(
                f"Table {self.name!r} has keys, so its rows mean nothing without its index, and its weight cannot be "
                "replaced or tied. Share the whole table, as in b.tables[name] = a.tables[name], or use features=."
            )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, keys={self.keys}"
