"""The edges of the Triton kernels' tiles."""

import pytest
import torch

import tbe_inductor as tbe

from .. import oracle
from ..rig import Rig, assert_close


@pytest.mark.parametrize("dim", [4, 64, 130])
def test_bags_that_start_and_end_anywhere_in_a_tile(triton_device, dim):
    rig = Rig(triton_device, tables=[tbe.Table(50, dim, pooling="mean", padding_idx=3)])
    lengths = [0, 19, 0, 0, 1, 8, 7, 0, 2]
    rig.module.requires_grad_(False)
    rig.backward(rig.call(torch.randint(50, (sum(lengths),)), lengths, weighted=True))


@pytest.mark.parametrize("batch_sizes", [None, [[4], [4]]])
def test_bags_that_fill_segments_are_summed_and_checked_once(triton_device, batch_sizes):
    """Segments are 512 ids. These bags start and end both on and off their edges."""
    tables = [tbe.Table(50, 3, pooling="mean"), tbe.Table(50, 5)]
    lengths, ids = [2, 510, 512, 1, 1200, 0, 600, 3], torch.randint(50, (2828,))
    rig = Rig(triton_device, tables=tables)
    rig.module.requires_grad_(False)
    call = rig.call(ids, lengths, weighted=True, batch_sizes=batch_sizes)
    assert_close(rig.run(call), oracle.lookup(*rig.terms(call)))
    ids[[0, 511, 512, 1030, 1536, 2047, 2048, 2827]] = 50
    with pytest.raises(tbe.errors.IdError, match="8 out of range in all"):
        rig.run(rig.call(ids, lengths, batch_sizes=batch_sizes)), tbe.check(rig.module)


def test_a_row_that_is_not_finite_stays_in_its_bag(triton_device):
    rig = Rig(triton_device, tables=[tbe.Table(4, 128)])
    weight = rig.module.table_weights()[0].detach()
    weight[0], weight[1] = torch.nan, torch.inf
    output = rig.run(rig.call([2, 0, 3, 1], [1, 1, 1, 1]))
    torch.testing.assert_close(output, weight[[2, 0, 3, 1]], rtol=0, atol=0, equal_nan=True)


def test_runs_that_are_short_long_and_across_chunks(triton_device):
    """In sorted order they start and end both on and off the edges of chunks, which are 64 ids."""
    counts = torch.tensor([1, 16, 17, 30, 64, 130, 0, 20, 106, 2])
    ids = torch.arange(10).repeat_interleave(counts)[torch.randperm(386)]
    rig = Rig(triton_device, tables=[tbe.Table(10, 4)]).attach("SGD", lr=1.0, in_backward=True)
    weight = rig.module.table_weights()[0].detach().zero_()
    grad = torch.randint(-9, 10, (193, 4)).float()  # whose sums are exact in any order
    rig.run(rig.call(ids, [2] * 193)).backward(grad.to(triton_device))
    assert_close(weight, -torch.zeros(10, 4).index_add_(0, ids, grad.repeat_interleave(2, 0)).numpy())
