"""Two ranks hold the same ids and rows, which are those of one process that saw both batches."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tbe_inductor as tbe

from ..keyed import oracle
from ..keyed.rig import DIM, draw_ids, embeddings, read, seed_of
from ..rig import assert_same_bits, slow

KEYS = {"admit": 2, "evict": "lfu", "ttl": 6}


def train(compiled, broadcast_buffers):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = nn.Sequential(embeddings(24, **KEYS), nn.PReLU(init=1.0))
    ddp = DistributedDataParallel(model, broadcast_buffers=broadcast_buffers)
    optimizer = tbe.optimize(ddp, torch.optim.Adagrad([{"params": model[0].parameters()}], 0.1))
    torch.manual_seed(0)
    expected = oracle.Table(seed_of(embeddings()), "user", 24, DIM, tbe.Keys(**KEYS))
    stock, ids = torch.optim.Adagrad([expected.weight], 0.1), draw_ids(100)
    if compiled:
        model.compile(fullgraph=True, dynamic=True)
    for step in range(12):
        batches = [random.Random(2 * step + own).choices(ids[4 * step : 4 * step + 16], k=8 + own) for own in (0, 1)]
        optimizer.zero_grad()
        ddp(torch.tensor(batches[rank])).sin().sum().backward()
        optimizer.step()
        for batch in batches:
            expected.see(batch)
        stock.zero_grad()
        (expected.look_up(batches[0] + batches[1]).sin().sum() / 2).backward()
        stock.step()
        expected.end_step()
        assert model[0].tables["user"].stats() == expected.stats()
        torch.testing.assert_close(read(model[0], ids), expected.look_up(ids).detach())
        dist.all_gather_object(states := [None, None], model[0].state_dict())
        assert_same_bits(*states)
    assert expected.evicted
    assert not ddp.modules_buffers

    model[0].tables["user"].remove(model[0].tables["user"].ids()[:rank])
    with pytest.raises(tbe.errors.UsageError, match="The ranks hold different ids"):
        ddp(torch.tensor([1, 2]))


@pytest.mark.parametrize(("compiled", "broadcast_buffers"), [(False, True), (False, False), slow(True, True)])
def test_all_ranks_hold_the_same_ids_and_rows(pair, compiled, broadcast_buffers):
    pair.run(train, compiled, broadcast_buffers)
