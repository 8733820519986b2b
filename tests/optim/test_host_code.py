"""Fused tables beside the rest of PyTorch: its module utilities, threads, and passes that are not for training."""

import copy
import functools
import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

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


def test_torch_quantises_the_tables_in_place():
    model = nn.Sequential(nn.EmbeddingBag(10, 4))
    take_over("tbe.optimize", model)
    qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    torch.ao.quantization.quantize_dynamic(model, {nn.EmbeddingBag: qconfig}, inplace=True)
    assert type(model[0]) is torch.ao.nn.quantized.EmbeddingBag


@pytest.mark.parametrize("name", ["training", "_view", "_dicts", "_modules", "items"])
def test_a_table_may_have_the_name_of_an_attribute(name):
    bags = tbe.EmbeddingBags([tbe.Table(10, 4, name=name)]).eval()
    rows = bags.tables[name].weight[IDS]
    for module in (bags, tbe.quantize(bags, "fp32").train()):
        torch.testing.assert_close(module(IDS, OFFSETS), rows)


def test_an_optimizers_name_stays_text(device):
    table = nn.Embedding(10, 4, device=device)
    before, methods = table.weight.detach().clone(), {"update": lambda self, weight, grad, *_: weight - grad}
    optimizer = type("a\n#error {{ é\\", (tbe.optim.FusedOptimizer,), methods)(table, {"lr": 1.0})
    table(IDS.to(device)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(table.weight[IDS], before[IDS] - 1)


def test_threads_may_make_optimizers():
    def train(width):
        tables = nn.ModuleList([nn.Embedding(10, 4), nn.Embedding(10, width)])
        tbe.optim.Adam(tables)
        return tables[0](IDS).shape[1]  # of one width, as each would be compiled

    call, widths = nn.Module.__call__, range(2, 26)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(train, widths)) == {4}
    assert nn.Module.__call__ is call


@pytest.mark.parametrize("create_graph", [False, True])
def test_asking_for_a_fused_tables_gradient_gives_it_and_changes_nothing(create_graph, compiled):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Tanh())
    stock = copy.deepcopy(model)
    tbe.optim.SGD(model, lr=1.0, in_backward=True)
    loss = (torch.compile(model) if compiled else model)(IDS).sum()
    (grad,) = torch.autograd.grad(loss, model[0].weight, create_graph=create_graph and not compiled)
    torch.testing.assert_close(grad + 0, *torch.autograd.grad(stock(IDS).sum(), stock[0].weight))
    assert torch.equal(model[0].weight, stock[0].weight)


def test_attribution_trains_no_table():
    table, dense = nn.Embedding(10, 4).eval(), torch.zeros(2, 4, requires_grad=True)
    tbe.optim.SGD(table, in_backward=True)
    before = table.weight.detach().clone()
    torch.autograd.grad(torch.compile(lambda: (table(IDS) + dense).tanh().sum())(), dense)
    assert torch.equal(table.weight, before)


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


def test_checkpoints_nested_in_any_way_make_one_update():
    def through(kinds, table, x):
        x = x * table(IDS).tanh()
        for _ in range(2 if kinds else 0):
            x = checkpoint(functools.partial(through, kinds[1:], table), x, use_reentrant=kinds[0])
        return x + table(IDS)

    for kinds in itertools.product([False, True], repeat=3):
        ours = nn.Embedding(10, 4)
        stock = copy.deepcopy(ours)
        tbe.optim.Adagrad(ours, lr=0.1, in_backward=True)
        for table in (ours, stock):
            through(kinds, table, torch.ones(2, 4, requires_grad=True)).sum().backward()
        torch.optim.Adagrad(stock.parameters(), lr=0.1, eps=1e-8).step()
        torch.testing.assert_close(ours.weight, stock.weight)


