"""Under `tbe.optimize`, an optimizer's state is torch's whenever the program can see it."""

import copy
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tbe_inductor as tbe
from tbe_inductor.ops.held import is_small
from tbe_inductor.optim.formulas import PERIOD

from .test_optimize_programs import same_with_the_line

pytestmark = pytest.mark.filterwarnings("ignore::tbe_inductor.SlowPathWarning", "ignore:torch.distributed is")


def start(line):
    """Its first rows fall asleep, while their second moments are still large."""
    table = nn.Embedding(9, 4)
    optimizer = line(table, torch.optim.Adam(table.parameters(), lr=0.05, betas=(0.1, 0.95)))
    train(table, optimizer, [0, 1, 2], 1)
    train(table, optimizer)
    return table, optimizer


def train(table, optimizer, ids=(5, 6), steps=20):
    for _ in range(steps):
        optimizer.zero_grad()
        table(torch.tensor(ids, device=table.weight.device)).sin().sum().backward()
        optimizer.step()
    return table.weight


def has_sleeping_rows(optimizer):
    return bool((optimizer._tbe.clocks[0].stamps[:3] < 0).all())


KEPT = {
    "state dict": lambda optimizer, state: optimizer.state_dict()["state"],
    "tensor": lambda optimizer, state: state["exp_avg_sq"],
    "view": lambda optimizer, state: state["exp_avg_sq"][:3],
    "data": lambda optimizer, state: state["exp_avg_sq"].data,
    "array": lambda optimizer, state: state["exp_avg_sq"].numpy(),
    "copied dict": lambda optimizer, state: dict(state),
    "unpacked dict": lambda optimizer, state: {**state},
    "values": lambda optimizer, state: list(state.values()),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_the_program_keeps_stays_current_and_rows_sleep_once_it_lets_go(name):
    (table, optimizer), (twin, stock) = (same_start(line) for line in (tbe.optimize, lambda _, optimizer: optimizer))
    assert has_sleeping_rows(optimizer)
    kept = [KEPT[name](own, own.state[module.weight]) for module, own in ((table, optimizer), (twin, stock))]
    train(table, optimizer), train(twin, stock)
    torch.testing.assert_close(*kept, rtol=1e-4, atol=1e-7)
    del kept
    train(table, optimizer, steps=30)
    assert has_sleeping_rows(optimizer)


def same_start(line):
    torch.manual_seed(0)
    return start(line)


@same_with_the_line
def test_a_distributed_checkpoint_that_is_loaded_after_a_warm_up(line, tmp_path):
    def state(table, optimizer):
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(table, optimizer), strict=True))

    dcp.save(state(*start(line)), checkpoint_id=tmp_path)
    table, optimizer = start(line)
    train(table, optimizer)
    dcp.load(stored := state(table, optimizer), checkpoint_id=tmp_path)
    set_state_dict(table, optimizer, **stored)
    return train(table, optimizer, [0, 1], 3), optimizer.state_dict()["state"]


@same_with_the_line
def test_a_thread_that_reads_the_state(line):
    (table, optimizer), is_done, interval = start(line), threading.Event(), sys.getswitchinterval()

    def read():
        while not is_done.wait(1e-4):
            optimizer.state[table.weight]["exp_avg_sq"].sum()

    sys.setswitchinterval(1e-5)
    reader = ThreadPoolExecutor(1).submit(read)
    try:
        for turn in range(6):
            train(table, optimizer, [turn])
    finally:
        is_done.set(), sys.setswitchinterval(interval), reader.result()
    return table.weight, optimizer.state_dict()["state"]


