import pytest
import torch
from torch import nn

import tbe_inductor as tbe
from tbe_inductor import errors

from ..rig import FEATURES, TABLES, Rig, assert_same_bits, on_one_back_end, snapshot


def test_variable_batch_sizes_are_laid_out_by_rank_then_feature(device):
    bags = tbe.EmbeddingBags([tbe.Table(9, 4), tbe.Table(9, 8)], device=device)
    for weight in bags.table_weights():
        weight.data.copy_(torch.arange(9.0)[:, None])
    output = bags(torch.arange(7, device=device), torch.arange(8, device=device), batch_sizes=[[2, 1], [1, 3]])
    assert output.tolist() == [0] * 4 + [1] * 4 + [3] * 8 + [2] * 4 + [4] * 8 + [5] * 8 + [6] * 8


def test_padding_is_left_out_of_a_mean_and_never_trained(device, compiled):
    rig = Rig(device, compiled, [tbe.Table(4, 12, pooling="mean", padding_idx=-1)]).attach(weight_decay=0.1)
    rig.train(rig.call([3, 0, 1, 3, 3, 2], [3, 2, 0, 1], weighted=True))


def test_unpooled_rows_are_those_of_nn_embedding(device, compiled):
    rig = Rig(device, compiled, [tbe.Table(4, 12, padding_idx=1), tbe.Table(9, 12)], pooled=False).attach()
    call, (first, second) = rig.call([3, 1, 3, 8, 1], [3, 0, 1, 1]), rig.module.table_weights()
    assert_same_bits(rig.run(call), torch.cat([first[[3, 1, 3]], second[[8, 1]]]))
    rig.train(call)
    rig.train(rig.draw(shortest=1), call)
    with pytest.raises(errors.ArgumentTypeError, match="takes neither per_sample_weights"):
        rig.module(call.indices, call.offsets, torch.ones(5, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sums_are_float32_and_rounded_once_to_nearest(device, dtype):
    bags = tbe.EmbeddingBags([tbe.Table(30, 12)], output_dtype=dtype, device=device)
    weight = bags.table_weights()[0].detach().random_(-4000, 4000)
    output = bags(torch.arange(30, device=device), torch.arange(0, 31, 10, device=device))
    assert_same_bits(output, weight.view(3, 10, 12).sum(1).to(dtype))


@on_one_back_end
def test_pack_and_split_go_by_name(device, compiled):
    rig = Rig(device)
    a, b = rig.module.table_weights()
    given = {"z": ([7], [0, 1]), "x": ([1, 2, 3], [2, 1]), "y": ([4, 0], [2, 0])}
    features = {name: tuple(torch.tensor(x, device=device) for x in pair) for name, pair in given.items()}

    def model(features):
        return rig.module.split(rig.module(*rig.module.pack(features)))

    result = (torch.compile(model, fullgraph=True, dynamic=True) if compiled else model)(features)
    expected = {"x": [a[1] + a[2], a[3]], "y": [(b[4] + b[0]) / 2, 0 * b[0]], "z": [0 * a[0], a[7]]}
    torch.testing.assert_close(result, {name: torch.stack(rows) for name, rows in expected.items()})


ONE = torch.tensor([0]), torch.tensor([1])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"x": ONE, "y": ONE}, r"got the features \['x', 'y'\], but the module's are \['x', 'y', 'z'\]"),
        ({"x": ONE, "y": ONE[0], "z": ONE}, "'y' must be a pair of tensors"),
        ({"x": ONE, "y": (ONE[0].float(), ONE[1]), "z": ONE}, "ids of feature 'y' are torch.float32"),
        ({"x": ONE, "y": (ONE[0], ONE[1] * 2), "z": ONE}, "'y' has 1 ids, but its lengths add up to 2"),
        ({"x": ONE, "y": (ONE[0], torch.tensor([0, 1, 0, 0])), "z": ONE}, "'y' has 4 bags, but 'x' has 1"),
    ],
)
def test_pack_refuses_by_name(features, message):
    with pytest.raises(tbe.Error, match=message):
        Rig().module.pack(features)


def test_lengths_that_are_wrong_but_add_up_raise_when_compiled():
    bags = Rig().module
    features = {"x": (ONE[0], ONE[1] * 2), "y": (ONE[0], ONE[1] * 0), "z": ONE}
    with pytest.raises(errors.OffsetsError):
        torch.compile(lambda features: bags(*bags.pack(features)), fullgraph=True)(features)


def test_pack_takes_variable_batch_sizes():
    features = {"x": ONE, "y": (ONE[0], torch.tensor([0, 1])), "z": ONE}
    assert Rig().module.pack(features, batch_sizes=[[1], [2], [1]])[1].tolist() == [0, 1, 1, 2, 3]


def test_tables_start_uniform_from_torchs_seed_and_are_the_whole_state():
    def build():
        torch.manual_seed(3)
        return tbe.EmbeddingBags([tbe.Table(400, 8, padding_idx=5), tbe.Table(4, 2, name="b", dtype=torch.bfloat16)])

    bags = build()
    tbe.optim.Adam(bags)
    assert_same_bits(bags.state_dict(), build().state_dict())
    assert list(bags.state_dict()) == ["tables.0.weight", "tables.b.weight"]
    weight = bags.tables["0"].weight
    assert 0.049 < weight.max() <= 0.05
    assert -0.05 <= weight.min() < -0.049
    assert not weight[5].any()


