"""What both kinds of optimizer do around the engine's step."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import engine
from ..ops import held
from ..patterns import find_fused
from .hooks import StepInBackward

global_hooks: list[Any] = []  # of ours, which do nothing for an optimizer that has an engine


def is_observed(optimizer: torch.optim.Optimizer, idle_post_hooks: int = 0) -> bool:
    return _compat.is_step_observed(optimizer, len(global_hooks), idle_post_hooks)


def with_hooks(function: Any) -> Any:
    """Torch's wrapper around `step` costs more than a small update, so it is entered only when it has work."""
    observed = torch.optim.Optimizer.profile_hook_step(function)

    @functools.wraps(function)
    @engine.only_inlined
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (observed if is_observed(self) else function)(self, *args, **kwargs)

    _compat.mark_as_wrapped(step)
    return step


@torch.no_grad()
def unscale(grads: Iterable[Tensor | None], grad_scale: Tensor | None, found_inf: Tensor) -> bool:
    """For a GradScaler that leaves this to the optimizer. Returns False if it has found an overflow."""
    for grad in grads if grad_scale is not None else ():
        if grad is not None:
            grad.div_(grad_scale.to(grad.device))  # type: ignore[union-attr]
    return not found_inf


def teach_dynamo() -> None:
    """It comes before any tracing, and from the program's thread. Autograd's do not see torch's settings."""
    engine.mend_traced_grads(held.HeldGradient, held.earlier, StepInBackward)
    engine.before_any_backend(find_fused)
    _compat.allow_foreach(held.HeldGradient)
