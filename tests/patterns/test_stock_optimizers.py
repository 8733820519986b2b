"""A `tbe.optim` optimizer on `nn.Embedding` and `nn.EmbeddingBag`."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tbe_inductor as tbe

from .. import oracle, rig
from ..rig import slow
from .twins import Rewritten, assert_close, train_alike


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Pair(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.bag, self.table, self.breaks = nn.EmbeddingBag(9, 3, mode="sum"), Scaled(9, 3, padding_idx=0), breaks

    def forward(self, ids):
        first = self.bag(ids) + self.table(ids).sum(1)
        if self.breaks:
            torch._dynamo.graph_break()
        return first + self.bag(ids[:, :2])


def ids_on(device, B=5):
    return torch.randint(9, (B, 3), device=device)


def expect_step(model, tables, ids, grad, **options):
    """Applies one step of Adam, which moves every touched row, to the oracle's tables."""
    grad, found = rig.as_numpy(grad), {"bag": {}, "table": {}}
    for b, row in enumerate(ids.tolist()):
        for name, rows, factor in (("bag", row + row[:2], 1), ("table", [i for i in row if i], 2)):
            for i in rows:
                term = np.clip(factor * grad[b], -(limit := options.get("max_gradient", np.inf)), limit)
                found[name][i] = found[name].get(i, 0) + term
    for name, table in tables.items():
        oracle.update(table, found[name], "Adam", **options)
        rig.assert_close(model.get_submodule(name).weight, table.weight)


@pytest.mark.parametrize("backend", [None, slow("inductor"), "tbe"])
@pytest.mark.parametrize("breaks", [False, slow(True)], ids=["whole", "broken"])
def test_each_touched_row_is_updated_once_however_the_model_is_run(fast_device, backend, breaks):
    model = Pair(breaks).to(fast_device)
    tables = {name: oracle.Table(rig.as_numpy(table.weight), "sum", None) for name, table in model.named_children()}
    optimizer = tbe.optim.Adam(model, lr=0.1)
    run = torch.compile(model, backend=backend, fullgraph=not breaks, dynamic=True) if backend else model
    for B in (5, 4, 7):
        ids, grad = ids_on(fast_device, B), torch.randn(B, 3, device=fast_device)
        run(ids).backward(grad)
        optimizer.step()
        expect_step(model, tables, ids, grad, lr=0.1)


def test_max_gradient_clamps_the_modules_output_as_it_does_eagerly(triton_device):
    model, ids, grad = Pair().to(triton_device), ids_on(triton_device), torch.randn(5, 3, device=triton_device)
    tables = {name: oracle.Table(rig.as_numpy(table.weight), "sum", None) for name, table in model.named_children()}
    tbe.optim.Adam(model, lr=0.1, eps=1.0, max_gradient=0.5, in_backward=True)
    torch.compile(model, backend=Rewritten())(ids).backward(grad)
    expect_step(model, tables, ids, grad, lr=0.1, eps=1.0, max_gradient=0.5)


@pytest.mark.slow
def test_a_compiled_model_follows_its_tables_from_one_optimizer_to_another(fast_device):
    """Two instances share the graphs, and one batch holds tables of two optimizers, or of none."""
    models, ids = [Pair().to(fast_device) for _ in range(2)], ids_on(fast_device)
    runs = [torch.compile(model, backend="tbe", fullgraph=True) for model in models]
    twins = copy.deepcopy(models)
    for change in (
        lambda m: None,
        lambda m: tbe.optim.SGD(m, lr=0.1, exclude=m.bag, in_backward=True),
        lambda m: tbe.optim.SGD(m.bag, lr=0.3, in_backward=True),
        lambda m: tbe.optim.Adam(m, lr=0.1, in_backward=True),
    ):
        for model, run, twin in zip(models, runs, twins, strict=True):
            for each in (model, twin):
                change(each)
                each.zero_grad()
            run(ids).square().sum().backward()
            twin(ids).square().sum().backward()
            assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
            assert_close(model.state_dict(), twin.state_dict())


