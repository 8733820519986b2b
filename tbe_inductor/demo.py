"""`python -m tbe_inductor demo`: a small DLRM on synthetic clicks, beside the same model on `nn.EmbeddingBag`."""

import dataclasses
import itertools
import statistics
import time

import torch
from torch import Tensor, nn
from tqdm import tqdm

from . import EmbeddingBags, Table, dense_parameters, optim
from .runtime.loader import require_cpp_toolchain

ROWS = (200_000, 200_000, 100_000, 50_000, 10_000, 1_000, 100, 10)
LENGTHS = (40, 20, 10, 10, 5, 2, 1, 1)
DIM, DENSE, BATCH_SIZE = 32, 8, 1024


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


class Batched(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = EmbeddingBags([Table(rows, DIM) for rows in ROWS])

    def forward(self, ids: list[Tensor]) -> Tensor:
        features = {str(t): (bags.flatten(), torch.full_like(bags[:, 0], bags.shape[1])) for t, bags in enumerate(ids)}
        return self.bags(*self.bags.pack(features))


class Loop(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        copies = [weight.detach().clone() for weight in weights]
        self.bags = nn.ModuleList(nn.EmbeddingBag(len(w), DIM, mode="sum", sparse=True, _weight=w) for w in copies)

    def forward(self, ids: list[Tensor]) -> Tensor:
        return torch.cat([bag(bags) for bag, bags in zip(self.bags, ids, strict=True)], dim=1)


class DLRM(nn.Module):
    def __init__(self, embeddings: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embeddings = embeddings
        self.bottom = nn.Sequential(nn.Linear(DENSE, 32), nn.ReLU(), nn.Linear(32, DIM))
        self.top = nn.Sequential(nn.Linear(DIM + (len(ROWS) + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, dense: Tensor, ids: list[Tensor]) -> Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom, self.embeddings(ids)], dim=1).unflatten(1, (-1, DIM))
        return self.top(torch.cat([bottom, (vectors @ vectors.mT).flatten(1)], dim=1)).squeeze(1)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    positives, negatives = scores[labels > 0], scores[labels <= 0].sort().values
    beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return float(beaten.double().mean()) / (2 * len(negatives))


def train_step(model: nn.Module, optimizers: list[torch.optim.Optimizer], clicks: Clicks) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    loss = nn.functional.binary_cross_entropy_with_logits(model(clicks.dense, clicks.ids), clicks.labels)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    loss.item()  # waits for a GPU
    return time.perf_counter() - start


def main(steps: int) -> None:
    require_cpp_toolchain()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    audience, batched = Audience(device), Batched()
    loop = Loop(batched.bags.table_weights())
    ours, stock = DLRM(batched).to(device), DLRM(loop).to(device)
    optimizers = [optim.RowwiseAdagrad(ours, lr=0.02), torch.optim.Adam(dense_parameters(ours), lr=3e-3)]
    stock_dense = itertools.chain(stock.bottom.parameters(), stock.top.parameters())
    # SGD is the loop's fastest step, so that is the one to time against.
    stock_optimizers = [torch.optim.SGD(loop.parameters(), lr=1.0), torch.optim.Adam(stock_dense, lr=3e-3)]

    print(f"DLRM with {len(ROWS)} tables, {sum(ROWS):,} rows and {sum(LENGTHS)} ids a sample, on {device.type}.")
    print("Compiling; the first time takes about a minute.", flush=True)
    compiled = torch.compile(ours, fullgraph=True)
    train_step(compiled, optimizers, audience.draw(BATCH_SIZE))  # type: ignore[arg-type]

    our_times, stock_times = [], []
    for step in tqdm(range(steps), desc="training", unit="step"):
        clicks = audience.draw(BATCH_SIZE)
        our_times.append(train_step(compiled, optimizers, clicks))  # type: ignore[arg-type]
        if step % 5 == 0:
            stock_times.append(train_step(stock, stock_optimizers, clicks))

    held_out = audience.draw(20 * BATCH_SIZE)
    with torch.no_grad():
        print(f"held-out AUC {auc(ours(held_out.dense, held_out.ids), held_out.labels):.4f}")
    our_time, stock_time = statistics.median(our_times), statistics.median(stock_times)
    print(f"nn.EmbeddingBag loop, sparse SGD: {stock_time * 1e3:6.1f} ms a step")
    print(f"tbe-inductor, rowwise Adagrad:    {our_time * 1e3:6.1f} ms a step, {stock_time / our_time:.1f}x the speed")