def test_a_checkpointed_backward_that_raised_can_be_repeated():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                table(IDS).sum().backward()
            return grad * (1 / divisors.pop())

    table, divisors = nn.Embedding(10, 4), [1, 0]
    tbe.optim.SGD(table, lr=1.0, in_backward=True)
    before, loss = table.weight.detach().clone(), Once.apply(torch.ones((), requires_grad=True))
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(table.weight[IDS], before[IDS] - 1)


def test_a_gradient_with_a_graph_updates_nothing():
    bag, scales = nn.EmbeddingBag(10, 4, mode="sum"), torch.ones(2, requires_grad=True)
    tbe.optim.SGD(bag, lr=1.0, in_backward=True)
    before, loss = bag.weight.detach().clone(), bag(IDS, OFFSETS, scales).sum()
    torch.autograd.grad(loss, scales, create_graph=True)
    assert torch.equal(bag.weight, before)
    loss.backward()
    torch.testing.assert_close(bag.weight[IDS], before[IDS] - 1)


@pytest.mark.filterwarnings("ignore::tbe_inductor.SlowPathWarning")
def test_a_gradient_hook_is_obeyed(compiled):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Tanh())
    stock = copy.deepcopy(model)
    tbe.optim.SGD(model, lr=1.0, in_backward=True)
    for own in (model, stock):
        own[0].weight.register_hook(lambda grad: grad * (torch.arange(10) > 1)[:, None])
    for own in (torch.compile(model) if compiled else model, stock):
        own(IDS).sum().backward()
    torch.optim.SGD(stock.parameters(), lr=1.0).step()
    torch.testing.assert_close(model[0].weight, stock[0].weight)


@pytest.mark.parametrize("in_backward", [False, True])
def test_an_unused_output_of_a_compiled_graph_is_warned_of(in_backward):
    tables = nn.ModuleList([nn.Embedding(10, 4), nn.Embedding(10, 4)])
    optimizer = tbe.optim.SGD(tables, weight_decay=0.1, in_backward=in_backward)
    used, _ = torch.compile(lambda: [table(IDS) for table in tables], backend="aot_eager")()
    with pytest.warns(UserWarning, match=r"tables \['1'\] a gradient that is all zero"):  # noqa: PT031
        used.sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    "change", [functools.partial(prune.l1_unstructured, name="weight", amount=0.5), nn.utils.weight_norm]
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "error:This hook will not run")
def test_a_weight_that_a_hook_computes_is_computed_at_each_lookup(change):
    ours, stock = tbe.Embeddings([tbe.Table(10, 4)]), nn.Embedding(10, 4)
    stock.load_state_dict(ours.tables["0"].state_dict())
    for model, table, arguments in ((ours, ours.tables["0"], (IDS, OFFSETS)), (stock, stock, (IDS,))):
        change(table)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            model(*arguments).square().sum().backward()
            optimizer.step()
        model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()})
    torch.testing.assert_close(ours(IDS, OFFSETS), stock(IDS))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "backward", "full_backward", "full_backward_pre"])
def test_a_hook_on_a_table_that_is_never_called_warns(kind):
    bags = tbe.EmbeddingBags([tbe.Table(10, 4)])
    for module in (bags, tbe.quantize(bags, "int8")):
        with pytest.warns(UserWarning, match="This hook will not run") as caught:
            getattr(module.tables["0"], f"register_{kind}_hook")(print).remove()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("kind", ["in backward", "in step", "tbe.optimize", "both"])
def test_deleting_a_model_frees_its_tables_at_once(kind):
    model = nn.ModuleList([nn.Embedding(10, 4), tbe.Embeddings([tbe.Table(10, 4)])])
    if kind != "tbe.optimize":
        optimizer = tbe.optim.Adagrad(model[0] if kind == "both" else model, in_backward=kind == "in backward")
    if kind in ("tbe.optimize", "both"):
        optimizer = tbe.optimize(model, torch.optim.Adam(tbe.dense_parameters(model)))
    for _ in range(2):
        gc.collect()  # what loading the kernels has left
        (model[0](IDS) + model[1](IDS, OFFSETS)).sum().backward()
        optimizer.step()
    tables = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        optimizer.step()
        copy.deepcopy(optimizer.state_dict())
        del optimizer
        assert [table() for table in tables] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_bag_takes_the_same_dtypes_with_gradients_on_and_off(has_grad):
    bag = nn.EmbeddingBag(10, 4, mode="sum")
    expected = bag(IDS, OFFSETS)
    tbe.optim.SGD(bag)
    with torch.set_grad_enabled(has_grad):
        torch.testing.assert_close(bag(IDS.short(), OFFSETS, torch.ones(2).double()), expected)
        torch.testing.assert_close(bag(IDS, OFFSETS.byte()), expected)


