"""Wherever a step is interrupted, all tables have had it or none, and the next one is right."""

import copy
import itertools
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tbe_inductor as tbe
from tbe_inductor.runtime import cache
from tbe_inductor.runtime.commit import uninterruptible

OFFSETS, PACKAGE = torch.arange(3), str(Path(tbe.__file__).parent)
# These only describe launches, and have most of the lines.
PURE = ("launch", "templates", "rules", "meta", "spec.py", "optim/settings.py", "optim/formulas.py")


class Model(nn.Module):
    def __init__(self, placement):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Embedding(6, 4), nn.Embedding(6, 4)
        self.own = tbe.Embeddings([tbe.Table(6, 4, placement=placement)], cache=0.5)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, ids):
        inner = checkpoint(lambda scale: self.second(ids) * scale, self.scale, use_reentrant=True)
        return (self.first(ids) + inner + self.own(ids, OFFSETS)).square().sum()


def fused(in_backward):
    model = Model("cached")
    if in_backward:
        return model, [tbe.optim.Adam(own, 0.1, in_backward=True) for own in ([model.first, model.second], model.own)]
    return model, [tbe.optim.Adam(model, lr=0.1)]


def optimized():
    cached = Model("cached")  # whose global hook must not take the rule out of the step's one commit
    cached.own(torch.tensor([0, 1]), OFFSETS)
    model = Model("device")
    tbe.optim.Adam(model.own, lr=0.1)
    return model, [tbe.optimize(model, torch.optim.Adam(tbe.dense_parameters(model), lr=0.1))]


def train(model, optimizers, *ids):
    for optimizer in optimizers:
        optimizer.zero_grad()
    model(torch.tensor(ids)).backward()
    for optimizer in optimizers:
        optimizer.step()


def outcome(model, optimizers):
    return copy.deepcopy((model.state_dict(), [optimizer.state_dict()["state"] for optimizer in optimizers]))


def same(first, second):
    return all(map(torch.equal, *(torch.utils._pytree.tree_leaves(own) for own in (first, second))))


def interrupting(work, is_due):
    """Raises at the first of our lines that `is_due`, and returns the exception with its traceback."""

    def trace(frame, event, _):
        name = frame.f_code.co_filename
        if not name.startswith(PACKAGE) or name[len(PACKAGE) + 1 :].startswith(PURE):
            return None
        if event == "line" and is_due((name, frame.f_lineno)):
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(before)


@pytest.mark.filterwarnings("ignore:The tables were updated by several", "ignore:optimizer.state is read")
@pytest.mark.parametrize(
    "build", [lambda: fused(True), lambda: fused(False), optimized], ids=["backward", "step", "torch"]
)
def test_an_interrupt_at_any_line(build, monkeypatch):
    # A traced interrupt can come between a block and the release of its lock, where no real one does.
    monkeypatch.setattr(cache, "_lock", threading.RLock())
    (model, optimizers), twin, lines, kept = build(), build(), [], []
    for pair in ((model, optimizers), twin):
        train(*pair, 0, 1)
    interrupting(lambda: train(model, optimizers, 2, 3), lines.append)
    train(*twin, 2, 3)
    applied, _ = set(), outcome(*twin)  # reading the state wakes its rows, which rounds them another way
    for turn, line in enumerate(dict.fromkeys(lines)):
        ids, before, visits = (turn % 6, (turn // 6) % 6), outcome(model, optimizers), itertools.count(1)
        last = lines.count(line)  # between two tables' launches, if it is a line of each
        due = lambda own: own == line and next(visits) == last  # noqa: B023, E731
        kept.append(interrupting(lambda: train(model, optimizers, *ids), due))  # noqa: B023
        applied.add(has_stepped := not same(outcome(model, optimizers), before))
        if has_stepped:
            train(*twin, *ids)
        assert same(outcome(model, optimizers), outcome(*twin)), line
    assert applied == {False, True}
    assert sum(error is not None for error in kept) > 200


def test_ctrl_c_waits_for_launches_that_are_python(request):
    handler, done = signal.default_int_handler, []
    inherited = signal.signal(signal.SIGINT, handler)  # a shell has its background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        uninterruptible(lambda: (signal.raise_signal(signal.SIGINT), done.append(True)))()
    assert done
    assert signal.getsignal(signal.SIGINT) is handler
