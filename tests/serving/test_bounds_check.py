"""`tbe.quantize(..., bounds_check=)`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._inductor import aoti_compile_and_package, aoti_load_package

import tbe_inductor as tbe
from tbe_inductor.errors import ConfigError, IdError, IdWarning

from ..patterns.twins import Rewritten
from ..rig import Rig

GOOD, BAD = torch.tensor([[1, 2], [3, 4]]), torch.tensor([[1, 9], [-1, 4]])


class Three(nn.Module):
    """Two tables that tolerate a bad id, and between them one that does not."""

    def __init__(self):
        super().__init__()
        self.bags = tbe.quantize(nn.EmbeddingBag(9, 3, mode="sum"), "int8", bounds_check="ignore")
        self.strict = tbe.quantize(nn.EmbeddingBag(9, 3, mode="sum"), "int8")
        self.rows = tbe.quantize(nn.Embedding(9, 3), "int8", bounds_check="ignore")

    def forward(self, tolerated, checked):
        return torch.cat([self.bags(tolerated), self.strict(checked), self.rows(tolerated).mean(1)], 1)


def program_of(model):
    return tbe.fuse(torch.export.export(model, (GOOD, GOOD.clone())))


def packaged(model, folder):
    return aoti_load_package(aoti_compile_and_package(program_of(model), package_path=str(folder / "model.pt2")))


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, _: model, id="eager"),
        pytest.param(lambda model, _: copy.deepcopy(model), id="copy"),
        pytest.param(lambda model, _: pickle.loads(pickle.dumps(model)), id="pickle"),
        pytest.param(lambda model, _: torch.compile(model, backend=Rewritten(), fullgraph=True), id="batched"),
        pytest.param(lambda model, _: program_of(model).module(), id="fuse"),
        pytest.param(packaged, id="package", marks=pytest.mark.slow),
    ],
)
def test_each_stock_table_keeps_its_own_check(convert, tmp_path):
    model = Three()
    bags, strict, rows = (own.table.decode() for own in model.children())
    run = convert(model, tmp_path)
    torch.testing.assert_close(run(BAD, GOOD), torch.cat([bags[[1, 4]], strict[GOOD].sum(1), rows[[1, 4]] / 2], 1))
    with pytest.raises((IdError, RuntimeError), match="is 9, but table"):
        run(GOOD, BAD)


def test_tables_of_one_check_are_still_batched():
    assert len(tbe.explain(Three(), GOOD, GOOD.clone()).fused) == 2


def test_a_stock_table_warns_once():
    served = tbe.quantize(nn.Embedding(9, 3), "int8", bounds_check="warn")
    with pytest.warns(IdWarning, match="is 9") as caught:
        outputs = [served(BAD) for _ in range(2)]
    assert len(caught) == 1
    assert outputs[1].any(2).tolist() == [[True, False], [False, True]]


def test_our_module_keeps_its_check_unless_it_is_given_another():
    batch, tolerant = (torch.tensor([23]), torch.tensor([0, 1, 1, 1])), Rig(bounds_check="ignore").module
    for served in (tbe.quantize(tolerant, "int8"), tbe.quantize(Rig().module, "int8", bounds_check="ignore")):
        assert not served(*batch).any()
    with pytest.raises(IdError):
        tbe.quantize(tolerant, "int8", bounds_check="error")(*batch)
    with pytest.raises(ConfigError, match="bounds_check must be one of"):
        tbe.quantize(tolerant, "int8", bounds_check="")
