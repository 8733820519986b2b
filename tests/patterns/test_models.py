"""Whole models through Inductor."""

import copy

import pytest
import torch
from torch import nn

import tbe_inductor as tbe

from ..rig import slow
from . import models
from .twins import train_alike


@pytest.mark.parametrize("cls", [models.DeepFM, slow(models.DCNv2), slow(models.DIN), slow(models.TwoTower)])
def test_a_recommender_trains_as_in_eager_pytorch(fast_device, cls):
    model, batches = cls().to(fast_device), [models.draw(B, fast_device) for B in (6, 9, 17)]
    report = tbe.explain(model, *batches[0])
    assert (len(report.fused), report.skipped) == (cls.lookups, {})
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    train_alike(model, batches, "tbe", fused=True, fullgraph=True, dynamic=True)
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.slow
def test_torchrecs_dlrm_trains_as_in_eager_pytorch():
    torchrec = pytest.importorskip("torchrec")
    from torchrec.models.dlrm import DLRM

    configs = [torchrec.EmbeddingBagConfig(9, 4, name=name, feature_names=[name]) for name in "abc"]
    model = DLRM(torchrec.EmbeddingBagCollection(configs), 2, [4], [4, 1])

    def draw():
        lengths = torch.randint(2, 4, (3 * 5,))
        features = torchrec.KeyedJaggedTensor(list("abc"), torch.randint(9, (int(lengths.sum()),)), lengths=lengths)
        return torch.randn(5, 2), features

    assert tbe.explain(model, *draw()).fused == [
        [f"sparse_arch.embedding_bag_collection.embedding_bags.{n}" for n in "abc"]
    ]
    train_alike(model, [draw(), draw()], "tbe", fused=True)


class Sparse(nn.Module):
    """Stock Inductor gives wrong gradients for equal tables between matmuls, and fails on one looked up twice."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(9, 4, sparse=True) for _ in range(4))
        self.bag = nn.EmbeddingBag(9, 4, sparse=True)
        self.register_buffer("mix", torch.randn(4, 4) / 2)

    def forward(self, x):
        hidden = self.bag(x) + self.tables[0](x).sum(1)
        for column, table in enumerate(self.tables):
            hidden = (hidden + table(x[:, column])).tanh() @ self.mix
        return hidden + self.tables[1](hidden.argmax(1))


@pytest.mark.slow
def test_sparse_tables_train_with_torchs_optimizers(fast_device):
    batches = [torch.randint(9, (B, 4), device=fast_device) for B in (5, 7, 8)]
    for cls in (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam):  # which share one compiled graph

        def optimizers(model, cls=cls):
            return [cls(model.parameters(), lr=0.01)]

        train_alike(Sparse().to(fast_device), batches, "tbe", optimizers, fullgraph=True, dynamic=True)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.other = nn.Embedding(9, 4, sparse=True), nn.Embedding(9, 4, sparse=True)

    def forward(self, x):
        return (self.table(x).sum(1) * self.other(x[:, 0])) @ self.table.weight.T


def test_a_table_that_is_also_used_densely_gets_both_gradients(fast_device):
    train_alike(Tied().to(fast_device), [torch.randint(9, (5, 4), device=fast_device)] * 2, "tbe", fullgraph=True)


@pytest.mark.parametrize("backend", [None, "tbe"])
def test_a_fused_table_that_is_also_used_densely_trains_and_warns(fast_device, backend):
    model = Tied().to(fast_device)
    twin, ids = copy.deepcopy(model), torch.randint(9, (5, 4), device=fast_device)
    optimizers = tbe.optim.SGD(model, lr=0.1), torch.optim.SGD(twin.parameters(), lr=0.1)
    (torch.compile(model, backend=backend) if backend else model)(ids).sum().backward()
    with pytest.warns(tbe.SlowPathWarning, match="'table'"):
        optimizers[0].step()
    twin(ids).sum().backward()
    optimizers[1].step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
