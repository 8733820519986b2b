"""`python -m tbe_inductor demo`: a small DLRM of stock modules on synthetic clicks, with `tbe.optimize` and without."""

import copy
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import tqdm

from . import optimize
from ._compat import engine
from .runtime.loader import require_cpp_toolchain

ROWS = (200_000, 200_000, 100_000, 50_000, 10_000, 1_000, 100, 10)
LENGTHS = (40, 20, 10, 10, 5, 2, 1, 1)
DIM, DENSE, BATCH_SIZE, LR = 32, 8, 1024, 3e-3


@dataclasses.dataclass
class Clicks:
    dense: Tensor
    ids: list[Tensor]  # [B, length] for each table
    labels: Tensor


class Audience:
    """Draws clicks. Each row has a hidden effect on the odds, and a few rows of each table are most of its traffic."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.effects = [torch.randn(rows, generator=self.generator) for rows in ROWS]

    def draw(self, count: int) -> Clicks:
        dense = torch.randn(count, DENSE, generator=self.generator)
        ids = [
            (rows ** torch.rand(count, length, generator=self.generator)).long() - 1
            for rows, length in zip(ROWS, LENGTHS, strict=True)
        ]
        logits = dense[:, 0] / 2
        for effects, bags in zip(self.effects, ids, strict=True):
            logits += (effects[bags].sum(1) - effects[bags].sum(1).mean()) / bags.shape[1] ** 0.5
        labels = torch.bernoulli(logits.sigmoid(), generator=self.generator)
        return Clicks(dense.to(self.device), [bags.to(self.device) for bags in ids], labels.to(self.device))


class DLRM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, DIM, mode="sum") for rows in ROWS)
        for weight in self.bags.parameters():
            nn.init.uniform_(weight, -(len(weight) ** -0.5), len(weight) ** -0.5)
        self.bottom = nn.Sequential(nn.Linear(DENSE, 32), nn.ReLU(), nn.Linear(32, DIM))
        self.top = nn.Sequential(nn.Linear(DIM + (len(ROWS) + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, ids: list[Tensor]) -> Tensor:
        bottom, pooled = self.bottom(dense), [bag(own) for bag, own in zip(self.bags, ids, strict=True)]
        vectors = torch.cat([bottom, *pooled], dim=1).unflatten(1, (-1, DIM))
        return self.top(torch.cat([bottom, (vectors @ vectors.mT).flatten(1)], dim=1)).squeeze(1)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    positives, negatives = scores[labels > 0], scores[labels <= 0].sort().values
    beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return float(beaten.double().mean()) / (2 * len(negatives))


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, clicks: Clicks) -> Tensor:
    optimizer.zero_grad()
    loss = nn.functional.binary_cross_entropy_with_logits(model(clicks.dense, clicks.ids), clicks.labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


def seconds(step: Callable[[Clicks], Tensor], clicks: Clicks) -> float:
    start = time.perf_counter()
    step(clicks).item()  # waits for a GPU
    return time.perf_counter() - start


def main(steps: int) -> None:
    require_cpp_toolchain()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    audience, stock = Audience(device), DLRM().to(device)
    ours = copy.deepcopy(stock)
    # fused=True is torch's fastest Adam.
    stock_step = functools.partial(train_step, stock, torch.optim.Adam(stock.parameters(), LR, fused=True))
    optimizer = optimize(ours, torch.optim.Adam(ours.parameters(), LR))
    our_step = functools.partial(torch.compile(train_step, backend="tbe", fullgraph=True), ours, optimizer)

    print(f"DLRM with {len(ROWS)} tables, {sum(ROWS):,} rows and {sum(LENGTHS)} ids a sample, on {device.type}.")
    print("Compiling its whole training step as one graph; the first time takes about a minute.", flush=True)
    times = []
    with engine.tracing_backward():
        for _ in tqdm(range(steps), desc="training", unit="step"):
            clicks = audience.draw(BATCH_SIZE)
            times.append((seconds(stock_step, clicks), seconds(our_step, clicks)))

    held_out = audience.draw(20 * BATCH_SIZE)
    with torch.no_grad():
        stock_auc, our_auc = (auc(model(held_out.dense, held_out.ids), held_out.labels) for model in (stock, ours))
    stock_time, our_time = map(statistics.median, zip(*times, strict=True))
    print(f"nn.EmbeddingBag loop, fused Adam: held-out AUC {stock_auc:.4f}, {stock_time * 1e3:6.1f} ms a step")
    print(
        f"the same with tbe.optimize:       held-out AUC {our_auc:.4f}, {our_time * 1e3:6.1f} ms a step, "
        f"{stock_time / our_time:.1f}x the speed"
    )
