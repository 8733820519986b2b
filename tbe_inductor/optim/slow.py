"""Tells the program which tables have a gradient of their own size, why, and what to do about it."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .. import _compat, callers
from ..errors import SlowPathWarning
from ..ops import held
from ..ops.owners import Owner


class Cause(NamedTuple):
    text: str
    cure: str = ""


def explained(cause: str, owner: Owner, weight: Tensor) -> Cause:
    """Says more than that a gradient has arrived dense, where more is known."""
    if cause != held.OTHER_USE:
        was_held = isinstance(weight.grad, held.HeldGradient) and cause == weight.grad.content.cause
        return Cause(cause, "Clipping, scaling, zeroing and norms keep it small." * was_held)
    if owner.other_use:
        return Cause(
            f"its weight is also used by {owner.other_use}",
            "Indexing by ids keeps it small, and so does a penalty that is spelt as `(w ** 2).sum()`, "
            "`w.abs().sum()` or `w.norm()`. If the model needs every row, as a tied output layer does, nothing is lost "
            "against torch: pass the module in exclude= to silence this.",
        )
    if _compat.has_gradient_hooks(weight):
        return Cause("a hook on its weight makes it so", "Put the hook on the module's output instead.")
    return Cause(cause, "Other causes are create_graph=True, compiled autograd, and DDP with a communication hook.")


def warn_of_dense(causes: Mapping[str, Cause], note: str = "") -> None:
    """`causes` is by the table's name."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        by_cause.setdefault(cause.text, []).append(repr(name))
    sentences = [
        f"Table {names[0]} gets a gradient of its own size, which is slow: {text}."
        if len(names) == 1
        else f"Tables {', '.join(names)} get gradients of their own size, which is slow. For each, {text}."
        for text, names in by_cause.items()
    ]
    cures = dict.fromkeys(cause.cure for cause in causes.values())
    callers.warn(" ".join(filter(None, [*sentences, *cures, note])), SlowPathWarning)
