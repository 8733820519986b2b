"""A quantised copy holds no float table that `report` leaves out."""

import copy
import io
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import tbe_inductor as tbe

from ..rig import assert_same_bits

ROWS, DIM = 4096, 16
FLOAT_BYTES = 4 * ROWS * DIM


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def stepped(weight):
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight])
    optimizer.step()
    return torch.optim.lr_scheduler.StepLR(optimizer, 1)


@pytest.mark.parametrize("build", [lambda: nn.Embedding(ROWS, DIM), lambda: tbe.Embeddings([tbe.Table(ROWS, DIM)])])
@pytest.mark.parametrize(
    "refer",
    [
        lambda weight: [weight],
        lambda weight: {"groups": [{"params": (weight,)}]},
        lambda weight: types.SimpleNamespace(rows={weight}),
        lambda weight: weight.data,
        lambda weight: weight.detach()[1:].T,
        stepped,
    ],
    ids=["list", "dict", "object", "data", "view", "optimizer"],
)
def test_a_reference_to_a_table_keeps_no_floats(build, refer):
    model = nn.Sequential(build())
    model.reference = refer(next(model.parameters()))
    assert len(saved(tbe.quantize(model, "int8"))) < FLOAT_BYTES / 2


def test_a_reference_reads_the_rows_that_its_own_copy_serves():
    model = nn.Sequential(nn.Embedding(9, 3))
    model.references = [model[0].weight, model[0].weight.detach()[2:].T]
    served = tbe.quantize(model, "int8")
    for clone in (copy.deepcopy(served), torch.load(io.BytesIO(saved(served)), weights_only=False), served):
        clone.update_rows("0", torch.tensor([4]), torch.randn(1, 3))
        (rows,), (whole, view) = clone.table_weights(), clone.references
        with pytest.warns(UserWarning, match="decodes all of it"):
            assert_same_bits([nn.functional.linear(rows, whole), view + 0], [rows @ rows.T, rows[2:].T])


def test_the_float_copy_of_a_tied_layer_is_reported():
    model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, ROWS))
    model[1].weight = model[0].weight
    model.references, model.optimizer = [model[0].weight], torch.optim.SGD([model[1].bias])
    served = tbe.quantize(model, "int8")
    assert served.references[0] is served[1].weight
    assert served.optimizer.param_groups[0]["params"][0] is served[1].bias
    assert tbe.serving.report(served)["0"].bytes_after == FLOAT_BYTES + ROWS * (DIM + 4)


def test_new_rows_reach_a_tied_layer():
    model = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 9))
    model[1].weight = model[0].weight
    served = tbe.quantize(model, "fp32")
    served.load_state_dict(copy.deepcopy(served.state_dict()), assign=True)
    for clone in (copy.deepcopy(served), torch.load(io.BytesIO(saved(served)), weights_only=False), served):
        clone.update_rows("0", torch.tensor([4, 2, 4]), torch.randn(3, 3))
        assert_same_bits(clone[1].weight.detach(), clone.table_weights()[0])
    assert not torch.equal(served[1].weight, model[1].weight)


def test_a_weight_that_a_hook_computes_is_quantised_as_it_is_now():
    bags = tbe.EmbeddingBags([tbe.Table(9, 3)])
    table = prune.l1_unstructured(bags.tables["0"], "weight", 0.5)
    table.weight_orig.data += 1  # as a step does
    assert_same_bits(tbe.quantize(bags, "fp32").table_weights()[0], table.weight_orig.detach() * table.weight_mask)
