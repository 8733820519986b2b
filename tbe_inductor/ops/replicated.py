"""The DDPs that tables have been seen under. Their reducers read a gradient's memory, which a held one lacks."""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._compat import distributed
from . import held

_hooks: weakref.WeakKeyDictionary[Any, list[RemovableHandle]] = weakref.WeakKeyDictionary()


def seen() -> list[Any]:
    """Unlike a loop over a weak container, this lets another thread add to it."""
    return [ddp for reference in _hooks.keyrefs() if (ddp := reference()) is not None]


def note_active_ddp() -> None:
    """For a lookup. DDP leaves no other mark on what it wraps."""
    if (ddp := distributed.active_ddp()) is not None:
        _note_active(id(ddp))  # Dynamo guards on the id


@torch.compiler.assume_constant_result
def _note_active(_: int) -> None:
    if (ddp := distributed.active_ddp()) is not None and ddp not in _hooks:
        leave_to_reducer(ddp)


def leave_to_reducer(ddp: Any, but: Collection[Tensor] = ()) -> None:
    """Has the held gradient of any table that `ddp` averages made an ordinary one, before its reducer comes."""
    if ddp not in _hooks:
        weakref.finalize(ddp, _remove, _hooks.setdefault(ddp, []))
    _remove(_hooks[ddp])
    spared = set(map(id, but))
    tables = [own for own in distributed.averaged_by(ddp) if own.dim() == 2 and id(own) not in spared]
    _hooks[ddp] += [weight.register_post_accumulate_grad_hook(_make_ordinary) for weight in tables]


def gather(own: Tensor, group: Any, length: int = 0) -> Tensor:
    """A row for each rank's vector. If they differ in length, `length` is that of the longest."""
    gathered = own.new_empty(group.size(), length or len(own))
    padded = torch.nn.functional.pad(own, (0, gathered.shape[1] - len(own)))
    torch.distributed.all_gather(list(gathered), padded, group=group)
    return gathered


def _remove(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


@torch.compiler.disable
def _make_ordinary(weight: Tensor) -> None:
    if isinstance(weight.grad, held.HeldGradient):
        weight.grad = held.ordinary(weight.grad)
