"""Tells the program which tables have a gradient of their own size, why, and what to do about it."""

from collections.abc import Mapping

from torch import Tensor

from .. import _compat, callers
from ..errors import SlowPathWarning
from ..ops import held
from ..ops.owners import Owner

_CURES = {
    "is also used by": (
        "Indexing by a tensor of ids keeps it small, and so does a penalty that is spelt as `(w ** 2).sum()`, "
        "`w.abs().sum()` or `w.norm()`. If the model needs every row, as a tied output layer does, nothing is lost "
        "against torch: pass the module in exclude= to silence this."
    ),
    held.OTHER_USE: "Other causes are create_graph=True, compiled autograd, and DDP with a communication hook.",
    "on its gradient": "Clipping, scaling, zeroing and norms keep it small.",
    "a hook": "Put the hook on the module's output instead.",
}


def explained(cause: str, owner: Owner, weight: Tensor) -> str:
    """Says more than that a gradient has arrived dense, where more is known."""
    if cause != held.OTHER_USE:
        return cause
    if owner.other_use:
        return f"its weight is also used by {owner.other_use}"
    return "a hook on its weight makes it so" if _compat.has_gradient_hooks(weight) else cause


def warn_of_dense(causes: Mapping[str, str], note: str = "") -> None:
    """`causes` is by the table's name."""
    by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        by_cause.setdefault(cause, []).append(repr(name))
    sentences = [
        f"Table {names[0]} gets a gradient of its own size, which is slow: {cause}."
        if len(names) == 1
        else f"Tables {', '.join(names)} get gradients of their own size, which is slow. For each, {cause}."
        for cause, names in by_cause.items()
    ]
    cures = [cure for words, cure in _CURES.items() if any(words in cause for cause in by_cause)]
    callers.warn(" ".join([*sentences, *cures, note]).strip(), SlowPathWarning)
