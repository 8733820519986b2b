"""Replays MovieLens in time order, with hashed ids, in tables too small to hold them all, and keeps a server fresh.

Each batch is first scored by the int8 copies that a server would hold, and only then trained on. The data is
MovieLens, by GroupLens Research: https://grouplens.org/datasets/movielens/.
"""

import argparse
import hashlib
import sys
from pathlib import Path
from typing import Any

import torch
from ratings_file import RatingsError, read_in_time_order
from torch import Tensor, nn
from tqdm import tqdm

import tbe_inductor as tbe
from tbe_inductor.demo import auc

DIM, BATCH_SIZE, LR = 16, 50, 0.1


def id_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


class Model(nn.Module):
    """A factorisation with biases. Without keys, an id has the row `id % rows`, which it shares with others."""

    def __init__(self, users: int, movies: int, has_keys: bool) -> None:
        super().__init__()
        self.rows = None if has_keys else (users, movies)
        self.user = tbe.Embeddings([tbe.Table(users, DIM, name="user", keys=tbe.Keys() if has_keys else None)])
        self.movie = tbe.Embeddings([tbe.Table(movies, DIM, name="movie", keys=tbe.Keys() if has_keys else None)])
        self.bias = nn.Parameter(torch.zeros(()))
        for weight in () if has_keys else (*self.user.parameters(), *self.movie.parameters()):
            nn.init.uniform_(weight, -tbe.Keys().init, tbe.Keys().init)

    def forward(self, users: Tensor, movies: Tensor) -> Tensor:
        if self.rows:
            users, movies = users % self.rows[0], movies % self.rows[1]
        user, movie = self.user(users), self.movie(movies)
        return self.bias + 3 * (user[:, 0] + movie[:, 0]) + (user[:, 1:] * movie[:, 1:]).sum(1)


class Service:
    """A trainer, and the copy that it sends its deltas to."""

    def __init__(self, model: Model) -> None:
        self.model, self.optimizer = model, torch.optim.Adagrad(model.parameters(), LR, initial_accumulator_value=1)
        tbe.optimize(model, self.optimizer)
        self.stream, self.served, self.bytes_sent = tbe.DeltaStream(model), tbe.quantize(model, "int8"), 0

    def learn(self, users: Tensor, movies: Tensor, labels: Tensor) -> None:
        self.optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(self.model(users, movies), labels, reduction="sum").backward()
        self.optimizer.step()
        delta = self.stream.next()
        self.bytes_sent += sum(tensor.nbytes for tensor in delta.values())
        tbe.apply_delta(self.served, delta, grace=0)  # no other thread is looking ids up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="ratings.csv: userId, movieId, rating and timestamp")
    parser.add_argument("--share", type=float, default=0.25, help="of the users and movies that the tables can hold")
    args = parser.parse_args()

    torch.manual_seed(0)
    ratings = read_in_time_order(args.data)
    users = torch.tensor([id_of(f"user {user}") for user, _, _ in ratings])
    movies = torch.tensor([id_of(f"movie {movie}") for _, movie, _ in ratings])
    labels = torch.tensor([float(rating >= 4) for _, _, rating in ratings])
    batches = list(zip(users.split(BATCH_SIZE), movies.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))
    first = len(batches) // 10  # the copy that is never refreshed is made after these
    if not first or len((scored := labels[first * BATCH_SIZE :]).unique()) < 2 or not 0 < args.share <= 10:
        sys.exit(f"This needs {10 * BATCH_SIZE} ratings, some below 4 and some not, and a --share from 0 to 10.")
    counts = [len(ids.unique()) for ids in (users, movies)]
    user_rows, movie_rows = (max(int(count * args.share), 1) for count in counts)
    print(
        f"{len(ratings):,} ratings; {user_rows:,} rows for {counts[0]:,} users, {movie_rows:,} for {counts[1]:,} movies"
    )

    keyed, modulo = (Service(Model(user_rows, movie_rows, has_keys)) for has_keys in (True, False))
    copies: dict[str, tuple[nn.Module, list[Tensor]]] = {}
    for number, batch in enumerate(tqdm(batches, leave=False, disable=None)):
        if number == first:
            copies["keys, with deltas"] = keyed.served, []
            copies["keys, never refreshed"] = tbe.quantize(keyed.model, "int8"), []
            copies["id % rows, with deltas"] = modulo.served, []
        with torch.no_grad():
            for served, scores in copies.values():
                scores.append(served(*batch[:2]))
        keyed.learn(*batch)
        modulo.learn(*batch)

    tables: dict[str, Any] = {**keyed.model.user.tables, **keyed.model.movie.tables}
    for name, table in tables.items():
        print(f"{name}: {table.stats()}")
    print(f"{len(batches):,} deltas of {keyed.bytes_sent // len(batches):,} bytes on average")
    for name, (_, scores) in copies.items():
        print(f"{name:<24}AUC {auc(torch.cat(scores), scored):.4f}")


if __name__ == "__main__":
    try:
        main()
    except (RatingsError, tbe.Error) as error:
        sys.exit(str(error))
