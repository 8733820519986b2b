import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import tbe_inductor as tbe
from tbe_inductor.ops import library
from tbe_inductor.runtime import loader
from tbe_inductor.templates import Variant, render

from .. import oracle
from ..rig import Call, Rig, assert_close, assert_same_bits, our_python, slow, snapshot


def counted(rig, function=None):
    counter = CompileCounterWithBackend("inductor")
    rig.forward = torch.compile(function or rig.module, backend=counter, fullgraph=True, dynamic=True)
    return counter


def test_the_output_code_holds_and_runs_the_text_that_eager_calls_run(device, monkeypatch):
    rig, texts, load = Rig(device), {}, loader.load
    monkeypatch.setattr(loader, "load", lambda variant: texts.setdefault(variant, render(variant)) and load(variant))
    rig.train(rig.draw(weighted=True))
    assert sorted(variant.op for variant in texts if isinstance(variant, Variant)) == [
        "lookup",
        "update",
        "weight_grad",
    ]

    monkeypatch.setattr(loader, "load", lambda variant: pytest.fail("a kernel came from outside the graph"))
    counted(rig)
    code = "\n".join(run_and_get_code(rig.train, rig.draw(weighted=True))[1])
    for variant, text in texts.items():
        if (variant.backend, variant.op) == ("triton", "lookup"):  # Inductor writes its signature and its stores
            text = text[text.index("def fetch_rows") : text.index("def sum_segments_kernel")].rpartition("@triton")[0]
        assert text in code


@pytest.mark.parametrize("tables", [1, slow(70)])
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_a_forward_calls_no_python_of_ours(device, tables, stock):
    rig = Rig(device, tables=[tbe.Table(3 + t, 12) for t in range(tables)])
    call, weights = rig.draw(B=2, shortest=2, longest=2), rig.module.table_weights()

    def loop(indices, _):
        pairs = zip(indices.view(tables, 2, 2), weights, strict=True)
        return torch.cat([torch.nn.functional.embedding_bag(ids, weight, mode="sum") for ids, weight in pairs], 1)

    compiled = torch.compile(loop if stock else rig.module, backend="tbe", fullgraph=True)
    with torch.no_grad():
        compiled(call.indices, call.offsets)
        with our_python() as called:
            output = compiled(call.indices, call.offsets)
    assert_close(output, oracle.lookup(*rig.terms(call)))
    assert set(called) <= {"forward"}  # the frame that Dynamo has replaced


@pytest.mark.slow
def test_the_cpp_wrapper_trains_and_names_errors():
    rig = Rig(bounds_check="warn").attach(only=["a"])
    rig.forward = torch.compile(rig.module, fullgraph=True, dynamic=True, options={"cpp_wrapper": True})
    rig.train(call := rig.draw(4, shortest=1, weighted=True))
    with pytest.raises(tbe.errors.OffsetsError, match="must start at 0"):
        rig.run(Call(call.indices, call.offsets + 1, call.weights))
    call.indices[0] = 99
    with pytest.warns(tbe.errors.IdWarning, match=r"indices\[0\] is 99"):
        rig.train(call)


def test_twenty_batch_sizes_and_rates_need_one_compilation(device):
    rig = Rig(device).attach()
    counter = counted(rig)
    for step, B in enumerate([5, *range(2, 5), *range(6, 22)]):
        rig.set_lr(0.1 / (step + 1))
        rig.train(rig.draw(B, shortest=1, longest=2))
    assert counter.frame_count == 1


def test_new_variable_batch_sizes_need_no_compilation(device):
    rig = Rig(device).attach()
    counter = counted(rig)
    for sizes in (
        [[2, 3], [4, 5], [6, 7]],
        [[1, 0], [0, 0], [2, 2]],
        [[3, 3], [3, 3], [3, 3]],
        [[0, 1], [1, 1], [5, 0]],
    ):
        rig.train(rig.draw(shortest=1, longest=2, weighted=True, batch_sizes=sizes))
    assert counter.frame_count == 1


def test_variable_batch_sizes_may_be_a_tensor(device):
    rig = Rig(device).attach()
    counter = counted(rig)
    for sizes in ([[2, 3], [1, 1], [0, 2]], [[1, 0], [0, 0], [2, 2]]):
        call = rig.draw(shortest=1, batch_sizes=sizes)
        rig.train(call, run=lambda c: [rig.forward(c.indices, c.offsets, batch_sizes=torch.tensor(c.batch_sizes))])
    assert counter.frame_count == 1


