"""`tbe.optimize` under DDP, against stock DDP."""

import contextlib
import copy
import io
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import tbe_inductor as tbe
from tbe_inductor.ops.held import is_small

from ..optim.test_optimize import OPTIMIZERS, Model, draw
from ..rig import assert_same_bits
from .test_replicas import WRAPPERS


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.tags = nn.Embedding(30, 4), nn.Embedding(20, 4)

    def forward(self, ids):
        return (self.item(ids[:, 0]) * self.tags(ids[:, 1])).sum(1).square().mean()


class Uneven(Model):
    """Only one rank looks the tags up."""

    def forward(self, ids):
        return super().forward(ids) if dist.get_rank() else self.head(self.item(ids[:, :2]).flatten(1)).mean()


class Penalised(Model):
    def forward(self, ids):
        return super().forward(ids) + 0.1 * (1 + dist.get_rank()) * self.item.weight.square().sum()


class TablesOnly(Model):
    """One rank uses no Parameter of the reducer's, and the other no table."""

    def forward(self, ids):
        return self.item(ids).square().mean() if dist.get_rank() else self.head(ids[:, :1].expand(-1, 8) / 9).mean()


MODELS = {
    "penalised": Penalised,
    "apart": TablesOnly,
    "": Model,
    "tied": lambda: Model("tied"),
    "sparse": lambda: Model(sparse=True),
    "tables": Tables,
}


def train(model, line, name, backend, **options):
    """Returns the weights, and whether the item table's gradient was small."""
    optimizer, small = OPTIMIZERS[name](model.parameters()), []
    if line == "before":
        tbe.optimize(model, optimizer)
    wrapped = DDP(model, **options)
    if line == "after":
        tbe.optimize(wrapped, optimizer)
    if line == "inside":
        tbe.optimize(model)
    forward = torch.compile(wrapped, backend=backend) if line and backend else wrapped
    for step in range(5):
        with wrapped.no_sync() if step == 2 else contextlib.nullcontext():
            forward(draw(2 * step + dist.get_rank())).backward()
        if step != 2:
            if not model.item.sparse:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            small.append(is_small(model.item.weight.grad))
            optimizer.step()
            optimizer.zero_grad()
    return [parameter.detach() for parameter in model.parameters()], all(small[1:])


def equals_stock_ddp(line="before", use="", name="Adam", backend=None, **options):
    torch.manual_seed(dist.get_rank())  # DDP has to make the ranks equal
    model = MODELS.get(use, Uneven)()
    expected, _ = train(copy.deepcopy(model), None, name, None, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual, small = train(model, line, name, backend, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert small == (use != "tied")
    warned = [str(warning.message) for warning in caught if warning.category is tbe.SlowPathWarning]
    assert small != bool(warned), warned
    both = [None, None]
    dist.all_gather_object(both, actual)
    assert_same_bits(*both)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "tbe"},
        {"static_graph": True, "name": "momentum"},
        {"use": "tied", "gradient_as_bucket_view": True},
        {"use": "tables"},
        {"use": "sparse", "name": "SGD"},
        {"use": "uneven", "find_unused_parameters": True},
        {"use": "apart", "find_unused_parameters": True},
        {"use": "penalised"},
        {"line": "inside"},
        {"line": "after"},
        {"line": "after", "gradient_as_bucket_view": True, "find_unused_parameters": True},
        {"line": "after", "use": "sparse", "name": "SGD"},
    ],
    ids=str,
)
def test_it_equals_stock_ddp_and_ranks_keep_the_same_bits(pair, options):
    pair.run(equals_stock_ddp, **options)


def stays_in_step(way):
    model = Model()
    optimizer = tbe.optimize(model, torch.optim.Adam(model.parameters()))
    wrapped = DDP(model)
    if way == "copy":
        wrapped, optimizer = copy.deepcopy((wrapped, optimizer))
    with wrapped.join() if way == "join" else contextlib.nullcontext():
        for _ in range(1 + dist.get_rank() * (way == "join")):
            wrapped.forward(draw(dist.get_rank())).backward()
            optimizer.step()
    both = [None, None]
    dist.all_gather_object(both, [parameter.detach() for parameter in wrapped.parameters()])
    assert_same_bits(*both)


@pytest.mark.parametrize("way", ["forward", "copy", "join"])
def test_other_ways_to_run_it_keep_ranks_equal(pair, way):
    pair.run(stays_in_step, way)


def sends_no_table():
    model = nn.Sequential(nn.Embedding(10_000, 4), nn.Linear(4, 1))
    optimizer = tbe.optimize(model, torch.optim.Adam(model.parameters()))
    wrapped = DDP(model)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        wrapped(torch.arange(3) + dist.get_rank()).sum().backward()
    optimizer.step()
    assert max(call.args[1].numel() for call in gather.call_args_list) == 3 * 4
    assert sum(bucket.buffer().numel() for bucket in wrapped.reducer._get_zeros_like_grad_buckets()) == 4 + 1

    torch.save(model, file := io.BytesIO())
    assert b"tbe_inductor" not in file.getvalue()


def test_ranks_exchange_rows_and_never_a_table(pair):
    pair.run(sends_no_table)


def honours_a_hook():
    def halve(_, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0] / 4)

    results, start = [], Model()
    for line in (tbe.optimize, lambda _, optimizer: optimizer):
        model = copy.deepcopy(start)
        optimizer, wrapped = line(model, torch.optim.SGD(model.parameters(), lr=0.1)), DDP(model)
        for step in range(3):
            if step == 1:
                wrapped.register_comm_hook(None, halve)
            wrapped(draw(step + dist.get_rank())).backward()
            optimizer.step(), optimizer.zero_grad()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


def test_a_communication_hook_sees_the_tables_gradients(pair):
    pair.run(honours_a_hook)


def is_refused(wrapper, line_first):
    model = Model()

    def program():
        optimizer = tbe.optimize(model, torch.optim.Adam(model.parameters())) if line_first else None
        wrapped = WRAPPERS[wrapper](model)
        optimizer = optimizer or tbe.optimize(wrapped, torch.optim.Adam(wrapped.parameters()))
        wrapped(draw(0)).backward()
        optimizer.step()

    is_stock = wrapper == "fsdp" and not line_first  # its one flat Parameter has replaced the tables
    refusal = pytest.raises(tbe.errors.UsageError, match="are under FSDP")
    with pytest.warns(tbe.SlowPathWarning, match="holds no table") if is_stock else refusal:
        program()


@pytest.mark.parametrize("line_first", [True, False])
@pytest.mark.parametrize("wrapper", ["fsdp", "fsdp with its own parameters", "fully_shard"])
def test_fsdp_is_refused_by_name(pair, wrapper, line_first):
    pair.run(is_refused, wrapper, line_first)
