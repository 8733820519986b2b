"""What only a GPU can show. The rest of the suite runs there too, as its `gpu` cases: `pytest -m gpu`."""

import pytest
import torch

from .rig import Rig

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
