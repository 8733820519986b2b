import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import tbe_inductor as tbe
from tbe_inductor import errors

from .. import oracle
from ..rig import Rig, as_numpy, assert_close, assert_same_bits, on_one_back_end, snapshot

PADDED = [tbe.Table(6, 12, padding_idx=2, pooling="mean"), tbe.Table(5, 3)]


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_without_an_optimizer_tables_get_gradients(device, compiled, sparse):
    rig = Rig(device, compiled, PADDED, {"x": "0", "y": "1", "z": "0"}, sparse=sparse, bounds_check="ignore")
    for calls in ([rig.draw(weighted=True)], [rig.draw(B=4, weighted=True), rig.draw(weighted=True)]):
        calls[0].indices[0] = 99
        rig.backward(*calls)
        assert [weight.grad.is_sparse for weight in rig.module.parameters()] == [sparse, sparse]
        rig.expect_update()


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_a_table_that_one_graph_looks_up_twice_gets_both_gradients(sparse):
    rig = Rig(sparse=sparse)
    run = torch.compile(lambda *calls: [rig.module(c.indices, c.offsets) for c in calls], fullgraph=True, dynamic=True)
    rig.train(rig.draw(), rig.draw(B=4), rig.draw(B=2), run=run)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_ragged_unpooled_and_empty_batches_get_gradients(sparse):
    rig = Rig(sparse=sparse)
    rig.train(rig.draw(batch_sizes=[[1, 2], [0, 1], [3, 0]]))
    rig.train(rig.draw(B=0))
    unpooled = Rig(tables=[tbe.Table(6, 12, padding_idx=2), tbe.Table(4, 12)], pooled=False, sparse=sparse)
    unpooled.train(unpooled.draw(shortest=2))


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_torch_optim_trains_it_as_it_does_nn_embedding_bag(sparse):
    ours = tbe.EmbeddingBags([tbe.Table(6, 12, padding_idx=2, pooling="mean")], sparse=sparse)
    weight = ours.table_weights()[0].detach().clone()
    stock = nn.EmbeddingBag(6, 12, padding_idx=2, sparse=sparse, include_last_offset=True, _weight=weight)
    ids, offsets = torch.tensor([0, 2, 5, 2, 0, 0]), torch.tensor([0, 3, 4, 4, 6])
    for module in (ours, stock):
        module(ids, offsets).square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    torch.testing.assert_close(ours.table_weights()[0].grad, stock.weight.grad)
    torch.testing.assert_close(ours.table_weights()[0], stock.weight)


def test_fused_and_ordinary_tables_share_a_module(device, compiled):
    rig = Rig(device, compiled).attach(only=["b"])
    rig.train(rig.draw())


@pytest.mark.parametrize("batch_sizes", [None, [[2], [3], [1]]], ids=["fixed", "ragged"])
@on_one_back_end
def test_feature_requires_grad_silences_only_the_per_sample_weights(device, compiled, batch_sizes):
    rig = Rig(device, compiled).attach()
    call = rig.draw(B=2, shortest=1, weighted=True, batch_sizes=batch_sizes)
    flags = torch.tensor([1, 0, 1], dtype=torch.int32)
    output = rig.forward(call.indices, call.offsets, call.weights, batch_sizes=batch_sizes, feature_requires_grad=flags)
    grad, found = torch.randn_like(output), rig.terms(call)[1]
    expected = oracle.weight_grad(found, as_numpy(grad).ravel(), len(call.indices))
    expected[call.offsets[2] : call.offsets[5 if batch_sizes else 4]] = 0
    output.backward(grad)
    rig.optimizer.step()
    assert_close(call.weights.grad, expected)
    rig.pending = [(found, as_numpy(grad).ravel())]
    rig.expect_update()


def jvp_case(device):
    """A function of (table "a", per-sample weights), a point, a direction, and the oracle's derivative there."""
    rig = Rig(device).attach()
    call = rig.draw(weighted=True)
    primals = rig.module.tables["a"].weight.detach().clone(), call.weights.detach()
    tangents = tuple(map(torch.randn_like, primals))

    def function(table, weights):
        return torch.func.functional_call(rig.module, {"tables.a.weight": table}, (call.indices, call.offsets, weights))

    # The lookup is bilinear, so a central difference of any size is exact.
    sides = []
    for sign in (1, -1):
        rig.tables["a"].weight = as_numpy(primals[0]) + sign * as_numpy(tangents[0])
        call.weights = primals[1].double() + sign * tangents[1]
        sides.append(oracle.lookup(*rig.terms(call)))
    return function, primals, tangents, (sides[0] - sides[1]) / 2


def test_jvp(device, compiled):
    function, primals, tangents, expected = jvp_case(device)

    def jvp(primals, tangents):
        return torch.func.jvp(function, primals, tangents)[1]

    assert_close((torch.compile(jvp, fullgraph=True) if compiled else jvp)(primals, tangents), expected)


def test_forward_ad(device, compiled):
    function, primals, tangents, expected = jvp_case(device)

    def jvp(primals, tangents):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(primals[i], tangents[i]) for i in range(2)]
            return forward_ad.unpack_dual(function(*duals)).tangent

    assert_close((torch.compile(jvp, fullgraph=True) if compiled else jvp)(primals, tangents), expected)


def test_tangents_that_enter_a_compiled_graph_raise():
    rig = Rig(compiled=True)
    call = rig.draw(weighted=True)
    with forward_ad.dual_level(), torch.no_grad():
        call.weights = forward_ad.make_dual(call.weights.detach(), torch.ones_like(call.weights))
        with pytest.raises(Exception, match="drop the tangent"):  # from torch 2.14 on, Dynamo says so first
            rig.run(call)


def test_an_update_inside_forward_ad_raises_rather_than_leave_a_stale_tangent():
    rig = Rig().attach(in_backward=True)
    before, call = snapshot(rig.module), rig.draw(weighted=True)
    with forward_ad.dual_level():
        call.weights = forward_ad.make_dual(call.weights, torch.ones_like(call.weights))
        with pytest.raises(errors.UsageError, match="has no tangent"):
            rig.run(call).sum().backward()
    assert_same_bits(snapshot(rig.module), before)


@pytest.mark.parametrize("source", ["table", "per-sample weights"])
def test_double_backward_raises(source):
    rig = Rig()
    call = rig.draw(weighted=True)
    wrt = rig.module.tables["a"].weight if source == "table" else call.weights
    (grad,) = torch.autograd.grad(rig.run(call).sum(), wrt, create_graph=True)
    with pytest.raises(errors.UsageError, match="Double backward"):
        grad.square().sum().backward()
