"""One package with its tables inside, which holds a lookup of every kind."""

import dataclasses
import json
import re
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn
from torch._inductor import aoti_compile_and_package, aoti_load_package

import tbe_inductor as tbe

from .. import oracle
from ..rig import Call, Rig, assert_close
from ..serving.rig import KEEP, Served

NARROW = (
    tbe.Table(9, 21, name="größe?", pooling="mean", padding_idx=2, dtype=torch.bfloat16),
    tbe.Table(7, 8, dtype=torch.float16, placement="host"),
)
INT32 = (torch.int32, torch.int32)
SIZES = [[2, 0], [1, 3]]


class Stock(nn.Module):
    """Stock tables with the rows of a module of ours, whose features all get the ids and offsets of the first."""

    def __init__(self, module):
        super().__init__()
        tables = zip(module.table_weights(), ("sum", "mean"), strict=True)
        self.bags = nn.ModuleList([nn.EmbeddingBag.from_pretrained(rows, mode=mode) for rows, mode in tables])

    def forward(self, indices, offsets, weights):
        return torch.cat([bag(indices, offsets) for bag in self.bags], dim=1)


class Model(nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.parts = nn.ModuleDict(modules)

    def forward(self, batches):
        outputs = {}
        for name, (indices, offsets, weights, sizes) in batches.items():
            indices = torch.cat([indices[:1], indices[1:]]) + 0 if name == "computed" else indices
            if name == "joined":  # `weights` is a dense input, of one number for each sample
                outputs[name] = torch.cat([self.parts["static"](indices, offsets), weights[:, None]], dim=1)
                continue
            keywords = {} if sizes is None else {"batch_sizes": sizes}
            outputs[name] = self.parts[name](indices, offsets, weights, **keywords)
        return outputs


class Packaged:
    def __init__(self, path):
        torch.manual_seed(0)
        self.rigs = {
            "weighted": Rig(),
            "ragged": Rig(tables=NARROW, output_dtype=torch.float16, bounds_check="warn"),
            "unpooled": Rig(tables=[tbe.Table(9, 5), tbe.Table(4, 5)], pooled=False, bounds_check="ignore"),
            "computed": Rig(),
            "static": Rig(),
            "quantised": Served(),
            "tiny": Served(tables=[tbe.Table(6, 4)], dtypes={"0": "int8"}, keep={"0": torch.arange(6) > 2}),
        }
        self.options = {"weighted": {"weighted": True}, "ragged": {"batch_sizes": SIZES, "dtypes": INT32}}
        self.examples = {name: self.draw(name, shortest=2) for name in self.rigs}
        self.stock = Rig(tables=[tbe.Table(9, 12), tbe.Table(9, 3, pooling="mean")])
        self.examples["stock"] = Call(torch.tensor([1, 8, 3, 3, 0]), torch.tensor([0, 2, 2]))
        self.examples["joined"] = dataclasses.replace(self.draw("static", shortest=2), weights=torch.ones(3))
        batches, shapes = self.batches(), torch.export.ShapesCollection()
        for name, (*vectors, _) in batches.items():
            for vector in vectors:
                if vector is not None and name != "static":
                    shapes[vector] = {0: torch.export.Dim.DYNAMIC}
        model = Model({name: rig.module for name, rig in self.rigs.items()} | {"stock": Stock(self.stock.module)})
        program = tbe.fuse(torch.export.export(model, (batches,), dynamic_shapes=shapes))
        self.path = aoti_compile_and_package(program, package_path=str(path))
        self.package = aoti_load_package(self.path)

    def draw(self, name, **options):
        return self.rigs[name].draw(**{**self.options.get(name, {}), **options})

    def batches(self, **calls):
        def arguments(call):
            weights = None if call.weights is None else call.weights.detach()
            return call.indices, call.offsets, weights, call.batch_sizes and torch.tensor(call.batch_sizes)

        return {name: arguments(call) for name, call in {**self.examples, **calls}.items()}

    def run(self, name, call, package=None):
        return (package or self.package)(self.batches(**{name: call}))[name]

    def check(self, name, call, package=None):
        assert_close(self.run(name, call, package), oracle.lookup(*self.rigs[name].terms(call)))


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    return Packaged(tmp_path_factory.mktemp("package") / "model.pt2")


def changed(call, field, position, value):
    tensor = getattr(call, field).clone()
    tensor[position] = value
    return dataclasses.replace(call, **{field: tensor})


@pytest.mark.parametrize("name", ["weighted", "unpooled", "quantised"])
@pytest.mark.parametrize(("B", "longest"), [(3, 4), (1, 1), (1, 0), (5, 0), (0, 0), (700, 9)])
def test_any_batch_gives_the_oracles_answer(packaged, name, B, longest):
    packaged.check(name, packaged.draw(name, B=B, longest=longest))


@pytest.mark.parametrize("sizes", [SIZES, [[0, 0], [0, 1]], [[0, 0], [0, 0]], [[300, 7], [1, 90]]])
def test_variable_batch_sizes(packaged, sizes):
    packaged.check("ragged", packaged.draw("ragged", batch_sizes=sizes))


@pytest.mark.parametrize(("ids", "starts"), [([8, 0, 4, 4], [0, 1, 1, 3]), ([5], [0]), ([], [0, 0])])
def test_a_fused_stock_model(packaged, ids, starts):
    output = packaged.run("stock", Call(torch.tensor(ids).long(), torch.tensor(starts)))
    offsets = [*starts, *(len(ids) + start for start in starts), 2 * len(ids)]
    assert_close(output, oracle.lookup(*oracle.terms(packaged.stock.features, 2 * ids, offsets, None, None, True)))
    with pytest.raises(RuntimeError, match=r"is 9, but table 'parts\.stock\.bags\.0' has 9 rows"):
        packaged.run("stock", Call(torch.tensor([*ids, 9]), torch.tensor(starts)))


@pytest.mark.parametrize("B", [1, 6])
def test_a_dense_input_must_have_the_batch_size_of_the_offsets(packaged, B):
    call, dense = packaged.draw("static", B=B), torch.randn(B)
    output = packaged.run("joined", dataclasses.replace(call, weights=dense))
    assert_close(output[:, :-1], oracle.lookup(*packaged.rigs["static"].terms(call)))
    assert_close(output[:, -1], dense.numpy())
    with pytest.raises(RuntimeError, match=rf"sizes must have .*inputs\[\d+\]\.shape\[0\].* are ({B} and 2|2 and {B})"):
        packaged.run("joined", dataclasses.replace(call, weights=torch.ones(2)))


def test_lookups_of_one_variant_share_the_text_that_is_reviewed(packaged):
    with zipfile.ZipFile(packaged.path) as archive:
        (source,) = [archive.read(name).decode() for name in archive.namelist() if name.endswith("kernel.cpp")]
    for name in ("computed", "static"):
        call = packaged.examples[name]
        packaged.check(name, call)
        assert (
            source.count(tbe.kernels(packaged.rigs[name].module, call.indices, call.offsets, target="cpu")["lookup"])
            == 1
        )


def test_strided_inputs_are_read_by_their_strides(packaged):
    call = packaged.draw("weighted", shortest=1)
    packaged.check(
        "weighted", Call(*(t.detach().repeat_interleave(3)[::3] for t in (call.indices, call.offsets, call.weights)))
    )


BAD = {
    "large id": ("weighted", lambda call: changed(call, "indices", -1, 23)),
    "negative ids": ("weighted", lambda call: changed(call, "indices", slice(6, None), -(2**62))),
    "id of a pruned table": ("quantised", lambda call: changed(call, "indices", 0, 40)),
    "first offset": ("weighted", lambda call: changed(call, "offsets", 0, 1)),
    "decreasing offset": ("unpooled", lambda call: changed(call, "offsets", 4, -(2**40))),
    "last offset": ("ragged", lambda call: changed(call, "offsets", -1, 2**30)),
    "too few offsets": ("weighted", lambda call: dataclasses.replace(call, offsets=call.offsets[:-1])),
    "no offsets": ("weighted", lambda call: dataclasses.replace(call, offsets=call.offsets[:0])),
    "no offsets, unpooled": ("unpooled", lambda call: dataclasses.replace(call, offsets=call.offsets[:0])),
    "too few weights": ("weighted", lambda call: dataclasses.replace(call, weights=call.weights[1:])),
    "2-D ids": ("unpooled", lambda call: dataclasses.replace(call, indices=call.indices[:, None])),
    "negative size": ("ragged", lambda call: dataclasses.replace(call, batch_sizes=[[3, -1], [1, 3]])),
    "huge size": ("ragged", lambda call: dataclasses.replace(call, batch_sizes=[[2**40, 0], [1, 3]])),
    "wrong sizes": ("ragged", lambda call: dataclasses.replace(call, batch_sizes=[[2, 1], [1, 3]])),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_batch_raises_the_eager_message_and_the_next_one_works(packaged, case):
    name, spoil = BAD[case]
    call = spoil(packaged.examples[name])
    with pytest.raises(tbe.Error) as eager:
        packaged.rigs[name].run(call)
    with pytest.raises(RuntimeError, match=re.escape(str(eager.value))):
        packaged.run(name, call)
    packaged.check(name, packaged.examples[name])


@pytest.mark.parametrize(
    ("name", "field", "convert", "message"),
    [
        ("weighted", "indices", torch.Tensor.int, "indices is int32, but the package was compiled for int64"),
        ("ragged", "offsets", torch.Tensor.long, "offsets is int64, but the package was compiled for int32"),
        ("weighted", "weights", torch.Tensor.half, "per_sample_weights is float16, but .* for float32"),
        ("weighted", "indices", lambda t: t.to("meta"), "indices is not on the CPU"),
        ("weighted", "indices", torch.Tensor.to_sparse, "indices must be a dense tensor"),
        ("computed", "indices", torch.Tensor.int, r"Input \d+ is int32, but the package was compiled for int64"),
        ("computed", "indices", lambda t: t[:1].expand_as(t), r"Input \d+ has strides \(0,\), but"),
        ("static", "offsets", lambda t: t[::3], r"output of shape \(1, 27\), but .* \(3, 27\)\. Export .* dynamic"),
    ],
)
def test_an_input_unlike_the_example_is_refused(packaged, name, field, convert, message):
    call = packaged.examples[name]
    with pytest.raises(RuntimeError, match=message):
        packaged.run(name, dataclasses.replace(call, **{field: convert(getattr(call, field))}))


def test_warn_reads_zero_rows_and_says_so_once_and_ignore_never(packaged, capfd):
    calls = {name: changed(packaged.examples[name], "indices", slice(1, 3), 9) for name in ("ragged", "unpooled")}
    with pytest.warns(tbe.errors.IdWarning) as eager:
        packaged.rigs["ragged"].run(calls["ragged"])
    for name in 2 * list(calls):
        packaged.check(name, calls[name])
    printed = capfd.readouterr().err
    assert str(eager[0].message) in printed
    assert printed.count("out of range") == 1


@pytest.mark.parametrize("name", ["quantised", "tiny"])
def test_tables_that_keep_other_rows_can_be_swapped_in(packaged, name):
    if name == "tiny":  # Inductor would compile so short a row map into the code
        rig = Served(tables=[tbe.Table(6, 4)], dtypes={"0": "int8"}, keep={"0": torch.arange(6) < 5})
    else:
        rig = Served(keep={"int4": ~KEEP["int4"], "hashed": torch.arange(40) % 7 == 3})
    package = aoti_load_package(packaged.path)
    tensors = {f"parts.{name}.{key}": buffer for key, buffer in rig.module.named_buffers()}
    package.load_constants(tensors, check_full_update=False, user_managed=True)
    call = rig.draw(B=40)
    assert_close(packaged.run(name, call, package), oracle.lookup(*rig.terms(call)))


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (
            "int4.row_map",
            torch.zeros(10).int(),
            r"row map of table 'int4' has shape \(10,\), but must have shape \(11,",
        ),
        ("hashed.row_map", torch.zeros(0, 2).int(), r"row map of table 'hashed' has shape \(0, 2\)"),
        ("hashed.row_map", torch.zeros(5, 2).long(), "row map of table 'hashed' is int64"),
        ("int4.weight", torch.zeros(7, 22).byte(), r"Table 'int4' has shape \(7, 22\), but must have shape \(7, 23"),
        ("fp8.weight", torch.zeros(10, 11).byte()[1:], "Table 'fp8' must start at a multiple of 4 bytes"),
    ],
)
def test_a_quantised_table_that_does_not_fit_is_refused(packaged, key, tensor, message):
    package = aoti_load_package(packaged.path)
    package.load_constants({f"parts.quantised.tables.{key}": tensor}, check_full_update=False, user_managed=True)
    with pytest.raises(RuntimeError, match=message):
        package(packaged.batches())


