"""Checks a contender's lookup and first step against float64 arithmetic, before anything is timed."""

import torch
from torch import Tensor

from .contenders import LR, Contender, Scenario

_EPS = 1e-8


def verify(contender: Contender, scenario: Scenario, indices: Tensor, offsets: Tensor, grad: Tensor) -> None:
    """The optimizer's state must be fresh."""
    B = (len(offsets) - 1) // len(contender.weights)
    arguments = contender.arguments(indices, offsets)
    output = contender.lookup(arguments)
    tolerance = 1e-4 if scenario.dtype == torch.float32 else 2e-2

    updates, column = [], 0
    for t, weight in enumerate(contender.weights):
        bounds = offsets[t * B : (t + 1) * B + 1]
        mine, columns = slice(int(bounds[0]), int(bounds[-1])), slice(column, column + weight.shape[1])
        rows, bag = weight.detach()[indices[mine]].double(), torch.repeat_interleave(bounds.diff())
        expected = rows.new_zeros(B, rows.shape[1]).index_add_(0, bag, rows) if scenario.pooled else rows
        _compare(contender, "lookup", output[:, columns] if scenario.pooled else output[mine], expected, tolerance)

        touched, inverse = indices[mine].unique(return_inverse=True)
        before = weight.detach()[touched].double()
        terms = (grad[:, columns][bag] if scenario.pooled else grad[mine]).double()
        updates.append(
            (touched, before, _first_step(contender.rule, torch.zeros_like(before).index_add_(0, inverse, terms)))
        )
        column = columns.stop

    contender.step(arguments, grad)
    for weight, (touched, before, change) in zip(contender.weights, updates, strict=True):
        # A peer that adds a hot row's terms one by one, in float16, loses much of each; SparseAdam places eps
        # differently.
        _compare(contender, "step", weight.detach()[touched] - before, change, max(10 * tolerance, 1e-2))


def _first_step(rule: str, grad: Tensor) -> Tensor:
    if rule == "sgd":
        return -LR * grad
    squares = grad.square() if rule == "adam" else grad.square().mean(1, keepdim=True)
    return -LR * grad / (squares.sqrt() + _EPS)


def _compare(contender: Contender, what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    if not error <= tolerance:
        raise SystemExit(f"{contender.name} gives a wrong {what}: relative error {error:.2g}, above {tolerance}.")
