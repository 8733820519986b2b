"""What the lookup's kernel does for its neighbours in the graph."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import tbe_inductor as tbe

from .. import oracle
from ..rig import Rig, assert_close


def run(rig, after, *more):
    """Checks `after(lookup, *more)`, compiled, and returns the lines of its output code that allocate and launch."""
    call = rig.draw(B=5)
    size, terms = rig.terms(call)
    pooled = torch.from_numpy(oracle.lookup(size, terms)).view(5, -1).to(rig.device, torch.float32)
    compiled = torch.compile(lambda *args: after(rig.module(*args[:2]), *args[2:]), fullgraph=True, dynamic=True)
    with torch.no_grad():
        output, (code,) = run_and_get_code(compiled, call.indices, call.offsets, *more)
    expected = after(pooled, *more)
    assert (output.dtype, output.shape) == (expected.dtype, expected.shape)
    assert_close(output, expected.double().cpu().numpy())
    body = re.search(r"def call\(.*?return \(", code, re.DOTALL)[0]
    body = re.sub(r"empty_strided\w*\(\(1, ", "", body)  # Triton's spare row for the sums of long bags
    return re.findall(r"empty_strided(?=.*float)|(?:cpp|triton_(?:poi|per|red))_fused(?=\w*(?:\.run)?\()", body)


@pytest.mark.parametrize(
    "after",
    [lambda x: (x * 0.5 + 1).relu().to(torch.bfloat16), lambda x: F.gelu(x) + F.leaky_relu(x).tanh() * F.silu(x)],
    ids=["scale, relu and cast", "activations"],
)
def test_the_pointwise_work_that_follows_is_done_by_the_lookup(device, after):
    assert run(Rig(device), after) == ["empty_strided"]


@pytest.mark.parametrize("into_cat", [False, True])
@pytest.mark.slow
def test_a_bias_a_mask_and_a_division_by_the_length_are_too(device, into_cat):
    rig = Rig(device, tables=[tbe.Table(9, 12), tbe.Table(5, 12)])
    bias, mask, lengths = torch.randn(24).half(), torch.rand(5, 1) > 0.5, torch.randint(1, 9, (2, 5)).T

    def after(x, bias, mask, lengths):
        x = (torch.where(mask, x + bias, 0.5).view(-1, 2, 12) / lengths[..., None]).flatten(1)
        return torch.cat([x, bias.float().expand_as(x)], 1) if into_cat else x

    lines = run(rig, after, *(operand.to(device) for operand in (bias, mask, lengths)))
    assert (lines.count("empty_strided"), len(lines)) == (1, 1 + into_cat)


def test_an_operand_may_have_any_layout(fast_device):
    operands = torch.randn(27, 5).T, torch.randn(()), torch.randn(5, 54)[:, ::2]
    run(Rig(fast_device), lambda x, a, b, c: (x * a - b).maximum(c), *(operand.to(fast_device) for operand in operands))


def test_work_that_needs_more_than_the_element_is_left_to_inductor(fast_device):
    def after(x):
        x = x * 2
        return x.exp() / (1 + x.abs().sum(1, keepdim=True))

    assert any("fused" in line for line in run(Rig(fast_device), after))


def test_the_lookup_writes_into_its_slice_of_a_cat(device):
    dense = torch.randn(5, 13, device=device)
    lines = run(Rig(device), lambda x, dense: torch.cat([dense, x.relu(), dense], 1), dense)
    assert lines.count("empty_strided") == 1


def test_training_through_an_epilogue_and_a_cat(device):
    rig = Rig(device).attach()

    def forward(indices, offsets, _):
        pooled = rig.module(indices, offsets) * 4
        return torch.cat([torch.ones_like(offsets[: len(pooled), None], dtype=torch.float32), pooled], 1)

    compiled = torch.compile(forward, fullgraph=True, dynamic=True)
    rig.forward = lambda *args: compiled(*args)[:, 1:] / 4
    for B in (4, 6):
        rig.train(rig.draw(B))
