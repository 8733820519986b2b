"""What only a GPU can show. The rest of the suite runs there too, as its `gpu` cases: `pytest -m gpu`."""

import pytest
import torch

import tbe_inductor as tbe

from .rig import Rig, assert_same_bits, snapshot

pytestmark = pytest.mark.gpu


def test_a_training_step_never_waits_for_the_gpu(compiled):
    rig = Rig("cuda", compiled).attach("Adam")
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


def test_cuda_graphs_skip_no_update():
    rig = Rig("cuda").attach()
    rig.forward = torch.compile(rig.module, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        rig.train(rig.draw(shortest=2, longest=2))


def test_a_lookup_on_a_side_stream_is_waited_for():
    rig, side = Rig("cuda").attach(), torch.cuda.Stream()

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
    output = rig.run(call)
    output.backward(grad)
    return [output.detach(), *snapshot(rig.module, rig.optimizer)]


def test_a_hundred_repeats_with_hot_rows_give_identical_bits():
    rig, call, grad = hot_rows()
    start = snapshot(rig.module, rig.optimizer)
    first = step_from_the_start(rig, call, grad, start)
    assert not torch.equal(first[1], start[0])
    for _ in range(100):
        assert_same_bits(step_from_the_start(rig, call, grad, start), first)
