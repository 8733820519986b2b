"""`tbe.quantize` on models of `nn.Embedding` and `nn.EmbeddingBag`."""

import copy
import io

import pytest
import torch
from torch import nn

import tbe_inductor as tbe

from ..patterns.idioms import IDIOMS, ROWS, Model, draw
from ..patterns.test_stock_optimizers import Pair, Scaled
from ..patterns.twins import Rewritten, assert_close
from . import oracle

KEEP = torch.arange(ROWS) % 3 > 0


def decoded(model, served, dtypes, keep):
    """The float model, with the rows that the bytes of `served` stand for."""
    twin = copy.deepcopy(model)
    for name, dtype in dtypes.items():
        table = twin.get_submodule(name)
        rows = oracle.decode(served.get_submodule(name).table.weight, dtype, table.embedding_dim, keep.get(name))
        table.weight.data.copy_(torch.from_numpy(rows))
    return twin


@pytest.mark.parametrize("batched", [False, True])
def test_every_idiom_reads_the_quantised_rows(triton_device, batched):
    names = [name for name, idiom in IDIOMS.items() if idiom.fuses and not idiom.functional]
    model, x = Model([(name, 3) for name in names]).to(triton_device), draw(3, device=triton_device)
    dtypes = {f"tables.{name}": ("int8", "int4", "fp16")[i % 3] for i, name in enumerate(model.tables)}
    keep = dict.fromkeys(list(dtypes)[::2], KEEP)
    served, backend = tbe.quantize(model, dtypes, keep=keep), Rewritten()
    with torch.no_grad():
        output = (torch.compile(served, backend=backend, fullgraph=True) if batched else served)(x)
        assert_close(output, decoded(model, served, dtypes, keep)(x))
    assert len(backend.report.fused) == 2 * batched


def test_a_trained_model_is_served_compiled_and_updated(fast_device):
    model, ids = Pair().to(fast_device), torch.randint(9, (5, 3), device=fast_device)
    tbe.optim.SGD(model)
    served, dtypes = tbe.quantize(model, "int8", placement={"bag": "cached"}), {"bag": "int8", "table": "int8"}
    assert isinstance(served.table, Scaled)
    assert not list(served.parameters())
    assert list(tbe.serving.report(served)) == list(dtypes)
    compiled = torch.compile(served, backend="tbe", fullgraph=True, dynamic=True)
    for _ in range(2):
        twin = decoded(model, served, dtypes, {})
        assert_close(compiled(ids), twin(ids))
        assert_close(served.table_weights(), [twin.bag.weight, twin.table.weight])
        served.update_rows("bag", ids[0], torch.randn(3, 3))
    assert served.cache_stats()["misses"]


def test_a_copy_is_saved_and_opened_with_its_pruning():
    model, ids, keep = Pair(), torch.randint(9, (5, 3)), {"bag": KEEP[:9]}
    served = tbe.quantize(model, "int8", keep=keep)
    expected = decoded(model, served, {"bag": "int8", "table": "int8"}, keep)(ids)
    opened = tbe.quantize(Pair().to("meta"), "int8")
    opened.load_state_dict(served.state_dict(), assign=True)
    torch.save(served, file := io.BytesIO())
    for clone in (opened, copy.deepcopy(served), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(clone(ids), expected)
        assert_close(clone.table_weights(), served.table_weights())


def test_a_graph_follows_a_load_that_changes_the_pruning():
    model = nn.ModuleDict({"ours": tbe.Embeddings([tbe.Table(9, 3)]), "stock": nn.Embedding(9, 3)})
    served, ids = tbe.quantize(model, "int8"), torch.arange(9)

    def look_up():
        return torch.stack([served.ours(ids, torch.tensor([0, 9])), served.stock(ids)]).any(2)

    compiled = torch.compile(look_up, backend="eager", fullgraph=True, dynamic=True)
    for keep in (ids >= 0, KEEP[:9], ids == 4):
        masks = {} if keep.all() else {"ours.tables.0": keep, "stock": keep}
        served.load_state_dict(tbe.quantize(model, "int8", keep=masks).state_dict())
        assert compiled().tolist() == look_up().tolist() == [keep.tolist()] * 2


def test_what_is_not_served_fast_says_so():
    model = nn.ModuleDict({"top": nn.EmbeddingBag(9, 3, mode="max"), "rows": nn.Embedding(9, 3)})
    with pytest.warns(UserWarning, match="'top' has mode=\"max\".*stays as it is"):
        served = tbe.quantize(model, "fp32")
    assert type(served.top) is nn.EmbeddingBag
    with pytest.warns(UserWarning, match="decodes all of it"):
        assert torch.equal(served.rows.weight, model.rows.weight)


@pytest.mark.parametrize("placement", ["device", "cached"])
def test_tied_tables_stay_tied_when_they_are_moved_or_loaded(placement):
    model, ids = nn.ModuleDict({name: nn.Embedding(9, 3) for name in "ab"}), torch.tensor([1])
    model.b.weight = model.a.weight
    whole, pruned = (tbe.quantize(model, "int8", keep=keep, placement=placement) for keep in ({}, {"a": KEEP[:9]}))
    moved, reloaded = copy.deepcopy(whole).to("meta").to_empty(device="cpu"), copy.deepcopy(whole)
    for served, source in ((moved, whole), (reloaded, pruned)):
        served.load_state_dict(source.state_dict())
        served.update_rows("a", ids, torch.ones(1, 3))
        assert served.b(ids).eq(1).all()
        assert torch.equal(source.b(ids), pruned.b(ids))


def test_an_optimizer_that_a_model_holds_is_left_out():
    model = nn.ModuleDict({"ours": tbe.EmbeddingBags([tbe.Table(9, 3)]), "stock": nn.Embedding(9, 3)})
    model.optimizers = [tbe.optim.SGD(module) for module in model.values()]
    assert tbe.quantize(model, "int8").optimizers == [None, None]


def test_an_attribute_is_not_replaced_by_the_rows():
    module = nn.Embedding(9, 3)
    module.table = nn.Linear(3, 3)
    with pytest.raises(tbe.Error, match="has an attribute 'table'"):
        tbe.quantize(module, "int8")


def test_jagged_ids_are_served_as_stock_serves_them():
    ids = torch.nested.nested_tensor([torch.tensor([1, 2, 2]), torch.tensor([4])], layout=torch.jagged)
    bag, table = nn.EmbeddingBag(9, 4), nn.Embedding(9, 4)
    torch.testing.assert_close(tbe.quantize(bag, "fp32")(ids), bag(ids))
    torch.testing.assert_close(tbe.quantize(table, "fp32")(ids).values(), table(ids).values())


@pytest.mark.filterwarnings("error:Reading the weight")
def test_explain_decodes_no_table():
    served = tbe.quantize(nn.Sequential(nn.EmbeddingBag(9, 4)), "int8")
    assert tbe.explain(served, torch.tensor([[1, 2], [3, 4]])).fused