@pytest.mark.parametrize("pooled", [True, False])
def test_the_number_of_ids_may_be_unbacked_and_zero(device, pooled):
    rig = (Rig(device) if pooled else Rig(device, tables=[tbe.Table(9, 12)], pooled=False)).attach()

    def sliced(padded, offsets, weights):
        N = offsets[-1].item()
        torch._check(N >= 0)
        torch._check(padded.shape[0] >= N)
        return rig.module(padded[:N], offsets, weights[:N] if pooled else None)

    def run(call):
        padding = (0, 50 - len(call.indices))
        weights = torch.nn.functional.pad(call.weights, padding) if pooled else None
        return [rig.forward(torch.nn.functional.pad(call.indices, padding, value=-1), call.offsets, weights)]

    counter = counted(rig, sliced)
    for longest in (3, 0, 1):
        rig.train(rig.draw(longest=longest, weighted=pooled), run=run)
    assert counter.frame_count == 1


def test_empty_batches_compile(device):
    rig = Rig(device, compiled=True).attach()
    rig.train(rig.draw(longest=0, weighted=True))
    rig.train(rig.draw(B=0))


def test_one_graph_trains_each_instance_and_not_another():
    rig = Rig().attach(in_backward=True)
    twin = copy.deepcopy(rig.module)
    tbe.optim.RowwiseAdagrad(twin, lr=0.1, in_backward=True)
    counter = counted(rig, lambda module, call: module(call.indices, call.offsets).sum())
    call, before = rig.draw(), snapshot(twin)
    rig.forward(rig.module, call).backward()
    assert_same_bits(snapshot(twin), before)
    assert not snapshot(rig.module)[0].equal(before[0])
    rig.forward(twin, call).backward()
    assert_same_bits(snapshot(twin), snapshot(rig.module))
    assert counter.frame_count == 1


def test_attaching_or_replacing_an_optimizer_after_compiling_takes_effect():
    rig = Rig(compiled=True)
    rig.train(rig.draw())
    for name in ("SGD", "RowwiseAdagrad"):
        rig.optimizers.clear()
        for table in rig.tables.values():
            table.steps = 0
        rig.attach(name).train(rig.draw())


def between_matmuls(look_up, x, matrix):
    """Inductor would reuse each gradient's buffer for the next."""
    for shift in range(3):
        x = (x + look_up(shift)) @ matrix @ matrix
    return x


def beside_a_scatter(look_up, x, matrix):
    """The scatter's backward would zero rows of the lookup's gradient in place."""
    x = x @ matrix
    x[torch.arange(2, device=x.device) * 3] = 0.0
    return (x + look_up(0)) @ matrix


def before_a_split(look_up, x, matrix):
    """One gradient is a view of a concatenation's buffer, which would be reused."""
    first, second = (torch.cat([x, x]) @ matrix @ matrix @ matrix).split(4)
    return (first + look_up(0)) @ matrix + (second + look_up(1)) @ matrix.T


@pytest.mark.parametrize("model", [between_matmuls, slow(beside_a_scatter), slow(before_a_split)])
def test_a_gradient_outlives_the_graph_that_submitted_it(device, model):
    bags = tbe.EmbeddingBags([tbe.Table(9, 12)], device=device)
    twin, matrix = copy.deepcopy(bags), torch.randn(12, 12, device=device) / 3
    x = torch.randn(4, 12, device=device, requires_grad=True)
    ids, offsets = torch.tensor([1, 5, 5, 2], device=device), torch.arange(5, device=device)

    def loss(bags):
        return model(lambda shift: bags((ids + shift) % 9, offsets), x, matrix).square().sum()

    for module, function in ((bags, loss), (twin, torch.compile(loss, fullgraph=True))):
        optimizer, before = tbe.optim.SGD(module, lr=0.01), snapshot(module)
        function(module).backward()
        optimizer.step()
        assert not snapshot(module)[0].equal(before[0])
    torch.testing.assert_close(snapshot(twin), snapshot(bags))


def test_a_cached_graph_is_reused_only_by_the_same_source_on_the_same_kind_of_cpu(monkeypatch):
    def hits():
        torch.compiler.reset()
        counters.clear()
        rig = Rig(compiled=True).attach()
        rig.train(Call(torch.tensor([0, 1, 2]), torch.arange(4)))
        return counters["inductor"]["fxgraph_cache_hit"]

    hits()
    assert hits() == 2
    edited = str(torch.Generator().seed())
    monkeypatch.setattr(library, "digest", lambda: edited)
    assert hits() == 0
    monkeypatch.setattr(library, "cpu_stamp", lambda: "another CPU")
    assert hits() == 0
