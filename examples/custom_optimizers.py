"""Three optimizers that tbe-inductor does not have, each compiled into the fused kernel from its row update."""

from types import SimpleNamespace as Values
from typing import Any

import torch
from torch import Tensor, nn

import tbe_inductor as tbe


class Lion(tbe.optim.FusedOptimizer):
    """Steps by the sign of the momentum (Chen et al., 2023)."""

    elementwise_state = ("momentum",)

    def __init__(self, params: nn.Module, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.99), **options: Any):
        super().__init__(params, {"lr": lr, "betas": betas}, **{"weight_decay_mode": "decoupled", **options})

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        direction = torch.lerp(grad, state.momentum, hyper.betas[0]).sign()
        state.momentum = torch.lerp(grad, state.momentum, hyper.betas[1])
        return weight - hyper.lr * direction


class FTRL(tbe.optim.FusedOptimizer):
    """FTRL-Proximal, whose L1 term sets elements to exactly zero (McMahan et al., 2013)."""

    elementwise_state = ("z", "n")

    def __init__(
        self, params: nn.Module, lr: float = 0.1, beta: float = 1, l1: float = 0, l2: float = 0, **options: Any
    ):
        super().__init__(params, {"lr": lr, "beta": beta, "l1": l1, "l2": l2}, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        n = state.n + grad**2
        state.z += grad - (n.sqrt() - state.n.sqrt()) / hyper.lr * weight
        state.n = n
        shrunk = (state.z.sign() * hyper.l1 - state.z) / ((hyper.beta + n.sqrt()) / hyper.lr + hyper.l2)
        return torch.where(state.z.abs() > hyper.l1, shrunk, 0.0)


class CounterAdagrad(tbe.optim.FusedOptimizer):
    """FBGEMM's counter-based rowwise Adagrad: decoupled weight decay that is stronger for rows seldom seen.

    `count` is a row's number of updates, halved every `halflife` steps. `last` is float32, so exact to 2^24 steps.
    """

    rowwise_state = ("sum", "count", "last")

    def __init__(
        self, params: nn.Module, lr: float = 0.01, halflife: float = 100, weight_decay: float = 0, **options: Any
    ):
        super().__init__(params, {"lr": lr, "eps": 1e-8, "halflife": halflife, "weight_decay": weight_decay}, **options)

    def update(self, weight: Tensor, grad: Tensor, state: Values, hyper: Values) -> Tensor:
        state.count = 1 + state.count * torch.exp2((state.last - hyper.step) / hyper.halflife)
        state.last = hyper.step
        state.sum += grad.square().mean()
        decay = hyper.lr * hyper.weight_decay * hyper.halflife / state.count
        return (1 - decay) * weight - hyper.lr / (state.sum.sqrt() + hyper.eps) * grad


def main() -> None:
    """Fits the rows of a table to random targets with each optimizer."""
    torch.manual_seed(0)
    targets, offsets = torch.randn(1000, 16), torch.arange(257)
    for optimizer_class, lr in ((Lion, 0.03), (FTRL, 1.0), (CounterAdagrad, 0.5)):
        bags = tbe.EmbeddingBags([tbe.Table(1000, 16)])
        optimizer, losses = optimizer_class(bags, lr=lr), []
        for _ in range(300):
            ids = torch.randint(1000, (256,))
            loss = (bags(ids, offsets) - targets[ids]).square().sum()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"{optimizer_class.__name__}: loss {losses[0]:.0f} -> {losses[-1]:.0f}")


if __name__ == "__main__":
    main()
