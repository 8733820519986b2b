"""The CUDA output code of our ops, executed against the oracle: in the simulator, or on a card if there is one."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn

import tbe_inductor as tbe
from tbe_inductor import errors
from tbe_inductor.lowerings import templates

from .. import oracle
from ..optim.test_optimize import OPTIMIZERS
from ..rig import Rig, as_numpy, assert_close, assert_same_bits, our_python, snapshot
from ..serving.rig import Served
from ..test_programs import MOVIELENS, ROOT
from .card import batch_lookups, moved
from .cpp import check_syntax
from .output_code import calls, partitions

IDS, LENGTHS = [1, 2, 3, 4, 0, 1, 22, 5], [2, 1, 1, 2, 0, 2]


def on_gpu(gpu, rig, **options):
    rig.forward = gpu.compile(lambda *args, **kwargs: rig.module(*args, **kwargs), **options)
    return rig


def test_the_lookup_and_both_gradients_are_templates(gpu):
    rig = on_gpu(gpu, Rig(gpu.device))
    for B in (5, 2):
        rig.train(rig.draw(B, shortest=1, weighted=True))
    forward, backward = gpu.codes
    assert "def pool_bags(" in forward
    assert all(f"    {name}_kernel(" in backward for name in ("weight_grad", "collect", "update0", "update1"))
    assert not [name for name in calls(forward) + calls(backward) if "tbe_inductor" in name]
    assert not gpu.syncs


@pytest.mark.parametrize(
    ("rig", "options"),
    [
        (Rig, {"batch_sizes": [[2, 3], [4, 5], [6, 7]]}),
        (partial(Rig, tables=[tbe.Table(9, 5), tbe.Table(4, 5, dtype=torch.float16)], pooled=False), {}),
        (partial(Rig, tables=[tbe.Table(3 + t % 7, 4) for t in range(150)]), {"B": 2, "longest": 1}),
        (Served, {}),
    ],
    ids=["variable batch", "unpooled", "150 tables", "quantised"],
)
def test_a_forward_is_one_partition_and_calls_no_python_of_ours(gpu, rig, options):
    rig = on_gpu(gpu, rig(gpu.device), mode="reduce-overhead")
    call = rig.draw(shortest=1, **options)
    with torch.no_grad():
        rig.run(call)
        with our_python() as called:
            output = rig.run(call)
    assert_close(output, oracle.lookup(*rig.terms(call)))
    assert (called, gpu.syncs, partitions(*gpu.codes)) == ([], [], 1)


def test_max_autotune_chooses_among_launches_of_the_lookup_alone(gpu, monkeypatch):
    monkeypatch.setattr(templates, "_LOOKUP_WARPS", (4, 1, 2))  # the simulator takes the first
    rig = on_gpu(gpu, Rig(gpu.device, tables=[tbe.Table(9, 64)]), mode="max-autotune-no-cudagraphs")
    rig.train(rig.draw(5, shortest=1))
    forward, backward = gpu.codes
    assert re.findall(r"configs=\[(.*)\],\n +filename", forward) == [
        ", ".join(str({"num_warps": warps, "num_stages": 1}) for warps in (4, 1, 2))
    ]
    assert "{'mutated_arg_names': ['arg_errors']}" in forward
    assert "user_autotune" not in backward


@pytest.mark.parametrize("dtype", ["int4", "fp8"])
def test_a_long_bag_is_summed_in_segments(gpu, dtype):
    bags = tbe.quantize(tbe.EmbeddingBags([tbe.Table(50, 64)], device=gpu.device), dtype)
    ids, offsets = moved(gpu, torch.randint(50, (2100,)), torch.tensor([0, 3, 40, 40, 2098, 2100]))
    with torch.no_grad():
        output = gpu.compile(lambda *batch: bags(*batch))(ids, offsets)
    expected = nn.functional.embedding_bag(ids, bags.table_weights()[0], offsets[:-1], mode="sum")
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)
    assert "    sum_segments_kernel(" in gpu.codes[0]


class DLRM(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.bottom, self.top = nn.Linear(5, 4), nn.Linear(12, 1)
        self.stock = nn.ModuleList(nn.EmbeddingBag(9, 4, mode="sum") for _ in range(2)) if stock else None
        self.bags = None if stock else tbe.EmbeddingBags([tbe.Table(9, 4), tbe.Table(9, 4)])

    def forward(self, dense, ids):
        if self.stock:
            pooled = [bag(own) for bag, own in zip(self.stock, ids, strict=True)]
        else:
            pooled = [self.bags(ids.flatten(), torch.arange(0, ids.numel() + 1, 3, device=ids.device))]
        return self.top(torch.cat([self.bottom(dense).relu(), *pooled], 1)).square().mean()


def plain_loss(parameters, dense, ids):
    bottom, bottom_bias, top, top_bias, *tables = parameters
    pooled = [table[own].sum(1) for table, own in zip(tables, ids, strict=True)]
    return (torch.cat([(dense @ bottom.T + bottom_bias).relu(), *pooled], 1) @ top.T + top_bias).square().mean()


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
@pytest.mark.slow
def test_a_dlrms_whole_step_is_one_partition(gpu, stock):
    model = DLRM(stock).to(gpu.device)
    expected = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    optimizer, sums = tbe.optim.RowwiseAdagrad(model, lr=0.1), torch.zeros(2, 9, 1, device=gpu.device)
    layers = list(tbe.dense_parameters(model))

    def step(dense, ids):
        loss = model(dense, ids)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for parameter in layers:
                parameter -= 0.1 * parameter.grad
        model.zero_grad()
        return loss.detach()

    compiled = gpu.compile(step, mode="reduce-overhead", before=batch_lookups)
    for number, B in enumerate((7, 11, 6)):
        batch, lr = moved(gpu, torch.randn(B, 5), torch.randint(9, (2, B, 3))), 0.2 / (number + 1)
        optimizer.param_groups[0]["lr"], loss = lr, plain_loss(expected, *batch)
        grads = torch.autograd.grad(loss, expected)
        with torch.no_grad():
            for parameter, grad in zip(expected[:4], grads, strict=False):
                parameter -= 0.1 * grad
            for table, total, grad in zip(expected[4:], sums, grads[4:], strict=True):
                table -= lr * grad / (total.add_(grad.square().mean(1, keepdim=True)).sqrt() + 1e-8)
        with torch._dynamo.config.patch(trace_autograd_ops=True), our_python() as called:
            torch.testing.assert_close(compiled(*batch), loss.detach(), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(list(model.parameters()), expected, rtol=1e-4, atol=1e-5)
        assert not (number and called)
    (code,) = gpu.codes
    assert (partitions(code), gpu.syncs) == (1, [])
    assert "empty_strided_cuda((9, 4)" not in code


def follows_eager(gpu, ours, theirs, batches):
    """Of two steps. Returns the one graph's code."""
    compiled = gpu.compile(ours, mode="reduce-overhead", before=batch_lookups)
    for number, batch in enumerate(batches):
        with torch._dynamo.config.patch(trace_autograd_ops=True), our_python() as called:
            compiled(*batch)
        theirs(*batch)
        assert number < 2 or not called
    assert (partitions(gpu.codes[-1]), gpu.syncs) == (1, [])
    return gpu.codes[-1]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.slow
