"""`backend="tbe"`, `tbe.explain` and `tbe.fuse`."""

import copy
import io
import logging
import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import tbe_inductor as tbe
from tbe_inductor.ops import library, stock

from ..rig import slow
from .idioms import IDIOMS, Model, draw
from .test_schedule import Three
from .twins import Rewritten, assert_close, train_alike


class Fields(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.tables, self.join = nn.ModuleList(nn.Embedding(9, 3) for _ in range(3)), join

    def forward(self, x):
        return self.join([table(x[:, i]) for i, table in enumerate(self.tables)])


@pytest.mark.parametrize(
    "join",
    [
        lambda parts: torch.cat(parts, 1),
        lambda parts: torch.stack(parts, 1),
        lambda parts: torch.stack(parts),
        lambda parts: torch.cat([part[:, None].view(-1, 1, 3) for part in parts[::-1]], 1).flatten(1),
    ],
    ids=["cat", "stack", "stack first", "views"],
)
def test_the_kernel_writes_straight_into_the_result(fast_device, join):
    model, x = Fields(join).to(fast_device), torch.randint(9, (5, 3), device=fast_device)
    with torch.no_grad():
        output, (code,) = run_and_get_code(torch.compile(model, backend="tbe", dynamic=True), x)
        assert torch.equal(output, model(x))
    call = code[code.index("def call(") : code.index("def get_args" if "def get_args" in code else "def benchmark")]
    assert fast_device == "cuda" or call.count("cpp_table_lookup_") == 1
    assert len(re.findall(r"empty_strided.*torch\.float32", call)) == 1


def test_a_stack_that_holds_other_tensors_too_keeps_its_order(triton_device):
    model = Fields(lambda parts: torch.stack([parts[2].sin(), *parts[:2], parts[0].cos()], -2)).to(triton_device)
    train_alike(model, [torch.randint(9, (5, 3), device=triton_device)], Rewritten())


@pytest.mark.parametrize("B", [0, 1])
def test_the_smallest_batches_work(triton_device, B):
    names = ["bag", "bag with last offset", "weighted bag", "column", "mean", "where", "sequence"]
    model = Model([(name, 3) for name in names]).to(triton_device)
    x = draw(B, device=triton_device)
    assert_close(torch.compile(model, backend=Rewritten(), dynamic=True)(x), model(x))


def test_options_reach_inductor():
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        torch.compile(Fields(sum), backend="tbe", options={"no_such": 1})(torch.randint(9, (5, 3)))
    with pytest.raises(Exception, match="Unrecognized mode=no-such"):
        torch.compile(Fields(sum), backend="tbe", mode="no-such")(torch.randint(9, (5, 3)))


def test_a_lookup_that_is_left_to_inductor_is_logged_as_a_warning(caplog):
    bag = nn.EmbeddingBag(9, 3, mode="max")
    module = torch.export.export(bag, (torch.randint(9, (5, 3)),))
    tbe.fuse(module)
    assert [(r.levelname, r.message.splitlines()[-1]) for r in caplog.records if r.name.startswith("tbe")] == [
        ("WARNING", '  weight: mode="max" is not supported')
    ]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.spare = nn.Embedding(9, 3), nn.Embedding(9, 3)
        self.inner = nn.ModuleDict({"tags": nn.EmbeddingBag(9, 3), "top": nn.EmbeddingBag(9, 3, mode="max")})
        self.rows, self.norm = nn.Parameter(torch.randn(9, 3)), nn.BatchNorm1d(3)
        self.ours = tbe.EmbeddingBags([tbe.Table(9, 3, name="item")])

    def forward(self, x):
        total = self.user(x[:, 0]) + self.inner.tags(x) + self.inner.top(x) + torch.randn(3)
        total = total + nn.functional.embedding(x[:, 1], self.rows * 2)
        torch._dynamo.graph_break()
        return self.norm(total) + self.ours(x[:, 0], torch.arange(len(x) + 1))


def test_explain_says_what_is_batched_and_why_the_rest_is_not(caplog):
    model, x = Mixed(), torch.randint(9, (5, 3))
    tbe.optim.SGD([model.user, model.ours])
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with caplog.at_level(logging.INFO, "tbe_inductor"):
        report = tbe.explain(torch.compile(model), x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert report.fused == [["user", "inner.tags"], ["ours.tables.item"]]
    assert str(report).partition("Updated:")[0].splitlines() == [
        "Lookup 1, of 2 tables:",
        "  user: a row for each id, fused update",
        "  inner.tags: mean",
        "Lookup 2, of 1 table:",
        "  ours.tables.item: batched by its module, as 'item'",
        "Not batched:",
        '  inner.top: mode="max" is not supported',
        "  rows: its rows are computed in the graph",
        "  spare: no graph looks it up: this call does not use it, or uses it in code that runs eagerly",
    ]
    assert report.updates["user"] == "tbe.optim.SGD, on the touched rows, in step()"
    assert 'inner.top: mode="max" is not supported' in caplog.text


@pytest.mark.parametrize("form", [slow("strict"), "not strict", slow("decomposed")])
def test_fuse_batches_an_exported_program(triton_device, form):
    names = [name for name, idiom in IDIOMS.items() if idiom.fuses and not idiom.per_id]
    names = names if form != "decomposed" else [name for name in names if IDIOMS[name].bag or "column" in name]
    model, x = Model([(name, 3) for name in names]).to(triton_device), draw(5, device=triton_device)
    tbe.optim.SGD(model)
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in x}
    program = torch.export.export(model, (x,), dynamic_shapes=(shapes,), strict=form == "strict")
    program = program.run_decompositions() if form == "decomposed" else program
    text = str(program.graph)

    torch.export.save(tbe.fuse(program), file := io.BytesIO())
    fused = torch.export.load(io.BytesIO(file.getvalue()))
    assert str(program.graph) == text
    assert [n.target for n in fused.graph.nodes if re.search("tbe|embedding", str(n.target))] == [
        stock.pack,
        library.lookup,
    ]
    x = draw(8, seed=1, device=triton_device)
    with torch.no_grad():
        assert_close(fused.module()(x), model(x))


def test_a_fused_program_takes_an_empty_batch():
    model, x = Fields(torch.hstack), torch.randint(9, (5, 3))
    program = tbe.fuse(torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("B")},)))
    for B in (0, 1):
        assert torch.equal(program.module()(x[:B]), model(x[:B]))


def test_explain_says_what_kept_a_lookup_from_pooling_or_from_the_batch():
    def body(m, x):
        return m.b(m.a(x).amax(1).argmax(1))

    assert str(tbe.explain(Three(body), torch.randint(9, (5, 3)))).splitlines()[1:4:2] == [
        "  a: a row for each id; not pooled, as they are read by amax",
        "  b: a row for each id; starts a batch, as it depends on a",
    ]


def test_fuse_refuses_a_model():
    with pytest.raises(tbe.errors.ArgumentTypeError, match='backend="tbe"'):
        tbe.fuse(nn.Embedding(3, 3))
