"""A cache changes where rows are, and no result."""

import collections
import copy
import dataclasses
import gc
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tbe_inductor as tbe
from benchmarks.serving import hit_rates
from benchmarks.workloads import Workload
from tbe_inductor.errors import ConfigError, IdError, OffsetsError
from tbe_inductor.runtime import cache

from ..rig import FEATURES, TABLES, Rig, assert_close, assert_same_bits
from .rig import Served
from .test_lookups import check


def placed(*placements, device="cpu", compiled=False, trusted=False, **options):
    """The usual rig, whose table "a" has 4 of its 23 rows in its cache."""
    torch.manual_seed(0)
    tables = [dataclasses.replace(table, placement=p) for table, p in zip(TABLES, placements, strict=True)]
    rig = Rig(device, compiled, tables, FEATURES, **{"cache": 0.17, **options})
    return trusting(rig) if trusted else rig


def trusting(rig):
    for table in rig.module.tables.values():
        if table.placement == "cached":
            table.trust_cache()
    return rig


def read(rig, *ids):
    """A call that reads these rows of table "a"."""
    return rig.call(ids, [len(ids), 0, 0])


def stats(module):
    return tuple(module.cache_stats()[key] for key in ("hits", "misses", "evictions"))


def prefetch(module, call):
    module.prefetch(call.indices, call.offsets)


