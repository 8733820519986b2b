"""A table that takes raw ids."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import ArgumentTypeError, CheckpointError, ConfigError
from ..keyed import mapping, saving
from ..keyed.id_index import IdIndex, new_index
from ..launch.id_map import Layout
from ..memory import reserved_zeros
from ..ops import held
from ..ops.owners import Owner
from ..runtime import bounds
from ..spec import INDEX_DTYPES, Keys, Table
from . import custody
from .placement import PlacedTable
from .table import EmbeddingTable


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
        custody.note_contents(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        custody.note_contents(self)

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
        if len(rows):
            custody.of(self).has_removed = True
            if not self.training or not self.weight.is_floating_point():
                custody.of(self).vacated.append((time.monotonic(), rows))

    def stats(self) -> dict[str, int]:
        """How many `rows` have an id, and how many ids were `admitted`, `evicted` and, at each sighting, `refused`."""
        header = self.id_index().header
        mapping.warn_if_full([self.name], [self.index])
        return {"rows": header.live, "admitted": header.admitted, "evicted": header.evicted, "refused": header.refused}

    def id_index(self) -> IdIndex:
        return IdIndex(self.index, self._layout)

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
        now, notes = time.monotonic(), custody.of(self)
        recent = notes.vacated = [own for own in [*notes.vacated, (now, gone)] if own[0] + grace > now]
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
        custody.of(self).hand_over(self)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        index, dtype = self.index, self.weight.dtype
        super()._apply(convert, recurse)
        if index.is_meta and not self.index.is_meta:
            self.index = new_index(self._layout, self._first_seed, self.index.device)
        elif self.index is not index:  # `to_empty()` leaves garbage, and `type()` converts integers too
            self.index = index.to(self.index.device)
        if self.index is not index or self.weight.dtype != dtype:
            custody.note_contents(self)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.index.is_meta:
            entries = dict.fromkeys(saving.NAMES, self.index[:0]) | {"weight": self.weight.detach()}
        elif type(self.index) is not Tensor:  # a tracer's, which has no values
            entries = {"weight": self.weight.detach()}
        else:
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
        custody.note_contents(self)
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
        custody.of(self).origin = None
        custody.note_contents(self)
        self.clear_vacant()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """An average of weights asks for `parameters()` before each update, and nothing else tells of one."""
        if not torch.compiler.is_compiling() and not self.owner.text:
            custody.refuse_if_averaged(self)
        return super().named_modules(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "KeyedTable":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        custody.note_copy(twin, self)
        return twin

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


def check_before_loading(model: nn.Module) -> None:
    """Has a state dict that one of the model's keyed tables refuses change nothing. Torch loads module by module."""
    if "_tbe_checks_loads" not in vars(model) and any(isinstance(own, Keyed) for own in model.modules()):
        vars(model)["_tbe_checks_loads"] = True
        model.register_load_state_dict_pre_hook(_check_all_stored)


def _check_all_stored(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """Pickles name this function. It passes over what it does not find, as a module may yet rename that."""
    for path, table in model.named_modules():
        if isinstance(table, Keyed) and f"{prefix}{path}.ids" in state:
            table.check_stored(state, f"{prefix}{path}.")
