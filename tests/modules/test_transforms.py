"""`torch.vmap` and `torch.fx.symbolic_trace` of our modules and of quantised stock ones."""

import pickle

import pytest
import torch
from torch import fx, nn

import tbe_inductor as tbe

from ..rig import Rig, assert_same_bits

IDS, OFFSETS = torch.tensor([[0, 1, 2, 3], [4, 4, 1, 0], [2, 2, 2, 3]]), torch.tensor([0, 2, 3, 4])


def test_vmap_over_ids_and_offsets_is_a_loop_and_trains_as_one():
    offsets, results = torch.tensor([[0, 2, 3, 4], [0, 0, 0, 4], [0, 1, 4, 4]]), []
    for run in (lambda m: torch.vmap(m, (1, 0))(IDS.T, offsets), lambda m: torch.stack(list(map(m, IDS, offsets)))):
        torch.manual_seed(0)
        rig = Rig().attach()
        (output := run(rig.module)).square().sum().backward()
        rig.optimizer.step()
        results.append([output, *rig.module.parameters()])
    torch.testing.assert_close(*results)


def test_vmap_over_tables_is_a_loop_with_its_gradients():
    bags, tables = Rig().module, torch.randn(23, 2, 12, requires_grad=True)

    def look_up(table):
        return torch.func.functional_call(bags, {"tables.a.weight": table}, (IDS[0], OFFSETS))

    outputs = torch.vmap(look_up, 1)(tables), torch.stack([look_up(own.contiguous()) for own in tables.unbind(1)])
    assert_same_bits(*outputs)
    assert_same_bits(*(torch.autograd.grad(output.square().sum(), tables) for output in outputs))


@pytest.mark.filterwarnings("error")
def test_vmap_of_a_quantised_stock_module_nests_and_checks_its_ids():
    served = tbe.quantize(nn.Embedding(5, 3), "int8", keep={"0": torch.arange(5) != 2})
    assert_same_bits(torch.vmap(torch.vmap(served))(IDS), served(IDS))
    with pytest.raises(tbe.errors.IdError):
        torch.vmap(served)(IDS + 1)
    with pytest.raises(tbe.errors.ShapeError, match="at least one"):
        torch.vmap(served)(IDS[:0])


def doubled(module, inputs, output):
    return 2 * output


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.ours, self.rows, self.bags = Rig().module, nn.Embedding(5, 3), nn.EmbeddingBag(5, 3)
        self.places = tbe.Embeddings([tbe.Table(5, 3)])
        self.ours.register_forward_hook(doubled)

    def forward(self, ids, offsets):
        constant = self.places(torch.tensor([1]), torch.tensor([0, 1]))
        return self.ours.split(self.ours(ids, offsets))["y"] + self.rows(ids).sum() + self.bags(ids, offsets) + constant


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_symbolic_trace_keeps_each_lookup_as_a_call(dtype):
    model = tbe.quantize(Model(), dtype) if dtype else Model()
    traced = fx.symbolic_trace(model)
    for run in (traced, pickle.loads(pickle.dumps(traced))):
        assert_same_bits(run(IDS[1], OFFSETS), model(IDS[1], OFFSETS))
    if not dtype:
        traced(IDS[1], OFFSETS).sum().backward()
        assert model.places.tables["0"].weight.grad[1].tolist() == [4, 4, 4]


class Packs(Model):
    def forward(self, ids, lengths):
        return self.places.pack({"0": (ids, lengths)})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Rig().module, "Trace a module that holds it"),
        (lambda: tbe.quantize(nn.EmbeddingBag(5, 3), "int8"), "Trace a module that holds it"),
        (Packs, "Pack the batch outside"),
    ],
)
def test_what_a_symbolic_trace_cannot_follow_is_refused_by_name(build, message):
    with pytest.raises(tbe.errors.UsageError, match=message):
        fx.symbolic_trace(build())
