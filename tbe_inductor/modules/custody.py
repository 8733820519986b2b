"""The rows of a table with keys change hands. This refuses what names them by position all the same."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _compat, callers
from .._compat import distributed
from ..errors import UsageError
from ..ops.owners import FUSE_IT, PASSES_BEFORE_REMINDER

_TOO_LATE = 2  # turns. The first step after a lookup evicts none of its ids.
_SAMPLE = 256  # rows


class Follower(Protocol):
    """Keeps something for each row, as an optimizer does."""

    def before_rows_change_hands(self, table: Any) -> None: ...


class _Origin(NamedTuple):
    """Of a deep copy."""

    table: weakref.ref[Any]
    digest: int  # of the ids that both had then
    sample: Tensor  # the copy's first rows, as we left them


@dataclasses.dataclass(eq=False)
class Custody:
    """What the host knows of one table. It is not on the table, whose copies and pickles have none of it."""

    followers: weakref.WeakSet[Follower] = dataclasses.field(default_factory=weakref.WeakSet)
    vacated: list[tuple[float, Tensor]] = dataclasses.field(default_factory=list)  # when, and which rows
    turn: int = 0  # counts steps
    has_removed: bool = False  # since the last step, which hands such rows on at once
    unfollowed_passes: int = 0
    origin: _Origin | None = None
    version: tuple[int, int] = 0, 0  # which index it has, and that one's version. Our own writes leave it alone.

    def count_step(self) -> None:
        self.turn, self.has_removed = self.turn + (_TOO_LATE if self.has_removed else 1), False

    def hand_over(self, table: Any) -> None:
        """Ahead of a load, a reset or a delta, after which any row may be any id's."""
        self.turn, self.origin = self.turn + _TOO_LATE, None
        for follower in list(self.followers):
            follower.before_rows_change_hands(table)


_all: weakref.WeakKeyDictionary[Any, Custody] = weakref.WeakKeyDictionary()


def of(table: Any) -> Custody:
    return _all.get(table) or _all.setdefault(table, Custody())


def guard_backward(output: Tensor, tables: Sequence[Any]) -> None:
    """Of an eager lookup, whose backward has the rows that its ids had then."""
    if output.grad_fn is not None:
        trained = [(table.name, own := of(table), own.turn) for table in tables if table.weight.requires_grad]
        output.grad_fn.register_prehook(functools.partial(_check_backward, trained))


def _check_backward(tables: Sequence[tuple[str, Custody, int]], _: object) -> None:
    for name, custody, turn in tables:
        if custody.turn - turn >= _TOO_LATE:
            raise UsageError(
                f"Table {name!r} has keys, and this backward is of a lookup whose rows may now be other ids': steps, a "
                "load or a removal have come between. Look the ids up again."
            )
        if custody.followers:
            continue
        custody.unfollowed_passes += 1
        if custody.unfollowed_passes == PASSES_BEFORE_REMINDER:
            callers.warn(
                f"Table {name!r} has had {PASSES_BEFORE_REMINDER} backward passes, and no optimizer has stepped it. "
                "Unless the loop is still accumulating, make the optimizer after putting the table in the model. "
                + FUSE_IT
            )


def note_contents(table: Any) -> None:
    """After we have made, moved or loaded its tensors."""
    custody = of(table)
    custody.version = _version(table)
    if custody.origin is not None:
        custody.origin = custody.origin._replace(sample=_sample(table).clone())


def note_copy(table: Any, original: Any) -> None:
    if _has_values(table):
        of(table).origin = _Origin(weakref.ref(original), _digest(original), _sample(table).clone())


def refuse_if_averaged(table: Any) -> None:
    """For a table that no optimizer trains. DDP writes to an index too, but what it writes changes no row."""
    custody = of(table)
    origin, (index, version) = custody.origin, _version(table)
    has_new_index = index == custody.version[0] and version != custody.version[1]
    if origin is None or not _has_values(table):
        is_averaged = has_new_index and not distributed.is_running()
    else:
        is_averaged = not _sample(table).equal(origin.sample) and (has_new_index or _follows_original(table, origin))
    if is_averaged:
        raise UsageError(
            f"Table {table.name!r} has keys, and has been written to by position, as an average of weights does. Its "
            "rows may be those of other ids. Leave it out of the average, and copy it by load_state_dict() or a delta."
        )


def _follows_original(table: Any, origin: _Origin) -> bool:
    """Whether the original's ids have changed since the copy, while the copy has admitted none of its own."""
    original = origin.table()
    if original is None or not _has_values(original):
        return False
    now = _digest(original)
    return now != origin.digest and _digest(table) in (origin.digest, now)


def _has_values(table: Any) -> bool:
    return all(_compat.is_plain(own) and not own.is_meta for own in (table.weight, table.index))


def _version(table: Any) -> tuple[int, int]:
    return id(table.index), 0 if table.index.is_inference() else _compat.version(table.index)


def _sample(table: Any) -> Tensor:
    return table.weight.detach()[:_SAMPLE].view(torch.uint8)


def _digest(table: Any) -> int:
    return table.id_index().header.digest
