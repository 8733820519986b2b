"""Models that are exported to ONNX give our numbers in ONNX Runtime, at any batch size."""

import io

import pytest
import torch
from torch import nn

import tbe_inductor as tbe

from ..rig import Rig
from ..serving.rig import Served

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class Exported:
    def __init__(self, model, *example):
        shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
        self.model = model.eval()
        self.proto = torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False).model_proto
        self.session = onnxruntime.InferenceSession(self.proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def __call__(self, *inputs):
        feed = {own.name: x.detach().numpy() for own, x in zip(self.session.get_inputs(), inputs, strict=True)}
        return torch.from_numpy(self.session.run(None, feed)[0])

    def check(self, *inputs):
        torch.testing.assert_close(self(*inputs), self.model(*inputs), rtol=2e-5, atol=2e-5)

    def stored_bytes(self):
        return {tuple(own.dims) for own in self.proto.graph.initializer if own.data_type == own.UINT8}


def inputs(call):
    return [x.detach() for x in (call.indices, call.offsets, call.weights) if x is not None]


@pytest.mark.slow
def test_every_row_format_and_row_map_is_exported_as_it_is_stored():
    rig = Served()
    exported = Exported(rig.module, *inputs(rig.draw(weighted=True)))
    for B, longest in ((0, 4), (1, 4), (2, 0), (30, 4)):
        exported.check(*inputs(rig.draw(B, longest, weighted=True)))
    assert exported.stored_bytes() >= {tuple(table.weight.shape) for table in rig.module.tables.values()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_float_rows_are_decoded_exactly(dtype):
    served = tbe.quantize(nn.Embedding(4096, 16), f"fp{8 * dtype.itemsize}")
    halves = torch.arange(2**16).short()
    words = halves if dtype == torch.float16 else torch.stack([halves.roll(1) * (halves % 2), halves], 1)
    served.table.weight.copy_(words.view(torch.uint8).view(4096, -1))
    rows = Exported(served, torch.arange(3))(torch.arange(4096))
    torch.testing.assert_close(rows, served.table.weight.view(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_a_float_module_is_exported_and_a_bad_batch_fails():
    rig = Rig().attach()
    exported = Exported(rig.module, *inputs(rig.draw()))
    exported.check(*inputs(rig.draw(B=7)))
    good = [1, 2, 3], [0, 1, 2, 3]
    bad_ids = [([1, id, 3], good[1]) for id in (-1, 5, 2**32 + 1)]
    bad_offsets = [(good[0], offsets) for offsets in ([1, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2, 2], [0, 1, 2, 3, 3])]
    for batch in (*bad_ids, *bad_offsets):
        with pytest.raises(Exception, match="out of data bounds"):
            exported(*map(torch.tensor, batch))
    exported.check(*map(torch.tensor, good))


def test_an_unpooled_module_reads_a_tolerated_id_as_zeros():
    rig = Rig(tables=[tbe.Table(23, 12), tbe.Table(5, 12)], pooled=False, bounds_check="ignore")
    exported = Exported(rig.module, *inputs(rig.draw(shortest=1, dtypes=(torch.int32, torch.int32))))
    exported.check(*inputs(rig.call([-1, 22, 23, 4, 22], [3, 2], dtypes=(torch.int32, torch.int32))))


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.bags, self.head = nn.Embedding(40, 8), nn.EmbeddingBag(40, 8, padding_idx=0), nn.Linear(8, 1)

    def forward(self, grid, ids, offsets):
        return self.head(self.rows(grid).sum(1) + self.bags(grid) + self.bags(ids, offsets))


def test_quantised_stock_modules_are_exported():
    def draw(B):
        return torch.randint(40, (B, 3)), torch.randint(40, (2 * B + 1,)), torch.arange(B) * 2

    served = tbe.quantize(Ranker(), {"rows": "int8", "bags": "int4"}, keep={"rows": torch.arange(40) % 7 == 1})
    exported = Exported(served, *draw(4))
    for B in (1, 50):
        exported.check(*draw(B))
    assert exported.stored_bytes() >= {(6, 12), (40, 8)}
    grid, ids, offsets = draw(2)
    with pytest.raises(Exception, match="out of data bounds"):
        exported(grid - 40, ids, offsets)


def cause_of(export):
    with pytest.raises((tbe.Error, torch.onnx.OnnxExporterError)) as caught:
        export()
    error = caught.value
    while not isinstance(error, tbe.Error):
        error = error.__cause__ or error.__context__
    return str(error)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_exported_is_refused_by_name():
    bags, batch = Rig().module, (torch.arange(3), torch.arange(4))
    stock, codes = (tbe.quantize(nn.Embedding(9, 4), "int8", output_dtype=d) for d in (torch.float32, torch.uint8))
    for model, example in ((bags, batch), (stock, batch[:1])):
        with pytest.raises(tbe.Error, match="Pass dynamo=True"):
            torch.onnx.export(model, example, io.BytesIO(), dynamo=False)
    assert "the module itself" in cause_of(lambda: torch.onnx.export(torch.export.export(bags, batch), verbose=False))
    assert "float output_dtype" in cause_of(lambda: torch.onnx.export(codes, batch[:1], verbose=False))
