"""The inference adapter, beside rows that NumPy decodes everywhere and beside FBGEMM where it is installed."""

import copy
import inspect

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

from tbe_inductor import errors
from tbe_inductor.interop import fbgemm as ours
from tbe_inductor.interop.fbgemm import EmbeddingLocation, PoolingMode, SparseType

from .. import oracle
from ..rig import assert_close, assert_same_bits
from .test_fbgemm import assert_same_signatures, draw, seeded

KINDS, ROWS, DIM = ("INT8", "INT4", "INT2", "FP8", "FP16", "FP32"), 6, 8
FEATURES = [*range(len(KINDS)), 1]
REMAPPING = [torch.tensor([5, -1, 0, 3, -1, 1, 2, 4], dtype=torch.int32), *[None] * (len(KINDS) - 1)]


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")


def random_rows(kind, rows=ROWS):
    """A payload and a header whose values are all finite."""
    if kind in ("FP16", "FP32"):
        return torch.randn(rows, DIM).to(SparseType[kind].as_dtype()).view(torch.uint8), None
    if kind == "FP8":
        return torch.randn(rows, DIM).to(torch.float8_e4m3fn).view(torch.uint8), None
    codes = torch.randint(256, (rows, DIM * int(kind[3]) // 8), dtype=torch.uint8)
    return codes, (torch.randn(rows, 2) / 16).half().view(torch.uint8)


def decode(kind, payload, header):
    if header is None:
        dtype = torch.float8_e4m3fn if kind == "FP8" else SparseType[kind].as_dtype()
        return payload.contiguous().view(dtype).double().numpy()
    bits = np.unpackbits(payload.numpy(), axis=1, bitorder="little").reshape(len(payload), DIM, -1)
    scale, bias = header.numpy().copy().view(np.float16).astype(float).T[..., None]
    return scale * (bits @ 2 ** np.arange(bits.shape[2])) + bias


def build(api=ours, enums=ours, kinds=KINDS, features=FEATURES, seed=0, location="HOST", **options):
    torch.manual_seed(seed)
    specs = [("", ROWS, DIM, enums.SparseType[kind], enums.EmbeddingLocation[location]) for kind in kinds]
    options = {"output_dtype": enums.SparseType.FP32, "weight_lists": list(map(random_rows, kinds)), **options}
    return api.IntNBitTableBatchedEmbeddingBagsCodegen(specs, features, **{"device": "cpu", **options})


def contents(module):
    return copy.deepcopy([rows for rows, _ in module.split_embedding_weights(False)])


def check_lookup(forward, rows, B=3, remapping=None):
    tables = [oracle.Table(decode(kind, *pair)) for kind, pair in zip(KINDS, rows, strict=True)]
    if remapping:
        tables[0].weight = tables[0].weight[remapping[0]] * (remapping[0] >= 0).numpy()[:, None]
    indices, offsets = draw(B, [table.weight.shape for table in tables], FEATURES)
    terms = oracle.terms([tables[table] for table in FEATURES], indices.tolist(), offsets.tolist(), None, None, True)
    assert_close(forward(indices, offsets), oracle.lookup(*terms))


def test_every_format_is_looked_up_at_any_batch_size(compiled):
    rows = list(map(random_rows, KINDS))
    module = build(weight_lists=rows, index_remapping=REMAPPING)
    forward = torch.compile(module, fullgraph=True, dynamic=True) if compiled else module
    check_lookup(forward, rows, 3, REMAPPING)
    module.assign_embedding_weights(rows := list(map(random_rows, KINDS)))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_lookup(forward, rows, 5, REMAPPING)


@hypothesis.settings(seeded, max_examples=25)
@hypothesis.given(
    st.sampled_from(["SUM", "weighted", "MEAN", "NONE"]), st.booleans(), st.integers(1, 5), st.integers(0, 999)
)
@pytest.mark.slow
def test_lookups_match_fbgemm(theirs, pooling, as_array, B, seed):
    kinds = KINDS[:3] if pooling == "NONE" else KINDS
    torch.manual_seed(seed)
    # FBGEMM's FP8 kernel for the CPU does not take a pruned row.
    remapping = [torch.randperm(ROWS + 3).int().sub(3).clamp(min=-1 if kind != "FP8" else 0) for kind in kinds]
    options = {"pooling_mode": theirs.PoolingMode[pooling.replace("weighted", "SUM")], "kinds": kinds, "features": None}
    if pooling != "NONE":
        options.update(index_remapping=remapping, use_array_for_index_remapping=as_array)
    rows = ROWS + 3 * (pooling != "NONE")
    batch = draw(B, [(rows, DIM)] * len(kinds), range(len(kinds)), dtype=torch.int32)
    hypothesis.assume(len(batch[0]))
    weights = torch.randn(len(batch[0])) if pooling == "weighted" else None
    found, expected = (build(api, theirs, seed=seed, **options)(*batch, weights) for api in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_defaults_and_the_views_are_fbgemms(theirs):
    parameters = inspect.signature(theirs.IntNBitTableBatchedEmbeddingBagsCodegen).parameters
    defaults = {name: p.default for name, p in list(parameters.items())[2:] if name not in ("device", "weight_lists")}
    found, expected = (build(api, theirs, **defaults) for api in (ours, theirs))
    assert_same_signatures(type(found), type(expected))
    for name in ("output_dtype", "row_alignment", "use_cpu", "feature_names", "cache_load_factor"):
        assert getattr(found, name) == getattr(expected, name)
    for mode in range(3):
        assert_same_bits(*(module.split_embedding_weights_with_scale_bias(mode) for module in (found, expected)))
    specs = [("", ROWS, DIM, SparseType.INT8, EmbeddingLocation.HOST)]
    assert ours.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu")._options["output_dtype"] == torch.float16


def test_updates_in_place_match_fbgemms(theirs):
    modules = [build(api, theirs, features=None, index_remapping=REMAPPING) for api in (ours, theirs)]
    before, new = contents(modules[0]), torch.randint(256, (3, 12), dtype=torch.uint8)
    for module in modules:
        module.embedding_inplace_update([0, 1], [[4, 1], []], [new[:2], new[:0]])
        module.embedding_inplace_update_internal([0, 1], [0, 2], new.flatten()[:20])
    modules[0].embedding_inplace_update_internal([0], [1], new[0])  # a pruned id, which FBGEMM on a CPU cannot take
    assert_same_bits(*map(contents, modules))
    assert (contents(modules[0])[0] != before[0]).any(1).nonzero().flatten().tolist() == [1, 4, 5]


@pytest.mark.parametrize("layout", [{}, {"row_alignment": 16}, {"row_alignment": 8, "cacheline_alignment": False}])
def test_fbgemms_state_dict_and_rows_serve_its_numbers(theirs, layout):
    source = build(theirs, theirs, features=None, index_remapping=REMAPPING, **layout)
    bare, whole = (build(features=None, seed=1, **layout) for _ in range(2))
    with pytest.warns(UserWarning, match="leaves its rows out"):
        assert bare.load_state_dict(source.state_dict(), strict=False).missing_keys == ["weights_host"]
    bare.assign_embedding_weights(source.split_embedding_weights())
    state = {**torch.nn.Sequential(source).state_dict(), "0.weights_host": source.weights_host}
    torch.nn.Sequential(whole).load_state_dict(state)
    batch = draw(20, [(8, DIM), *[(ROWS, DIM)] * 5], range(6), dtype=torch.int32)
    padded = source.split_embedding_weights(False)[0][0][:1].clone()
    for module in (source, bare, whole):
        module.embedding_inplace_update([0], [[3]], [padded])
        module.embedding_inplace_update_internal([0], [0], padded[0])
        torch.testing.assert_close(module(*batch), source(*batch), rtol=1e-4, atol=1e-4)


def test_a_strict_load_of_a_state_dict_that_has_no_rows_is_refused(theirs):
    source, module = build(theirs, theirs, features=None, index_remapping=REMAPPING), build(features=None, seed=1)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(errors.CheckpointError, match="leaves its rows out"):
        module.load_state_dict(source.state_dict())
    assert_same_bits(module.state_dict(), before)
    with pytest.warns(UserWarning, match="leaves its rows out"), pytest.raises(RuntimeError, match=r"0\.weights_host"):
        torch.nn.Sequential(module).load_state_dict(torch.nn.Sequential(source).state_dict())


def test_a_state_dict_of_fbgemms_that_does_not_fit_or_lacks_its_pruning_is_refused_whole(theirs):
    module, tables = build(kinds=KINDS[:1], features=None), {"kinds": KINDS[:1], "features": None}
    hashed = build(theirs, theirs, **tables, index_remapping=REMAPPING[:1], use_array_for_index_remapping=False)
    pruned = build(theirs, theirs, **tables, index_remapping=REMAPPING[:1]).state_dict()
    before = copy.deepcopy(module.state_dict())
    for message, state in {
        "weights_tys": build(theirs, theirs, KINDS[1:2], None).state_dict(),
        "hash map on a CPU": hashed.state_dict(),
        "row_alignment=1": {**pruned, "weights_host": torch.zeros(5, dtype=torch.uint8)},
    }.items():
        with pytest.raises(errors.CheckpointError, match=message):
            module.load_state_dict(state)
    assert_same_bits(module.state_dict(), before)

    slots = torch.tensor([[-1, -1], *([i, row] for i, row in enumerate(REMAPPING[0].tolist()) if row >= 0)]).int()
    on_gpu = {"index_remapping_hash_table": slots, "index_remapping_hash_table_offsets": torch.tensor([0, len(slots)])}
    module.load_state_dict({**hashed.state_dict(), **on_gpu, "weights_host": hashed.weights_host})
    batch = torch.arange(8).int(), torch.arange(9).int()
    torch.testing.assert_close(module(*batch), hashed(*batch), rtol=1e-4, atol=1e-4)


def test_random_weights_leave_the_headers_alone():
    module = build()
    before = copy.deepcopy(module.split_embedding_weights())
    module.fill_random_weights()
    for (payload, header), (old_payload, old_header) in zip(module.split_embedding_weights(), before, strict=True):
        assert not payload.equal(old_payload)
        assert_same_bits(header, old_header)


def test_a_moved_module_keeps_its_rows_and_its_pruning_and_so_does_its_state_dict():
    rows = list(map(random_rows, KINDS))
    module, other = build(weight_lists=rows, index_remapping=REMAPPING), build(device="meta", weight_lists=None)
    module.reset_weights_placements_and_offsets("cpu", EmbeddingLocation.DEVICE.value)
    other.move_to_device_with_cache(torch.device("cpu"), 0.5)
    other.set_index_remappings([REMAPPING[0].flip(0), *REMAPPING[1:]])
    other.load_state_dict(module.state_dict())
    for moved in (module, other):
        check_lookup(moved, rows, remapping=REMAPPING)


def test_a_cache_never_serves_a_stale_row():
    rows = list(map(random_rows, KINDS))
    module = build(weight_lists=rows, index_remapping=REMAPPING, location="MANAGED_CACHING")
    module.update_cache_load_factor(1.0)
    check_lookup(module, rows, 20, REMAPPING)
    module.assign_embedding_weights(rows := list(map(random_rows, KINDS)))
    check_lookup(module, rows, 20, REMAPPING)
    rows[0] = random_rows("INT8")
    module.embedding_inplace_update([0], [list(range(ROWS))], [torch.cat(rows[0][::-1], 1)])
    check_lookup(module, rows, 20, REMAPPING)
    assert module.cache_stats()["hits"] > 0
    with pytest.raises(errors.UsageError, match="cache_stats"):
        module.get_cache_miss_counter()


BYTES = torch.zeros(1, 12, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.assign_embedding_weights([*map(random_rows, KINDS[:-1]), random_rows("FP16")]), r"\(6, 32\)"),
        (lambda m: m.assign_embedding_weights([]), "q_weight_list has 0 entries"),
        (lambda m: m.set_index_remappings([REMAPPING[0].flip(0), *REMAPPING[2:], torch.tensor([6])]), "holds 6"),
        (lambda m: m.embedding_inplace_update([0, 0], [[1], [6]], [BYTES, BYTES]), "holds 6"),
        (lambda m: m.embedding_inplace_update([0, 1], [[1], [1]], [BYTES, BYTES]), r"uint8 \(1, 8\)"),
        (lambda m: m.embedding_inplace_update([-1], [[1]], [BYTES]), "holds -1"),
        (lambda m: m.embedding_inplace_update_internal([0], [8], BYTES[0]), "has 8 rows"),
        (lambda m: m.embedding_inplace_update_internal([0, 0], [0, 2], BYTES[0]), r"uint8 \(24,\)"),
        (lambda m: m.reset_embedding_spec_location("cpu", EmbeddingLocation.MTIA), "location=MTIA"),
    ],
)
def test_a_refused_change_leaves_every_table_as_it_was(change, message):
    module = build(index_remapping=REMAPPING)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(errors.Error, match=message):
        change(module)
    assert_same_bits(module.state_dict(), before)


@pytest.mark.parametrize(
    "options",
    [
        {"row_alignment": 0},
        {"fp8_exponent_bits": 5},
        {"reverse_qparam": True},
        {"scale_bias_size_in_bytes": 8},
        {"output_dtype": SparseType.INT4},
        {"pooling": PoolingMode.SUM},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_argument_that_cannot_be_honoured_raises_by_name(options):
    with pytest.raises(errors.Error, match=next(iter(options))):
        build(**options)


def test_one_header_serves_all_rows():
    specs = [("", ROWS, DIM, SparseType.INT8, EmbeddingLocation.HOST)]
    module = ours.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu")
    header = torch.tensor([0.5, 1.0], dtype=torch.float16).view(torch.uint8)
    module.assign_embedding_weights([(torch.full((ROWS, DIM), 4, dtype=torch.uint8), header)])
    assert module(torch.arange(ROWS).int(), torch.arange(ROWS + 1).int()).eq(3).all()
