"""Rows, against the libraries that share their bytes."""

import numpy as np
import pytest
import torch

import tbe_inductor as tbe

from ..rig import assert_close, assert_same_bits
from . import oracle

PREPACK = {"int8": "byte", "int4": "4bit", "int2": "2bit"}
STEPS = {"int8": 255, "int4": 15, "int2": 3}


def bags_of(values):
    bags = tbe.EmbeddingBags([tbe.Table(*values.shape, name="t")])
    bags.load_state_dict({"tables.t.weight": values})
    return bags


def awkward_rows(dim):
    rows = torch.randn(64, dim) * torch.logspace(-3, 2, 64)[:, None]
    rows[0], rows[1], rows[2] = 0, 3.3, torch.arange(dim) * 0.5
    return rows


@pytest.mark.parametrize("dim", [1, 2, 7, 16])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "fp8", *STEPS])
def test_a_row_is_rounded_to_the_nearest_code(dtype, dim):
    values = awkward_rows(dim).clamp(-240, 240)
    served = tbe.quantize(bags_of(values), dtype)
    decoded, exact = oracle.decode(served.tables["t"].weight, dtype, dim), values.double().numpy()
    assert_close(served.table_weights()[0], decoded)
    if dtype in STEPS:
        bound = np.ptp(exact, 1, keepdims=True) / STEPS[dtype] / 2 + np.abs(exact).max(1, keepdims=True) / 512 + 1e-5
    else:
        bound = {"fp32": 0, "fp16": np.abs(exact) / 2**11 + 2**-25, "fp8": np.abs(exact) / 16 + 2**-10}[dtype]
    assert (np.abs(decoded - exact) <= bound).all()


@pytest.mark.parametrize("dtype", PREPACK)
def test_the_prepacked_rows_of_torch_import(dtype):
    values, ops = awkward_rows(16), torch.ops.quantized
    packed = getattr(ops, f"embedding_bag_{PREPACK[dtype]}_prepack")(values)
    served = tbe.quantize(bags_of(torch.zeros(64, 16)), dtype)
    served.tables["t"].load_rows(packed, "torch")
    assert_same_bits(served.tables["t"].weight, tbe.quantize(bags_of(values), dtype).tables["t"].weight)
    unpacked = getattr(ops, f"embedding_bag_{PREPACK[dtype]}_unpack")(packed)
    lost = (served.table_weights()[0] - unpacked).abs().amax(1)
    assert (lost <= (values.abs().amax(1) / 512 + 1e-5 if dtype == "int8" else 0)).all()


@pytest.mark.parametrize("alignment", [1, 16])
def test_tables_move_to_and_from_fbgemm(alignment):
    inference = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    from fbgemm_gpu.split_embedding_configs import FP8QuantizationConfig, SparseType
    from fbgemm_gpu.split_embedding_utils import quantize_embs

    dtypes = {dtype: dtype for dtype in ("fp32", "fp16", "fp8", "int8", "int4", "int2")}
    bags, values = tbe.EmbeddingBags([tbe.Table(64, 16, name=name) for name in dtypes]), awkward_rows(16)
    blank = tbe.quantize(bags, dtypes)
    bags.load_state_dict(dict.fromkeys(bags.state_dict(), values))
    ours = tbe.quantize(bags, dtypes)
    specs = [(name, 64, 16, SparseType(name), inference.EmbeddingLocation.HOST) for name in dtypes]
    theirs = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", output_dtype=SparseType.FP32, row_alignment=alignment
    )
    theirs.initialize_weights()
    theirs.assign_embedding_weights([quantize_embs(values, spec[3], FP8QuantizationConfig(4, 7)) for spec in specs])
    for name, (rows, _) in zip(dtypes, theirs.split_embedding_weights(split_scale_shifts=False), strict=True):
        blank.tables[name].load_rows(rows)
        assert_same_bits(blank.tables[name].weight, ours.tables[name].weight)
        rows.zero_()[:, : ours.tables[name].weight.shape[1]] = ours.tables[name].weight
    indices, offsets = torch.randint(64, (72,), dtype=torch.int32), torch.arange(0, 73, 3, dtype=torch.int32)
    torch.testing.assert_close(ours(indices, offsets), theirs(indices, offsets), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "value"), [("fp32", "nan"), ("int4", "nan"), ("int8", "70000.0"), ("fp16", "-inf")])
def test_a_row_that_does_not_fit_is_refused_by_name(dtype, value):
    values = torch.ones(5, 4)
    values[3, 2] = float(value)
    with pytest.raises(tbe.errors.QuantizationError, match=f"Row 3 of table 't' has {value} in column 2"):
        tbe.quantize(bags_of(values), dtype, keep={"t": torch.arange(5) > 0})
    assert tbe.quantize(bags_of(values), dtype, keep={"t": torch.arange(5) != 3}).table_weights()[0].sum() == 16


def test_foreign_rows_are_checked_before_any_is_taken():
    values = torch.ones(5, 4)
    table = tbe.quantize(bags_of(values), "int8").tables["t"]
    values = values * 2
    values[4] = 1e6
    packed = torch.ops.quantized.embedding_bag_byte_prepack(values)
    with pytest.raises(tbe.errors.QuantizationError, match="Row 4 for int8 table 't'"):
        table.load_rows(packed, "torch")
    with pytest.raises(tbe.errors.ShapeError, match=r"layout 'fbgemm' needs \(5, 8\)"):
        table.load_rows(packed)
    assert (table.decode() == 1).all()
