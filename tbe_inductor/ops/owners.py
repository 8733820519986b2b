"""How the ops are told which tables an optimizer of ours trains."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import environment_reader
from ..errors import UsageError
from ..spec import Keys, dtype_name

# What a lookup is told of each table. Any other has "", and gets an ordinary gradient.
HELD = "held"
TERMS = "terms"  # held, and never summed ahead of the update, whose `max_gradient` clamps each term
UNOWNED = "unowned"  # refused: it has keys, and no step would evict from it

FUSE_IT = (
    "Once the table is in the model, call tbe.optimize(model) and train with SGD, Adagrad, Adam, AdamW or RMSprop, or "
    "construct a tbe.optim optimizer."
)

PASSES_BEFORE_REMINDER = 25  # backward passes, of which a loop may accumulate a few before its first step
WATCHED = "WatchedParameter"  # a class of a later layer
FEW_ELEMENTS = 1 << 17
_fuse_small = environment_reader("TBE_FUSE_SMALL")
_owners: WeakIdKeyDictionary = WeakIdKeyDictionary()


@dataclasses.dataclass(eq=False)
class Owner:
    """What the modules of a table and the optimizers that train it share. It keeps none of them alive."""

    name: str
    text: str = HELD  # "" once the table is torch's again, or another owner's
    is_rule: bool = False  # whether a `tbe.optim` optimizer made it, and not `tbe.optimize`
    placement: str = "device"
    touched_only: bool = False
    cause: str = ""  # of a gradient as large as the table
    other_use: str = ""  # of its weight, in the program's words, once one has been seen
    until_watch: float = 0  # dense steps, before its weight is watched for a use that can be kept small
    gains_by_watch: bool = False
    module: Callable[[], Any] = types.NoneType  # a weak reference to its first
    hook: Callable[[Tensor], None] | None = None  # to be called when a backward has given it a gradient
    _hooks: WeakIdKeyDictionary = dataclasses.field(default_factory=WeakIdKeyDictionary)

    @property
    def is_keyed(self) -> bool:
        return isinstance(getattr(self.module(), "keys", None), Keys)

    def note(self, weight: Tensor) -> None:
        """For each Parameter that comes to be the table's."""
        _owners[weight] = self
        if self.hook and weight not in self._hooks and not weight.is_inference():
            is_trained = weight.requires_grad  # torch refuses a hook on a frozen table
            self._hooks[weight] = weight.requires_grad_().register_post_accumulate_grad_hook(self.hook)
            weight.requires_grad_(is_trained)

    def unhook(self) -> None:
        hooks: list[RemovableHandle] = list(self._hooks.values())
        self.hook, self._hooks = None, WeakIdKeyDictionary()
        for hook in hooks:
            hook.remove()

    def resign(self, cause: str = "") -> None:
        if cause and self.is_keyed:
            raise UsageError(f"Table {self.name!r} has keys, so only a fused step can train it, but {cause}. {FUSE_IT}")
        self.text, self.cause = "", cause
        self.unhook()


def of(weight: object) -> Owner | None:
    """Unless it has resigned."""
    owner = _owners.get(weight) if isinstance(weight, Tensor) else None
    return owner if owner and owner.text else None


def is_parameter(weight: Tensor) -> bool:
    """And of no subclass but ours. Dynamo traces this."""
    return type(weight) is nn.Parameter or is_watched(weight)


def is_watched(value: object) -> bool:
    return type(value).__name__ == WATCHED


def takes_penalties(weight: Tensor) -> bool:
    """Whether the optimizer's rule visits all rows that have a gradient, as torch's do."""
    owner = of(weight)
    is_exact = owner is not None and not owner.is_rule and not owner.touched_only
    return is_exact and weight.dtype == torch.float32 and weight.is_contiguous()


def is_tiny(weight: Tensor) -> bool:
    """Whether torch steps all its rows in the time that our Python takes for one table."""
    return weight.numel() < FEW_ELEMENTS and not fuses_small()


def fuses_small() -> bool:
    return _fuse_small() not in (None, b"", b"0", "", "0")


def join(texts: Sequence[str]) -> str:
    """A lookup's `owners`, from the texts of its tables. Dynamo traces this."""
    return ",".join(texts) if any(texts) else ""


def encode_dtypes(dtypes: Sequence[torch.dtype | None]) -> str:
    """The dtype of each table's gradient, or None if it gets none, as an op's argument."""
    return ",".join("" if dtype is None else dtype_name(dtype) for dtype in dtypes)


@functools.lru_cache(maxsize=1024)
def decode_dtypes(text: str) -> tuple[torch.dtype | None, ...]:
    return tuple(getattr(torch, name) if name else None for name in text.split(","))