@same_with_the_line
def test_saving_from_a_signal_handler(line):
    (table, optimizer), saved = start(line), []

    def save(*_):
        saved.append(copy.deepcopy(optimizer.state_dict()))
        if is_training:  # not on an interval, which a busy machine would nest without end
            signal.setitimer(signal.ITIMER_REAL, 2e-3)

    handler, is_training = signal.signal(signal.SIGALRM, save), True
    signal.setitimer(signal.ITIMER_REAL, 1e-4)
    try:
        for turn in range(6):
            train(table, optimizer, [turn])
    finally:
        is_training = False
        signal.setitimer(signal.ITIMER_REAL, 0), signal.signal(signal.SIGALRM, handler)
    assert saved
    return table.weight, optimizer.state_dict()["state"]


@same_with_the_line
def test_growing_a_table_and_its_state_in_place(line):
    table, optimizer = start(line)
    optimizer.zero_grad()
    table.weight.data = torch.cat([table.weight.data, torch.ones(500, 4)])
    for name in ("exp_avg", "exp_avg_sq"):
        moment = optimizer.state[table.weight][name]
        moment.data = torch.cat([moment, torch.zeros(500, 4)])
    return train(table, optimizer, [1, 400], 3), optimizer.state_dict()["state"]


@same_with_the_line
def test_steps_past_two_to_the_24(line):
    table, optimizer = start(line)
    optimizer.state[table.weight]["step"].fill_(2**24 - 2)
    train(table, optimizer, [1], 5), train(table, optimizer)
    return train(table, optimizer, [1, 2], 2), optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda state: state.pop("exp_avg_sq"), tbe.errors.CheckpointError, r"lacks \['exp_avg_sq'\]"),
        (lambda state: state.update(exp_avg=torch.zeros(3, 4)), tbe.errors.ShapeError, "not of the table's shape"),
    ],
    ids=["missing", "small"],
)
def test_a_state_that_torch_would_refuse_is_refused(change, error, words):
    table, optimizer = start(tbe.optimize)
    change((stored := copy.deepcopy(optimizer.state_dict()))["state"][0])
    optimizer.load_state_dict(stored)
    before = table.weight.detach().clone()
    with pytest.raises(error, match=words):
        train(table, optimizer)
    assert torch.equal(table.weight, before)


@same_with_the_line
def test_state_that_a_whole_step_reads(line):
    table, optimizer = start(line)

    def step(ids):
        optimizer.zero_grad()
        table(ids).sin().sum().backward()
        optimizer.step()
        return optimizer.state[table.weight]["exp_avg_sq"] + 0

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if line is tbe.optimize else step
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        return [run(torch.tensor([5, 6])) for _ in range(4)]


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.AdamW])
@same_with_the_line
def test_sleeping_rows_get_new_stamps_before_the_old_ones_come_round(line, make, device):
    table = nn.Embedding(9, 4, device=device)
    optimizer = line(table, make(table.parameters(), lr=0.05, betas=(0.01, 0.95)))
    for step, ids in enumerate([[0, 1, 2], *[[5]] * 10, [1]]):
        if step == 7 and line is tbe.optimize:
            assert has_sleeping_rows(optimizer)
            clock = optimizer._tbe.clocks[0]
            clock.ticks[::2] += (skipped := PERIOD // 2 - 9)
            clock.stamps += clock.stamps.sign() * skipped
        train(table, optimizer, ids, 1)
    assert line is not tbe.optimize or clock.stamps.abs().min() > PERIOD // 2
    return table.weight, optimizer.state_dict()["state"]


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_narrow_rows_decay_whether_or_not_their_neighbours_were_looked_up(fast_device, optimizer):
    stock = nn.ModuleList(nn.Embedding(4200, dim, device=fast_device) for dim in (1, 4))
    ours, results = copy.deepcopy(stock), []
    tbe.optimize(ours)
    for model in (stock, ours):
        stepper = optimizer(model.parameters(), lr=0.1, weight_decay=0.1)
        for ids in ([0, 17, 4095], [4096, 4199], [17, 18]):
            stepper.zero_grad()
            sum(table(torch.tensor(ids, device=fast_device)).square().sum() for table in model).backward()
            assert is_small(model[0].weight.grad) == (model is ours)
            stepper.step()
        results.append((model.state_dict(), stepper.state_dict()["state"]))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)
