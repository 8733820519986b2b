"""A module with keys, its optimizer and the oracle, driven side by side."""

import io
import random

import torch

import tbe_inductor as tbe

from . import oracle

DIM = 4  # of every table in these tests, so that they share compiled kernels
EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, -(2**32)]


def draw_ids(count, seed=0):
    rng = random.Random(seed)
    return [*EXTREMES, *(rng.getrandbits(64) - 2**63 for _ in range(count))][:count]


def embeddings(rows=32, device="cpu", dtype=torch.float32, **keys):
    return tbe.Embeddings([tbe.Table(rows, DIM, name="user", dtype=dtype, keys=tbe.Keys(**keys))], device=device)


def seed_of(module, name="user"):
    return int(module.state_dict()[f"tables.{name}.counters"][0])


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def read(module, ids):
    """Without admitting any."""
    was_training = module.training
    with torch.no_grad():
        rows = module.eval()(torch.as_tensor(ids, device=module.tables["user"].device))
    module.train(was_training)
    return rows.cpu()


def _line(cls, **options):
    def ours(module):
        return tbe.optimize(module, cls(module.parameters(), **options))

    return ours, lambda weight: cls([weight], **options)


# Each gives our optimizer of a module, and torch's of the oracle's weight.
OPTIMIZERS = {
    "sgd": _line(torch.optim.SGD, lr=0.1),
    "adam": _line(torch.optim.Adam, lr=0.1),
    "adagrad": _line(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.3),
    "adamw": _line(torch.optim.AdamW, lr=0.1, weight_decay=0.1),
    "rmsprop": _line(torch.optim.RMSprop, lr=0.01),
    "ours": (
        lambda module: tbe.optim.Adagrad(module, lr=0.1, eps=1e-8),
        lambda w: torch.optim.Adagrad([w], 0.1, eps=1e-8),
    ),
}


class Rig:
    def __init__(self, device="cpu", optimizer="ours", rows=32, **keys):
        self.device, self.make, self.rows, self.keys = device, OPTIMIZERS[optimizer][0], rows, keys
        self.build()
        self.oracle = oracle.Table(seed_of(self.module), "user", rows, DIM, tbe.Keys(**keys))
        self.stock = OPTIMIZERS[optimizer][1](self.oracle.weight)

    def build(self):
        self.forward = self.module = embeddings(self.rows, self.device, **self.keys)
        self.table, self.optimizer = self.module.tables["user"], self.make(self.module)

    def run(self, ids, grad):
        self.optimizer.zero_grad()
        output = self.forward(ids)
        (output * grad).sum().backward()
        self.optimizer.step()
        return output.detach()

    def step(self, ids):
        grad = torch.randn(len(ids), DIM)
        output = self.run(torch.tensor(ids, dtype=torch.int64, device=self.device), grad.to(self.device))
        self.oracle.see(ids)
        self.stock.zero_grad()
        expected = self.oracle.look_up(ids)
        expected.backward(grad)
        self.stock.step()
        self.oracle.end_step()
        torch.testing.assert_close(output.cpu(), expected.detach(), rtol=1e-4, atol=1e-4)
        assert self.table.ids().tolist() == sorted(self.oracle.row)
        assert self.table.stats() == self.oracle.stats()

    def resume(self, optimizer_first=False):
        saved = through_a_file([self.module.state_dict(), self.optimizer.state_dict()])
        self.build()
        pairs = list(zip([self.module, self.optimizer], saved, strict=True))
        for own, state in reversed(pairs) if optimizer_first else pairs:
            own.load_state_dict(state)

    def check_rows(self):
        ids = list(self.oracle.seen)
        torch.testing.assert_close(read(self.module, ids), self.oracle.look_up(ids).detach(), rtol=1e-4, atol=1e-4)
