"""Ways in which models look rows up. Each is a module over `Inputs`, and knows what the patterns should make of it."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

ROWS = 11


def draw(B, L=4, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, L + 1, (B,), generator=generator)
    lengths[:2] = torch.tensor([L, 0])[:B]
    N = int(lengths.sum())
    inputs = {
        "flat": torch.randint(ROWS, (N,), generator=generator),
        "offsets": F.pad(lengths.cumsum(0), (1, 0)),
        "flat_weights": torch.randn(N, generator=generator),
        "ids": torch.randint(ROWS, (B, L), generator=generator),
        "floats": torch.randint(ROWS, (B, 3), generator=generator).float(),
        "weights": torch.randn(B, L, generator=generator),
        "lengths": lengths,
        "mask": torch.arange(L) < lengths[:, None],
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@dataclasses.dataclass
class Idiom:
    call: Callable  # (table, inputs, gate) -> [B, anything]; the gate is a trained scalar
    bag: dict | None = None  # the options of an nn.EmbeddingBag; None for an nn.Embedding
    options: dict = dataclasses.field(default_factory=dict)
    fuses: bool = True
    per_id: bool = False  # the [B, L, D] tensor has to be made
    functional: bool = False

    def table(self, dim, **options):
        cls = nn.Embedding if self.bag is None else nn.EmbeddingBag
        table = cls(ROWS, dim, **(self.bag or {}), **self.options, **options)
        nn.init.normal_(table.weight)  # the padding row too, as many libraries do
        return table


def _expanded(table, x, gate):
    rows = table(x["ids"])
    return (rows * x["mask"].unsqueeze(2).expand_as(rows).float()).sum(dim=1)


def _repeated(table, x, gate):
    rows = table(x["ids"])
    mask = torch.repeat_interleave(x["mask"].unsqueeze(2), rows.shape[-1], dim=2)
    return torch.div(torch.sum(rows * mask.float(), dim=1), x["lengths"][:, None] + 1e-8)


def _in_place(table, x, gate):
    rows = table(x["ids"])
    rows *= x["mask"][..., None]
    return rows.sum(1)


def _mask_used_twice(table, x, gate):
    rows = table(x["ids"])
    mask = x["mask"].unsqueeze(-1).expand(rows.size()).to(rows)
    return (rows * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def _filled_in_place(table, x, gate):
    rows = table(x["ids"])
    rows.masked_fill_(x["mask"][..., None], 0)
    return rows.sum(1)


def _used_twice(table, x, gate):
    rows = table(x["ids"])
    return rows.sum(1) - rows.square().sum(1)


def _written_to(table, x, gate):
    rows = table(x["ids"])
    rows[:, 0] = 1
    return rows.sum(1)


def _filled_from_a_buffer(table, x, gate):
    rows = table(x["ids"])
    filling = torch.zeros_like(x["weights"][..., None])
    filling[:, 0] = 1
    return torch.where(x["mask"][..., None].logical_not(), rows, filling).sum(1)


def _masked_mean(table, x, gate):
    """An empty bag divides by zero, and only the mask keeps the gradient's NaN from the table."""
    total = table(x["ids"]).masked_fill(~x["mask"][..., None], 0).sum(1)
    return (total / x["lengths"][:, None]).nan_to_num()