def test_jit_trace_decodes_no_table(recwarn):
    served = tbe.quantize(nn.Sequential(nn.Embedding(10, 4)), "int8")
    assert torch.equal(torch.jit.trace(served, IDS)(OFFSETS), served(OFFSETS))
    assert not [caught for caught in recwarn if "decodes" in str(caught.message)]


def test_too_many_ids_are_refused_before_anything_is_allocated():
    table = nn.Embedding(10, 4)
    tbe.optim.SGD(table)
    with pytest.raises(tbe.errors.ShapeError, match=f"Table '0' got {2**40} ids"):
        table(IDS[:1].expand(2**40))


@pytest.mark.parametrize("way", ["tbe.optimize", "tbe.optim"])
def test_threads_may_share_a_model_and_its_optimizer(way, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    table, backward = nn.Embedding.from_pretrained(torch.zeros(9, 4), freeze=False), threading.Lock()
    if way == "tbe.optim":
        optimizer = tbe.optim.SGD(table, lr=1.0)
    else:
        optimizer = tbe.optimize(table, torch.optim.SGD(table.parameters(), lr=1.0))

    def train(row):
        for _ in range(100):
            loss = table(torch.tensor([row, 8])).sum()
            with backward:  # or, as in torch, one thread's zero_grad() would drop another's gradient
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    def race(row):
        for _ in range(100):
            table(torch.tensor([row])).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)  # as torch needs it, with threads

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, range(3)))
        assert table.weight.T.tolist() == [[-100] * 3 + [0] * 5 + [-300]] * 4
        list(pool.map(race, [4] * 3))
    assert table.weight[:, 0].tolist() == [-100] * 3 + [0, table.weight[4, 0], 0, 0, 0, -300]
    assert table.weight[4, 0] < 0


@pytest.mark.parametrize("way", ["tbe.optimize", "tbe.optim"])
def test_a_copy_of_a_parametrized_table_has_no_optimizer(way):
    table, ids = nn.Embedding(9, 4), torch.tensor([1, 2])
    tbe.optim.SGD(table) if way == "tbe.optim" else tbe.optimize(table, torch.optim.SGD(table.parameters()))
    twin = copy.deepcopy(parametrize.register_parametrization(table, "weight", nn.Identity()))
    parametrize.remove_parametrizations(twin, "weight")
    before = twin.weight.detach().clone()
    twin(ids).sum().backward()
    assert type(twin.weight.grad) is torch.Tensor
    twin.zero_grad()
    optimizer = tbe.optimize(twin, torch.optim.SGD(twin.parameters(), lr=1.0))
    twin(ids).sum().backward()
    optimizer.step()
    torch.testing.assert_close(twin.weight.detach(), before.index_add(0, ids, -torch.ones(2, 4)))


def test_release_undoes_a_fused_optimizer_too():
    optimizer = tbe.optim.SGD(model := nn.Sequential(nn.Embedding(9, 4)))
    tbe.release(model)
    model(IDS).sum().backward()
    assert type(model[0].weight.grad) is torch.Tensor
    with pytest.raises(tbe.errors.UsageError, match="were released"):
        optimizer.step()


def test_ids_without_bags_are_taken_as_torch_takes_them():
    tbe.optim.SGD(bag := nn.EmbeddingBag(9, 4))
    assert bag(torch.tensor([1, 2]), torch.arange(0)).shape == (0, 4)
