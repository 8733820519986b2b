"""Loops that torch runs, and what they take for granted, with `tbe.optimize` and without."""

import collections

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tbe_inductor as tbe
from tbe_inductor.ops.held import HeldGradient, is_small

from ..rig import our_python
from .test_optimize import Model, draw
from .test_optimize_programs import IDS, same_with_the_line

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
optim = torch.optim


@pytest.mark.parametrize("way", ["tbe.optimize", "tbe.optim"])
def test_classes_stay_torchs(way):
    model = Model()
    optimizer = optim.Adam(model.parameters())
    classes = list(map(type, (optimizer, *model.modules(), *model.parameters())))
    stepped = tbe.optimize(model, optimizer) if way == "tbe.optimize" else tbe.optim.Adam(model)
    model(draw(0)).backward()
    assert is_small(model.item.weight.grad)
    stepped.step()
    assert list(map(type, (optimizer, *model.modules(), *model.parameters()))) == classes


def test_a_program_that_never_steps_is_told():
    tbe.optim.SGD(table := nn.Embedding(9, 4))
    with pytest.warns(UserWarning, match="no step.*in_backward=True") as caught:
        [table(IDS).sum().backward() for _ in range(60)]
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::tbe_inductor.SlowPathWarning")
@pytest.mark.parametrize("habit", ["listed twice", "complex", "zeroed in place", "never zeroed", "ignored option"])
@same_with_the_line
def test_a_loop_eagerly_and_as_a_whole_step(line, habit):
    table, other = nn.Embedding(9, 4), nn.Parameter(torch.randn(4, dtype=torch.cfloat if habit == "complex" else None))
    group = {"params": [table.weight, other, *[table.weight] * (habit == "listed twice")]}
    options = {"maximize": False, "momentum": 0.5, "amsgrad": True} if habit == "ignored option" else {}
    optimizer = line(table, (optim.Adagrad if options else optim.Adam)([group | options], lr=0.1, foreach=False))

    def step(ids):
        if habit != "never zeroed":
            optimizer.zero_grad(set_to_none=habit != "zeroed in place")
        (table(ids) * other).abs().square().sum().backward()
        optimizer.step()

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True) if line is tbe.optimize else step
    for turn in range(6):
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            (step if turn < 2 else compiled)(IDS + turn)
    return table.weight, other, optimizer.state_dict()["state"]


@pytest.mark.filterwarnings("error::tbe_inductor.SlowPathWarning")
@pytest.mark.parametrize("habit", ["plain", "closure", "penalty"])
@same_with_the_line
def test_the_line_without_an_optimizer_serves_each_that_is_made(line, habit):
    table, small = nn.Embedding(9, 4), []
    line(table, None)

    def closure():
        table.zero_grad()
        (table(IDS).sin().sum() + (table.weight.square().sum() if habit == "penalty" else 0)).backward()
        small.append(is_small(table.weight.grad))

    for make in (optim.Adam, optim.Adagrad):
        optimizer, steps = make(table.parameters(), lr=0.1), []
        optimizer.register_step_post_hook(lambda *_: steps.append(1))  # noqa: B023
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            optimizer.step(closure) if habit == "closure" else (closure(), optimizer.step())
            scheduler.step()
        assert len(steps) == 3
        assert line is not tbe.optimize or optimizer._tbe.seats
    assert small[1:] == [line is tbe.optimize] * 5
    return table.weight


@pytest.mark.filterwarnings("error::tbe_inductor.SlowPathWarning")
def test_tables_that_cannot_gain_are_left_to_torch(monkeypatch):
    monkeypatch.delenv("TBE_FUSE_SMALL")
    tables = nn.ModuleList([nn.Embedding(300, 16), nn.Embedding(2**14, 16, sparse=True), nn.Embedding(2**14, 16)])
    optimizer = tbe.optimize(tables, optim.SGD(tables.parameters()))
    sum(table(IDS) for table in tables).sum().backward()
    assert [is_small(table.weight.grad) for table in tables] == [False, False, True]
    optimizer.step()
    assert list(optimizer._tbe.seats) == [2]


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if HeldGradient in types:
            return NotImplemented
        is_view = op.is_view or op.overloadpacket.__name__.startswith(("empty", "new_empty", "_record", "lift"))
        self.ops[op.overloadpacket.__name__] += not is_view
        return op(*args, **kwargs or {})


def test_after_the_lookups_launches_do_not_grow_with_the_tables_and_nothing_waits(triton_device, monkeypatch):
    printed = []
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda tensor: printed.append(tensor.shape) or "")

    def count(number):
        tables = nn.ModuleList(nn.Embedding(9, 4, device=triton_device) for _ in range(number))
        optimizer = tbe.optimize(tables, optim.Adam(tables.parameters()))
        for _ in range(2):
            optimizer.zero_grad()
            torch.cat([table(IDS.to(triton_device)) for table in tables]).sum().backward()
            with Counted() as counted, our_python() as called:
                nn.utils.clip_grad_norm_(tables.parameters(), 0.1)
                optimizer.step()
        return +counted.ops, called.count("run")

    assert (few := count(2)) == count(5)
    assert few[0]["sort"] == 2  # for the norm, and for the update
    assert not few[0].keys() & {"_local_scalar_dense", "nonzero", "_coalesce"}
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1)).to(triton_device)
    tbe.optimize(model)
    model(IDS.to(triton_device)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert not printed  # as torch does to say that an overload does not fit
