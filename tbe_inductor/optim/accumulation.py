"""`in_backward=False`: gradients are kept as ids and output gradients until `step()`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..launch import PendingGradient, Target, connected
from ..meta import Batch
from ..ops.sparse import is_valid
from ..rules import SQUARED_NORM
from ..runtime import bounds
from ..runtime.update import CheckedUpdate


class Accumulator:
    """What an optimizer has kept.

    GradScaler unscales, and looks for overflow in, the `.grad` of an optimizer's parameters, and tables have none.
    So while anything is kept, the first group holds a probe whose gradient is 1, or NaN after an overflow. Whatever
    GradScaler multiplies that by is then applied to the kept gradients.
    """

    def __init__(self) -> None:
        self.kept: list[PendingGradient] = []
        self.norms: list[Tensor] = []  # that clipping found
        self.errors = bounds.Log.raised  # how many had been raised when the first gradient was kept
        self.probe: nn.Parameter | None = None
        self.group: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Accumulator, ()  # a copy of a Parameter has no .grad either

    def prepare_keep(self, gradients: Sequence[PendingGradient], first_group: dict[str, Any]) -> Callable[[], None]:
        copies = list(map(_copy, gradients))

        def keep() -> None:
            if self.probe is None or self.probe.grad is None:
                self.clear()
                self.probe = nn.Parameter(copies[0].grad.new_zeros(()))
                self.probe.grad = torch.ones_like(self.probe)
                self.show_probe(first_group)
            for copy in copies:
                self.probe.grad += (copy.grad.sum() * 0).to(self.probe.device)
            self.kept += copies

        return keep

    def show_probe(self, group: dict[str, Any]) -> None:
        if self.probe is not None:
            self.group = group
            group["params"].append(self.probe)

    def hide_probe(self) -> None:
        if self.probe is not None:
            self.group["params"] = [param for param in self.group["params"] if param is not self.probe]

    def clear(self) -> None:
        self.hide_probe()
        self.kept, self.norms, self.probe, self.errors = [], [], None, bounds.Log.raised

    def ready(self, grad_scale: Tensor | None = None, found_inf: Tensor | None = None) -> list[PendingGradient]:
        """The kept gradients, unscaled; none if GradScaler found an overflow."""
        if self.probe is None or self.probe.grad is None:
            return []
        if found_inf is not None and (found_inf or not all(norm.isfinite() for norm in self.norms)):
            return []
        if self.errors != bounds.Log.raised:  # a GPU reported a bad batch late; it must not take the others with it
            self.kept = [gradient for gradient in self.kept if is_valid(gradient.spec, gradient.batch)]
        factor = self.probe.grad.nan_to_num(1.0)
        if grad_scale is not None:
            factor = factor / grad_scale.to(factor.device).reshape(())
        for gradient in self.kept:
            gradient.grad.mul_(factor.to(gradient.grad.device))
        self.probe.grad.mul_(0).add_(1)
        return self.kept

    def clip(
        self, max_norm: float, dense: Sequence[Tensor], limits: Mapping[int, tuple[Tensor, float | None]]
    ) -> Tensor:
        """`limits` has each table's weight and `max_gradient`, by its number."""
        norms = [_norm(gradients, limits) for gradients in connected(self.ready())]
        total = nn.utils.get_total_norm([*norms, *(p.grad for p in dense if p.grad is not None)])
        # An overflow on one side must not reach the other as a factor of NaN, unseen by GradScaler.
        self.norms.append(total)
        finite = total.nan_to_num(0.0, 0.0)
        nn.utils.clip_grads_with_norm_(dense, max_norm, finite)
        # As a per-sample weight the factor comes after max_gradient's clamp, where the norm was taken.
        factor = (max_norm / (finite + 1e-6)).clamp(max=1.0)
        for position, gradient in enumerate(self.kept):
            indices, _, weights, _ = gradient.batch
            weights = torch.ones_like(indices, dtype=torch.float32) if weights is None else weights
            weights = weights * factor.to(gradient.grad.device, torch.float32)
            batch = gradient.batch._replace(per_sample_weights=weights)
            self.kept[position] = gradient._replace(batch=batch)
        return total


def _copy(gradient: PendingGradient) -> PendingGradient:
    """The caller may refill its ids before `step()`. float32 keeps small gradients when they are unscaled."""
    batch = Batch._make(x.detach().clone() if isinstance(x, Tensor) else x for x in gradient.batch)
    grad = gradient.grad.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return gradient._replace(batch=batch, grad=grad)


def _norm(gradients: Sequence[PendingGradient], limits: Mapping[int, tuple[Tensor, float | None]]) -> Tensor:
    """The L2 norm of the tables' gradients, in which a row's terms are summed before they are squared."""
    squares = gradients[0].grad.new_zeros(1 + sum(gradient.batch.indices.shape[0] for gradient in gradients))
    targets = {n: Target(weight, SQUARED_NORM, state=[squares], first_hyper=n) for n, (weight, _) in limits.items()}
    hypers = torch.tensor([limit or math.inf for _, limit in limits.values()], dtype=torch.float64, device="cpu")
    CheckedUpdate(gradients, targets).prepare(gradients, hypers.to(squares.device, non_blocking=True))()
    return squares.sum(dtype=torch.float64).sqrt().float()
