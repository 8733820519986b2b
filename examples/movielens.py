"""Predicts whether a user rates a movie 4 or more, from the user, the movie, and the user's history.

The data is MovieLens, by GroupLens Research: https://grouplens.org/datasets/movielens/. The model is trained twice
from the same start, on stock PyTorch modules and, compiled, on tbe-inductor. The second is then quantised and pruned
for serving.
"""

import argparse
import copy
import sys
from pathlib import Path

import torch
from ratings_file import RatingsError, read_ratings
from torch import Tensor, nn
from tqdm import tqdm

import tbe_inductor as tbe
from tbe_inductor.demo import auc

DIM, HISTORY, BATCH_SIZE, LR = 32, 50, 512, 0.02
Features = dict[str, tuple[Tensor, Tensor]]


class Data:
    """A random tenth of the ratings is held out. Histories are made of the training ratings alone."""

    def __init__(self, ratings: list[tuple[int, int, float]], generator: torch.Generator) -> None:
        users, movies, scores = zip(*sorted(ratings), strict=True)
        self.user, self.movie = (torch.tensor(ids).unique(return_inverse=True)[1] for ids in (users, movies))
        self.users, self.movies = int(self.user.max()) + 1, int(self.movie.max()) + 1
        self.label = (torch.tensor(scores) >= 4).float()
        order = torch.randperm(len(ratings), generator=generator)
        self.test, self.train = order.tensor_split([len(ratings) // 10])

        liked: list[list[int]] = [[] for _ in range(self.users)]
        rows = self.train[self.label[self.train] > 0]
        for user, movie in zip(self.user[rows].tolist(), self.movie[rows].tolist(), strict=True):
            liked[user].append(movie)
        self.history = torch.tensor([(movies + [-1] * HISTORY)[:HISTORY] for movies in liked])

    def features(self, rows: Tensor) -> Features:
        user, movie = self.user[rows], self.movie[rows]
        history, ones = self.history[user], torch.ones_like(rows)
        # A training movie would be in its user's history exactly when its label is 1, so it is left out.
        kept = (history >= 0) & (history != movie[:, None])
        return {"user": (user, ones), "movie": (movie, ones), "history": (history[kept], kept.sum(1))}


class Fused(nn.Module):
    def __init__(self, data: Data) -> None:
        super().__init__()
        rows = {"user": data.users, "movie": data.movies, "history": data.movies}
        self.bags = tbe.EmbeddingBags([tbe.Table(n, DIM, name=name, pooling="mean") for name, n in rows.items()])

    def forward(self, features: Features) -> Tensor:
        return self.bags(*self.bags.pack(features))


class Stock(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag.from_pretrained(w.detach().clone(), freeze=False) for w in weights)

    def forward(self, features: Features) -> Tensor:
        inputs = zip(self.bags, features.values(), strict=True)
        return torch.cat([bag(ids, lengths.cumsum(0) - lengths) for bag, (ids, lengths) in inputs], dim=1)


class StockRowwiseAdagrad(torch.optim.Optimizer):
    """The same rule as `tbe.optim.RowwiseAdagrad`, on dense gradients."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            squares = self.state[weight].setdefault("sum", torch.zeros_like(weight[:, :1]))
            squares += weight.grad.square().mean(1, keepdim=True)
            weight -= self.defaults["lr"] * weight.grad / (squares.sqrt() + 1e-8)


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4 * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, pooled: Tensor) -> Tensor:
        _, movie, history = pooled.chunk(3, dim=1)
        return self.layers(torch.cat([pooled, movie * history], dim=1)).squeeze(1)


def fit(name: str, model: nn.Module, sparse: torch.optim.Optimizer, data: Data, batches: list[Tensor]) -> float:
    """Trains `model`, and returns its AUC on the held-out ratings."""
    owned = set(sparse.param_groups[0]["params"])
    dense = torch.optim.Adam([p for p in model.parameters() if p not in owned], lr=2e-3)
    for rows in tqdm(batches, desc=name, unit="batch"):
        nn.functional.binary_cross_entropy_with_logits(model(data.features(rows)), data.label[rows]).backward()
        for optimizer in (sparse, dense):
            optimizer.step()
            optimizer.zero_grad()
    return evaluate(model, data)


@torch.no_grad()
def evaluate(model: nn.Module, data: Data) -> float:
    return auc(model(data.features(data.test)), data.label[data.test])


def serve(model: nn.Module, optimizer: torch.optim.Optimizer, data: Data) -> None:
    """Prints the tables' size and the AUC at each precision, whole and without the less trained half of the rows."""
    masks = tbe.serving.keep_masks(model, 0.5, optimizer)
    print(f"{'served as':<9}{'bytes':>12}{'AUC':>8}{'bytes, pruned':>16}{'AUC':>8}")
    for dtype in ("fp32", "fp16", "fp8", "int8", "int4", "int2"):
        line = f"{dtype:<9}"
        for keep, width in ((None, 12), (masks, 16)):
            served = tbe.quantize(model, dtype, keep=keep)
            size = sum(loss.bytes_after for loss in tbe.serving.report(served).values())
            line += f"{size:>{width},}{evaluate(served, data):8.4f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="ratings.csv, with userId, movieId and rating")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    generator = torch.manual_seed(args.seed)
    ratings = read_ratings(args.data)
    if len(ratings) < 20 or len((data := Data(ratings, generator)).label[data.test].unique()) < 2:
        sys.exit(
            f"{args.data} has {len(ratings)} ratings. AUC needs a tenth of them to hold some below 4, and some not."
        )
    print(f"{len(ratings):,} ratings of {data.movies:,} movies by {data.users:,} users; {len(data.test):,} held out")
    epochs = [data.train[torch.randperm(len(data.train), generator=generator)] for _ in range(args.epochs)]
    batches = [rows for epoch in epochs for rows in epoch.split(BATCH_SIZE)]

    fused, head = Fused(data), Head()
    stock = Stock(fused.bags.table_weights())
    stock_optimizer = StockRowwiseAdagrad(stock.parameters(), {"lr": LR})
    stock_auc = fit("stock PyTorch", nn.Sequential(stock, copy.deepcopy(head)), stock_optimizer, data, batches)

    model, optimizer = nn.Sequential(fused, head), tbe.optim.RowwiseAdagrad(fused, lr=LR)
    model.compile(fullgraph=True, dynamic=True)
    tbe_auc = fit("tbe-inductor", model, optimizer, data, batches)
    serve(model, optimizer, data)
    print(f"stock PyTorch AUC {stock_auc:.4f}")
    print(f"test AUC {tbe_auc:.4f}")


if __name__ == "__main__":
    try:
        main()
    except (RatingsError, tbe.Error) as error:
        sys.exit(str(error))
