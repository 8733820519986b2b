"""What only a GPU can show. The rest of the suite runs there too, as its `gpu` cases: `pytest -m gpu`.

Programs under CUDA graphs are in cuda/test_cuda_graphs.py, which the simulator can run as well.
"""

from unittest import mock

import pytest
import torch
from torch.utils import cpp_extension

import tbe_inductor as tbe

from .cuda.test_cuda_graphs import Ranker
from .rig import Rig, assert_same_bits, snapshot

pytestmark = pytest.mark.gpu


def test_a_training_step_never_waits_for_the_gpu(compiled):
    rig = Rig("cuda", compiled).attach("Adam", in_backward=True)
    rig.train(rig.draw())
    calls = rig.draw(), rig.draw()
    rig.set_lr(0.02)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rig.run(calls[0]).sum().backward()
        sum(rig.run(call).sum() for call in calls).backward()
        rig.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [int(state["step"]) for state in rig.optimizer.state.values()] == [3, 3]


def test_a_whole_step_is_replayed_and_never_waits():
    model = Ranker(shared=True).cuda()
    optimizer = tbe.optimize(model, torch.optim.Adam(model.parameters()))
    batch = torch.randint(9, (6, 3), device="cuda"), torch.randint(9, (6,), device="cuda")

    @torch.compile(backend="tbe", mode="reduce-overhead", fullgraph=True)
    def step(*batch):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()

    replay = mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        for _ in range(5):
            step(*batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with replay as replayed:
                step(*batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert replayed.call_count == 1


def test_a_package_of_a_quantised_stock_bag(tmp_path):
    if not (cpp_extension.CUDA_HOME or cpp_extension.ROCM_HOME):
        pytest.skip("building a package needs the GPU's toolkit")
    model = tbe.quantize(torch.nn.Sequential(torch.nn.EmbeddingBag(50, 16, mode="sum")), "int8").cuda()
    ids = torch.randint(50, (6, 3), device="cuda")
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (ids,)), package_path=f"{tmp_path}/m.pt2"
    )
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(ids), model(ids))


@pytest.mark.parametrize("in_backward", [False, True])
def test_cuda_graphs_skip_no_update(in_backward):
    rig = Rig("cuda").attach(in_backward=in_backward)
    rig.forward = torch.compile(rig.module, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        rig.train(rig.draw(shortest=2, longest=2))


def test_a_lookup_on_a_side_stream_is_waited_for():
    rig, side = Rig("cuda").attach(in_backward=True), torch.cuda.Stream()

    def run(call):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            output = rig.run(call)
            output.register_hook(lambda grad: torch.cuda._sleep(10**8) or grad * 1)
        torch.cuda.current_stream().wait_stream(side)
        return [output]

    rig.train(rig.draw(), run=run)


def test_reduce_overhead_trains_as_eager_does():
    results = []
    for mode in (None, "reduce-overhead"):
        torch.manual_seed(0)
        rig, dense = Rig("cuda").attach(), torch.randn(27, 4, device="cuda")

        def loss(indices, offsets, rig=rig, dense=dense):
            return (rig.module(indices, offsets) @ dense).square().mean()

        forward = torch.compile(loss, mode=mode, fullgraph=True) if mode else loss
        for call in [rig.draw(B=32, shortest=3, longest=3) for _ in range(8)]:
            torch.compiler.cudagraph_mark_step_begin()
            rig.optimizer.zero_grad()
            forward(call.indices, call.offsets).backward()
            rig.optimizer.step()
        results.append(snapshot(rig.module, rig.optimizer))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def hot_rows():
    """A rig, and a batch whose runs are of every length from one id to tens of thousands."""
    rig = Rig("cuda", tables=[tbe.Table(50_000, 128), tbe.Table(3, 16)]).attach()
    ids = [(torch.rand(16_384 * 8) ** 8 * rows).long().clamp(max=rows - 1) for rows in (50_000, 3)]
    return rig, rig.call(torch.cat(ids), [8] * 2 * 16_384), torch.randn(16_384, 144, device="cuda")


def step_from_the_start(rig, call, grad, start):
    state = [tensor for entry in rig.optimizer.state.values() for tensor in entry.values()]
    for tensor, value in zip((*rig.module.parameters(), *state), start, strict=True):
        tensor.detach().copy_(value)
    rig.optimizer.zero_grad()
    output = rig.run(call)
    output.backward(grad)
    rig.optimizer.step()
    return [output.detach(), *snapshot(rig.module, rig.optimizer)]


def test_a_hundred_repeats_with_hot_rows_give_identical_bits():
    rig, call, grad = hot_rows()
    start = snapshot(rig.module, rig.optimizer)
    first = step_from_the_start(rig, call, grad, start)
    assert not torch.equal(first[1], start[0])
    for _ in range(100):
        assert_same_bits(step_from_the_start(rig, call, grad, start), first)
