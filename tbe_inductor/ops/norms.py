"""What clipping and GradScaler ask of held gradients. All tables on a device take one launch, and no wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules import ADDED_SQUARES, NAN_IF_NOT_FINITE, SQUARES, Rule
from . import penalty
from .held import HeldGradient, is_small
from .parts import measure, pending


def by_device(grads: Sequence[Any]) -> dict[torch.device, list[int]]:
    """The positions of the small ones, by where their lookups ran."""
    found: dict[torch.device, list[int]] = {}
    for position, grad in enumerate(grads):
        if is_small(grad):
            parts = grad.content.parts
            found.setdefault(parts[0].call.grad.device if parts else grad.device, []).append(position)
    return found


def squared(grads: Sequence[HeldGradient], device: torch.device) -> Tensor:
    """The square of each one's 2-norm."""
    penalties = [grad.content.penalties for grad in grads]
    total = _of_rows(SQUARES, grads, [not own for own in penalties], device)
    if any(penalties):
        factors = penalty.factors(penalties, device)
        total += _of_rows(ADDED_SQUARES, grads, penalties, device, factors) + penalty.squared_norms(penalties, factors)
    return total.clamp_(min=0)


def are_finite(grads: Sequence[HeldGradient], device: torch.device) -> Tensor:
    total, penalties = (
        _of_rows(NAN_IF_NOT_FINITE, grads, [True] * len(grads), device),
        [g.content.penalties for g in grads],
    )
    if any(penalties):
        totals = [own.total.to(device) for all_own in penalties for own in all_own if own.total is not None]
        total = torch.cat([total, penalty.factors(penalties, device).flatten(), *(own[None] for own in totals)])
    return total.isfinite().all()


def _of_rows(
    rule: Rule, grads: Sequence[HeldGradient], chosen: Sequence[Any], device: torch.device, *hypers: Tensor
) -> Tensor:
    contents = [grad.content for grad in grads]
    gradients = pending((n, part) for n, content in enumerate(contents) if chosen[n] for part in content.parts)
    if not gradients:
        return torch.zeros(len(grads), dtype=torch.float64, device=device)
    unread = torch.empty(1, dtype=torch.float32, device=device)
    weights = [
        content.penalties[0].basis.rows() if rule.reads_weight and content.penalties else unread.expand(grad.shape)
        for grad, content in zip(grads, contents, strict=True)
    ]
    numbers = torch.arange(len(grads), dtype=torch.float64, device=device)
    return measure(rule, gradients, weights, torch.cat([numbers[:, None], *hypers], 1))