def on_cpu(tensors):
    return [tensor.cpu() for tensor in tensors]


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(("compiled", "policy", "in_backward"), [(True, "lru", True), (False, "lfu", False)])
def test_training_does_not_depend_on_placement(device, compiled, policy, in_backward, trusted):
    rigs = [
        placed("device", "device", device=device),
        placed("cached", "host" if in_backward else "cached", device=device, compiled=compiled, cache_policy=policy),
    ]
    if trusted:
        trusting(rigs[1])
    plain, cached = (rig.attach(in_backward=in_backward) for rig in rigs)
    chance = random.Random(0)
    for step in range(3 if "TBE_BACKEND" in os.environ else 40):
        calls = [plain.draw(B=chance.randint(2, 3), weighted=True, shortest=1) for _ in range(1 + step % 3 // 2)]
        ahead, results = plain.draw(), []
        for rig in rigs:
            outputs = [rig.run(call) for call in calls]
            prefetch(rig.module, ahead)  # evicts rows that the backward is about to read and update
            sum(output.sin().sum() for output in outputs).backward()
            rig.optimizer.step()
            results.append([outputs, [call.weights.grad for call in calls]])
            for call in calls:
                call.weights.grad = None
        assert_same_bits(*results)
        if chance.random() < 0.2:
            assert_same_bits(*(on_cpu(rig.module.state_dict().values()) for rig in rigs))
    assert all(stats(cached.module))
    assert_same_bits(*(on_cpu(rig.module.table_weights()) for rig in rigs))


def test_an_update_reaches_the_cached_row_and_the_table(device):
    rig = placed("cached", "host", device=device, trusted=True).attach()
    home = rig.module.tables["a"].weight.detach()
    rig.backward(read(rig, 1, 2, 2))
    rig.optimizer.step()
    tbe.check(rig.module)
    assert_same_bits(rig.run(read(rig, 1))[0, :12].detach().cpu(), home[1])
    prefetch(rig.module, read(rig, 5, 6, 7, 8))
    tbe.check(rig.module)
    rig.expect_update()
    assert stats(rig.module) == (2, 6, 2)


@pytest.mark.parametrize(("compiled", "policy"), [(True, "lru"), (False, "lfu")])
def test_serving_does_not_depend_on_placement(device, compiled, policy):
    placement = {"hashed": "cached", "int4": "cached", "int8": "cached", "fp16": "cached", "fp8": "host"}
    rig = trusting(Served(device, compiled, placement=placement, cache=0.3, cache_policy=policy))
    plain = tbe.quantize(rig.source, rig.dtypes, keep=rig.keep)
    for _ in range(1 if "TBE_BACKEND" in os.environ else 20):
        call, values = rig.draw(B=2, shortest=1), torch.randn(3, 37)
        prefetch(rig.module, rig.draw(B=2))
        assert_same_bits(rig.run(call), plain(call.indices, call.offsets))
        for module in (rig.module, plain):
            module.update_rows("int4", torch.tensor([1, 5, 10]), values)
        assert_same_bits(rig.run(call), plain(call.indices, call.offsets))
    assert all(stats(rig.module))


def test_pruned_and_padding_ids_never_enter_and_an_overwrite_evicts_only_its_rows(device):
    rig = trusting(Served(device, placement="cached", cache=1))
    prefetch(rig.module, rig.call([0, 2, 2, 3, 9], [2, 0, 0, 0, 1, 2, 0, 0]))
    assert stats(rig.module) == (0, 0, 0)
    call = rig.call([36, 1, 2, 36], [1, 0, 0, 0, 0, 2, 1, 0])
    prefetch(rig.module, call)
    assert stats(rig.module) == (1, 3, 0)
    rig.module.update_rows("hashed", torch.tensor([36]), torch.ones(1, 41))
    rig.read_tables()
    check(rig, call)
    assert stats(rig.module) == (4, 4, 0)


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_one_set_evicts_as_its_policy_says(device, policy):
    rig, held, uses = placed("cached", "host", device=device, cache_policy=policy), [], collections.Counter()
    rows = [row for row in range(4) for _ in range(5 - row)] + [9, 0, 9, 9, 3, 9, 1, 3, 2, 9, 3, 2]
    hits = 0
    for row in rows:
        prefetch(rig.module, read(rig, row))
        hits, uses[row] = hits + (row in held), uses[row] + 1
        others = [other for other in held if other != row]
        held = [*others, row][-4:] if policy == "lru" else sorted([*others, row], key=lambda r: -uses[r])[:4]
        assert stats(rig.module)[0] == hits


def test_of_too_many_rows_the_most_used_are_kept(device):
    rig = placed("cached", "host", device=device)
    prefetch(rig.module, read(rig, *range(23), 3, 8, 13, 21))
    prefetch(rig.module, read(rig, 3, 8, 13, 21))
    assert stats(rig.module) == (8, 23, 0)


def test_many_sets_are_nearly_an_ideal_lru():
    ours, ideal = hit_rates(Workload([20_000], [12], [4], 64, zipf=1.05), 0.05, 60)
    assert 0.3 < ideal < 0.9
    assert ours == pytest.approx(ideal, abs=0.02)


def test_several_sets_hold_the_same_rows_in_every_back_end(triton_device, monkeypatch):
    results = []
    for device in (triton_device, "cpu"):
        torch.manual_seed(0)
        rig = Rig(device, tables=[tbe.Table(300, 12, placement="cached")], cache=0.25).attach()
        for _ in range(2):
            rig.backward(rig.call(torch.randint(300, (60,)), [5] * 12))
            rig.optimizer.step()
            rig.module.state_dict()
            rig.expect_update()
        results.append((stats(rig.module), cache.find(rig.module.tables["0"].weight).tags.tolist()))
        monkeypatch.delenv("TBE_BACKEND", raising=False)
    assert results[0] == results[1]


def test_prefetch_survives_compilation(device):
    rig = placed("cached", "host", device=device)

    @torch.compile(fullgraph=True, dynamic=True)
    def step(call, ahead):
        output = rig.module(call.indices, call.offsets)
        prefetch(rig.module, ahead)
        return output

    rig.attach().backward(read(rig, 1, 2), run=lambda call: [step(call, read(rig, 3, 4, 4, 5, 6))])
    rig.optimizer.step()
    assert stats(rig.module) == (1, 6, 2)
    rig.module.table_weights()
    rig.expect_update()


def test_a_bad_prefetch_raises_and_admits_nothing(device):
    rig = placed("cached", "host", device=device)
    for error, call in ((IdError, read(rig, 1, 23)), (OffsetsError, rig.call([1, 2], [9, -7, 0]))):
        for attempt in (lambda call: prefetch(rig.module, call), rig.run):
            with pytest.raises(error):  # noqa: PT012
                attempt(call)
                tbe.check(rig.module)
    assert stats(rig.module) == (0, 0, 0)


def trained():
    """A rig whose cache holds updated rows, and the values that the table should have."""
    rigs = [placed(placement, "host", trusted=True).attach() for placement in ("cached", "device")]
    for rig in rigs:
        rig.run(read(rig, 1, 2)).sum().backward()
        rig.optimizer.step()
    return rigs[0], rigs[1].module.table_weights()[0].detach()


@pytest.mark.parametrize(
    "reader",
    [
        lambda module: module.tables["a"].weight,
        lambda module: module.table_weights()[0],
        lambda module: torch.nn.Sequential(module).state_dict()["0.tables.a.weight"],
        lambda module: next(torch.nn.Sequential(module).parameters()),
        lambda module: torch.export.export(module, (torch.arange(3), torch.arange(4))).state_dict["tables.a.weight"],
        lambda module: copy.deepcopy(module).tables["a"].weight,
        lambda module: copy.deepcopy(module.tables["a"].optimizer).param_groups[0]["params"][0],
        lambda module: module.double().float().tables["a"].weight,
        lambda module: tbe.quantize(module, "fp32").table_weights()[0],
    ],
    ids=["weight", "table_weights", "state_dict", "parameters", "export", "deepcopy", "optimizer", "to", "quantize"],
)
def test_whoever_reads_a_table_whole_gets_current_values(reader):
    rig, expected = trained()
    assert_same_bits(reader(rig.module).detach(), expected)


@pytest.mark.parametrize(
    "writer",
    [
        lambda module: module.tables["a"].weight.detach().zero_(),
        lambda module: module.table_weights()[0].data.zero_(),
        lambda module: module.state_dict()["tables.a.weight"].zero_(),
        lambda module: module.load_state_dict({k: torch.zeros_like(p) for k, p in module.named_parameters()}),
    ],
    ids=["weight", "table_weights", "state_dict", "load_state_dict"],
)
def test_a_write_is_not_hidden_by_the_cache(writer):
    rig, _ = trained()
    writer(rig.module)
    assert not rig.run(read(rig, 1, 2)).any()


@pytest.mark.parametrize("batch_sizes", [None, [[1], [1], [1]]])
def test_a_write_that_torch_does_not_record_is_read_and_kept(device, batch_sizes):
    rig = placed("cached", "host", device=device).attach(in_backward=False)
    call, weight = rig.call([1] * 40 + [2], [0, 0, 41], batch_sizes=batch_sizes), rig.module.tables["a"].weight

    def write(rows, value):
        tbe.check(rig.module)
        rows[2, -1] = rig.tables["a"].weight[2, -1] = value

    rig.train(call)
    write(weight.data, 5)
    rig.backward(call)
    write(weight.detach().numpy(), 7)  # between a lookup and its update
    rig.optimizer.step()
    rig.expect_update()


def test_only_a_trusted_cache_spares_the_host_its_reads(device):
    rig = placed("cached", "host", device=device).attach(in_backward=False)
    table, call = rig.module.tables["a"], read(rig, 1, 2)
    rig.train(call)
    table.trust_cache()
    rig.train(call)
    before = rig.run(call)
    tbe.check(rig.module)
    table.weight.data[2] += 1  # which breaks the promise, and so shows where rows are read
    assert_same_bits(rig.run(call), before)
    table.trust_cache(False)
    assert not torch.equal(rig.run(call), before)
    with pytest.raises(ConfigError, match="no cache"):
        rig.module.tables["b"].trust_cache()


def test_a_host_tables_rowwise_state_is_where_it_is_looked_up(monkeypatch):
    bags = tbe.EmbeddingBags([tbe.Table(9, 4, placement="host")])
    monkeypatch.setattr(type(bags.tables["0"]), "device", torch.device("meta"))  # stands in for a GPU
    (state,) = tbe.optim.PartialRowwiseAdam(bags).state.values()
    assert {tensor.dim(): tensor.device.type for tensor in state.values()} == {0: "cpu", 1: "meta", 2: "cpu"}


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_torch_optim_trains_a_cached_table(options):
    rigs = [placed(placement, "host", trusted=True) for placement in ("cached", "device")]
    for rig in rigs:
        optimizer = torch.optim.Adam(rig.module.parameters(), 0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            rig.run(read(rig, 1, 2)).square().sum().backward()
            optimizer.step()
    assert_same_bits(*(rig.module.table_weights() for rig in rigs))


def test_tied_tables_share_one_cache():
    rig = Rig(tables=[tbe.Table(23, 12, placement="cached")] * 2)
    first, second = rig.module.tables.values()
    second.weight = first.weight
    trusting(rig).attach("SGD").run(call := rig.call([1, 1], [1, 1])).sum().backward()
    rig.optimizer.step()
    assert stats(rig.module) == (1, 1, 0)
    assert_close(rig.run(call), [rig.tables["0"].weight[1] - 0.2] * 2)
    other = Rig().module.tables["a"]
    for taker, giver in ((other, first), (first, other)):
        with pytest.raises(ConfigError, match="with cached tables only"):
            taker.weight = giver.weight


def test_threads_can_share_a_cached_module():
    rig = Served(placement="cached", cache=0.3)
    calls = [rig.draw(B=40) for _ in range(4)]
    expected = list(map(rig.run, calls))
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(rig.run, calls * 30)), expected * 30)


def test_a_compiled_lookup_waits_for_its_turn():
    rig = placed("cached", "host", compiled=True)
    call = read(rig, 1, 2)
    with mock.patch.object(cache, "open_for_graph", wraps=cache.open_for_graph) as opening:
        opening.side_effect = lambda _: held.append(cache._lock._is_owned()) or mock.DEFAULT
        held = []
        rig.run(call)
    assert held == [True]


def test_a_cache_is_freed_with_its_table():
    rig, _ = trained()
    own = weakref.ref(cache.find(rig.module.tables["a"].weight))
    del rig
    gc.collect()
    assert own() is None


def test_no_update_is_lost_when_new_memory_has_the_address_of_the_old():
    rigs = [placed(placement, "host").attach() for placement in ("cached", "device")]
    for rig in rigs:
        weight = rig.module.tables["a"].weight
        memory = weight.detach().numpy().copy()
        for _ in range(2):
            weight.data = torch.from_numpy(memory)  # as .half().float() does, if malloc reuses the block
            trusting(rig).run(read(rig, 1, 2)).sum().backward()
            rig.optimizer.step()
            rig.module.state_dict()
    assert_same_bits(*(rig.module.table_weights() for rig in rigs))


def test_a_host_table_stays_on_the_host_when_its_module_moves():
    table = placed("cached", "host").module.tables["a"]
    with FakeTensorMode():
        on_gpu = torch.empty(0, dtype=torch.float16, device="cuda:0")
    table._apply(lambda tensor: on_gpu)  # as .to("cuda", torch.float16) would
    assert (table.device.type, table.weight.device.type, table.weight.dtype) == ("cuda", "cpu", torch.float16)


def test_the_op_runs_where_the_ids_are():
    with FakeTensorMode():
        tables = [tbe.Table(5, 4, placement=placement) for placement in ("cached", "device", "host")]
        bags = tbe.EmbeddingBags(tables, device="cuda:0").requires_grad_(False)
        assert [weight.device.type for weight in bags.parameters()] == ["cpu", "cuda", "cpu"]
        ids = torch.zeros(4, dtype=torch.int64, device="cuda:0")
        assert bags(ids, ids).is_cuda


@pytest.mark.parametrize("options", [{"cache": 0}, {"cache": 1.5}, {"cache": "0.2"}, {"cache_policy": "fifo"}])
def test_bad_cache_options_are_refused(options):
    with pytest.raises(ConfigError, match="cache"):
        placed("cached", "host", **options)
