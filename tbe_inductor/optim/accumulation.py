"""Clipping by norm, for the held gradients of an optimizer with `max_gradient`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..launch import PendingGradient, Target, connected
from ..ops import held
from ..rules import SQUARED_NORM
from ..runtime.commit import Commit
from ..runtime.update import CheckedUpdate


class Accumulator:
    """Stands in the pickle of an optimizer with `in_backward=False`."""


def clip(
    gradients: Sequence[PendingGradient],
    limits: Mapping[int, tuple[Tensor, float | None]],
    max_norm: float,
    dense: Sequence[Tensor],
) -> Tensor:
    """`limits` has each table's weight and `max_gradient`, by its number. Their `.grad`s become the clipped ones."""
    norms = [_norm(group, limits) for group in connected(gradients)]
    total = nn.utils.get_total_norm([*norms, *(p.grad for p in dense if p.grad is not None)])
    # An overflow on one side must not reach the other as a factor of NaN, unseen by GradScaler.
    finite = total.nan_to_num(0.0, 0.0)
    nn.utils.clip_grads_with_norm_(dense, max_norm, finite)
    # As a per-sample weight the factor comes after max_gradient's clamp, where the norm was taken.
    factor, clipped = (max_norm / (finite + 1e-6)).clamp(max=1.0), dict[int, Tensor]()
    for spec, batch, grad, numbers in gradients:
        weights = torch.ones_like(batch.indices, dtype=torch.float32) if batch[2] is None else batch[2]
        batch = batch._replace(per_sample_weights=weights * factor.to(grad.device, torch.float32))
        parts = held.hold(spec, batch, grad, [None if n is None else limits[n][0].dtype for n in numbers])
        for number, part in zip([n for n in numbers if n is not None], parts, strict=True):
            clipped[number] = clipped[number] + part if number in clipped else part
    for number, grad in clipped.items():
        limits[number][0].grad = grad
    return total


def _norm(gradients: Sequence[PendingGradient], limits: Mapping[int, tuple[Tensor, float | None]]) -> Tensor:
    """The L2 norm of the tables' gradients, in which a row's terms are summed before they are squared."""
    ids = sum(gradient.batch.indices.shape[0] for gradient in gradients)
    squares = gradients[0].grad.new_zeros(1 + ids, dtype=torch.float32)
    targets = {n: Target(weight, SQUARED_NORM, state=[squares], first_hyper=n) for n, (weight, _) in limits.items()}
    hypers = torch.tensor([limit or math.inf for _, limit in limits.values()], dtype=torch.float64, device="cpu")
    commit = Commit()
    CheckedUpdate(gradients, targets).prepare(gradients, hypers.to(squares.device, non_blocking=True), commit)
    commit.apply()
    return squares.sum(dtype=torch.float64).sqrt().float()