def test_the_module_keeps_its_looks_and_a_copy_is_stock_again():
    model = Pair()
    before = repr(model), list(model.state_dict()), list(map(id, model.parameters()))
    optimizer = tbe.optim.SGD(model, lr=0.1)
    assert (repr(model), list(model.state_dict()), list(map(id, model.parameters()))) == before
    assert isinstance(model.table, Scaled)
    assert not list(tbe.dense_parameters(model))

    torch.save(model, file := io.BytesIO())
    assert b"tbe" not in file.getvalue()
    for clone in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (type(clone.bag), type(clone.table)) == (nn.EmbeddingBag, Scaled)
        clone(ids_on("cpu")).sum().backward()
        assert clone.bag.weight.grad.any()
        assert torch.equal(clone.bag.weight, model.bag.weight)

    clone, optimizer = copy.deepcopy((model, optimizer))
    clone(ids_on("cpu")).sum().backward()
    optimizer.step()
    assert clone.bag.weight.grad is None
    assert not torch.equal(clone.bag.weight, model.bag.weight)


def test_training_resumes_from_state_dicts():
    first, second, ids = Pair(), Pair(), ids_on("cpu")
    optimizers = [tbe.optim.Adam(model, lr=0.1, in_backward=True) for model in (first, second)]
    first(ids).sum().backward()
    second.load_state_dict(copy.deepcopy(first.state_dict()), assign=True)
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    for model in (first, second):
        model(ids).square().sum().backward()
    rig.assert_same_bits(rig.snapshot(first, optimizers[0]), rig.snapshot(second, optimizers[1]))
    assert optimizers[1].state[second.bag.weight]["step"] == 2


def test_modules_that_share_a_weight_share_its_update():
    model = Pair()
    model.table.weight = model.bag.weight
    train_alike(model, [ids_on("cpu")] * 2, None, fused=True)


def test_a_frozen_table_stands_still():
    model = Pair()
    tbe.optim.Adam(model, lr=0.1, in_backward=True)
    model.bag.requires_grad_(False)
    before = copy.deepcopy(model)
    model(ids_on("cpu")).sum().backward()
    assert torch.equal(model.bag.weight, before.bag.weight)
    assert not torch.equal(model.table.weight, before.table.weight)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mode": "max"}, 'mode="max"'),
        ({"max_norm": 1.0}, "max_norm"),
        ({"scale_grad_by_freq": True}, "scale_grad_by_freq"),
        ({"dtype": torch.float64}, "torch.float64"),
    ],
)
def test_a_table_that_cannot_be_fused_is_refused_by_name(options, reason):
    model = nn.ModuleDict({"good": nn.Embedding(9, 3), "bad": nn.EmbeddingBag(9, 3, **options)})
    with pytest.raises(tbe.errors.ConfigError, match=f"'bad' has {reason}.*exclude="):
        tbe.optim.SGD(model)
    assert type(model.good) is nn.Embedding
    tbe.optim.SGD(model, exclude=model.bad)
    assert list(map(id, tbe.dense_parameters(model))) == [id(model.bad.weight)]


def test_a_frozen_table_that_cannot_be_fused_is_left_alone():
    model = nn.ModuleList([nn.Embedding(9, 3), nn.Embedding.from_pretrained(torch.ones(9, 3, dtype=torch.float64))])
    tbe.optim.SGD(model)
    assert type(model[1]) is nn.Embedding


