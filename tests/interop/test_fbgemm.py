"""The training adapters, beside the float64 oracle everywhere and beside FBGEMM's CPU build where it is installed."""

import copy
import inspect
import pickle
import subprocess
import sys

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import errors, serving
from tbe_inductor.interop import fbgemm as ours
from tbe_inductor.interop.fbgemm import OptimType, PoolingMode, SparseType, WeightDecayMode

from .. import oracle
from ..rig import as_numpy, assert_close, assert_same_bits

SHAPES, FEATURES = [(9, 8), (5, 8)], [0, 0, 1]
seeded = hypothesis.settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")


def split(api=ours, shapes=SHAPES, features=FEATURES, enums=None, **options):
    where = (enums or api).EmbeddingLocation.HOST, (enums or api).ComputeDevice.CPU
    return filled(api.SplitTableBatchedEmbeddingBagsCodegen([(*s, *where) for s in shapes], features, **options))


def dense(api=ours, shapes=SHAPES, features=FEATURES, **options):
    return filled(api.DenseTableBatchedEmbeddingBagsCodegen(shapes, features, use_cpu=True, **options))


def filled(module):
    torch.manual_seed(1)
    module.init_embedding_weights_uniform(-1, 1)
    return module


def draw(B=3, shapes=SHAPES, features=FEATURES, batch_sizes=None, dtype=torch.int64):
    lengths = [torch.randint(4, (sum(batch_sizes[t]) if batch_sizes else B,)) for t in range(len(features))]
    ids = [torch.randint(shapes[table][0], (int(n.sum()),)) for table, n in zip(features, lengths, strict=True)]
    return torch.cat(ids).to(dtype), torch.nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0)).to(dtype)


def step(module):
    torch.manual_seed(2)
    module(*draw()).sin().sum().backward()
    return everything(module)


def everything(module):
    return copy.deepcopy([module.split_embedding_weights(), module.split_optimizer_states()])


def check_step(module, forward, tables, B, rule=None, **options):
    (indices, offsets), features = draw(B), [tables[table] for table in FEATURES]
    size, terms = oracle.terms(features, indices.tolist(), offsets.tolist(), None, None, True)
    output = forward(indices, offsets)
    assert_close(output, oracle.lookup(size, terms))
    output.backward(grad := torch.randn_like(output))
    grads = [oracle.row_grads(t, [(terms, as_numpy(grad).ravel())], options.get("max_gradient")) for t in tables]
    if rule is None:
        return grads
    for table, weight, of_table in zip(tables, module.split_embedding_weights(), grads, strict=True):
        oracle.update(table, of_table, rule, **options)
        assert_close(weight, table.weight)
    return grads


def oracles(module):
    return [oracle.Table(as_numpy(weight)) for weight in module.split_embedding_weights()]


DECAY, MOMENTS = {"weight_decay": 0.1}, ({"beta1": 0.5, "beta2": 0.7, "eps": 0.1}, {"betas": (0.5, 0.7), "eps": 0.1})
OPTIMIZERS = [
    ("EXACT_SGD", "SGD", {}, {}),
    ("EXACT_SGD", "SGD", {"gradient_clipping": True, "max_gradient": 0.3}, {"max_gradient": 0.3}),
    ("EXACT_SGD", "SGD", {"max_gradient": 0.3}, {}),
    ("EXACT_ADAGRAD", "Adagrad", {"eps": 0.1}, {"eps": 0.1}),
    ("EXACT_ROWWISE_ADAGRAD", "RowwiseAdagrad", {**DECAY, "weight_decay_mode": WeightDecayMode.L2}, DECAY),
    (
        "EXACT_ROWWISE_ADAGRAD",
        "RowwiseAdagrad",
        {**DECAY, "weight_decay_mode": WeightDecayMode.DECOUPLE, "max_norm": 1.5},
        {**DECAY, "weight_decay_mode": "decoupled", "max_norm": 1.5},
    ),
    ("ADAM", "Adam", {**DECAY, **MOMENTS[0]}, {**DECAY, **MOMENTS[1]}),
    ("PARTIAL_ROWWISE_ADAM", "PartialRowwiseAdam", DECAY, DECAY),
    ("LAMB", "LAMB", DECAY, DECAY),
    ("PARTIAL_ROWWISE_LAMB", "PartialRowwiseLAMB", *MOMENTS),
    ("LARS_SGD", "LARS", {**DECAY, "momentum": 0.5, "eta": 2.0}, {**DECAY, "momentum": 0.5, "eta": 2.0}),
]


