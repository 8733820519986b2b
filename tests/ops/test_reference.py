"""The lookup in ATen ops gives what the oracle and the kernels give."""

import dataclasses

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor.meta import Batch
from tbe_inductor.ops import reference
from tbe_inductor.spec import Spec

from .. import oracle
from ..rig import Rig, assert_close, assert_same_bits
from ..serving.rig import Served

PADDED = (tbe.Table(4, 12, padding_idx=1), tbe.Table(5, 3, pooling="mean", padding_idx=2))
SIZES = [[2, 0], [1, 3], [0, 1]]


def decomposed(rig, **changes):
    """Has the rig call the decomposition, with these changes to each table's description."""
    spec, tables = Spec.parse(rig.module._spec_text), rig.module.tables
    spec = dataclasses.replace(spec, tables=tuple(table._replace(**changes) for table in spec.tables))

    def forward(indices, offsets, weights, batch_sizes=None):
        sizes = batch_sizes and [size for ranks in batch_sizes for size in ranks]
        return reference.lookup(spec, Batch(indices, offsets, weights, sizes), tables._weights(), tables._row_maps())

    rig.forward = forward
    return rig


@pytest.mark.parametrize(
    ("options", "draw"),
    [
        ({}, {"weighted": True, "dtypes": (torch.int32, torch.int32)}),
        ({}, {"B": 0}),
        ({}, {"longest": 0}),
        ({"sparse": True}, {"batch_sizes": SIZES, "weighted": True}),
        ({"tables": PADDED}, {"B": 9, "weighted": True}),
        ({"tables": (PADDED[0], tbe.Table(9, 12)), "pooled": False}, {"B": 9}),
    ],
)
def test_values_and_gradients_are_the_oracles(options, draw):
    rig = decomposed(Rig(**options))
    rig.backward(rig.draw(**draw))
    assert all(weight.grad.is_sparse == ("sparse" in options) for weight in rig.module.parameters())
    rig.expect_update()


def test_narrow_tables_are_summed_in_float32_and_rounded_once():
    rig = decomposed(Rig(tables=[tbe.Table(2, 1, dtype=torch.bfloat16)], output_dtype=torch.float16))
    rig.module.tables["0"].weight.data.fill_(1)
    assert_same_bits(rig.run(rig.call([0] * 999, [999])), torch.full((1, 1), 999.0).half())


def test_every_row_format_and_row_map_is_read():
    rig = decomposed(Served())
    rig.backward(rig.draw(B=20, weighted=True))


def test_8_bit_output_is_the_kernels():
    rig = Served(output_dtype=torch.uint8)
    call = rig.draw(B=5, longest=1)
    expected, actual = rig.module.split(rig.run(call)), rig.module.split(decomposed(rig).run(call))
    for ours, kernels in zip(actual.values(), expected.values(), strict=True):
        torch.testing.assert_close(ours[:, :-8].int(), kernels[:, :-8].int(), rtol=0, atol=1)
        torch.testing.assert_close(*(rows[:, -8:].contiguous().view(torch.float32) for rows in (ours, kernels)))


def test_a_padding_row_that_is_read_is_counted_and_not_trained():
    rig = decomposed(Rig(tables=PADDED[1:]), reads_padding=True)
    weight, output = rig.module.tables["0"].weight, rig.run(rig.call([2, 4], [2]))
    torch.testing.assert_close(output[0], (weight[2] + weight[4]) / 2)
    output.sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 0, 0, 0, 0.5]


def test_a_masked_id_adds_nothing_though_its_row_and_gradient_are_nan():
    rig = decomposed(Rig(tables=[tbe.Table(2, 3)]), masked=True)
    weight, call = rig.module.tables["0"].weight, rig.call([0, 1], [2])
    weight.data[1], call.weights = torch.nan, torch.tensor([1.0, 0.0])
    assert_same_bits((output := rig.run(call))[0], weight[0])
    output.backward(torch.full_like(output, torch.nan))
    assert not weight.grad[1].any()


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        ([1, 5, -1], [0, 1, 2, 3]),
        ([1, 2, 23], [0, 2, 2, 3]),
        ([1, 2, 3], [1, 1, 2, 3]),
        ([1, 2, 3], [0, 2, 1, 3]),
        ([1, 2, 3], [0, 1, 2, 2]),
        ([1, 2, 3], [0, 1, 3]),
    ],
)
def test_a_bad_batch_raises_the_kernels_error(ids, offsets):
    rig, messages = Rig(), []
    for forward in (rig.module, decomposed(rig).forward):
        with pytest.raises(tbe.Error) as caught:
            forward(torch.tensor(ids), torch.tensor(offsets), None)
        messages.append(repr(caught.value))
    assert messages[0] == messages[1]


def test_a_tolerated_id_is_a_zero_row_that_counts_in_a_mean():
    rig = decomposed(Rig(bounds_check="warn"))
    call = rig.call([-1, 3, 5, 2, 23], [2, 2, 1])
    with pytest.warns(tbe.errors.IdWarning, match="3 out of range"):
        assert_close(rig.run(call), oracle.lookup(*rig.terms(call)))