def test_a_whole_step_under_optimize_moves_the_rows_that_torch_moves(gpu, name):
    def training(model, line):
        optimizer = OPTIMIZERS[name](model.parameters())
        optimizer = tbe.optimize(model, optimizer) if line else optimizer

        def step(*batch):
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()

        return step

    twin = copy.deepcopy(model := DLRM(stock=True).to(gpu.device))
    batches = [moved(gpu, torch.randn(B, 5), torch.randint(2, (2, B, 3)) + B - 4) for B in (7, 11, 6, 8)]
    code = follows_eager(gpu, training(model, True), training(twin, False), batches)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=2e-4, atol=2e-4)
    assert "sweep_kernel(" in code
    assert "empty_strided_cuda((9, 4)" not in code


@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs the MovieLens data")
@pytest.mark.slow
def test_the_movielens_model_gives_the_numbers_of_eager(gpu, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    movielens = pytest.importorskip("movielens")

    def training(model):
        tbe.optim.RowwiseAdagrad(model, lr=movielens.LR, in_backward=True)
        optimizer = torch.optim.Adam(tbe.dense_parameters(model), movielens.DENSE_LR)
        return movielens.training_step(model, tbe.optimize(model, optimizer))

    data = movielens.Data(movielens.read_ratings(MOVIELENS), torch.manual_seed(0))
    twin = copy.deepcopy(model := nn.Sequential(movielens.Fused(data), movielens.Head()).to(gpu.device))
    batches = [moved(gpu, data.features(rows), data.label[rows]) for rows in data.train[:100].split([24, 20, 30, 26])]
    follows_eager(gpu, training(model), training(twin), batches)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_whole_step_merges_repeated_calls(gpu):
    rig = Rig(gpu.device).attach("Adam", in_backward=False)

    def step(first, second):
        (rig.module(*first).sum() + rig.module(*second).sum()).backward()
        rig.optimizer.step()

    first, second = rig.draw(4, shortest=1), rig.draw(6, shortest=1, weighted=True)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        gpu.compile(step)((first.indices, first.offsets), (second.indices, second.offsets, second.weights.detach()))
    rig.pending = [(terms, as_numpy(torch.ones(size))) for size, terms in map(rig.terms, (first, second))]
    rig.expect_update()


def test_a_lookup_writes_into_the_cat_that_it_feeds(gpu):
    rig, (matrix, dense) = Rig(gpu.device), moved(gpu, torch.randn(31, 2), torch.randn(5, 4))
    call = rig.draw(5)
    compiled = gpu.compile(lambda dense, *batch: torch.cat([dense.sin(), rig.module(*batch).relu()], 1) @ matrix)
    with torch.no_grad():
        output = compiled(dense, call.indices, call.offsets)
    pooled = torch.from_numpy(oracle.lookup(*rig.terms(call))).to(dense).view(5, 27)
    torch.testing.assert_close(output, torch.cat([dense.sin(), pooled.relu()], 1) @ matrix, rtol=1e-4, atol=1e-4)
    assert not re.search(r"empty_strided_cuda\(\([^,]+, 27\)", *gpu.codes)


def test_inductor_fuses_tensor_operands_into_the_lookup(gpu):
    rig = Rig(gpu.device, tables=[tbe.Table(9, 8), tbe.Table(5, 8)])
    call, (bias, mask) = rig.draw(5), moved(gpu, torch.randn(16), torch.rand(5, 1) > 0.5)

    def after(pooled, offsets, bias, mask):
        lengths = offsets.diff().view(2, -1).T.clamp(min=1)
        return (((pooled + bias) * mask).view(-1, 2, 8) / lengths[..., None]).half()

    with torch.no_grad():
        output = gpu.compile(lambda i, o, *more: after(rig.module(i, o), o, *more))(
            call.indices, call.offsets, bias, mask
        )
    pooled = torch.from_numpy(oracle.lookup(*rig.terms(call))).view(5, 16).to(gpu.device)
    assert_close(output, as_numpy(after(pooled, call.offsets, bias, mask)))
    if torch.__version__ < "2.14":
        pytest.skip("this Inductor may not fuse through a view")
    assert {name[:10] for name in calls(*gpu.codes) if name.endswith(".run")} == {"triton_tem"}
    assert not re.search(r"empty_strided_cuda\(\(s.*float32", *gpu.codes)


def test_a_bad_batch_changes_nothing_and_is_raised_by_name_later(gpu):
    rig = Rig(gpu.device).attach()

    def step(indices, offsets):
        rig.optimizer.zero_grad()
        rig.module(indices, offsets).square().sum().backward()
        rig.optimizer.step()

    compiled, good = gpu.compile(step, mode="reduce-overhead"), rig.call(IDS, LENGTHS)
    before = snapshot(rig.module, rig.optimizer)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        compiled(torch.tensor([*IDS[:-1], 99], device=gpu.device), good.offsets)
        with pytest.raises(errors.IdError, match=r"indices\[7\] is 99, but table 'a'"):
            compiled(good.indices, good.offsets)
        compiled(good.indices, good.offsets.flip(0))
        with pytest.raises(errors.OffsetsError, match="must start at 0"):
            tbe.check(rig.module)
        with pytest.raises(errors.OffsetsError, match=r"needs T \* B \+ 1"):
            compiled(good.indices, torch.cat([good.offsets, good.offsets[-1:].repeat(2)]))
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    assert not gpu.syncs


@pytest.mark.parametrize("aot", [False, True], ids=["cpp_wrapper", "package"])
@pytest.mark.slow
def test_the_cpp_wrapper_launches_our_templates(simulator, aot):
    served, stock = Served(), DLRM(stock=True)
    call, batch = served.draw(shortest=1), (torch.randn(7, 5), torch.randint(9, (2, 7, 3)))
    with torch.no_grad():
        source = simulator.cpp_source(
            lambda i, o, *batch: (served.module(i, o), stock(*batch)),
            *(call.indices, call.offsets, *batch),
            aot=aot,
            before=batch_lookups,
        )
    check_syntax(source)
    assert source.count("TBE_CHECK(tbe::report(") == 2
    assert "call_triton_tem_" in source
    assert not aot or "PyImport" not in source


def test_building_a_package_reads_no_table_and_makes_none_up(simulator):
    """The graph computes a stock bag's offsets, so they would be real in a trial run whose addresses are not."""
    model = tbe.quantize(nn.Sequential(nn.EmbeddingBag(100_000, 16, mode="sum")), "int8")
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        source = simulator.cpp_source(lambda ids: model(ids).sin().sum(0), torch.randint(50, (6, 3)), aot=True)
    assert "call_triton_tem_" in source
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000 * 16