def test_a_table_may_be_named_like_a_dict_method(compiled):
    bags = tbe.EmbeddingBags([tbe.Table(3, 12, name=name) for name in ("items", "values", "type", "it's \\ é")])
    tbe.optim.SGD(bags, lr=1.0, in_backward=True)
    before = snapshot(bags)
    (torch.compile(bags, fullgraph=True) if compiled else bags)(torch.full((4,), 2), torch.arange(5)).sum().backward()
    assert_same_bits(bags.tables["values"].weight[2], before[1][2] - 1)
    bags.load_state_dict(bags.state_dict())


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: tbe.Table(0, 4), ValueError, "rows must be from 1 to 4294967295, not 0"),
        (lambda: tbe.Table(2**32, 4), ValueError, "rows must be from 1 to 4294967295"),
        (lambda: tbe.Table(1e6, 4), TypeError, "rows must be an integer"),
        (lambda: tbe.Table(4, 4097, name="a"), ValueError, "Table 'a': dim must be from 1 to 4096, not 4097"),
        (lambda: tbe.Table(4, 4, pooling="max"), ValueError, "pooling must be one of 'sum', 'mean'"),
        (lambda: tbe.Table(4, 4, padding_idx=4), ValueError, "padding_idx must be from -4 to 3"),
        (lambda: tbe.Table(4, 4, dtype=torch.float64), ValueError, "dtype must be one of"),
        (lambda: tbe.Table(4, 4, name="a.b"), ValueError, "state-dict key"),
        (lambda: tbe.EmbeddingBags([]), ValueError, "tables is empty"),
        (lambda: tbe.EmbeddingBags([(4, 4)]), TypeError, r"tables\[0\] must be a tbe.Table"),
        (lambda: tbe.EmbeddingBags(tbe.Table(4, 4)), TypeError, "must be a list"),
        (lambda: tbe.EmbeddingBags([tbe.Table(4, 4), tbe.Table(4, 4, name="0")]), ValueError, "Two tables are named"),
        (lambda: tbe.EmbeddingBags([tbe.Table(4, 4)], features={"x": "1"}), ValueError, "'x' reads table '1'"),
        (lambda: tbe.EmbeddingBags([tbe.Table(4, 4)] * 2, features={"x": "1"}), ValueError, "No feature reads"),
        (lambda: tbe.EmbeddingBags([tbe.Table(4, 4)], bounds_check="none"), ValueError, "bounds_check must be"),
        (lambda: tbe.EmbeddingBags([tbe.Table(4, 4)], output_dtype=torch.int8), ValueError, "output_dtype must be"),
        (lambda: tbe.Embeddings([tbe.Table(4, 4), tbe.Table(4, 5)]), ValueError, "one width"),
        (lambda: tbe.Embeddings([tbe.Table(4, 4, pooling="mean")]), ValueError, "does not pool"),
    ],
)
def test_a_bad_description_is_refused(build, error, message):
    with pytest.raises(error, match=message) as caught:
        build()
    assert isinstance(caught.value, tbe.Error)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_one_back_end
def test_lookups_without_gradients_advance_nothing(device, compiled, mode):
    rig = Rig(device, compiled).attach("Adam")
    with mode():
        assert not rig.run(rig.draw()).requires_grad
    rig.module.eval()  # as for any module, this alone does not stop training
    rig.train(rig.draw())


@pytest.mark.slow
def test_autocast_leaves_the_lookup_in_its_own_dtype(device, compiled):
    rig, layer = Rig(device).attach(), nn.Linear(1, 1, device=device)
    call, seen = rig.draw(shortest=1), []

    def model(x):
        weights = layer(x).squeeze(1)
        return rig.module(call.indices, call.offsets, weights), weights

    def run(call):
        with torch.autocast(device, dtype=torch.bfloat16):
            output, weights = (torch.compile(model, fullgraph=True) if compiled else model)(x)
        seen.append((output.dtype, weights.dtype))
        call.weights = weights.detach()
        return [output]

    x = torch.randn(len(call.indices), 1, device=device)
    rig.train(call, run=run)
    assert seen == [(torch.float32, torch.bfloat16)]
    assert layer.weight.grad is not None


@pytest.mark.slow
def test_to_changes_the_tables_and_the_optimizer_follows(device, compiled):
    rig = Rig("cpu", compiled).attach()
    if device == "cpu":
        rig.train(rig.draw())
    rig.module.to(device, torch.bfloat16)
    rig.device = device
    for table, weight in zip(rig.tables.values(), rig.module.table_weights(), strict=True):
        table.weight = weight.detach().double().cpu().numpy()
    rig.train(rig.draw())
    assert {state["sum"].dtype for state in rig.optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("how", ["to_empty", "assign"])
@on_one_back_end
def test_a_module_and_optimizer_from_the_meta_device_train_once_materialised(device, compiled, how):
    rig = Rig(device)
    values = {key: tensor.clone() for key, tensor in rig.module.state_dict().items()}
    with torch.device("meta"):
        rig.module = tbe.EmbeddingBags(TABLES, features=FEATURES)
        rig.attach()
        assert rig.module(torch.zeros(9, dtype=torch.int64), torch.zeros(7, dtype=torch.int64)).shape == (2, 27)
    if how == "to_empty":
        rig.module.to_empty(device=device)
    rig.module.load_state_dict(values, assign=how == "assign")
    rig.forward = torch.compile(rig.module, fullgraph=True, dynamic=True) if compiled else rig.module
    rig.train(rig.draw())
    assert list(map(id, rig.optimizer.param_groups[0]["params"])) == list(map(id, rig.module.parameters()))
