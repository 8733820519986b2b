"""Dynamo cuts a graph under DDP at the ends of the reducer's buckets."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import tbe_inductor as tbe
from tbe_inductor import _compat
from tbe_inductor.ops import library
from tbe_inductor.ops.held import is_small

from ..interop.ranks import process_group
from .twins import assert_close


class Model(nn.Module):
    """Each table fills a bucket, and so does each of the two wide layers."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20_000, 16) for _ in range(6))
        self.top = nn.Sequential(nn.Linear(96, 4000), nn.Linear(4000, 96))

    def forward(self, ids):
        rows = [table(ids[:, i]) for i, table in enumerate(self.tables[:5])]
        return self.top(torch.cat([*rows, self.tables[5].weight[ids[:, 5]]], 1)).square().mean()


@pytest.mark.parametrize("line", ["before DDP", "on the model inside"])
def test_held_tables_stay_one_lookup_and_dense_layers_are_still_cut(monkeypatch, tmp_path, line):
    graphs, ids, model = [], torch.randint(20_000, (8, 6)), Model()
    monkeypatch.setattr(_compat.graphs, "inductor", lambda module, *_: graphs.append(module.graph) or module.forward)
    twin = copy.deepcopy(model)
    optimizer, stock = (torch.optim.SGD(own.parameters(), lr=1.0) for own in (model, twin))
    with process_group(tmp_path):
        if line == "before DDP":
            tbe.optimize(model, optimizer)
        wrapped = DDP(model, bucket_cap_mb=1)
        if line != "before DDP":
            tbe.optimize(model, optimizer)
        torch.compile(wrapped, backend="tbe")(ids).backward()
        assert all(is_small(table.weight.grad) for table in model.tables)
        optimizer.step()
    twin(ids).backward()
    stock.step()
    assert_close(model.state_dict(), twin.state_dict())
    tables = [len(node.args[5]) for graph in graphs for node in graph.nodes if node.target is library.lookup]
    assert tables == [6]
    assert len(graphs) == 2
