import numpy as np
import pytest
import torch

import tbe_inductor as tbe

from .. import oracle
from ..ops.test_library import Recorder
from ..rig import assert_close, assert_same_bits
from .oracle import split_output
from .rig import Served


def expected(rig, call):
    return oracle.lookup(*rig.terms(call))


def check(rig, call):
    assert_close(rig.run(call), expected(rig, call))


def test_every_format_and_both_row_maps_in_one_module(device, compiled):
    rig = Served(device, compiled)
    assert [table.spec.pruning for table in rig.module.tables.values()] == ["", "", "", "", "array", "hash"]
    check(rig, rig.draw(B=2, shortest=1))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(rig, rig.draw(B=5))


def test_per_sample_weights_get_their_gradient(device, compiled):
    rig = Served(device, compiled, output_dtype=torch.bfloat16)
    rig.backward(rig.draw(weighted=True, batch_sizes=[[1, 2], [0, 3]] * 4, dtypes=(torch.int32, torch.int32)))


@pytest.mark.parametrize("output_dtype", [torch.float16, torch.uint8])
def test_unpooled_rows_wider_than_a_tile(device, output_dtype):
    dtypes = {"0": "int8", "1": "int4", "2": "int2", "3": "fp8"}
    keep = {"1": torch.tensor([True, False, True])}
    rig = Served(device, False, [tbe.Table(3, 133)] * 4, dtypes, keep, pooled=False, output_dtype=output_dtype)
    call = rig.call([0, 2, 0, 1, 2, 1, 2], [2, 3, 1, 1])
    if output_dtype == torch.uint8:
        check_codes(rig.run(call), expected(rig, call).reshape(7, 133))
    else:
        check(rig, call)


def check_codes(output, values):
    assert output.shape == (len(values), values.shape[1] + 8)
    for row, exact in zip(output.tolist(), values, strict=True):
        codes, scale, bias = split_output(row, len(exact))
        np.testing.assert_allclose([bias, 255 * scale], [exact.min(), np.ptp(exact)], atol=1e-5, rtol=1e-5)
        assert np.abs(codes * scale + bias - exact).max() <= 0.501 * scale + 1e-5


def test_uint8_output_is_quantised_for_each_bag_and_feature(device, compiled):
    rig = Served(device, compiled, output_dtype=torch.uint8)
    call = rig.draw(B=3)
    ends = np.cumsum([table.weight.shape[1] for table in rig.features])
    exact = np.split(expected(rig, call).reshape(3, -1), ends[:-1], axis=1)
    for output, values in zip(rig.module.split(rig.run(call)).values(), exact, strict=True):
        check_codes(output, values)


def test_every_fp8_code_is_a_number(device):
    rig = Served(device)
    for first in range(0, 256, 99):
        rig.module.tables["fp8"].load_rows((torch.arange(99) + first).view(9, 11).to(torch.uint8))
        rig.read_tables()
        check(rig, rig.call(range(9), [0] * 27 + [1] * 9 + [0] * 36))
        assert_close(rig.module.table_weights()[2], rig.tables["fp8"].weight)


def test_ids_are_checked_against_the_rows_before_pruning(device):
    rig = Served(device)
    lengths = [0] * 7 + [1]
    check(rig, rig.call([10], lengths))
    with pytest.raises(tbe.errors.IdError, match=r"is 11, but table 'int4' \(feature 'last'\) has 11 rows"):  # noqa: PT012
        rig.run(rig.call([11], lengths))
        tbe.check(rig.module)
    check(rig, rig.draw())


@pytest.mark.parametrize("junk", [8, 2**31 - 1, -2])
def test_a_corrupt_row_map_reads_nothing_and_ends_its_probe(device, junk):
    rig = Served(device)
    for name in rig.keep:
        rig.module.tables[name].row_map.fill_(junk)
    assert not rig.run(rig.call([1, 8, 39, 1, 10], [3, 0, 0, 0, 0, 0, 0, 2])).any()


@pytest.mark.parametrize("seed", range(8))
def test_any_remapping_is_followed(seed):
    torch.manual_seed(seed)
    rig = Served()
    stored, table = torch.tensor(rig.tables["hashed"].weight[1::5]), rig.module.tables["hashed"]
    remapping = torch.randint(8, (2000,)).masked_fill(torch.rand(2000) > seed / 20, -1)
    table.remap(remapping)
    assert table.row_map.nbytes <= 4 * 2000
    rig.tables["hashed"].weight = (stored[remapping] * (remapping >= 0)[:, None]).numpy()
    check(rig, rig.call(range(2000), [1] * 2000 + [0] * 14000))
    assert_close(table.decode(), rig.tables["hashed"].weight)


def test_the_op_passes_opcheck_and_exports():
    rig = Served()
    first, second = rig.draw(), rig.draw(B=5)
    with Recorder() as recorder:
        rig.run(first)
    ((op, args),) = recorder.calls.items()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    sizes = ({0: torch.export.Dim.DYNAMIC},) * 2
    for strict in (False, True):
        program = torch.export.export(rig.module, (first.indices, first.offsets), dynamic_shapes=sizes, strict=strict)
        assert not program.constants
        assert_same_bits(program.module()(second.indices, second.offsets), rig.run(second))
