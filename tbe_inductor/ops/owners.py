"""How the ops are told which optimizer trains which table."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..spec import dtype_name


class Owner(NamedTuple):
    """A table's place in a fused optimizer. A graph is specialised on it, and never on the optimizer itself."""

    slot: int  # of the optimizer's handle, among those of the lookup
    number: int  # of the table, among the optimizer's
    in_backward: bool  # if not, the table gets a held gradient, and needs neither of those
    rule: str  # its key

    @staticmethod
    def describe(number: int, in_backward: bool, rule: str) -> str:
        """All but the slot, as a table holds it."""
        return f"{number * in_backward}:{in_backward:d}:{rule}"


HELD = Owner.describe(0, False, "")


# The name of each Parameter that an optimizer of ours has.
names: WeakIdKeyDictionary = WeakIdKeyDictionary()


def note(weight: Any, name: str, is_owned: bool) -> None:
    if weight is not None and is_owned:
        names[weight] = name
    elif weight is not None:
        names.pop(weight, None)


def join(handles: Sequence[Any], owners: Sequence[str]) -> tuple[Any, str, list[Any] | None]:
    """A lookup's `handle`, `owners` and `other_handles`, from those of its tables. Dynamo traces this."""
    distinct: list[Any] = []
    items = []
    for handle, owner in zip(handles, owners, strict=True):
        slots = (
            [slot for slot, other in enumerate(distinct) if other is handle] if owner and handle is not None else [0]
        )
        if not slots:
            slots, distinct = [len(distinct)], [*distinct, handle]
        items.append(f"{slots[0]}:{owner}" if owner else "")
    return distinct[0] if distinct else None, ",".join(items) if any(items) else "", distinct[1:] or None


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> tuple[Owner | None, ...]:
    fields = (item.split(":") for item in text.split(","))
    return tuple(Owner(int(f[0]), int(f[1]), f[2] == "1", f[3]) if f[1:] else None for f in fields)


def encode_dtypes(dtypes: Sequence[torch.dtype | None]) -> str:
    """The dtype of each table's ordinary gradient, or None if it gets none, as an op's argument."""
    return ",".join("" if dtype is None else dtype_name(dtype) for dtype in dtypes)


def decode_dtypes(text: str) -> list[torch.dtype | None]:
    return [getattr(torch, name) if name else None for name in text.split(",")]
