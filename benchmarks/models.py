"""Times DeepFM, BPR and DIN, as people write them, under `backend="tbe"` against eager PyTorch and stock Inductor."""

import argparse
import copy
import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tbe_inductor as tbe

from . import measure
from .contenders import LR
from .stock import mlp
from .workloads import STANDARD, Workload


class Model(nn.Module):
    """Gives a score for each sample."""

    def draw(self, batch_size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        raise NotImplementedError


def _ids(rows: list[int], count: int, generator: torch.Generator) -> Tensor:
    """`[tables, count]`, Zipf-distributed."""
    ones = [1] * len(rows)
    return Workload(rows, ones, ones, count, zipf=1.05).draw(generator)[0].view(len(rows), count)


class DeepFM(Model):
    """`kaggle`'s 26 fields, as the columns of one matrix of ids."""

    def __init__(self, sparse: bool) -> None:
        super().__init__()
        self.rows = [min(rows, 200_000) for rows in STANDARD["kaggle"].rows]
        self.factors = nn.ModuleList(nn.Embedding(rows, 16, sparse=sparse) for rows in self.rows)
        self.linear = nn.ModuleList(nn.Embedding(rows, 1, sparse=sparse) for rows in self.rows)
        self.deep = mlp([16 * len(self.rows), 64, 32, 1])[:-1]

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.stack([table(ids[:, i]) for i, table in enumerate(self.factors)], 1)
        first = torch.cat([table(ids[:, i]) for i, table in enumerate(self.linear)], 1).sum(1)
        second = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        return first + second + self.deep(vectors.flatten(1)).squeeze(1)

    def draw(self, batch_size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        return (_ids(self.rows, batch_size, generator).T.contiguous(),)


class FlatDeepFM(DeepFM):
    """Takes one float matrix, as CTR libraries do: a column of ids for each field, and then 13 dense features."""

    def __init__(self, sparse: bool) -> None:
        super().__init__(sparse)
        self.dense, self.deep = nn.Linear(13, 1), mlp([16 * len(self.rows) + 13, 256, 128, 1])[:-1]

    def forward(self, matrix: Tensor) -> Tensor:
        def rows(tables: nn.ModuleList) -> list[Tensor]:
            return [table(matrix[:, i : i + 1].long()) for i, table in enumerate(tables)]

        factors, dense = rows(self.factors), matrix[:, len(self.rows) :]
        vectors = torch.cat(factors, 1)
        first = torch.cat(rows(self.linear), 2).sum(2) + self.dense(dense)
        second = 0.5 * (vectors.sum(1, keepdim=True).square() - vectors.square().sum(1, keepdim=True)).sum(2)
        return (first + second + self.deep(torch.cat([torch.cat(factors, 2).flatten(1), dense], 1))).squeeze(1)

    def draw(self, batch_size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        (ids,) = super().draw(batch_size, generator)
        return (torch.cat([ids.float(), torch.rand(batch_size, 13, generator=generator)], 1),)


class BPR(Model):
    def __init__(self, sparse: bool) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(200_000, 64, sparse=sparse), nn.Embedding(100_000, 64, sparse=sparse)

    def forward(self, user: Tensor, liked: Tensor, other: Tensor) -> Tensor:
        taste = self.users(user)
        return (taste * self.items(liked)).sum(1) - (taste * self.items(other)).sum(1)

    def draw(self, batch_size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        return tuple(ids.clone() for ids in _ids([200_000, 100_000, 100_000], batch_size, generator))


class DIN(Model):
    """Attends over a history of 20 items, of which id 0 is padding."""

    def __init__(self, sparse: bool) -> None:
        super().__init__()
        self.users = nn.Embedding(200_000, 32, sparse=sparse)
        self.items = nn.Embedding(100_000, 32, padding_idx=0, sparse=sparse)
        self.attention, self.top = mlp([128, 32, 1])[:-1], mlp([96, 64, 1])[:-1]

    def forward(self, user: Tensor, item: Tensor, history: Tensor) -> Tensor:
        target, past = self.items(item), self.items(history)
        query = target[:, None].expand_as(past)
        scores = self.attention(torch.cat([query, past, query - past, query * past], 2))
        interest = (scores.masked_fill((history == 0)[..., None], 0) * past).sum(1)
        return self.top(torch.cat([self.users(user), target, interest], 1)).squeeze(1)

    def draw(self, batch_size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        user, item = (ids.clone() for ids in _ids([200_000, 100_000], batch_size, generator))
        return user, item, _ids([100_000], 20 * batch_size, generator).view(batch_size, 20).clone()


MODELS: dict[str, Callable[[bool], Model]] = {"DeepFM": DeepFM, "FlatDeepFM": FlatDeepFM, "BPR": BPR, "DIN": DIN}
TASKS = ("inference", "dense SGD", "sparse SGD")
OURS = ("tbe", "tbe.optimize")


class Form:
    """A copy of a model under one back end. All draw the same batches."""

    def __init__(self, model: Model, name: str, task: str, args: argparse.Namespace) -> None:
        self.model, self.task, self.args = copy.deepcopy(model).to(args.device), task, args
        self.optimizer, self.generator = torch.optim.SGD(self.model.parameters(), LR), torch.Generator().manual_seed(0)
        if name == "tbe.optimize":
            tbe.optimize(self.model, self.optimizer)
        backend = name.partition(".")[0]
        self.forward = self.model if name == "eager" else torch.compile(self.model, backend=backend, fullgraph=True)

    def work(self) -> Callable[[], Tensor]:
        batch = [ids.to(self.args.device) for ids in self.model.draw(self.args.batch_size, self.generator)]
        return functools.partial(self._infer if self.task == "inference" else self._step, *batch)

    def _infer(self, *batch: Tensor) -> Tensor:
        with torch.no_grad():
            return self.forward(*batch)

    def _step(self, *batch: Tensor) -> Tensor:
        scores = self.forward(*batch)
        nn.functional.softplus(-scores).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return scores


def make_model(name: str, sparse: bool = False) -> Model:
    torch.manual_seed(0)
    model = MODELS[name](sparse)
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            table.weight.detach().mul_(0.1)
    return model


def compare(name: str, task: str, args: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    model = make_model(name, task == "sparse SGD")
    names = ("eager", "inductor", *OURS[: 1 if task == "inference" else 2])
    forms, scores, failed = {own: Form(model, own, task, args) for own in names}, {}, []
    for own, form in list(forms.items()):
        try:
            scores[own] = [form.work()() for _ in range(3)][-1]  # after two updates, if it trains
        except Exception:
            if own != "inductor":  # which cannot compile two sparse gradients of one table
                raise
            failed.append(own)
            del forms[own]
            continue
        if not torch.allclose(scores[own], scores["eager"], rtol=1e-3, atol=1e-4):
            raise SystemExit(f"{name} gives other scores under {own} than eagerly.")
    samples = measure.race([form.work for form in forms.values()], args.rounds, args.device)
    times = dict(zip(forms, map(measure.milliseconds, samples), strict=True))
    peer = min(time for own, time in times.items() if own not in OURS)
    speedups = {own: peer / time for own, time in times.items() if own in OURS}
    return {"model": name, "task": task, "speedups": speedups, "milliseconds": times, "failed": failed}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=41, help="timed calls of each contender")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    print(f"{measure.hardware(args.device)}; torch {torch.__version__}")
    rows = []
    for name in args.models:
        for task in args.tasks:
            rows.append(row := compare(name, task, args))
            ratios = ", ".join(f"{own} {ratio:.2f}x" for own, ratio in row["speedups"].items())
            times = [f"{own} {time:.2f} ms" for own, time in row["milliseconds"].items()]
            print(f"{name}, {task}: {ratios}  ({', '.join(times + [f'{own} fails' for own in row['failed']])})")
            gc.collect()
    measure.save(args.json, args.device, {"batch_size": args.batch_size, "results": rows})


if __name__ == "__main__":
    main()
