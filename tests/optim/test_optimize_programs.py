"""Programs that reach into the optimizer or the gradient, each run with `tbe.optimize` and without."""

import copy
import functools
import inspect

import pytest
import torch
from torch import nn

import tbe_inductor as tbe
from tbe_inductor.ops.held import is_small

pytestmark = pytest.mark.filterwarnings("ignore::tbe_inductor.SlowPathWarning")
optim, IDS = torch.optim, torch.tensor([0, 1, 1])


def same_with_the_line(program):
    def test(**arguments):
        results = []
        for line in (tbe.optimize, lambda model, optimizer: optimizer):
            torch.manual_seed(0)
            results.append(program(line, **arguments))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

    test.__signature__ = inspect.Signature(list(inspect.signature(program).parameters.values())[1:])
    return test


def train(table, optimizer, ids=IDS, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()
    return table.weight


@same_with_the_line
def test_state_that_is_given_to_sleeping_rows(line):
    table = nn.Embedding(6, 4)
    optimizer = line(table, optim.Adam(table.parameters(), lr=0.1))
    train(table, optimizer)
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[table.weight][name][5] = 1
    return train(table, optimizer)


@same_with_the_line
def test_a_scaler_ignores_a_nan_that_only_padding_gets(line):
    table, scaler = nn.Embedding(6, 4, padding_idx=0), torch.amp.GradScaler("cpu")
    optimizer = line(table, optim.SGD(table.parameters(), lr=0.1))
    scaler.scale(table(IDS).square().sum(1).sqrt().sum()).backward()
    scaler.step(optimizer)
    return table.weight


@same_with_the_line
def test_a_scaler_sees_an_overflow_in_a_rows_sum(line):
    table, scaler = nn.Embedding(6, 4), torch.amp.GradScaler("cpu", init_scale=3e38)
    optimizer = line(table, optim.SGD(table.parameters(), lr=0.1))
    scaler.scale(table(IDS).sum()).backward()
    scaler.step(optimizer)
    return table.weight


@same_with_the_line
def test_a_wrapper_around_step_beside_a_scheduler(line):
    table = nn.Embedding(6, 4)
    optimizer = optim.SGD(table.parameters(), lr=0.1)
    optim.lr_scheduler.StepLR(optimizer, 9)
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: (table.weight.grad.clamp_(-0.1, 0.1), step()))
    return train(table, line(table, optimizer))


@same_with_the_line
def test_reading_a_sparse_gradient_and_adding_a_dense_one(line):
    table = nn.Embedding(6, 4, sparse=True)
    line(table, optim.SGD(table.parameters()))
    table(IDS).sum().backward()
    seen = [table.weight.grad.coalesce().values().clone(), table.weight.grad.to_dense()]
    table.weight.square().sum().backward()
    return [*seen, table.weight.grad + 0]


@same_with_the_line
def test_a_view_of_the_gradient_outlives_zeroing(line):
    table = nn.Embedding(6, 4)
    optimizer = line(table, optim.SGD(table.parameters()))
    table(IDS).sum().backward()
    flat = table.weight.grad.view(-1)
    optimizer.zero_grad(set_to_none=False)
    table(IDS + 1).sum().backward()
    return flat


@same_with_the_line
def test_growing_a_table_and_rebuilding_the_optimizer_from_its_type(line):
    table = nn.Embedding(6, 4)
    optimizer = line(table, optim.Adam(table.parameters()))
    train(table, optimizer)
    table.weight.data, table.weight.grad = torch.cat([table.weight.data, type(table)(2, 4).weight.data]), None
    return train(table, line(table, type(optimizer)(table.parameters())), IDS + 6)


def test_a_later_parameter_group_is_taken_too():
    model = nn.ModuleList([nn.Embedding(6, 4), nn.Embedding(6, 4)])
    optimizer = tbe.optimize(model, optim.Adam(model[0].parameters()))
    optimizer.add_param_group({"params": model[1].parameters()})
    assert is_small(train(model[1], optimizer).grad)


@pytest.mark.filterwarnings("default::tbe_inductor.SlowPathWarning")
def test_reading_the_state_at_every_step_warns():
    table = nn.Embedding(6, 4)
    optimizer = tbe.optimize(table, optim.Adam(table.parameters()))
    with pytest.warns(tbe.SlowPathWarning, match="read after every step"):
        assert len(
            [(train(table, optimizer, steps=1), optimizer.state[table.weight]["exp_avg"].sum()) for _ in range(25)]
        )


def test_a_rule_of_ours_survives_a_copy_and_leaves_at_release():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 1))
    tbe.optim.RowwiseAdagrad(model, lr=0.5, in_backward=False)
    optimizer = tbe.optimize(model, optim.SGD(tbe.dense_parameters(model), lr=0.01))
    pairs = [(model, optimizer), copy.deepcopy((model, optimizer))]
    for own_model, own_optimizer in pairs:
        own_model(IDS).sum().backward()
        own_optimizer.step()
    torch.testing.assert_close(*(own_model.state_dict() for own_model, _ in pairs))
    tbe.release(model)
    assert len(optimizer.param_groups[0]["params"]) == 2


def test_a_rule_of_ours_keeps_a_rate_that_the_program_sets():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 1))
    rule, before = tbe.optim.SGD(model, lr=0.5), model[0].weight.detach().clone()
    optimizer = tbe.optimize(model, optim.SGD(tbe.dense_parameters(model), lr=0.01))
    rule.param_groups[0]["lr"] = 0.0
    assert torch.equal(train(model[0], optimizer), before)


def test_compiled_autograd_keeps_the_gradient_small():
    table = nn.Embedding(6, 4)
    tbe.optimize(table, optim.SGD(table.parameters()))
    for passes in (1, 2):
        loss = table(IDS).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile):
            loss.backward()
        assert passes == 2 or is_small(table.weight.grad)
    torch.testing.assert_close(table.weight.grad[:3, 0], torch.tensor([2.0, 4.0, 0.0]))


def test_exclude_says_that_it_takes_modules():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4))
    with pytest.raises(tbe.errors.ArgumentTypeError, match="exclude takes modules"):
        tbe.optimize(model, torch.optim.SGD(model.parameters()), exclude=["0"])
    with pytest.raises(tbe.errors.ArgumentTypeError, match="exclude takes modules"):
        tbe.optim.SGD(model, exclude="0")