@pytest.mark.parametrize("stock", [False, True])
def test_released_tables_get_gradients_again(stock):
    module = nn.EmbeddingBag(9, 3, include_last_offset=True) if stock else tbe.EmbeddingBags([tbe.Table(9, 3)])
    cls, optimizer, before = type(module), tbe.optim.SGD(module), rig.snapshot(module)
    optimizer.release()
    module(torch.tensor([4]), torch.tensor([0, 1])).sum().backward()
    assert type(module) is cls
    assert [p.grad.sum() for p in tbe.dense_parameters(module)] == [3]
    rig.assert_same_bits(rig.snapshot(module), before)
    with pytest.raises(tbe.errors.UsageError, match="were released"):
        optimizer.step()


def test_a_lookup_that_goes_round_the_module_trains_too():
    optimizer = tbe.optim.SGD(table := nn.Embedding(9, 3), lr=1.0)
    expected = table.weight.detach() - (torch.arange(9) == 4)[:, None].float()
    nn.functional.embedding(torch.tensor([4]), table.weight).sum().backward()
    with pytest.warns(tbe.SlowPathWarning):
        optimizer.step()
    assert_close(table.weight, expected)


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.EmbeddingBag(9, 3, mode="sum", include_last_offset=True), nn.EmbeddingBag(5, 3, mode="sum")

    def forward(self, ids, a, b):
        return torch.cat([self.a(ids, a), self.b(ids, b)], 1)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("ids", "a", "b", "error", "message"),
    [
        ([1, 7, 2], [0, 1, 3], [0, 1], IndexError, "is 7, but table 'b' has 5 rows"),
        ([1, 1, 2], [0, 1, 2], [0, 1], ValueError, "table 'a'"),
        ([1, 1, 2], [0, 1, 3], [1, 2], ValueError, "table 'b'"),
        ([1, 1, 2], [0, 1, 3], [0, 4], ValueError, "table 'b'"),
    ],
)
def test_a_bad_batch_names_its_table_and_changes_nothing(batched, ids, a, b, error, message):
    model = Ragged()
    before = rig.snapshot(model, optimizer := tbe.optim.SGD(model, in_backward=True))
    run = torch.compile(model, backend=Rewritten()) if batched else model
    with pytest.raises(error, match=message) as raised:
        run(*map(torch.tensor, (ids, a, b))).sum().backward()
    assert isinstance(raised.value, tbe.Error)
    rig.assert_same_bits(rig.snapshot(model, optimizer), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 2),), "not float32"),
        (([[1]],), "input must be a tensor"),
        ((torch.tensor([1]),), "no offsets"),
        ((torch.tensor([[1]]), torch.tensor([0])), "2-D ids alone"),
        ((torch.tensor([1]), torch.tensor([0.0])), "int64 offsets"),
        ((torch.tensor([[1, 2]]), None, torch.ones(2, 1)), "one per id"),
    ],
)
def test_arguments_that_the_stock_module_refuses_are_refused(arguments, message):
    tbe.optim.SGD(bag := nn.EmbeddingBag(9, 3, mode="sum"))
    with pytest.raises(tbe.Error, match=message):
        bag(*arguments)


@pytest.mark.slow
def test_a_warm_cache_serves_no_graph_of_another_optimizer():
    """The first run does not import the package, so it also finds the back end by its entry point."""
    script = """if True:
        import sys, torch
        model = torch.nn.ModuleList(torch.nn.Embedding.from_pretrained(torch.zeros(3, 3), False) for _ in "ab")
        run = lambda ids: model[0](ids) + model[1](ids)
        for name in sys.argv[1:]:
            if name != "none":
                import tbe_inductor
                getattr(tbe_inductor.optim, name)(model, lr=0.5, in_backward=True)
            torch.compiler.reset()
            torch.compile(run, backend="tbe")(torch.tensor([1, 1])).sum().backward()
            print(model[1].weight[1, 0].item(), model[1].weight.grad is None)
    """
    for names, expected in (("none SGD", "0.0 False -1.0 True"), ("Adagrad SGD", "-0.5 True -1.5 True")):
        result = subprocess.run([sys.executable, "-c", script, *names.split()], capture_output=True, text=True)
        assert result.stdout.split() == expected.split(), result.stderr
