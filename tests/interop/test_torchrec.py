"""Our kernel under TorchRec on two processes, beside TorchRec's unsharded modules and its FBGEMM kernel."""

import copy
import functools
import warnings
from unittest import mock

import pytest

torchrec = pytest.importorskip("torchrec")

# ruff: noqa: E402
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward
from torch.testing import assert_close
from torchrec.datasets.utils import Batch
from torchrec.distributed import sharding_plan
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D, ShardingPlan
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import tbe_inductor as tbe
from tbe_inductor import errors

from ..rig import Rig, slow
from . import sharding
from .ranks import process_group
from .sharding import ADAGRAD, DIM, LR, Case, gathered, our_launches, sharded, train, train_whole, whole

close = functools.partial(assert_close, rtol=1e-4, atol=1e-4)
THREE_STEPS = dict.fromkeys(range(3), 2)


class WholeAdagrad(torch.optim.SGD):
    """Rowwise Adagrad with a sum for each column shard of a row."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            grad, state = weight.grad.view(-1, DIM), self.state[weight]
            state["sum"] = state.get("sum", 0) + grad.square().mean(1, keepdim=True)
            grad /= state["sum"].sqrt() + 1e-3
        super().step()


adagrad = functools.partial(WholeAdagrad, lr=LR)


def train_on_our_kernel(model, case, steps=range(3)):
    with our_launches() as launches:
        outputs = train(model, case, steps)
    lookups = model.module.sparse._lookups
    kernels = sum(len(getattr(lookup, "module", lookup).grouped_configs) for lookup in lookups)
    assert launches.count("lookup") == launches.count("update") == kernels * len(steps)
    everywhere = torch.tensor(kernels)
    dist.all_reduce(everywhere)
    assert everywhere > 0
    return outputs


def check_against_whole(model, case, optimizer):
    reference, outputs = whole(case), train_on_our_kernel(model, case)
    close(outputs, train_whole(reference, case, optimizer, THREE_STEPS))
    close(gathered(model.state_dict()), gathered(reference.state_dict()))
    return outputs


def matches_whole(case):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*bypass")
        model = sharded(case, ADAGRAD)
    return model, check_against_whole(model, case, adagrad)


def matches_both(case):
    (ours, outputs), theirs = matches_whole(case), sharded(case, ADAGRAD, "fbgemm")
    close(outputs, train(theirs, case))
    close(gathered(ours.state_dict()), gathered(theirs.state_dict()))
    close(sharding.local(ours.fused_optimizer), sharding.local(theirs.fused_optimizer))


STYLES = ["table0 table1", "column column00", "row row", "table_row table_row", "grid grid", "grid01 grid01"]
BATCHES = {
    "plain": {},
    "weighted": {"weighted": True},
    "silent": {"silent": True},
    "per_rank": {"batches": "per_rank"},
    "per_feature": {"batches": "per_feature", "weighted": True},
}


@pytest.mark.parametrize("batch", [slow(name) if name == "weighted" else name for name in BATCHES])
@pytest.mark.parametrize("styles", STYLES)
def test_each_sharding_matches_the_whole_model_and_fbgemm(pair, styles, batch):
    # FBGEMM's dense CPU kernel, which its data-parallel tables run on, ignores batch sizes per feature.
    pair.run(matches_both, Case(f"{styles} {'table1' if batch == 'per_feature' else 'replicated'}", **BATCHES[batch]))


@pytest.mark.parametrize(
    "case",
    [
        Case("row row row", means="b"),
        Case("row row row", means="ac", silent=True),
        Case("table_row table_row table_row", means="b"),
        Case("table0 table0 column", means="bc"),
        Case("table0 table0 table0"),
        Case("row row row", rows={"a": 11, "b": 1, "c": 5}),
        Case("table1 row table0", pooled=False, silent=True),
        Case("column column00 column", pooled=False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_means_sequences_and_ranks_without_rows_match_both(pair, case):
    pair.run(matches_both, case)


@pytest.mark.parametrize(
    "case",
    [
        Case("table0 row replicated", means="b"),
        Case("column grid row", means="b"),
        Case("row grid01 row", means="b"),
        Case("row row row", means="b", batches="per_feature"),
        Case("table0 table0 column", means="bc", batches="per_feature"),  # two kernels' outputs are merged
        Case("table1 replicated replicated", means="b", batches="per_feature"),
        Case("table1 row replicated", pooled=False, silent=True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_what_torchrec_gets_wrong_or_refuses_on_its_own_matches_the_whole_model(pair, case):
    pair.run(matches_whole, case)


def learns_position_weights():
    case, results = Case("table0 table1 replicated", weighted=True), []
    for kernel in ("tbe", "fbgemm"):
        model = sharded(case, ADAGRAD, kernel, positions=True)
        outputs = (train_on_our_kernel if kernel == "tbe" else train)(model, Case(case.styles))
        results.append((outputs, gathered(model.state_dict())))
    close(*results)
    assert all((weight != 1).any() for key, weight in results[0][1].items() if "position" in key)


def test_a_feature_processor_gets_the_gradients_that_fbgemm_gives_it(pair):
    pair.run(learns_position_weights)


def train_with_evictions(fused_params, kernel, inspect=id):
    """Only table b is given ids, so many that it evicts some. Table a, before it, has two features."""
    torch.manual_seed(0)
    case, meta = Case("row row row", rows=dict.fromkeys("abc", 8)), torch.device("meta")
    bags, policy = sharding.Model(case, meta).sparse, mc_modules.DistanceLFU_EvictionPolicy()
    maps = {name: mc_modules.MCHManagedCollisionModule(8, meta, policy, 2, input_hash_size=100) for name in case.rows}
    managed = ManagedCollisionEmbeddingBagCollection(
        bags, mc_modules.ManagedCollisionCollection(maps, bags.embedding_bag_configs())
    )
    chosen = ManagedCollisionEmbeddingBagCollectionSharder(sharding.sharder(case, fused_params, kernel))
    styles = dict.fromkeys(case.rows, sharding_plan.row_wise())
    plan = sharding_plan.construct_module_sharding_plan(managed, styles, chosen, 2, 2, "cpu")
    for entry in plan.values():
        entry.compute_kernel = "fused"
    model = DistributedModelParallel(
        torch.nn.Sequential(managed), None, sharding.CPU, ShardingPlan({"0": plan}), [chosen]
    )
    tables = model.module[0]._embedding_module
    before, lengths = gathered(tables.state_dict()), torch.tensor([0, 0, 0, 0, 4, 4, 0, 0])
    for _ in range(4):
        features = torchrec.KeyedJaggedTensor(list("xzyw"), torch.randint(100, (8,)), lengths=lengths)
        model(features)[0].values().sum().backward()
        inspect(model.module[0])
    return before, gathered(tables.state_dict())


def evicts():
    close(*(train_with_evictions({"learning_rate": LR}, kernel) for kernel in ("tbe", "fbgemm")))
    before, after = train_with_evictions(ADAGRAD, "tbe")
    assert [key for key in before if not torch.equal(before[key], after[key])] == ["embedding_bags.b.weight"]


def test_managed_collisions_evict_under_any_optimizer_and_from_their_own_table(pair):
    pair.run(evicts)


def clears_state(optimizer):
    seen = []

    def evict_a_trained_row(managed):
        tables, _ = managed._table_to_tbe_and_index["b"]
        states = tables.split_optimizer_states()[1]
        if len(trained := states[0].view(len(states[0]), -1).any(1).nonzero()[:, 0]):
            expected = [state.clone().index_fill_(0, trained[:1], 0) for state in states]
            managed._evict({"b": trained[:1]})
            assert_close(states, expected, rtol=0, atol=0)
            seen.append(trained)

    train_with_evictions({"learning_rate": LR, "optimizer": optimizer}, "tbe", evict_a_trained_row)
    assert seen


@pytest.mark.parametrize("optimizer", [tbe.optim.Adagrad, slow(tbe.optim.Adam)])
def test_no_id_inherits_the_state_of_one_that_managed_collisions_evict(pair, optimizer):
    pair.run(clears_state, optimizer)


class Sign(tbe.optim.FusedOptimizer):
    elementwise_state = ("total",)

    def __init__(self, params, lr, *, softness, **options):
        super().__init__(params, {"lr": lr, "softness": softness}, **options)

    def update(self, weight, grad, state, hyper):
        state.total = state.total + grad
        return weight - hyper.lr * grad / (grad.abs() + hyper.softness)


class WholeSign(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = weight.grad / (weight.grad.abs() + 0.5)
        super().step()


def takes_optimizer(way, pooled):
    case, fused_params, prepare = (
        Case("column00 row table1" if pooled else "table0 row table1", pooled=pooled),
        None,
        None,
    )
    cls, options, reference = {
        "torch": (torch.optim.SGD, {"lr": LR}, functools.partial(torch.optim.SGD, lr=LR)),
        "torchrec": (torchrec.optim.RowWiseAdagrad, {"lr": LR, "eps": 1e-3}, adagrad),
        "tbe": (tbe.optim.RowwiseAdagrad, {"lr": LR, "eps": 1e-3}, adagrad),
        "own": (Sign, {"lr": LR, "softness": 0.5}, functools.partial(WholeSign, lr=LR)),
    }[way.removeprefix("fused_params ")]
    if way.startswith("fused_params"):
        fused_params = {"optimizer": cls, **options}
    else:

        def prepare(module):
            apply_in_backward(cls, module.parameters(), options)

    model = sharded(case, fused_params, prepare=prepare, compute_kernel=None if prepare else "fused")
    check_against_whole(model, case, reference)


@pytest.mark.parametrize(
    ("way", "pooled"),
    [(way, True) for way in ("torch", "torchrec", "tbe", "own", "fused_params tbe", "fused_params own")]
    + [(way, False) for way in ("torchrec", "tbe", "fused_params tbe")],
)
def test_an_optimizer_is_taken_in_each_way(pair, way, pooled):
    pair.run(takes_optimizer, way, pooled)


def test_our_class_applied_in_backward_raises_on_a_model_that_is_not_sharded():
    case = Case("row row row")
    model = whole(case)
    apply_in_backward(tbe.optim.SGD, model.sparse.parameters(), {"lr": LR})
    with pytest.raises(errors.UsageError, match="only in a sharder"):
        model(sharding.draw(case, 0, 0)).sum().backward()
    with pytest.raises(errors.ConfigError, match="lr must be"):
        apply_in_backward(tbe.optim.SGD, whole(case).sparse.parameters(), {"lr": -1})


def follows_planner_and_scheduler():
    case = Case("table0 column replicated")
    model, sharders = sharding.Model(case, "meta"), [sharding.sharder(case, {"optimizer": tbe.optim.SGD, "lr": 9.0})]
    kinds = dict(zip("abc", ("table_wise", "column_wise", "data_parallel"), strict=True))
    constraints = {name: ParameterConstraints([kind], min_partition=DIM) for name, kind in kinds.items()}
    planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=constraints)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    model = DistributedModelParallel(model, device=sharding.CPU, plan=plan, sharders=sharders)
    model.load_state_dict(sharding.initial_state(case), strict=False)
    for group in model.fused_optimizer.param_groups:
        group["lr"] = LR
    model.fused_optimizer.zero_grad()
    check_against_whole(model, case, functools.partial(torch.optim.SGD, lr=LR))


def test_the_planner_takes_our_sharder_and_the_rate_can_change(pair):
    pair.run(follows_planner_and_scheduler)


class Trained(sharding.Model):
    def forward(self, batch):
        output = super().forward(batch.sparse_features)
        return output.sin().sum(), output.detach()


def pipelines(case):
    results = []
    for kernel in ("tbe", "fbgemm"):
        with mock.patch.object(sharding, "Model", Trained):
            model = sharded(case, ADAGRAD, kernel)
        pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters(), lr=LR), sharding.CPU)
        batches = (Batch(torch.zeros(1), sharding.draw(case, i, dist.get_rank()), torch.zeros(1)) for i in range(4))
        results.append(([pipeline.progress(batches) for _ in range(4)], gathered(model.state_dict())))
        assert pipeline._pipelined_modules == [model.module.sparse]
    close(*results)


@pytest.mark.parametrize("case", [Case("column row replicated"), Case("table1 row table0", pooled=False)], ids=str)
def test_the_sparse_dist_pipeline_trains_as_with_fbgemm(pair, case):
    pair.run(pipelines, case)


def compiles(case):
    """TorchRec's own code breaks the graph, so the lookups are compiled, each of which is ours from there down."""
    model, eager = (sharded(case, {"optimizer": tbe.optim.Adam, "lr": LR}) for _ in range(2))
    for lookup in model.module.sparse._lookups:
        for kernel in getattr(lookup, "module", lookup)._emb_modules:
            kernel.forward = torch.compile(kernel.forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for each in (model, eager):
        each.module.sparse.embedding_bags["b"].requires_grad_(False)
    close(train(model, case), train(eager, case))
    close(gathered(model.state_dict()), gathered(eager.state_dict()))


def test_a_kernel_compiles_with_no_graph_break(pair):
    pair.run(compiles, Case("column00 table1 replicated"))


def freezes(case, frozen, early):
    def freeze(module, flag=False):
        for name, weight in module.named_parameters():
            if name.split(".")[-2] in frozen:
                weight.requires_grad = flag

    model, reference = sharded(case, ADAGRAD, prepare=freeze if early else None), whole(case)
    if not early:
        model.requires_grad_(False).requires_grad_(True)
        freeze(model.module.sparse)
    freeze(reference.sparse)

    def optimizer(weights):
        return adagrad([{"params": [weight for weight in weights if weight.requires_grad]}])

    close(train(model, case), train_whole(reference, case, optimizer, THREE_STEPS))
    state = gathered(model.state_dict())
    close(state, gathered(reference.state_dict()))
    freeze(model.module.sparse, True)
    assert not any(w.grad.any() for name, w in model.named_parameters() if w.grad is not None and ".c." in name)
    train(model, case, range(1))
    assert not any(weight.equal(state[key]) for key, weight in gathered(model.state_dict()).items())


@pytest.mark.parametrize(
    ("case", "frozen", "early"),
    [
        (Case("column00 table1 replicated"), "ac", False),  # all that rank 0 holds
        (Case("row replicated replicated"), "c", True),
        (Case("row row table0", pooled=False), "ac", True),
    ],
    ids=str,
)
def test_a_table_can_be_frozen_before_or_after_sharding(pair, case, frozen, early):
    pair.run(freezes, case, frozen, early)


def warns(styles, tables, dense):
    def prepare(module):
        fused = [bag.weight for name, bag in module.embedding_bags.items() if name not in dense]
        apply_in_backward(torch.optim.SGD, fused, {"lr": LR})

    with pytest.warns(UserWarning, match=f"tables {tables} the 'dense' compute kernel, so they bypass"):
        sharded(Case(styles), prepare=prepare, compute_kernel=None)


def test_a_plan_that_bypasses_our_kernel_warns(pair):
    pair.run(warns, "table0 row replicated", r"\['b'\]", dense="bc")
    pair.run(warns, "replicated replicated replicated", r"\['a', 'b', 'c'\]", dense="")


def refuses():
    case = Case("table0 table0 table0")  # rank 1 holds nothing, and has to raise all the same
    two_d = mock.Mock(ShardingEnv2D, **vars(ShardingEnv.from_process_group(dist.group.WORLD)))
    for message, build in {
        "'key_value' is not supported": lambda: sharded(case, compute_kernel="key_value"),
        "2D parallelism": lambda: sharding.sharder(case).shard(sharding.Model(case, "meta").sparse, {}, two_d),
        "data_type": lambda: sharded(Case(case.styles, config={"data_type": torchrec.DataType.INT8})),
        "stash_weights": lambda: sharded(Case(case.styles, config={"stash_weights": True})),
        "raw_embedding_streaming": lambda: sharded(case, {"enable_raw_embedding_streaming": True}),
        "optimizer=NONE": lambda: sharded(case, {"optimizer": sharding.EmbOptimType.NONE}),
        "'betas'": lambda: sharded(case, {"optimizer": tbe.optim.SGD, "betas": (0.1, 0.2)}),
        "in_backward": lambda: sharded(case, {"optimizer": tbe.optim.SGD, "in_backward": False}),
        "pooling_mode": lambda: sharded(case, {"pooling_mode": 1}),
        "Resharding": lambda: sharding.sharder(case).reshard(sharded(case).module.sparse, {"a": None}, None),
    }.items():
        with pytest.raises(tbe.Error, match=message):
            build()
    with pytest.raises(errors.ConfigError, match=r"features \['x'\] read a mean table"):
        sharded(
            Case("row row row", means="a"), prepare=lambda m: m.embedding_bag_configs()[1].feature_names.append("x")
        )


def test_what_is_not_supported_is_refused_on_every_rank(pair):
    pair.run(refuses)


def checkpoint_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def saves(directory, case, fused_params, kernel="tbe"):
    model = sharded(case, fused_params, kernel)
    train(model, case, range(2))
    dcp.save(checkpoint_of(model), checkpoint_id=directory)


def loaded(directory, case, fused_params, kernel="tbe"):
    model = sharded(case, fused_params, kernel)
    state = checkpoint_of(model)
    dcp.load(state, checkpoint_id=directory)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    return model


class WholeAdam(torch.optim.SparseAdam):
    """With eps=0 this is our Adam, provided that no touched row has a gradient of exactly 0."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = weight.grad.to_sparse(1)
        super().step()


@pytest.mark.parametrize(
    ("fused_params", "optimizer"),
    [(ADAGRAD, adagrad), ({"optimizer": tbe.optim.Adam, "lr": LR, "eps": 0}, lambda p: WholeAdam(p, LR, eps=1e-30))],
    ids=["adagrad", "adam"],
)
def test_a_checkpoint_of_two_ranks_resumes_on_one(pair, tmp_path, fused_params, optimizer):
    pair.run(saves, tmp_path / "saved", Case("row column table1"), fused_params)
    with process_group(tmp_path):
        case = Case("table0 column00 table0")
        model, reference = loaded(tmp_path / "saved", case, fused_params), whole(case)
        expected = train_whole(reference, case, optimizer, {0: 2, 1: 2, 2: 1, 3: 1})
        close(train_on_our_kernel(model, case, range(2, 4)), expected[2:])
        close(gathered(model.state_dict()), gathered(reference.state_dict()))


def resumes_with_own_steps(directory):
    case, adam = Case("table0 column00 table1"), {"optimizer": tbe.optim.Adam, "lr": LR}
    model = sharded(case, adam)
    model.module.sparse.embedding_bags["a"].requires_grad_(False)
    train(model, case, range(2))
    dcp.save(checkpoint_of(model), checkpoint_id=directory)
    resumed = loaded(directory, case, adam)
    close(train(resumed, case, range(2, 4)), train(model.requires_grad_(True), case, range(2, 4)))


def test_a_table_that_was_frozen_resumes_with_its_own_step(pair, tmp_path):
    pair.run(resumes_with_own_steps, tmp_path)


def serves(directory):
    case = Case("column row replicated")
    model, plain, batch = sharded(case, ADAGRAD), whole(case), sharding.draw(case, 9, dist.get_rank())
    train(model, case)
    with pytest.raises(errors.ConfigError, match="load that into the unsharded model"):
        tbe.quantize(model, "int8")
    dcp.save(model.state_dict(), checkpoint_id=directory)
    dcp.load(plain.state_dict(), checkpoint_id=directory)
    with torch.no_grad():
        for served in (tbe.quantize(plain, "int8"), quantize_inference_model(copy.deepcopy(plain))):
            assert_close(served(batch), model(batch), rtol=0, atol=0.1)
            assert not any(weight.dim() == 2 for weight in served.parameters())


def test_a_trained_model_is_quantised_and_served_by_either_library(pair, tmp_path):
    pair.run(serves, tmp_path)


def crosses(directory, writer, reader):
    case = Case("row column table1")
    saves(directory, case, ADAGRAD, writer)
    resumed, unbroken = loaded(directory, case, ADAGRAD, reader), sharded(case, ADAGRAD, "fbgemm")
    close(
        (train_on_our_kernel if reader == "tbe" else train)(resumed, case, range(2, 4)),
        train(unbroken, case, range(4))[2:],
    )
    close(gathered(resumed.state_dict()), gathered(unbroken.state_dict()))
    close(sharding.local(resumed.fused_optimizer), sharding.local(unbroken.fused_optimizer))


@pytest.mark.parametrize(("writer", "reader"), [("fbgemm", "tbe"), ("tbe", "fbgemm")])
def test_a_checkpoint_crosses_between_the_kernels(pair, tmp_path, writer, reader):
    pair.run(crosses, tmp_path, writer, reader)


@pytest.mark.parametrize("weighted", [False, True])
def test_pack_takes_a_keyed_jagged_tensor_by_its_keys(weighted):
    bags, weights = Rig().module, torch.arange(8.0) if weighted else None  # its features are x, y and z
    lengths = torch.tensor([1, 2, 1, 0, 0, 1, 2, 1])
    features = torchrec.KeyedJaggedTensor(["z", "other", "x", "y"], torch.arange(8), weights, lengths)
    indices, offsets, *rest = bags.pack(features)
    assert (indices.tolist(), offsets.tolist()) == ([4, 5, 6, 7, 0, 1, 2], [0, 0, 1, 3, 4, 5, 7])
    assert [extra.tolist() for extra in rest] == [[4, 5, 6, 7, 0, 1, 2]] * weighted
    with pytest.raises(errors.ShapeError, match=r"features \['y'\] once"):
        bags.pack(torchrec.KeyedJaggedTensor(["z", "other", "x", "v"], torch.arange(8), weights, lengths))


def test_pack_takes_variable_batch_sizes_from_a_keyed_jagged_tensor():
    bags, lengths = Rig().module, torch.tensor([1, 2, 1, 0])
    features = torchrec.KeyedJaggedTensor(
        list("yxz"), torch.arange(4), None, lengths, stride_per_key_per_rank=[[1], [2], [1]]
    )
    indices, offsets = bags.pack(features, batch_sizes=[[2], [1], [1]])
    assert (indices.tolist(), offsets.tolist()) == ([1, 2, 3, 0], [0, 2, 3, 4, 4])
    with pytest.raises(errors.ShapeError, match="pass batch_sizes"):
        bags.pack(features)
