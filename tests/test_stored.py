"""Files that an earlier release wrote."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import tbe_inductor as tbe

DATA = Path(__file__).parent / "data"
PICKLES = torch.load(DATA / "pickles-v1.pt")


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_module_and_optimizer_take_the_step_that_they_would_have(name):
    stored = PICKLES[name]
    module, optimizer = pickle.loads(stored["pickle"])
    output = module(*stored["inputs"])
    if output.requires_grad:
        output.square().sum().backward()
    if optimizer:
        optimizer.step()
    tolerance = 5e-3 if name == "half" else 1e-5
    torch.testing.assert_close(module(*stored["inputs"]), stored["output"], rtol=tolerance, atol=tolerance)


OPTIMIZERS = torch.load(DATA / "optimizers-v2.pt")


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.tensor([1, 2, 2])).square().sum().backward()
    optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_pickled_optimizer_that_steps_a_rule_takes_the_step_that_it_would_have(name):
    stored = OPTIMIZERS[name]
    torch.testing.assert_close(step(*pickle.loads(stored["pickle"])), stored["a step later"])


@pytest.mark.parametrize("name", ["led in backward", "led in step"])
def test_a_torch_optimizers_state_dict_brings_that_of_the_rule_it_steps(name):
    stored, model = OPTIMIZERS[name], nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 1))
    tbe.optim.RowwiseAdagrad(model, lr=0.5)
    optimizer = tbe.optimize(model, torch.optim.Adam(tbe.dense_parameters(model), lr=0.1))
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    torch.testing.assert_close(step(model, optimizer), stored["a step later"])


def test_a_program_of_pruned_tables_runs(compiled):
    """Our module of two tables, and a stock one. Weights count up in eighths, and two tables keep their odd rows."""
    program = torch.export.load(DATA / "program-v2.pt2").module()
    run = torch.compile(program) if compiled else program
    ours, stock = run(torch.tensor([3, 6, 7, 1, 4]), torch.tensor([0, 2, 3, 4, 5]))
    rows = torch.arange(72).view(9, 8) / 8
    torch.testing.assert_close(ours, torch.cat([rows[[3, 7]], rows[[1, 4]]], 1))
    torch.testing.assert_close(stock, torch.stack([rows[3] / 2, rows[7], rows[1], torch.zeros(8)]))


def test_a_program_of_stock_tables_runs_and_names_a_bad_id_in_their_terms():
    program, ids = torch.export.load(DATA / "program-v3.pt2").module(), torch.tensor([[0, 8, 3, 3], [2, 1, 7, 4]])
    rows = (torch.arange(72).view(9, 8) / 8)[ids]
    torch.testing.assert_close(program(ids), torch.cat([rows[:, :2].sum(1), -rows[:, 2:].mean(1)], 1))
    with pytest.raises(IndexError, match=r"input.flatten\(\)\[1\] is 9"):
        program(ids + 1)


def test_a_program_that_gathers_by_itself_runs_and_names_a_bad_id():
    program = torch.export.load(DATA / "gather-program-v3.pt2").module()
    assert program(torch.tensor([0, 1])).tolist() == [0 + 1 + 4, 9 + 16 + 25]
    with pytest.raises(IndexError, match=r"\[1\] is 4, but table 'item' has 4 rows"):
        program(torch.tensor([0, 4]))