@pytest.mark.parametrize(("name", "rule", "given", "meant"), OPTIMIZERS, ids=[row[0] for row in OPTIMIZERS])
def test_each_optimizer_gets_its_arguments(name, rule, given, meant):
    module = split(optimizer=OptimType[name], **given)
    tables = oracles(module)
    for _ in range(2):
        check_step(module, module, tables, 3, rule, **meant)


def test_one_graph_serves_every_batch_size_and_rate():
    module = split(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    tables, forward = oracles(module), torch.compile(module, fullgraph=True, dynamic=True)
    check_step(module, forward, tables, 3, "RowwiseAdagrad")
    with torch.compiler.set_stance("fail_on_recompile"):
        module.set_learning_rate(0.5)
        check_step(module, forward, tables, 6, "RowwiseAdagrad", lr=0.5)


def test_the_dense_module_has_one_parameter_with_a_dense_gradient(compiled):
    module = dense()
    forward = torch.compile(module, fullgraph=True, dynamic=True) if compiled else module
    assert [name for name, _ in module.named_parameters()] == ["weights"]
    for B, stance in ((3, "default"), (6, "fail_on_recompile")):
        module.zero_grad()
        with torch.compiler.set_stance(stance):
            grads = check_step(module, forward, oracles(module), B)
        rows = [
            of_table[row] + torch.zeros(8).numpy()
            for of_table, (n, _) in zip(grads, SHAPES, strict=True)
            for row in range(n)
        ]
        assert_close(module.weights.grad, rows)


@st.composite
def cases(draw):
    pooling = draw(st.sampled_from(["SUM", "MEAN", "NONE"]))
    special = draw(st.sampled_from(["", "weighted", "batch_sizes"])) if pooling == "SUM" else ""
    # Two or three features of one width: any other number or width would be another kernel to compile.
    features = draw(st.sampled_from([[0, 0], [0, 1], [0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 2]]))
    shapes = [(draw(st.integers(1, 12)), 8) for _ in set(features)]
    ranks = st.lists(st.integers(1, 3), min_size=2, max_size=2)
    return {
        "pooling": pooling,
        "layout": {"shapes": shapes, "features": features},
        "B": draw(st.integers(1, 5)),
        "batch_sizes": [draw(ranks) for _ in features] if special == "batch_sizes" else None,
        "flags": [draw(st.integers(0, 1)) for _ in features] if special == "weighted" else None,
        "seed": draw(st.integers(0, 999)),
    }


def run(module, case):
    """Three steps' outputs, and the gradients of their per-sample weights."""
    torch.manual_seed(case["seed"])
    results = []
    for _ in range(3):
        indices, offsets = draw(case["B"], **case["layout"], batch_sizes=case["batch_sizes"])
        hypothesis.assume(len(indices))  # FBGEMM's CPU kernels do not all take an empty batch
        weights = torch.randn(len(indices), requires_grad=True) if case["flags"] else None
        flags = case["flags"] and torch.tensor(case["flags"], dtype=torch.int32)
        output = module(indices, offsets, weights, flags, case["batch_sizes"])
        output.backward(torch.randn_like(output))
        results += [output, weights.grad] if case["flags"] else [output]
    return results


@seeded
@hypothesis.given(cases(), st.sampled_from(["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "EXACT_ADAGRAD"]), st.booleans())
def test_training_matches_fbgemm(theirs, case, optimizer, clipping):
    if case["batch_sizes"] or case["flags"] or case["pooling"] != "SUM":  # each pairing would be a kernel to compile
        optimizer = "EXACT_ROWWISE_ADAGRAD"
    options = {
        "optimizer": theirs.OptimType[optimizer],
        "pooling_mode": theirs.PoolingMode[case["pooling"]],
        "learning_rate": 0.3,
        "gradient_clipping": clipping and optimizer == "EXACT_SGD",
    }
    modules = [split(api, **case["layout"], enums=theirs, **options) for api in (ours, theirs)]
    found, expected = ([run(module, case), everything(module), module.get_optimizer_state()] for module in modules)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@hypothesis.settings(seeded, max_examples=15)
@hypothesis.given(cases().filter(lambda case: not case["batch_sizes"] and case["pooling"] != "NONE"))
def test_the_dense_module_matches_fbgemm(theirs, case):
    """Its CPU kernel ignores batch sizes and always pools. The tests under TorchRec cover those two."""
    modules = [dense(api, **case["layout"], pooling_mode=theirs.PoolingMode[case["pooling"]]) for api in (ours, theirs)]
    found, expected = ([run(module, case), module.weights.grad, dict(module.state_dict())] for module in modules)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_half_precision_tables_of_two_widths_match_fbgemm(theirs):
    options = {"weights_precision": theirs.SparseType.FP16, "stochastic_rounding": False, "learning_rate": 0.3}
    torch.testing.assert_close(
        *(step(split(api, [(9, 8), (5, 4)], **options)) for api in (ours, theirs)), rtol=2e-3, atol=2e-3
    )


def test_the_enums_are_fbgemms(theirs):
    for name in set(ours.__all__) - {"EmbOptimType"}:
        if not name.endswith(("Codegen", "Definition")):
            assert {m.name: m.value for m in getattr(ours, name)} == {m.name: m.value for m in getattr(theirs, name)}
    assert [kind.bit_rate() for kind in SparseType] == [kind.bit_rate() for kind in theirs.SparseType]


def test_a_member_compares_prints_and_converts_as_fbgemms(theirs):
    assert split().optimizer == theirs.OptimType.EXACT_SGD != OptimType.ADAM
    for kind in set(theirs.SparseType) - {SparseType.MX4, SparseType.NFP8}:  # whose two codes disagree there
        own = {own: own for own in SparseType}[kind]
        assert (str(own), own.as_int(), own.is_float()) == (str(kind), kind.as_int(), kind.is_float())
        assert SparseType.from_int(kind.as_int()) is own
    assert SparseType.from_dtype(torch.int8) is SparseType.INT8
    assert [mode.do_pooling() for mode in PoolingMode] == [mode.do_pooling() for mode in theirs.PoolingMode]


def test_every_default_of_fbgemm_is_accepted_and_is_ours(theirs):
    parameters = inspect.signature(theirs.SplitTableBatchedEmbeddingBagsCodegen).parameters
    defaults = {name: p.default for name, p in list(parameters.items())[2:]}
    for optimizer in (OptimType.ADAM, OptimType.LARS_SGD):
        explicit, implicit = split(**{**defaults, "optimizer": optimizer}), split(optimizer=optimizer)
        assert explicit._optimizer.defaults == implicit._optimizer.defaults
        assert explicit._lookup._spec_text == implicit._lookup._spec_text


def assert_same_signatures(own, other):
    for name, method in vars(other).items():
        if (name == "__init__" or not name.startswith("_")) and callable(method) and hasattr(own, name):
            found, expected = (inspect.signature(getattr(cls, name)).parameters.values() for cls in (own, other))
            expected = [(p.name, p.kind, p.default) for p in expected]
            assert [(p.name, p.kind, p.default) for p in found][: len(expected)] == expected, name


def test_signatures_and_attributes_are_fbgemms(theirs):
    shared = "use_cpu output_dtype total_hash_size_bits total_D max_D weights_precision pooling_mode current_device"
    fused = """dims mixed_D total_hash_size prefetch_pipeline step learning_rate_tensor is_nobag stochastic_rounding
        weight_decay_mode"""
    for build, names in ((dense, f"{shared} weights_physical_offsets"), (split, f"{shared} {fused}")):
        own, other = modules = build(ours), build(theirs)
        assert_same_signatures(type(own), type(other))
        for module in modules:
            module(*module.prepare_inputs(*draw())[:2] if build is split else draw())
        for name in names.split():
            assert getattr(own, name) == getattr(other, name), name
    assert own.optimizer_args._asdict() == other.optimizer_args._asdict()
    for own.step in (98, 99, 100, 1099, 1999):
        other.step = own.step
        assert own.should_log() == other.should_log()
    passes = theirs.MultiPassPrefetchConfig(3, 2), torch.arange(10), torch.arange(10) * 2
    torch.testing.assert_close(own.get_prefetch_passes(*passes), other.get_prefetch_passes(*passes))


def test_what_has_no_effect_in_fbgemm_has_none_here(theirs):
    options = {
        "extra_optimizer_config": theirs.UserEnabledConfigDefinition(),
        "global_weight_decay": theirs.GlobalWeightDecayDefinition(),
        "ensemble_mode": theirs.EnsembleModeDefinition(),
        "ar_alpha": 0.5,
        "momentum": 0.5,
        "weight_decay": 0.1,
    }
    with pytest.warns(UserWarning, match="has no momentum"), pytest.warns(UserWarning, match="ignores weight_decay"):
        own = split(**options)
    torch.testing.assert_close(step(own), step(split(theirs, **options)))
    batch = draw()
    assert own(*batch, None, None, None, None, batch[0][:, None], None).equal(own(*batch))


def test_writing_to_the_attributes_steers_the_optimizer():
    module = split(optimizer=OptimType.EXACT_ADAGRAD)
    tables, rate = oracles(module), module.learning_rate_tensor
    module.optimizer_args = module.optimizer_args._replace(eps=0.1)
    rate.fill_(0.5)
    check_step(module, module, tables, 3, "Adagrad", lr=0.5, eps=0.1)
    module.set_learning_rate(0.25)
    assert rate == 0.25
    with pytest.raises(errors.ConfigError, match="lower_bound"):
        module.optimizer_args = module.optimizer_args._replace(lower_bound=0.1)


@pytest.mark.parametrize(("pooling", "first_only"), [("NONE", False), ("NONE", True), ("SUM", True)])
def test_writeback_trains_from_the_first_of_repeated_ids_as_fbgemm_does(theirs, pooling, first_only):
    config, results = theirs.UserEnabledConfigDefinition(False, True, first_only), []
    for api in (ours, theirs):
        module = split(api, pooling_mode=theirs.PoolingMode[pooling], extra_optimizer_config=config)
        output = module(torch.tensor([3, 1, 3, 3, 2, 2, 4, 4, 1]), torch.arange(10))
        output.backward(grad := torch.randn_like(output))
        results.append([everything(module), module.writeback_hook(module, (grad,))])
    torch.testing.assert_close(*results)


def test_with_no_optimizer_the_tables_are_one_parameter_with_a_sparse_gradient():
    original, reference, batch = split(optimizer=OptimType.NONE), dense(), draw()
    reference(*batch).sin().sum().backward()
    loaded = split(optimizer=OptimType.NONE, device="meta").to_empty(device="cpu")
    loaded.load_state_dict(original.state_dict())
    for module in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original), loaded, original):
        assert [name for name, _ in module.named_parameters()] == ["weights_dev"]
        module(*batch, total_unique_indices=1).sin().sum().backward()
        torch.testing.assert_close(module.weights_dev.grad, reference.weights.grad.view(-1, 8).to_sparse(1))
        assert_same_bits(module.split_embedding_weights(), reference.split_embedding_weights())
    with pytest.raises(errors.UsageError, match="optimizer=NONE"):
        original.set_learning_rate(0.1)
    with pytest.raises(errors.ConfigError, match="one dim"):
        split(shapes=[(9, 8), (5, 4)], optimizer=OptimType.NONE)


def test_state_dicts_and_flat_buffers_are_fbgemms(theirs):
    source, target, back = (
        split(api, optimizer=theirs.OptimType.EXACT_ROWWISE_ADAGRAD) for api in (theirs, ours, theirs)
    )
    step(source)
    target.load_state_dict(source.state_dict())
    assert_same_bits(target.get_all_states(), source.get_all_states())
    assert_same_bits(dict(target.state_dict()), {key: source.state_dict()[key] for key in target.state_dict()})
    assert not back.load_state_dict(target.state_dict(), strict=False).unexpected_keys
    torch.testing.assert_close(step(target), step(back))


@pytest.mark.parametrize("way", ["load", "assign", "meta", "copy", "pickle"])
def test_adam_resumes_bit_for_bit_and_apart_from_the_original(way):
    options = {"optimizer": OptimType.ADAM, "learning_rate": 0.2}
    module = split(**options)
    before = step(module)
    if way in ("copy", "pickle"):
        other = copy.deepcopy(module) if way == "copy" else pickle.loads(pickle.dumps(module))
    else:
        other = split(**options, device="meta").to_empty(device="cpu") if way == "meta" else split(**options)
        parent = torch.nn.Sequential(other)
        parent.load_state_dict(copy.deepcopy(torch.nn.Sequential(module).state_dict()), assign=way == "assign")
    resumed = step(other)
    assert_same_bits(everything(module), before)
    assert_same_bits(resumed, step(module))


def managed(*locations, **options):
    specs = [
        (*shape, ours.EmbeddingLocation[name], ours.ComputeDevice.CPU)
        for shape, name in zip(SHAPES, locations, strict=True)
    ]
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "cache_load_factor": 0.5, **options}
    return filled(ours.SplitTableBatchedEmbeddingBagsCodegen(specs, FEATURES, **options))


@pytest.mark.parametrize(
    "locations", [("MANAGED", "DEVICE"), ("MANAGED_CACHING", "MANAGED_CACHING"), ("DEVICE", "MANAGED_CACHING")]
)
@pytest.mark.slow
def test_managed_tables_train_save_and_load_as_any_other(locations):
    module, plain, fresh = managed(*locations), managed("HOST", "HOST"), managed(*locations)
    for each in (fresh, module, plain):
        torch.manual_seed(each is fresh)
        for _ in range(3):  # with no call in between that would write the cache home
            each.prefetch(*(batch := draw()))
            each(*batch).sin().sum().backward()
    fresh.load_state_dict(module.state_dict())
    assert (module.cache_stats()["hits"] > 0) == ("MANAGED_CACHING" in locations)
    assert [table.placement != "device" for table in module._lookup.tables.values()] == ["MAN" in x for x in locations]
    expected = step(plain)
    for each in (copy.deepcopy(module), fresh, module):
        assert_same_bits(step(each), expected)


@pytest.mark.parametrize("options", [{"cache_precision": SparseType.FP16}, {"gather_uvm_cache_stats": True}])
def test_an_option_of_the_cache_is_refused_only_where_it_would_apply(options):
    assert not managed("DEVICE", "MANAGED", **options).get_uvm_cache_stats().any()
    with pytest.raises(errors.ConfigError, match=next(iter(options))):
        managed("DEVICE", "MANAGED_CACHING", **options)


def test_what_would_bypass_the_adapter_is_refused():
    module = split()
    with pytest.raises(errors.UsageError, match="IntNBit"):
        serving.quantize(module, "int8")
    tbe.optim.SGD(module)
    with pytest.raises(errors.UsageError, match="taken over"):
        module.set_learning_rate(0.1)


def test_half_converts_the_tables_and_leaves_the_state():
    module = split(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    weights, state = step(module)
    assert_same_bits(everything(module.half()), [[weight.half() for weight in weights], state])
    assert_same_bits(torch.cat([weight.flatten() for weight in module.parameters()]), module.weights_host)
    assert all(weight.is_shared() for weight in module.share_memory().parameters())


@pytest.mark.parametrize("build", [split, dense])
@pytest.mark.parametrize(
    ("shapes", "key"), [([(9, 8), (6, 8)], "has shape|holds"), ([(5, 8), (9, 8)], "hash_size_cumsum")]
)
def test_a_state_dict_of_other_tables_is_refused_whole(build, shapes, key):
    module, other = build(), build(shapes=shapes)
    other.init_embedding_weights_uniform(5, 6)
    with pytest.raises(errors.CheckpointError, match=key):
        module.load_state_dict(other.state_dict())
    assert_same_bits(module.split_embedding_weights(), build().split_embedding_weights())


def test_a_state_dict_of_another_optimizer_is_refused_whole():
    module, other = split(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD), split()
    before = step(module)
    with pytest.raises(errors.CheckpointError, match="momentum1_host"):
        module.load_state_dict(other.state_dict())
    assert_same_bits(everything(module), before)


def test_hyperparameters_and_the_step_can_be_set():
    module = split(optimizer=OptimType.ADAM)
    tables = oracles(module)
    module.set_learning_rate(0.2)
    module.update_hyper_parameters({"beta1": 0.5, "eps": 0.1})
    module.update_hyper_parameters({"beta2": 0.7, "weight_decay": 0.1})
    for refused in ({"lr": 9.0, "eps": -1.0}, {"lr": 9.0, "lower_bound": 0.1}):
        with pytest.raises(errors.ConfigError, match=list(refused)[1]):
            module.update_hyper_parameters(refused)
    module.set_optimizer_step(2)
    tables[0].steps = tables[1].steps = 2
    check_step(module, module, tables, 3, "Adam", lr=0.2, **DECAY, **MOMENTS[1])
    assert (module.get_learning_rate(), module.get_optimizer_buffer("iter").item()) == (0.2, 3)
    assert [list(state) for state in module.get_optimizer_state()] == [["exp_avg", "exp_avg_sq"]] * 2


def test_rows_and_their_sums_can_be_reset():
    module = split(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    module.get_optimizer_buffer("momentum1_host").fill_(1)
    (weights, state), where = everything(module), [torch.tensor(x) for x in ([0, 2, 3], [1, 2], [0, 1])]
    with pytest.raises(errors.IdError, match="holds 5, but table 1 has 5 rows"):
        module.reset_embedding_weight_momentum(torch.tensor([1, 7, 5]), *where)
    assert_same_bits(everything(module), [weights, state])
    module.reset_embedding_weight_momentum(torch.tensor([1, 7, 4]), *where)
    weights[0][[1, 7]] = state[0][0][[1, 7]] = weights[1][4] = state[1][0][4] = 0
    assert_same_bits(everything(module), [weights, state])


def test_prepare_inputs_takes_all_of_fbgemms_arguments():
    assert split().prepare_inputs(*draw(), prefetch_pipeline=False, vbe_output=None)[3] is None
    with pytest.raises(errors.ConfigError, match="vbe_output"):
        split().prepare_inputs(*draw(), vbe_output=torch.zeros(1))


def test_a_bad_id_is_a_zero_row_or_an_error_and_is_never_repaired():
    indices, offsets = torch.tensor([0, 0, 5]), torch.arange(4)
    with pytest.warns(errors.IdWarning, match="table 'city'"):
        assert not split(table_names=["user", "city"])(indices, offsets)[0, 16:].any()
    assert not split(bounds_check_mode=ours.BoundsCheckMode.NONE)(indices, offsets)[0, 16:].any()
    with pytest.raises(errors.IdError):
        split(bounds_check_mode=ours.BoundsCheckMode.FATAL).prepare_inputs(indices, offsets)
    assert indices[2] == 5


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": OptimType.ROWWISE_RMSPROP_AR},
        {"optimizer": "adam"},
        {"weights_precision": SparseType.INT8},
        {"output_dtype": SparseType.INT8},
        {"pooling_mode": ours.BoundsCheckMode.WARNING},
        {"weight_decay_mode": WeightDecayMode.COUNTER},
        {"weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL, "global_weight_decay": object()},
        {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
        {"extra_optimizer_config": ours.UserEnabledConfigDefinition(use_rowwise_bias_correction=True)},
        {"extra_optimizer_config": ours.UserEnabledConfigDefinition(use_writeback_bwd_prehook=True)},
        {"enable_raw_embedding_streaming": True},
        {"table_names": ["one"]},
        {"learning_rat": 0.1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_argument_that_cannot_be_honoured_raises_by_name(options):
    with pytest.raises(errors.Error, match=next(iter(options))):
        split(**options)


def test_other_misuse_is_named():
    with pytest.warns(UserWarning, match="EXACT_SGD has no eps"):
        split(eps=0.1)
    with pytest.raises(errors.ConfigError, match="feature_table_map"):
        split(features=[0, 0])
    with pytest.raises(errors.ConfigError, match="vbe_output"):
        split()(*draw(), vbe_output=torch.zeros(1))
    with pytest.raises(errors.ConfigError, match="batch_size_per_feature_per_rank"):
        split(pooling_mode=PoolingMode.NONE)(*draw(), batch_size_per_feature_per_rank=[[3]] * 3)
    with pytest.raises(errors.ArgumentTypeError, match="per_sample_weights"):
        split(pooling_mode=PoolingMode.NONE)(torch.arange(3), torch.arange(4), torch.ones(3))


@pytest.mark.gpu
def test_the_adapter_trains_on_a_gpu(compiled):
    specs = [(*shape, ours.EmbeddingLocation.DEVICE, ours.ComputeDevice.CUDA) for shape in SHAPES]
    module = filled(ours.SplitTableBatchedEmbeddingBagsCodegen(specs, FEATURES))
    forward = torch.compile(module, fullgraph=True, dynamic=True) if compiled else module
    check_step(module, lambda *batch: forward(*(x.cuda() for x in batch)), oracles(module), 3, "SGD")


def test_neither_neighbour_is_imported_by_the_core_or_the_adapters():
    program = "import sys, tbe_inductor.interop.fbgemm; assert not {'torchrec', 'fbgemm_gpu'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_buffer_that_is_assigned_to_becomes_the_tables():
    module = ours.SplitTableBatchedEmbeddingBagsCodegen([(5, 4, ours.EmbeddingLocation.HOST, ours.ComputeDevice.CPU)])
    module.weights_host.data = torch.full((20,), 2.0)
    output = module(torch.tensor([3]), torch.tensor([0, 1]))
    output.sum().backward()
    assert output.tolist() == [[2.0] * 4]
    assert module.weights_host[12:16].tolist() == pytest.approx([1.99] * 4)
