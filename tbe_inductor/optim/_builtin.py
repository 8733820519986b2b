"""The built-in optimizers. Each is written as a user's own would be, and takes `FusedOptimizer`'s options too.

This module is private, because class-resolver, and so PyKEEN, refuses two public optimizers that have the same name.
"""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace as Values
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .fused import FusedOptimizer

Modules = nn.Module | Iterable[Any]


def _root(squares: Tensor, hyper: Values) -> Tensor:
    """A denominator. It stays above 0 even with eps=0, so that a zero gradient gives no NaN."""
    return squares.sqrt() + hyper.eps.clamp(min=1e-30)


def _trust(weight_norm: Tensor, update_norm: Tensor, eta: Tensor | float = 1.0) -> Tensor:
    """`eta` times their ratio, or 1 where either is 0: a zero row still has to move."""
    return torch.where((weight_norm > 0) & (update_norm > 0), eta * weight_norm / update_norm, 1.0)


class SGD(FusedOptimizer):
    """Plain gradient descent. It keeps no state, and so has no momentum."""

    _zero_grad_is_noop = True

    def __init__(self, params: Modules, lr: float = 0.01, **options: Any) -> None:
        super().__init__(params, {"lr": lr}, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        return weight - hyper.lr * grad


class Adagrad(FusedOptimizer):
    """Divides each element's gradient by the root of the sum of its squares so far."""

    _zero_grad_is_noop = True
    elementwise_state = ("sum",)

    def __init__(self, params: Modules, lr: float = 0.01, *, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(params, {"lr": lr, "eps": eps}, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        state.sum = state.sum + grad.square()
        return weight - hyper.lr * grad / _root(state.sum, hyper)


class RowwiseAdagrad(FusedOptimizer):
    """Adagrad with one sum for each row, of the mean of its squared gradient."""

    _zero_grad_is_noop = True
    rowwise_state = ("sum",)

    def __init__(self, params: Modules, lr: float = 0.01, *, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(params, {"lr": lr, "eps": eps}, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        state.sum = state.sum + grad.square().mean()
        return weight - hyper.lr / _root(state.sum, hyper) * grad


class _Moments(FusedOptimizer):
    """What the Adams and the LAMBs share. The second moment is rowwise if the subclass declares it so."""

    elementwise_state: ClassVar[Sequence[str]] = ("exp_avg", "exp_avg_sq")

    def _direction(self, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        beta1, beta2 = hyper.betas
        squares = grad.square().mean() if self.rowwise_state else grad.square()
        state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * grad
        state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * squares
        unbias1, unbias2 = 1 / (1 - beta1**hyper.step), 1 / (1 - beta2**hyper.step)
        return state.exp_avg * unbias1 / _root(state.exp_avg_sq * unbias2, hyper)


class Adam(_Moments):
    """Adam on the touched rows, with the table's number of updates in the bias correction."""

    def __init__(
        self,
        params: Modules,
        lr: float = 0.01,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay_mode: str = "decoupled",
        **options: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps}, weight_decay_mode=weight_decay_mode, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        return weight - hyper.lr * self._direction(grad, state, hyper)


class PartialRowwiseAdam(Adam):
    """Adam with one second moment for each row."""

    elementwise_state = ("exp_avg",)
    rowwise_state = ("exp_avg_sq",)


class LAMB(_Moments):
    """Adam's direction, scaled for each row to the row's own norm."""

    def __init__(
        self,
        params: Modules,
        lr: float = 0.01,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        weight_decay_mode: str = "decoupled",
        **options: Any,
    ) -> None:
        decay = {"weight_decay": weight_decay, "weight_decay_mode": weight_decay_mode}
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, **decay}, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        decay = hyper.weight_decay * weight
        if hyper.weight_decay_mode == "l2":
            direction = self._direction(grad + decay, state, hyper)
        else:
            direction = self._direction(grad, state, hyper) + decay
        return weight - hyper.lr * _trust(weight.norm(), direction.norm()) * direction


class PartialRowwiseLAMB(LAMB):
    """LAMB with one second moment for each row."""

    elementwise_state = ("exp_avg",)
    rowwise_state = ("exp_avg_sq",)


class LARS(FusedOptimizer):
    """Momentum, with each row's rate scaled by `eta` times the ratio of its norm to its gradient's."""

    elementwise_state = ("momentum_buffer",)

    def __init__(
        self,
        params: Modules,
        lr: float = 0.01,
        *,
        momentum: float = 0.9,
        eta: float = 0.001,
        weight_decay: float = 0.0,
        weight_decay_mode: str = "l2",
        **options: Any,
    ) -> None:
        decay = {"weight_decay": weight_decay, "weight_decay_mode": weight_decay_mode}
        super().__init__(params, {"lr": lr, "momentum": momentum, "eta": eta, **decay}, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        weight_norm, grad_norm = weight.norm(), grad.norm()
        if hyper.weight_decay_mode == "l2":
            grad, grad_norm = grad + hyper.weight_decay * weight, grad_norm + hyper.weight_decay * weight_norm
        else:
            weight = weight - hyper.lr * hyper.weight_decay * weight
        rate = hyper.lr * _trust(weight_norm, grad_norm, hyper.eta)
        state.momentum_buffer = hyper.momentum * state.momentum_buffer + rate * grad
        return weight - state.momentum_buffer
