import itertools

import pytest
import torch

import tbe_inductor as tbe

from ..rig import assert_same_bits

SPACING = {torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}  # just above 1
DTYPES = pytest.mark.parametrize("dtype", SPACING, ids=str)


def train(device, dtype, start, change, steps=1, rows=64, seed=0, compiled=False, **options):
    """The table after adding `change` to every element, `steps` times."""
    torch.manual_seed(seed)
    bags = tbe.EmbeddingBags([tbe.Table(rows, 64, dtype=dtype)], device=device)
    optimizer = tbe.optim.SGD(bags, lr=1.0, **options)
    weight = bags.table_weights()[0].detach().fill_(start)
    forward = torch.compile(bags, fullgraph=True, dynamic=True) if compiled else bags
    for _ in range(steps):
        output = forward(torch.arange(rows, device=device), torch.arange(rows + 1, device=device))
        output.backward(torch.full_like(output, -change))
        optimizer.step()
    return weight.double()


@DTYPES
def test_rounding_picks_a_neighbour_without_bias(device, compiled, dtype):
    for sign, fraction in itertools.product((1, -1), (0.1, 0.75)):
        table = train(device, dtype, sign, sign * fraction * SPACING[dtype], compiled=compiled)
        moved = (table.abs() - 1) / SPACING[dtype]
        assert moved.unique().tolist() == [0, 1]
        deviation = (fraction * (1 - fraction)) ** 0.5
        assert abs(moved.mean() - fraction) < 4 * deviation / 64
        # Neither a row nor a column shares its draws.
        assert max((moved.mean(axis) - fraction).abs().max() for axis in (0, 1)) < 4.5 * deviation / 8


def test_float16_subnormals_are_unbiased_too(device):
    moved = train(device, torch.float16, 0, 0.3 * 2.0**-24) / 2.0**-24
    assert moved.unique().tolist() == [0, 1]
    assert abs(moved.mean() - 0.3) < 0.03


@DTYPES
@pytest.mark.slow
def test_updates_too_small_for_round_to_nearest_accumulate(device, dtype):
    arguments = device, dtype, 1, SPACING[dtype] / 5, 20, 8
    assert (train(*arguments, stochastic_rounding=False) == 1).all()
    moved = (train(*arguments) - 1) / SPACING[dtype]
    assert abs(moved.mean() - 4) < 0.35
    assert abs(moved.var() - 20 * 0.2 * 0.8) < 1  # as of 20 independent draws


@DTYPES
def test_exact_values_and_infinities_are_kept(device, dtype):
    assert (train(device, dtype, 1, 2 * SPACING[dtype], rows=4) == 1 + 2 * SPACING[dtype]).all()
    assert (train(device, dtype, 1, float("inf"), rows=4) == float("inf")).all()


def test_torchs_seed_decides_the_draws(device):
    first, again, other = (train(device, torch.bfloat16, 1, 0.003, rows=8, seed=seed) for seed in (1, 1, 2))
    assert_same_bits(first, again)
    assert not torch.equal(first, other)
