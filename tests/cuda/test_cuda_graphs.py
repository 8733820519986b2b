"""Programs under `mode="reduce-overhead"`, against stock PyTorch. A card warms up, records, and then replays them."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import tbe_inductor as tbe

from ..rig import slow
from ..test_programs import ROOT
from .card import batch_lookups, moved
from .output_code import partitions

STEPS = 5


@torch.library.custom_op("tests::uncapturable", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def uncapturable(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("tests::listed", mutates_args=())
def listed(x: torch.Tensor) -> torch.Tensor:
    return x + 1


uncapturable.register_fake(torch.empty_like)
listed.register_fake(torch.empty_like)


def masked(x):
    x[x[:, 1] < 0] = x[0].cos()
    return x


@pytest.mark.parametrize(
    ("cut", "is_cut"), [(torch.neg, False), (masked, True), (listed, True), slow(uncapturable, True)]
)
def test_a_lookup_that_feeds_a_cat_is_right_wherever_the_graph_is_cut(gpu, cut, is_cut):
    bags = tbe.EmbeddingBags([tbe.Table(9, 4)], device=gpu.device)
    matrix, offsets = moved(gpu, torch.randn(8, 2), torch.arange(0, 11, 2))

    def forward(look_up, ids, dense):
        pooled = look_up(ids).relu()
        return torch.cat([cut(dense.sin()).exp(), pooled], 1) @ matrix

    compiled = gpu.compile(
        lambda *batch: forward(lambda ids: bags(ids, offsets), *batch),
        dynamic=False,
        mode="reduce-overhead",
        options={"custom_should_partition_ops": ["tests::listed"]},
    )
    (table,) = bags.parameters()
    for _ in range(STEPS):
        batch = moved(gpu, torch.randint(9, (10,)), torch.randn(5, 4))
        with torch.no_grad():
            expected = forward(lambda ids: table[ids.view(5, 2)].sum(1), *batch)
            torch.testing.assert_close(compiled(*batch), expected, rtol=1e-4, atol=1e-4)
    assert (partitions(*gpu.codes) > 1) == is_cut


class Ranker(nn.Module):
    """With `shared`, the two lookups read one table, and cannot be merged: only one of them pools."""

    def __init__(self, shared):
        super().__init__()
        self.seen, self.head = nn.Embedding(9, 4), nn.Linear(8, 1)
        self.offered = self.seen if shared else nn.Embedding(9, 4)

    def forward(self, seen, offered):
        return self.head(torch.cat([self.seen(seen).mean(1), self.offered(offered)], 1)).square().mean()


def train(model, optimizer, batches, compile_loss=lambda f: f, compile_step=lambda f: f):
    loss_of = compile_loss(lambda *batch: model(*batch))

    @compile_step
    def step(*batch):
        optimizer.zero_grad()
        loss_of(*batch).backward()
        optimizer.step()

    for batch in batches:
        step(*batch)
    return model.state_dict()


def check_training(device, shared, **compilers):
    twin = copy.deepcopy(model := Ranker(shared).to(device))
    batches = [(torch.randint(9, (6, 3)).to(device), torch.randint(9, (6,)).to(device)) for _ in range(STEPS)]
    optimizer = tbe.optimize(model, torch.optim.Adam(model.parameters(), 0.05, eps=1e-3))
    with torch._dynamo.config.patch(trace_autograd_ops="compile_step" in compilers):
        actual = train(model, optimizer, batches, **compilers)
    expected = train(twin, torch.optim.Adam(twin.parameters(), 0.05, eps=1e-3), batches)
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def under_cuda_graphs(gpu):
    return lambda function: gpu.compile(function, dynamic=False, mode="reduce-overhead", before=batch_lookups)


def test_optimize_trains_as_torch_does(gpu):
    check_training(gpu.device, shared=False, compile_loss=under_cuda_graphs(gpu))


def test_a_table_that_two_lookups_read_trains_as_torch_does(gpu):
    check_training(gpu.device, shared=True, compile_loss=under_cuda_graphs(gpu))


def test_a_whole_step_trains_as_torch_does(gpu):
    check_training(gpu.device, shared=True, compile_step=under_cuda_graphs(gpu))
    assert partitions(gpu.codes[-1]) == 1


FIRST_WHOLE_STEP = """
import torch
from tests.cuda import devices, test_cuda_graphs

with devices.backward_on_device_thread():
    compile_step = torch.compile(backend="aot_eager", fullgraph=True)
    test_cuda_graphs.check_training("cuda" if torch.cuda.is_available() else "cpu", True, compile_step=compile_step)
"""


@pytest.mark.parametrize("_", ["simulator", pytest.param("card", marks=pytest.mark.gpu)])
def test_the_first_whole_step_of_a_process_needs_no_config_in_its_backward(_):
    """In a process of its own, since what an earlier test has set up in torch would hide the fault."""
    result = subprocess.run([sys.executable, "-c", FIRST_WHOLE_STEP], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize(
    ("options", "keeps_sizes"),
    [({}, False), ({"triton.cudagraphs": True}, False), ({"triton.cudagraphs": True, "graph_partition": False}, True)],
)
def test_a_graph_that_is_recorded_whole_keeps_the_sizes_that_choose_its_recording(monkeypatch, options, keeps_sizes):
    given = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, inputs, **_: given.extend(inputs) or gm)
    with torch.no_grad():
        torch.compile(lambda x: x.sin(), backend="tbe", dynamic=True, options=options)(torch.ones(5))
    assert any(isinstance(value, torch.SymInt) for value in given) == keeps_sizes
