"""Times whole eager training programs as people write them, with the line `tbe.optimize(model)` and without."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import tbe_inductor as tbe

from . import measure
from .stock import mlp
from .workloads import STANDARD, Workload

optim = torch.optim
_CRITEO = [min(rows, 500_000) for rows in STANDARD["kaggle"].rows]
_RATE, _PENALTY = 1e-3, 1e-5


def _tables(rows: Sequence[int], dim: int, sparse: bool = False) -> Any:
    return nn.ModuleList(
        nn.Embedding(count, dim, sparse=sparse, _weight=torch.randn(count, dim) / 100) for count in rows
    )


class DeepFM(nn.Module):
    def __init__(self, rows: Sequence[int], penalty: Callable[[Tensor], Any] | None = None) -> None:
        super().__init__()
        self.tables, self.deep, self.penalty = _tables(rows, 16), mlp([16 * len(rows), 256, 128, 1])[:-1], penalty

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.stack([table(own) for table, own in zip(self.tables, ids, strict=True)], 1)
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        loss = functional.binary_cross_entropy_with_logits(pairs + self.deep(vectors.flatten(1))[:, 0], ids[0] % 2.0)
        return loss + sum(self.penalty(table.weight) for table in self.tables) if self.penalty else loss


class Fields(nn.Module):
    def __init__(self, rows: Sequence[int], sparse: bool = False) -> None:
        super().__init__()
        self.tables, self.top = _tables(rows, 16, sparse), mlp([16 * len(rows), 64, 1])[:-1]

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.cat([table(own) for table, own in zip(self.tables, ids, strict=True)], 1)
        return functional.binary_cross_entropy_with_logits(self.top(vectors)[:, 0], ids[0] % 2.0)


class Negatives(nn.Module):
    def __init__(self, rows: Sequence[int]) -> None:
        super().__init__()
        self.items = _tables(rows[:1], 64)[0]

    def forward(self, ids: Tensor) -> Tensor:
        query, liked, others = self.items(ids[0]), self.items(ids[1]), self.items.weight[ids[2:]]
        return functional.softplus((query * (others - liked)).sum(-1)).mean()


class Tied(Negatives):
    def forward(self, ids: Tensor) -> Tensor:
        return functional.cross_entropy(self.items(ids[1:]).mean(0) @ self.items.weight.T, ids[0])


@dataclasses.dataclass(frozen=True)
class Program:
    model: Callable[[Sequence[int]], nn.Module]
    rows: Sequence[int]  # of the table that each column of ids is for
    batch_size: int = 2048
    optimizer: Callable[..., optim.Optimizer] = optim.Adam
    clips: bool = False
    ages: bool = False  # whether the cost of a step with the line depends on the steps before it


def _squares(weight: Tensor) -> Tensor:
    return torch.sum(_PENALTY * torch.square(weight))


def _norm(weight: Tensor) -> Tensor:
    return _PENALTY * torch.norm(weight, 2) ** 2


PROGRAMS = {
    "DeepFM, Adam": Program(DeepFM, _CRITEO, ages=True),
    "The same with `sum(c * square(w))` on each table": Program(functools.partial(DeepFM, penalty=_squares), _CRITEO),
    "With `c * norm(w, 2) ** 2` and clipping": Program(functools.partial(DeepFM, penalty=_norm), _CRITEO, clips=True),
    "With `AdamW(fused=True)`": Program(DeepFM, _CRITEO, 2048, functools.partial(optim.AdamW, fused=True), ages=True),
    "A million rows, Adam, negatives read as `weight[ids]`": Program(Negatives, [1_000_000] * 3, ages=True),
    "A tied output layer of 50,000 rows, Adam": Program(Tied, [50_000] * 11, 256),
    "20 tables of 300 rows, Adam": Program(Fields, [300] * 20, 256),
    "100 tables of 50,000 rows, `sparse=True`, SGD": Program(
        functools.partial(Fields, sparse=True), [50_000] * 100, 256, optim.SGD
    ),
}


class Trainer:
    """All instances of a program start from the same weights, and draw the same batches."""

    def __init__(self, program: Program, has_line: bool, device: torch.device) -> None:
        torch.manual_seed(0)
        self.program, self.device, self.generator = program, device, torch.Generator().manual_seed(0)
        self.model = program.model(program.rows).to(device)
        if has_line:
            tbe.optimize(self.model)
        self.optimizer = program.optimizer(self.model.parameters(), lr=_RATE)

    def work(self) -> Callable[[], Tensor]:
        """A step on a fresh batch."""
        rows, ones = list(self.program.rows), [1] * len(self.program.rows)
        ids, _ = Workload(rows, ones, ones, self.program.batch_size, zipf=1.05).draw(self.generator)
        return functools.partial(self._step, ids.view(len(rows), -1).to(self.device))

    def _step(self, ids: Tensor) -> Tensor:
        loss = self.model(ids)
        self.optimizer.zero_grad()
        loss.backward()
        if self.program.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss.detach()


def verify(ours: Trainer, stock: Trainer) -> None:
    """Takes three steps, and compares how each Parameter has moved."""
    before = [own.detach().clone() for own in stock.model.parameters()]
    for _, trainer in itertools.product(range(3), (ours, stock)):
        trainer.work()()
    for start, actual, expected in zip(before, ours.model.parameters(), stock.model.parameters(), strict=True):
        if not (actual.detach() - expected.detach()).norm() <= 2e-2 * (expected.detach() - start).norm():
            raise SystemExit("The program with tbe.optimize() gives other numbers than the program without.")


def compare(name: str, device: torch.device, steps: int, seconds: float) -> dict[str, Any]:
    program = PROGRAMS[name]
    ours, stock = Trainer(program, True, device), Trainer(program, False, device)
    verify(ours, stock)
    for _ in range(steps * program.ages):
        ours.work()()
    rounds = min(max(7, int(seconds / measure.seconds(stock.work(), device))), 301)
    with_line, without = map(measure.milliseconds, measure.race([ours.work, stock.work], rounds, device))
    return {"speedup": without / with_line, "milliseconds": {"with the line": with_line, "stock": without}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("--only", default="", help="text that a program's name has to contain")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300, help="before timing, where rows fall asleep")
    parser.add_argument("--seconds", type=float, default=3, help="to time each stock program for, in 7 steps or more")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    print(f"{measure.hardware(args.device)}; torch {torch.__version__}")
    results = {}
    for name in (name for name in PROGRAMS if args.only in name):
        own = results[name] = measure.in_new_process(compare, name, args.device, args.steps, args.seconds)
        details = ", ".join(f"{key} {time:.2f} ms" for key, time in own["milliseconds"].items())
        print(f"{name}: {own['speedup']:.2f}x  ({details})", flush=True)
    measure.save(args.json, args.device, {"programs": results})


if __name__ == "__main__":
    main()