WITHOUT_US = """
import json, sys, torch
sys.modules["tbe_inductor"] = None  # an import of it now fails
package, batches = torch._inductor.aoti_load_package(sys.argv[1]), torch.load(sys.argv[2])
assert not hasattr(torch.ops.tbe_inductor, "lookup")
print(json.dumps({name: output.tolist() for name, output in package(batches).items()}))
"""


def test_it_runs_where_the_library_is_not_installed(packaged, tmp_path):
    torch.save(packaged.batches(), tmp_path / "batches.pt")
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_US, packaged.path, tmp_path / "batches.pt"])
    outputs = json.loads(printed)
    for name, rig in packaged.rigs.items():
        output = torch.tensor(outputs[name], dtype=torch.float16 if name == "ragged" else torch.float32)
        assert_close(output, oracle.lookup(*rig.terms(packaged.examples[name])))


@pytest.mark.parametrize(
    ("backend", "placement", "options", "message"),
    [
        ("triton", "device", {}, "interpreter cannot run"),
        ("cpp", "cached", {}, r"cannot hold the cached tables \['item'\]"),
        ("cpp", "device", {"aot_inductor.allow_stack_allocation": True}, r"Turn off aot_inductor\.allow_stack"),
    ],
)
def test_what_a_package_cannot_hold_is_refused(monkeypatch, tmp_path, backend, placement, options, message):
    monkeypatch.setenv("TBE_BACKEND", backend)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    rig = Rig(tables=[tbe.Table(9, 4, name="item", placement=placement)])
    call = rig.draw()
    program = torch.export.export(rig.module, (call.indices, call.offsets))
    with pytest.raises(Exception, match=message):
        aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"), inductor_configs=dict(options))


def test_bags_of_length_0_are_refused_before_anything_is_divided_by_that(monkeypatch):
    def stop(graph, wrapper, *args, **kwargs):
        sources.append(wrapper)
        raise RuntimeError("not built")

    sources, dynamic = [], torch.export.Dim.DYNAMIC
    monkeypatch.setattr("torch._inductor.codecache.AotCodeCompiler.compile", stop)
    ids = torch.zeros(5, 3).long()
    program = torch.export.export(nn.EmbeddingBag(9, 4), (ids,), dynamic_shapes=({0: dynamic, 1: dynamic},))
    with pytest.raises(Exception, match="not built"):
        aoti_compile_and_package(tbe.fuse(program))
    body = sources[0].partition("AOTInductorModel::run_impl(")[2]
    assert body.index("inputs[0].shape[1] is 0, but the model divides by it") < body.index("div_floor")