SUM, MEAN, PADDED = {"mode": "sum"}, {"mode": "mean"}, {"padding_idx": 1}
IDIOMS = {
    "bag": Idiom(lambda t, x, g: t(x["flat"], x["offsets"][:-1]), SUM),
    "bag with last offset": Idiom(lambda t, x, g: t(x["flat"], x["offsets"]), {**MEAN, "include_last_offset": True}),
    "bag of int32": Idiom(lambda t, x, g: t(x["flat"].int(), x["offsets"][:-1].int()), MEAN, PADDED),
    "weighted bag": Idiom(lambda t, x, g: t(x["flat"], x["offsets"][:-1], x["flat_weights"] * g), SUM, PADDED),
    "2-D bag": Idiom(lambda t, x, g: t(x["ids"]), MEAN, PADDED),
    "weighted 2-D bag": Idiom(lambda t, x, g: t(x["ids"], per_sample_weights=x["weights"]), SUM),
    "functional bag": Idiom(lambda t, x, g: F.embedding_bag(x["ids"], t.weight, padding_idx=-2), MEAN, functional=True),
    "functional": Idiom(lambda t, x, g: F.embedding(x["ids"][:, 1], t.weight), functional=True),
    "column": Idiom(lambda t, x, g: t(x["ids"][:, 2]), options=PADDED),
    "float column": Idiom(lambda t, x, g: t(x["floats"][:, 1:2].long()).squeeze(1)),
    "sum": Idiom(lambda t, x, g: t(x["ids"]).sum(1), options=PADDED),
    "mean": Idiom(lambda t, x, g: torch.mean(t(x["ids"]), dim=-2, keepdim=True)[:, 0], options=PADDED),
    "sequence first": Idiom(lambda t, x, g: (t(x["ids"].t()) * x["weights"].t()[..., None]).mean(0)),
    "flattened first": Idiom(lambda t, x, g: t(x["ids"].view(-1)).view(*x["ids"].shape, -1).sum(1)),
    "3-D": Idiom(lambda t, x, g: t(x["ids"].unsqueeze(1)).sum((1, 2))),
    "weights": Idiom(lambda t, x, g: ((x["weights"] * g).unsqueeze(-1) * t(x["ids"]) * 2).sum(1), options=PADDED),
    "over the length": Idiom(lambda t, x, g: (t(x["ids"]) / x["ids"].shape[1]).sum(1)),
    "expanded mask": Idiom(_expanded),
    "repeated mask": Idiom(_repeated),
    "mask in place": Idiom(_in_place),
    "mask used twice": Idiom(_mask_used_twice),
    "filled in place": Idiom(_filled_in_place),
    "idle dropout": Idiom(lambda t, x, g: F.dropout(t(x["ids"]), 0.5, False).sum(1)),
    "permuted": Idiom(lambda t, x, g: t(x["ids"].t()).permute(1, 2, 0).mean(2)),
    "ellipsis": Idiom(lambda t, x, g: torch.einsum("...ld,...l->...d", t(x["ids"]), x["weights"])),
    "viewed after": Idiom(lambda t, x, g: (t(x["ids"]) * x["weights"][..., None])[:, None].sum((1, 2))),
    "where as a method": Idiom(lambda t, x, g: t(x["ids"]).where(x["mask"][..., None], 0.0).sum(1)),
    "masked_fill": Idiom(_masked_mean),
    "where": Idiom(lambda t, x, g: torch.where(x["mask"][:, :, None], t(x["ids"]), 0.0).mean(1)),
    "bmm": Idiom(lambda t, x, g: torch.bmm((x["weights"] * g).unsqueeze(1), t(x["ids"])).squeeze(1)),
    "transposed": Idiom(lambda t, x, g: (t(x["ids"]).transpose(1, 2) @ x["weights"][..., None]).squeeze(2)),
    "einsum": Idiom(lambda t, x, g: torch.einsum("bl,bld->bd", x["weights"], t(x["ids"]))),
    # Near misses.
    "sequence": Idiom(lambda t, x, g: t(x["ids"]).flatten(1), options=PADDED, per_id=True),
    "across the batch": Idiom(
        lambda t, x, g: (x["weights"].T[:1] @ t(x["ids"]).flatten(1)) * x["weights"][:, :1], per_id=True
    ),
    "turned over": Idiom(lambda t, x, g: t(x["ids"]).permute(2, 0, 1).sum(2).T, per_id=True),
    "amax": Idiom(lambda t, x, g: t(x["ids"]).amax(1), per_id=True),
    "sum of each row": Idiom(lambda t, x, g: t(x["ids"]).tanh().sum(2), per_id=True),
    "filled with one": Idiom(lambda t, x, g: t(x["ids"]).masked_fill(x["mask"][..., None], 1).sum(1), per_id=True),
    "filled from a buffer": Idiom(_filled_from_a_buffer, per_id=True),
    "used twice": Idiom(_used_twice, per_id=True),
    "written to": Idiom(_written_to, per_id=True),
    "max mode": Idiom(lambda t, x, g: t(x["ids"]), {"mode": "max"}, fuses=False),
    "max_norm": Idiom(lambda t, x, g: t(x["ids"]).sum(1), options={"max_norm": 0.5}, fuses=False),
    "by frequency": Idiom(lambda t, x, g: t(x["ids"]).sum(1), options={"scale_grad_by_freq": True}, fuses=False),
}

JOINS = {
    "cat": lambda parts: torch.cat(parts, 1),
    "cat of views": lambda parts: torch.cat([part.unsqueeze(1) for part in parts], dim=-1).flatten(1),
    "cat, reversed": lambda parts: torch.cat([parts[0].sin(), *parts[::-1]], 1),
    "hstack": torch.hstack,
    "two cats": lambda parts: torch.cat(parts, 1) * torch.cat(parts, -1).cos(),
    "none": lambda parts: sum(part.sin().sum(1, keepdim=True) for part in parts),
}


class Model(nn.Module):
    """`features` are (idiom, width). Features that are equal share a table."""

    def __init__(self, features, join="cat", **options):
        super().__init__()
        self.features, self.join = [(IDIOMS[name].call, f"{name} {dim}") for name, dim in features], JOINS[join]
        self.tables = nn.ModuleDict({f"{name} {dim}": IDIOMS[name].table(dim, **options) for name, dim in features})
        self.gate = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.join([call(self.tables[table], x, self.gate) for call, table in self.features])
