"""Fused tables beside the rest of PyTorch: its module utilities, threads, and passes that are not for training."""

import copy
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import tbe_inductor as tbe

IDS, OFFSETS = torch.tensor([1, 2]), torch.arange(3)


def take_over(kind, model):
    """Returns what gives the tables back."""
    if kind == "tbe.optim":
        return tbe.optim.SGD(model).release
    tbe.optimize(model, torch.optim.SGD(model.parameters()))
    return lambda: tbe.release(model)


@pytest.mark.parametrize("kind", ["tbe.optim", "tbe.optimize"])
@pytest.mark.parametrize(
    "change",
    [
        lambda table: prune.l1_unstructured(table, "weight", 0.5),
        lambda table: parametrize.register_parametrization(table, "weight", nn.Tanh()),
    ],
    ids=["prune", "parametrize"],
)
def test_a_table_whose_weight_has_become_computed_can_be_released(kind, change):
    ours = nn.Embedding(10, 4)
    stock, release = copy.deepcopy(ours), take_over(kind, ours)
    for table in (ours, stock):
        change(table)
    release()
    for table in (ours, stock):
        table(IDS).sum().backward()
    torch.testing.assert_close(*([p.grad for p in table.parameters()] for table in (ours, stock)))
    assert parametrize.type_before_parametrizations(ours) is nn.Embedding


def test_quantising_in_place_says_to_release_the_tables():
    model = nn.Sequential(nn.EmbeddingBag(10, 4))
    take_over("tbe.optimize", model)
    qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    with pytest.warns(UserWarning, match="pass over table '0'"):
        torch.ao.quantization.quantize_dynamic(model, {nn.EmbeddingBag: qconfig}, inplace=True)


@pytest.mark.parametrize("name", ["training", "_view", "_dicts", "_modules", "items"])
def test_a_table_may_have_the_name_of_an_attribute(name):
    bags = tbe.EmbeddingBags([tbe.Table(10, 4, name=name)]).eval()
    rows = bags.tables[name].weight[IDS]
    for module in (bags, tbe.quantize(bags, "fp32").train()):
        torch.testing.assert_close(module(IDS, OFFSETS), rows)


def test_an_optimizers_name_stays_text(device):
    table = nn.Embedding(10, 4, device=device)
    before, methods = table.weight.detach().clone(), {"update": lambda self, weight, grad, *_: weight - grad}
    type("a\n#error {{ é\\", (tbe.optim.FusedOptimizer,), methods)(table, {"lr": 1.0})
    table(IDS.to(device)).sum().backward()
    torch.testing.assert_close(table.weight[IDS], before[IDS] - 1)


def test_threads_may_make_optimizers():
    def train(width):
        table = nn.Embedding(10, width)
        tbe.optim.Adam(table)
        return table(IDS).shape[1]

    call, widths = nn.Module.__call__, range(2, 26)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, widths)) == list(widths)
    assert nn.Module.__call__ is call


@pytest.mark.parametrize("create_graph", [False, True])
def test_asking_for_a_fused_tables_gradient_raises_and_changes_nothing(create_graph, compiled):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Tanh())
    tbe.optim.SGD(model, lr=1.0)
    before, loss = model[0].weight.detach().clone(), (torch.compile(model) if compiled else model)(IDS).sum()
    with pytest.raises(tbe.errors.UsageError, match=r"gradients of the tables \['0'\]"):
        torch.autograd.grad(loss, model[0].weight, create_graph=create_graph and not compiled, allow_unused=True)
    assert torch.equal(model[0].weight, before)


def test_attribution_that_trains_a_table_warns():
    table, dense = nn.Embedding(10, 4).eval(), torch.zeros(2, 4, requires_grad=True)
    tbe.optim.SGD(table)
    score = torch.compile(lambda: (table(IDS) + dense).tanh().sum())()
    with pytest.warns(UserWarning, match=r"even in eval\(\)"):
        torch.autograd.grad(score, dense)


def test_an_eager_backward_is_linear_in_the_number_of_stock_tables():
    def calls(tables):
        model, count = nn.ModuleList(nn.Embedding(10, 4) for _ in range(tables)), itertools.count()
        tbe.optim.SGD(model)
        for profile in (None, lambda *_: next(count)):
            loss = torch.cat([table(IDS) for table in model]).sum()
            sys.setprofile(profile)
            try:
                loss.backward()
            finally:
                sys.setprofile(None)
        return next(count)

    assert calls(300) < 11 * calls(30)
