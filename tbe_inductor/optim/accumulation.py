"""`in_backward=False`: gradients are kept as ids and output gradients until `step()`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..meta import Batch
from ..rules import SQUARED_NORM
from ..runtime import faults
from ..runtime.backward import Submission, connected
from ..runtime.ragged import is_sound, sample_weights
from ..runtime.update import Gradient, Trainee, UpdatePlan


class Accumulator:
    """What an optimizer has kept.

    GradScaler unscales, and looks for overflow in, the `.grad` of an optimizer's parameters, and tables have none.
    So while anything is kept, the first group holds a probe whose gradient is 1, or NaN after an overflow. Whatever
    GradScaler multiplies that by is then applied to the kept gradients.
    """

    def __init__(self) -> None:
        self.kept: list[Submission] = []
        self.norms: list[Tensor] = []  # that clipping found
        self.errors = faults.Log.raised  # how many had been raised when the first gradient was kept
        self.probe: nn.Parameter | None = None
        self.group: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Accumulator, ()  # a copy of a Parameter has no .grad either

    def prepare_keep(self, submissions: Sequence[Submission], first_group: dict[str, Any]) -> Callable[[], None]:
        copies = [submission._replace(gradient=_copy(submission)) for submission in submissions]

        def keep() -> None:
            if self.probe is None or self.probe.grad is None:
                self.clear()
                self.probe = nn.Parameter(copies[0].gradient.grad.new_zeros(()))
                self.probe.grad = torch.ones_like(self.probe)
                self.show_probe(first_group)
            for copy in copies:
                self.probe.grad += (copy.gradient.grad.sum() * 0).to(self.probe.device)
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
        self.kept, self.norms, self.probe, self.errors = [], [], None, faults.Log.raised

    def ready(self, grad_scale: Tensor | None = None, found_inf: Tensor | None = None) -> list[Submission]:
        """The kept gradients, unscaled; none if GradScaler found an overflow."""
        if self.probe is None or self.probe.grad is None:
            return []
        if found_inf is not None and (found_inf or not all(norm.isfinite() for norm in self.norms)):
            return []
        if self.errors != faults.Log.raised:  # a GPU reported a bad batch late; it must not take the others with it
            self.kept = [s for s in self.kept if is_sound(s.gradient.spec, s.gradient.batch)]
        factor = self.probe.grad.nan_to_num(1.0)
        if grad_scale is not None:
            factor = factor / grad_scale.to(factor.device).reshape(())
        for gradient, _ in self.kept:
            gradient.grad.mul_(factor.to(gradient.grad.device))
        self.probe.grad.mul_(0).add_(1)
        return self.kept

    def clip(self, max_norm: float, dense: Sequence[Tensor], max_gradients: Mapping[Any, float | None]) -> Tensor:
        norms = [_norm(submissions, max_gradients) for submissions in connected(self.ready())]
        total = nn.utils.get_total_norm([*norms, *(p.grad for p in dense if p.grad is not None)])
        # An overflow on one side must not reach the other as a factor of NaN, unseen by GradScaler.
        self.norms.append(total)
        finite = total.nan_to_num(0.0, 0.0)
        nn.utils.clip_grads_with_norm_(dense, max_norm, finite)
        # As a per-sample weight the factor comes after max_gradient's clamp, where the norm was taken.
        factor = (max_norm / (finite + 1e-6)).clamp(max=1.0)
        for position, (gradient, seats) in enumerate(self.kept):
            weights = sample_weights(gradient.batch) * factor.to(gradient.grad.device, torch.float32)
            batch = gradient.batch._replace(per_sample_weights=weights)
            self.kept[position] = Submission(gradient._replace(batch=batch), seats)
        return total


def _copy(submission: Submission) -> Gradient:
    """The caller may refill its ids before `step()`. float32 keeps small gradients when they are unscaled."""
    gradient = submission.gradient
    batch = Batch._make(x.detach().clone() if isinstance(x, Tensor) else x for x in gradient.batch)
    grad = gradient.grad.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return gradient._replace(batch=batch, grad=grad)


def _norm(submissions: Sequence[Submission], max_gradients: Mapping[Any, float | None]) -> Tensor:
    """The L2 norm of the tables' gradients, in which a row's terms are summed before they are squared."""
    gradients = [gradient._replace(kinds="") for gradient, _ in submissions]
    distinct = list(dict.fromkeys(seat for _, seats in submissions for seat in seats if seat))
    squares = gradients[0].grad.new_zeros(1 + sum(gradient.batch.indices.shape[0] for gradient in gradients))
    steps = squares.new_zeros(len(distinct), dtype=torch.int64)
    trainees = {s: Trainee(s.weight, SQUARED_NORM, steps[i], [squares], group=i) for i, s in enumerate(distinct)}
    plan = UpdatePlan(gradients, [list(map(trainees.get, seats)) for _, seats in submissions])
    plan.prepare(gradients, [[float(max_gradients[seat] or math.inf)] for seat in distinct])()
    return squares.sum(dtype=torch.float64).sqrt().float()
