"""Predicts whether a user rates a movie 4 or more, from the user, the movie, and the user's history.

The data is MovieLens, by GroupLens Research: https://grouplens.org/datasets/movielens/. The model is trained twice
from the same start: on stock PyTorch, and on tbe-inductor with the whole step as one graph. The second is then
quantised and pruned for serving.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from ratings_file import RatingsError, read_ratings
from torch import Tensor, nn
from tqdm import tqdm

import tbe_inductor as tbe
from tbe_inductor.demo import auc

DIM, HISTORY, BATCH_SIZE, LR, DENSE_LR = 32, 50, 512, 0.02, 2e-3
Features = dict[str, tuple[Tensor, Tensor]]
Step = Callable[[Features, Tensor], None]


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


def training_step(model: nn.Module, *optimizers: torch.optim.Optimizer) -> Step:
    def step(features: Features, labels: Tensor) -> None:
        nn.functional.binary_cross_entropy_with_logits(model(features), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def fit(name: str, step: Step, data: Data, batches: list[Tensor]) -> None:
    for rows in tqdm(batches, desc=name, unit="batch"):
        step(data.features(rows), data.label[rows])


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

    model = nn.Sequential(fused := Fused(data), Head())
    stock = nn.Sequential(Stock(fused.bags.table_weights()), copy.deepcopy(model[1]))
    pair = StockRowwiseAdagrad(stock[0].parameters(), {"lr": LR}), torch.optim.Adam(stock[1].parameters(), DENSE_LR)
    fit("stock PyTorch", training_step(stock, *pair), data, batches)

    rowwise = tbe.optim.RowwiseAdagrad(model, lr=LR)
    optimizer = torch.optim.Adam(tbe.dense_parameters(model), DENSE_LR)
    tbe.optimize(model, optimizer)  # it now steps `rowwise` too
    torch._dynamo.config.trace_autograd_ops = True
    fit("tbe-inductor", torch.compile(training_step(model, optimizer), fullgraph=True, dynamic=True), data, batches)
    serve(model, rowwise, data)
    print(f"stock PyTorch AUC {evaluate(stock, data):.4f}")
    print(f"test AUC {evaluate(model, data):.4f}")


if __name__ == "__main__":
    try:
        main()
    except (RatingsError, tbe.Error) as error:
        sys.exit(str(error))
