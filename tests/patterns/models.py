"""Small recommenders in well-known styles, written with stock modules only."""

import torch
from torch import nn

ROWS, DIM = (13, 7, 29), 4


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def tables(dim, **options):
    return nn.ModuleList(nn.Embedding(rows, dim, **options) for rows in ROWS)


def draw(B, device):
    """A float matrix of ids and then dense features, and a history in which 0 pads."""
    columns = [*(torch.randint(rows, (B, 1)).float() for rows in ROWS), torch.randn(B, 2)]
    return torch.cat(columns, 1).to(device), torch.randint(ROWS[0], (B, 5)).to(device)


class DeepFM(nn.Module):
    lookups = 1

    def __init__(self):
        super().__init__()
        self.linear, self.factors, self.deep = tables(1), tables(DIM), mlp(3 * DIM + 2, 1)

    def forward(self, x, history):
        vectors = [table(x[:, i : i + 1].long()) for i, table in enumerate(self.factors)]
        logit = torch.cat([table(x[:, i : i + 1].long()) for i, table in enumerate(self.linear)], dim=-1).sum(-1)
        fields = torch.cat(vectors, dim=1)
        logit += 0.5 * (fields.sum(1).square() - fields.square().sum(1)).sum(1, keepdim=True)
        return logit + self.deep(torch.cat([torch.flatten(torch.cat(vectors, dim=-1), 1), x[:, 3:]], dim=1))


class DCNv2(nn.Module):
    lookups = 1

    def __init__(self):
        super().__init__()
        self.tables, self.head = tables(DIM), mlp(3 * DIM + 2, 1)
        self.crosses = nn.ModuleList(nn.Linear(3 * DIM + 2, 3 * DIM + 2) for _ in range(2))

    def forward(self, x, history):
        ids = x[:, :3].long().unbind(1)
        first = crossed = torch.cat([x[:, 3:], *(table(i) for table, i in zip(self.tables, ids, strict=True))], 1)
        for cross in self.crosses:
            crossed = first * cross(crossed) + crossed
        return self.head(crossed)


class DIN(nn.Module):
    lookups = 2

    def __init__(self):
        super().__init__()
        self.tables, self.attention, self.head = tables(DIM, padding_idx=0), mlp(3 * DIM, 1), mlp(4 * DIM, 1)

    def forward(self, x, history):
        profile = torch.stack([table(x[:, i].long()) for i, table in enumerate(self.tables)], dim=1)
        keys = self.tables[0](history)
        query = profile[:, :1].expand_as(keys)
        scores = self.attention(torch.cat([query, keys, query * keys], -1)).masked_fill(history[..., None] == 0, -1e4)
        return self.head(torch.cat([profile, scores.softmax(1).mT @ keys], 1).flatten(1))


class TwoTower(nn.Module):
    lookups = 1

    def __init__(self):
        super().__init__()
        self.tables, self.user, self.item = tables(DIM), mlp(2 * DIM, 4), mlp(2 * DIM, 4)

    def forward(self, x, history):
        item, shop, user = self.tables
        mask = (history > 0).unsqueeze(-1)
        watched = (item(history) * mask).sum(1) / mask.sum(1).clamp(min=1)
        users = self.user(torch.cat([user(x[:, 2].long()), watched], 1))
        items = self.item(torch.cat([item(x[:, 0].long()), shop(x[:, 1].long())], 1))
        return users @ items.T
