"""Batching moves lookups past other work. These models would give another result if it moved one too far."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .twins import Rewritten, train_alike


class Three(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = (nn.Embedding(9, 3) for _ in range(3))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def dependent(m, x):
    first = m.a(x[:, 0])
    return first + m.b(first.argmax(1)) + m.c(x[:, 1])


def only_chooses(m, x):
    return m.b(m.a(x[:, 0]).argmax(1)) + m.c(x[:, 1])


def weighted_by_another(m, x):
    return (m.b(x) * m.a(x).sum(2, keepdim=True)).sum(1)


def accumulates(m, x):
    total = m.a(x[:, 0])
    total += m.b(x[:, 1]).relu_()
    total.add_(m.c(x[:, 2]))
    return total


def fills_a_buffer(m, x):
    output = torch.zeros(x.shape[0], 3, 3, device=x.device)
    for column, table in enumerate((m.a, m.b, m.c)):
        output[:, column] = table(x[:, column])
    return output


def rewrites_ids(m, x):
    first = m.a(x[:, 1]).detach()
    x[:, 1] = 2
    return first * m.b(x[:, 1]) * m.c(x[:, 2])


def cleans_its_ids(m, x):
    total = 0
    for column, table in enumerate((m.a, m.b, m.c)):
        ids = x[:, column].clone()
        ids[ids > 5] = 0
        total = total + table(ids)
    return total


def cleans_ids_that_are_read(m, x):
    first, ids = m.a(x[:, 0]), x[:, 1].clone()
    scaled = first * (ids[:, None] + 1)
    ids.clamp_(max=2)
    return scaled * m.b(ids)


def rewrites_ids_before_pooling(m, x):
    with torch.no_grad():
        rows = m.a(x)
        x.zero_()
        total = rows.sum(1)
    return total * m.b(x[:, 0])


def rewrites_a_table(m, x):
    first = m.b(x[:, 0]) * m.a(x[:, 0])
    m.b.weight.detach().mul_(2)
    return first * m.b(x[:, 1])


def renormalises(m, x):
    first = m.b(x[:, 2])
    return first * nn.functional.embedding(x[:, 2], m.b.weight, max_norm=0.1) * m.b(x[:, 2])


def rewrites_a_piece(m, x):
    first, second = m.a(x[:, 0]), m.b(x[:, 1])
    first.mul_(2)
    joined = torch.cat([first, second], 1)
    joined.add_(1)
    return joined.view(-1) + second.view(-1).sum()


def squeezes_in_place(m, x):
    first = m.a(x[:, :1])
    first.squeeze_(1)
    return first * m.b(x[:, 1])


def without_grad(m, x):
    first = m.a(x[:, 0])
    with torch.no_grad():
        second = m.b(x[:, 1])
    return first * second * m.c(x[:, 2])


def under_autocast(m, x):
    first = m.a(x[:, 0])
    with torch.autocast(x.device.type, torch.bfloat16):
        second = m.b((x.float() @ torch.eye(3, device=x.device) * 1.01)[:, 0].long() % 9)
    return first * second


def builds_a_module(m, x):
    return m.a(x[:, 0]) * m.b(nn.Flatten(0)(x[:, 1:2] * torch.LongTensor([1]).to(x.device)))


def detached(m, x):
    return m.a(x[:, 0]) * m.b(x[:, 1]).mul_(2).detach()


def detached_afterwards(m, x):
    hidden = m.a(x[:, 0]) + m.b(x[:, 1])
    output = hidden * 2
    hidden.detach_()
    return output


def unused(m, x):
    m.b(x[:, 1])
    return m.a(x[:, 0])


def checkpointed(m, x):
    return checkpoint(lambda x: m.a(x[:, 0]) * m.b(x[:, 1]), x, use_reentrant=False) * m.c(x[:, 2])


def other_batch_sizes(m, x):
    return m.a(x[:, 0]).sum(0) * m.b(x[1:]).square().sum((0, 1)) * m.c(x[0, 0])


CASES = {
    dependent: ["ac", "b"],
    only_chooses: ["ac", "b"],
    weighted_by_another: ["a", "b"],
    accumulates: ["abc"],
    fills_a_buffer: ["abc"],
    rewrites_ids: ["a", "bc"],
    cleans_its_ids: ["abc"],
    cleans_ids_that_are_read: ["a", "b"],
    rewrites_ids_before_pooling: ["a", "b"],
    rewrites_a_table: ["ba", "b"],
    renormalises: ["b", "b"],
    rewrites_a_piece: ["ab"],
    squeezes_in_place: ["b"],
    without_grad: ["a", "b", "c"],
    under_autocast: ["a", "b"],
    builds_a_module: ["ab"],
    detached: ["ab"],
    detached_afterwards: ["ab"],
    unused: ["a"],
    checkpointed: ["c", "ab"],
    other_batch_sizes: ["abc"],
}


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_a_lookup_joins_a_batch_only_where_that_changes_nothing(triton_device, body):
    model, backend = Three(body).to(triton_device), Rewritten()
    train_alike(model, [torch.randint(9, (4, 3), device=triton_device)], backend, fullgraph=True)
    assert ["".join(tables) for tables in backend.report.fused] == CASES[body]
