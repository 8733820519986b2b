"""What a module with keys does in a forward, and what it refuses."""

import copy
import gc
import io
import os
import sys
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tbe_inductor as tbe
from tbe_inductor import errors
from tbe_inductor.modules import custody

from ..rig import assert_same_bits, slow
from . import oracle
from .rig import DIM, EXTREMES, Rig, draw_ids, embeddings, read, seed_of, through_a_file


def mixed(device="cpu", **options):
    """Two features read "user"."""
    tables = [tbe.Table(20, DIM, name="user", pooling="mean", keys=tbe.Keys()), tbe.Table(5, DIM, name="genre")]
    return tbe.EmbeddingBags(tables, features={"a": "user", "b": "genre", "c": "user"}, device=device, **options)


def tensors(device, *lists):
    return [torch.tensor(own, device=device) for own in lists]


def check_mixed(module, forward, device):
    seed, genres = seed_of(module), module.tables["genre"].weight.detach().cpu()
    x, y, z, w = (oracle.first_row(seed, "user", id, DIM, 0.01) for id in (-7, 2**40, 3, 9))
    output = forward(*tensors(device, [-7, 2**40, 3, 4, 0, 3, -7], [0, 2, 3, 4, 5, 5, 7]))
    expected = [[(x + y) / 2, genres[4], 0 * x], [z, genres[0], (z + x) / 2]]
    torch.testing.assert_close(output.cpu(), torch.stack([torch.cat(row) for row in expected]))
    module.eval()
    output = forward(*tensors(device, [-7, 9, 9, 1, 2, 3, 3], [0, 2, 3, 4, 5, 6, 7]))
    expected = [
        [x / 2, genres[1], z],
        [0 * w, genres[2], z],
    ]  # an id with no row counts in a mean, as a pruned one does
    torch.testing.assert_close(output.cpu(), torch.stack([torch.cat(row) for row in expected]))
    assert module.tables["user"].ids().tolist() == [-7, 3, 2**40]


@torch.no_grad()
def test_one_call_takes_raw_ids_and_row_numbers(device, compiled):
    module = mixed(device)
    check_mixed(module, torch.compile(module, fullgraph=True, dynamic=True) if compiled else module, device)


@torch.no_grad()
def test_features_may_differ_in_their_bags(device):
    module = mixed(device)
    ids, offsets = tensors(device, [70, 4, 3, 71], [0, 1, 2, 3, 4])
    output = module(ids, offsets, batch_sizes=[[1], [2], [1]]).view(4, DIM)
    assert_same_bits(output[1:3], module.tables["genre"].weight[[4, 3]])
    assert_same_bits(output[3].cpu(), oracle.first_row(seed_of(module), "user", 71, DIM, 0.01))
    assert module.tables["user"].ids().tolist() == [70, 71]


BAD_BATCHES = [
    (errors.IdError, r"indices\[1\] is 5, but table 'genre'", ([70, 5, 71], [0, 1, 2, 3])),
    (errors.OffsetsError, "must not decrease", ([70, 1, 71], [0, 2, 1, 3])),
    (errors.OffsetsError, "must end at", ([70, 1, 71, 72], [0, 1, 2, 3])),
    (errors.OffsetsError, r"needs T \* B \+ 1", ([70, 1, 71], [0, 1, 2, 3, 3])),
]


@torch.no_grad()
def test_a_bad_batch_admits_nothing(device, compiled):
    module = mixed(device)
    forward = torch.compile(module, fullgraph=True, dynamic=True) if compiled else module
    check_mixed(module, forward, device)
    before = module.train().state_dict()
    for error, message, batch in BAD_BATCHES:
        with pytest.raises(error, match=message):  # noqa: PT012
            forward(*tensors(device, *batch))
            tbe.check(module)
    assert_same_bits(module.state_dict(), before)


@torch.no_grad()
def test_a_bad_row_number_may_only_warn():
    module = mixed(bounds_check="warn")
    with pytest.warns(errors.IdWarning, match="'genre' .* has 5 rows"):
        output = module(*tensors("cpu", [70, 5, 71], [0, 1, 2, 3]))
    assert output.view(3, DIM).any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float16), slow(torch.bfloat16)])
def test_a_new_row_depends_on_the_seed_the_name_and_the_id_alone(device, dtype):
    outputs = []
    for rows, order in ((8, EXTREMES), (1000, EXTREMES[::-1])):
        torch.manual_seed(3)
        module = embeddings(rows, device, dtype, init=0.5)
        module(torch.tensor(order, device=device))
        outputs.append((read(module, EXTREMES), torch.rand(())))
    assert_same_bits(*outputs)
    expected = torch.stack([oracle.first_row(seed_of(module), "user", id, DIM, 0.5) for id in EXTREMES])
    assert_same_bits(outputs[0][0], expected.to(dtype).float())


def test_new_rows_are_uniform():
    values = embeddings(10_000, init=2)(torch.arange(10_000) << 32).detach()
    assert (torch.histc(values, 10, -2, 2) - 4000).abs().max() < 250
    assert values.abs().max() < 2
    assert (values.T.corrcoef() - torch.eye(DIM)).abs().max() < 0.04


def test_eval_writes_nothing(device):
    rig = Rig(device, rows=8, admit=2, evict="lfu")
    rig.step([1, 2])
    rig.step([1, 3])
    before = rig.table.index.clone(), rig.table.weight.detach().clone()
    assert read(rig.module, [1, 2, 3, 4]).any(1).tolist() == [True, False, False, False]
    assert_same_bits((rig.table.index, rig.table.weight.detach()), before)


@pytest.mark.parametrize("mode", ["reentrant", "plain", slow("compiled")])
def test_a_checkpointed_forward_counts_once(mode):
    rig = Rig(rows=16, admit=3, evict="lfu")

    def forward(ids):
        anchor = torch.ones((), requires_grad=True) if mode == "reentrant" else torch.ones(())
        return checkpoint(lambda one: (rig.module(ids) * one).sinh().asinh(), anchor, use_reentrant=mode == "reentrant")

    rig.forward = torch.compile(forward, fullgraph=True, dynamic=True) if mode == "compiled" else forward
    for ids in ([1, 2], [1, 3], [1, 2, 3], [1, 2, 3]):
        rig.step(ids)
    assert rig.module.state_dict()["tables.user.uses"].tolist() == [3, 2, 2]


def test_two_forwards_may_precede_a_backward_that_reads_the_table(compiled):
    module = tbe.EmbeddingBags([tbe.Table(9, DIM, keys=tbe.Keys())])
    tbe.optim.SGD(module, lr=1.0)
    forward, weights = torch.compile(module, fullgraph=True) if compiled else module, torch.ones(2, 1).requires_grad_()
    outputs = [forward(torch.tensor(ids), per_sample_weights=weights) for ids in ([[5], [6]], [[7], [8]])]
    sum(outputs).sum().backward()
    torch.testing.assert_close(weights.grad, sum(outputs).detach().sum(1, keepdim=True))


def test_a_full_table_refuses_ids_and_warns_once(compiled):
    module = embeddings(3, evict=None)
    forward = torch.no_grad()(torch.compile(module, fullgraph=True, dynamic=True) if compiled else module)
    with pytest.warns(errors.FullTableWarning, match="'user' is full"):
        assert forward(torch.tensor([4, 5, 4, 6, 7])).any(1).tolist() == [True] * 4 + [False]
    with warnings.catch_warnings():
        warnings.simplefilter("error", errors.FullTableWarning)
        forward(torch.tensor([8, 9]))
        assert module.tables["user"].stats() == {"rows": 3, "admitted": 3, "evicted": 0, "refused": 3}


def test_a_steady_stream_finds_room_and_a_settled_one_loses_nothing():
    rig = Rig(rows=400)
    for step in range(30):
        rig.step(list(range(60 * step, 60 * step + 60)))
    assert rig.table.stats()["refused"] == 0
    rig = Rig(rows=400)
    for _ in range(30):
        rig.step(torch.randint(340, (150,)).tolist())
    assert rig.table.stats()["evicted"] == 0


def test_a_gradient_that_is_held_does_not_reach_the_next_owner_of_a_removed_row():
    module = embeddings(2, evict=None)
    optimizer = tbe.optim.Adagrad(module, lr=1.0)
    module(torch.tensor([1])).sum().backward()
    module.tables["user"].remove(torch.tensor([1, 1, 99]))
    first = module(torch.tensor([2])).detach()
    optimizer.step()
    assert_same_bits(read(module, [2, 1]), torch.cat([first, 0 * first]))
    output = module(torch.tensor([3]))
    output.sum().backward()
    optimizer.step()
    torch.testing.assert_close(read(module, [3]), output.detach() - 1)  # Adagrad's first step is as long as its rate


@pytest.mark.parametrize("setting", ["in_backward", "companion", "later", "dense"])
def test_every_kind_of_step_evicts(setting):
    model = nn.Sequential(embeddings(8, ttl=1), nn.Linear(DIM, 1))
    if setting in ("in_backward", "companion"):
        tbe.optim.Adagrad(model, lr=0.1, in_backward=setting == "in_backward")
    optimizer = torch.optim.Adam(tbe.dense_parameters(model))
    if setting != "in_backward":
        tbe.optimize(model, None if setting == "later" else optimizer)
    for id in range(3):
        optimizer.zero_grad()
        loss = model(torch.tensor([id])).sum()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tbe.SlowPathWarning)
            (loss + model[0].tables["user"].weight.sin().sum() if setting == "dense" else loss).backward()
            optimizer.step()
        assert model[0].tables["user"].ids().tolist() == [id]


def test_the_bits_do_not_depend_on_the_threads():
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        torch.manual_seed(0)
        torch.set_num_threads(count)
        module = tbe.Embeddings([tbe.Table(40_000, DIM, keys=tbe.Keys(evict=own)) for own in ("lru", "lfu")])
        optimizer = tbe.optim.Adagrad(module, lr=0.1)
        for _ in range(8):
            module(torch.randint(200_000, (20_000,)), torch.arange(3) * 10_000).square().sum().backward()
            optimizer.step()
        results.append(module.state_dict())
    torch.set_num_threads(threads)
    assert module.tables["0"].stats()["evicted"]
    assert_same_bits(*results)


def probes(table):
    """How far an id's slot is from the first that is tried, on average."""
    index = table.id_index()
    slots, seed = index.slots[: index.header.slots].tolist(), index.header.seed
    homes = [(oracle.mix(id & oracle.MASK ^ seed) >> 32) * len(slots) >> 32 for id, _ in slots]
    distances = [(at - home) % len(slots) for at, home in enumerate(homes) if slots[at][1]]
    return sum(distances) / len(distances)


def test_patterned_or_chosen_ids_take_no_more_probes():
    inverse = pow(0xD6E8FEB86659FD93, -1, 2**64)

    def unmixed(x):
        for _ in range(2):
            x = (x ^ x >> 32) * inverse & oracle.MASK
        return x ^ x >> 32

    chosen = [unmixed(n) for n in range(4000)]  # they would all have the first slot, but for the seed
    assert oracle.mix(chosen[7]) == 7
    for ids in (*(torch.arange(4000) << shift for shift in (0, 12, 32, 52)), [n - (n >> 63 << 64) for n in chosen]):
        module = embeddings(4000)
        module(torch.as_tensor(ids))
        assert probes(module.tables["user"]) < 1


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("optimizer", ["ours", "adam", slow("adamw"), slow("rmsprop")])
def test_memory_follows_the_rows_in_use(optimizer):
    for rows in (100, 200_000_000):  # the first compiles the kernels; the second's rows alone would take 3 GB
        before = resident()
        rig = Rig(optimizer=optimizer, rows=rows)
        for step in range(6):
            rig.step([*draw_ids(30, step)[7:], 1])
            if step == 1:
                rig.resume()
        served = tbe.quantize(rig.module, "fp32")
        tbe.apply_delta(served, tbe.DeltaStream(rig.module).next())
    assert resident() - before < 100 << 20
    assert len(served.state_dict()["tables.user.weight"]) == rig.table.stats()["rows"]


def test_a_deleted_model_is_freed_at_once():
    rig = Rig()
    rig.step([1, 2])
    gc.disable()
    try:
        alive = [weakref.ref(own) for own in (rig.table.weight, rig.table.index)]
        del rig
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_copies_and_conversions_keep_the_ids():
    module = embeddings()
    expected = module(torch.tensor(EXTREMES)).detach()
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    for other in (
        copy.deepcopy(module),
        torch.load(file, weights_only=False),
        copy.deepcopy(module).type(torch.float32),
    ):
        assert_same_bits(read(other, EXTREMES), expected)
        other(torch.tensor([77]))
    assert 77 not in module.tables["user"].ids()
    for other in (embeddings(device="meta").to_empty(device="cpu"), embeddings(device="meta")):
        other.load_state_dict(through_a_file(module.state_dict()), assign=other.tables["user"].weight.is_meta)
        assert_same_bits(other(torch.tensor(EXTREMES)).detach(), expected)
    (other := embeddings()).load_state_dict(module.state_dict(keep_vars=True))
    assert_same_bits(read(other, EXTREMES), expected)
    module.tables["user"].reset_parameters()
    assert not len(module.tables["user"].ids())


def test_modules_share_a_whole_table_and_not_its_weight():
    first, second = embeddings(), embeddings()
    with pytest.raises(errors.ConfigError, match="Share the whole table"):
        second.tables["user"].weight = first.tables["user"].weight
    second.tables["user"] = first.tables["user"]
    assert_same_bits(second(torch.tensor([5, 6])).detach(), read(first, [5, 6]))


def test_training_without_a_fused_step_is_refused(compiled):
    module = embeddings()
    with pytest.raises(errors.UsageError, match=r"\['user'\] have keys, and no optimizer.*tbe.optimize"):
        (torch.compile(module, fullgraph=True) if compiled else module)(torch.tensor([1, 2])).sum().backward()
    assert module.tables["user"].weight.grad is None


def test_an_optimizer_that_is_not_fused_is_refused():
    module = embeddings()
    with pytest.raises(errors.UsageError, match="has keys, so only a fused step can train it, but Adadelta"):
        tbe.optimize(module, torch.optim.Adadelta(module.parameters()))
    tbe.optimize(module)
    (before := module(torch.tensor([1]))).sum().backward()
    with pytest.raises(errors.UsageError, match="but Adadelta"):
        torch.optim.Adadelta(module.parameters()).step()
    assert_same_bits(read(module, [1]), before.detach())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tbe.Keys(admit=0), "admit must be from 1 to 255"),
        (lambda: tbe.Keys(evict="fifo"), "evict must be one of"),
        (lambda: tbe.Keys(ttl=0), "ttl must be from 1"),
        (lambda: tbe.Keys(init=float("nan")), "init must be from 0"),
        (lambda: tbe.Table(5, 4, keys=True), r"must be a tbe.Keys\(\)"),
        (lambda: tbe.Table(5, 4, keys=tbe.Keys(), padding_idx=0), "none is a padding_idx"),
        (lambda: tbe.Table(5, 4, keys=tbe.Keys(), placement="host"), 'need placement="device"'),
        (lambda: embeddings().tables["user"].remove([1]), "int64 tensor, not list"),
        (lambda: mixed()(torch.tensor([[1]])), "3 features, so it needs offsets"),
        (lambda: tbe.EmbeddingBags([tbe.Table(5, 4)])(torch.tensor([1])), r"must be \[B, L\]"),
        (lambda: tbe.quantize(embeddings(), "int8", keep={"user": torch.ones(32).bool()}), "takes no keep="),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(tbe.Error, match=message):
        make()


def test_one_feature_needs_no_offsets(compiled):
    rows, bags = tbe.Embeddings([tbe.Table(9, DIM)]), tbe.EmbeddingBags([tbe.Table(9, DIM)])

    def both(ids, weights):
        return rows(ids[..., None]), bags(ids, per_sample_weights=weights)

    forward = torch.compile(both, fullgraph=True, dynamic=True) if compiled else both
    for shape in [(2, 3), (5, 2), *[(0, 2), (2, 0)] * (not compiled)]:
        ids, weights = torch.randint(9, shape[::-1]).T, torch.rand(shape)
        with torch.no_grad():
            pooled = (bags.table_weights()[0][ids] * weights[..., None]).sum(1)
            torch.testing.assert_close(forward(ids, weights), (rows.table_weights()[0][ids[..., None]], pooled))
    assert rows(torch.tensor(3)).shape == (DIM,)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_review_shows_the_map_and_admits_nothing(target):
    model = nn.Sequential(embeddings(), nn.ReLU())
    tbe.optim.SGD(model, lr=0.1)
    texts = tbe.kernels(model, torch.tensor([1, 2]), target=target)
    assert list(texts) == ["map_ids", "lookup", "update", "upkeep"]
    assert ("@triton.jit" in texts["map_ids"]) == (target == "cuda")
    assert tbe.explain(model, torch.tensor([1, 2])).fused
    assert not len(model[0].tables["user"].ids())


@pytest.mark.slow
def test_weight_decay_reaches_a_row_that_has_had_no_gradient(device):
    rig = Rig(device, "adamw")
    rig.step([1])
    with torch.no_grad():
        rig.module(torch.tensor([2], device=device))
    rig.oracle.see([2])
    rig.step([1])
    torch.testing.assert_close(read(rig.module, [2]), rig.oracle.look_up([2]).detach(), rtol=1e-5, atol=0)


def average_parameters_by_hand(average, module):
    for ours, theirs in zip(average.parameters(), module.parameters(), strict=True):
        ours.data.lerp_(theirs.data, 0.5)


@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize("way", ["parameters", "buffers too", "by hand"])
def test_an_average_by_position_is_refused(way, is_distributed, monkeypatch):
    monkeypatch.setattr(custody, "distributed", SimpleNamespace(is_running=lambda: is_distributed))
    module = embeddings()
    average = torch.optim.swa_utils.AveragedModel(module, use_buffers=way == "buffers too").eval()
    update = average_parameters_by_hand if way == "by hand" else type(average).update_parameters
    with torch.no_grad():
        module(torch.tensor([7, 9]))
    with pytest.raises(errors.UsageError, match="'user' has keys, and has been written to by position"):
        update(average, module), update(average, module)


def test_a_copy_may_be_initialised_converted_and_loaded():
    module, ids = embeddings(), torch.tensor([7, 9])
    twin = copy.deepcopy(module)
    nn.init.normal_(*twin.parameters())
    assert len(list(twin.parameters())) == 1
    twin = copy.deepcopy(module)
    with torch.no_grad():
        module(ids), twin(ids + 1)
    twin.half().float().load_state_dict(module.state_dict())
    assert len(list(twin.parameters())) == 1
    assert_same_bits(read(twin, ids), read(module, ids))


def test_an_index_that_is_written_over_does_not_hang_a_lookup():
    module = embeddings()
    for epoch in (1, 2, 3):
        module.tables["user"].id_index().set(epoch=epoch)
        with torch.no_grad():
            assert module(torch.tensor([epoch])).all()


@pytest.mark.parametrize("optimizer", ["ours", "sgd"])
@pytest.mark.parametrize("between", ["a step", "two steps", "a load", "a removal"])
def test_a_backward_is_refused_once_its_rows_may_have_changed_hands(optimizer, between):
    rig, grad = Rig(optimizer=optimizer, ttl=1), torch.zeros(1, DIM)
    late, before = rig.module(torch.tensor([1])).sum(), read(rig.module, [1])
    if between == "a load":
        rig.module.load_state_dict(rig.module.state_dict())
    elif between == "a removal":
        rig.table.remove(torch.tensor([1]))
    for _ in range(1 + (between == "two steps")):
        rig.run(torch.tensor([2]), grad)
    rig.optimizer.zero_grad()
    if between == "a step":
        late.backward()
        assert torch.equal(rig.table.weight.grad.sum(1).nonzero(), (rig.table.weight == before).all(1).nonzero())
    else:
        with pytest.raises(errors.UsageError, match="this backward is of a lookup whose rows may now be other ids'"):
            late.backward()
        assert rig.table.weight.grad is None


def test_ids_that_are_trained_in_eval_mode_do_not_grow_old(device):
    rig = Rig(device, ttl=2)
    rig.step([1, 2])
    rig.module.eval()
    for _ in range(3):
        rig.run(torch.tensor([1, 2], device=device), 1)
    assert rig.table.ids().tolist() == [1, 2]
    rig.module.train()
    for _ in range(2):
        rig.run(torch.tensor([1], device=device), 1)
    assert rig.table.ids().tolist() == [1]


def test_a_table_that_its_optimizer_lacks_is_named():
    model = nn.Sequential(nn.Embedding(9, DIM), nn.Embedding(9, DIM))
    optimizer, model[0] = torch.optim.SGD(model.parameters()), embeddings()
    tbe.optimize(model, optimizer)
    for _ in range(24):
        model[0](torch.tensor([1])).sum().backward()
        optimizer.step()
    with pytest.warns(UserWarning, match="'user' has had 25 backward passes, and no optimizer has stepped it"):
        model[0](torch.tensor([1])).sum().backward()


def test_a_gradient_that_has_been_stepped_is_refused():
    module = embeddings(ttl=1)
    optimizer = tbe.optimize(module, torch.optim.SGD(module.parameters()))
    module(torch.tensor([1])).sum().backward()
    optimizer.step()
    module(ids := torch.tensor([2])).sum().backward()
    before = module(ids).detach()
    with pytest.raises(errors.UsageError, match="stepped already"):
        optimizer.step()
    assert_same_bits(module(ids).detach(), before)


def test_vmap():
    module, ids = embeddings(), torch.tensor([[5, -3], [2**40, 5]])
    with torch.no_grad():
        assert_same_bits(torch.vmap(module)(ids), module(ids))
        assert_same_bits(torch.vmap(module.eval())(ids + 1), torch.zeros(2, 2, DIM))


@pytest.mark.parametrize("name", ["adam", "ours"])
@pytest.mark.parametrize("change", ["load", "reset"])
def test_a_gradient_from_before_its_rows_changed_hands_is_refused(name, change):
    rig, other = Rig(optimizer=name), embeddings()
    other(one := torch.tensor([1]))
    rig.module(torch.tensor([2])).sum().backward()
    rig.module.load_state_dict(other.state_dict()) if change == "load" else rig.table.reset_parameters()
    before = rig.module(one).detach()
    with pytest.raises(errors.UsageError, match="from before a load or a reset"):
        rig.optimizer.step()
    assert_same_bits(read(rig.module, one), before)
    rig.run(one, torch.ones(1, DIM))
    assert not read(rig.module, one).equal(before)


@pytest.mark.parametrize("moment", ["before the line", "after the line"])
def test_what_nn_init_writes_to_rows_with_no_id_reaches_no_new_id(moment):
    def train(writes):
        torch.manual_seed(0)
        module = embeddings()
        weight, optimizer = module.tables["user"].weight, torch.optim.Adam(module.parameters())
        for now in ("before the line", "after the line"):
            if writes and now == moment:
                torch.nn.init.normal_(weight)
            tbe.optimize(module) if now == "before the line" else None
        for id in range(4):
            optimizer.zero_grad()
            (loss := module(torch.tensor([id])).sum() + weight.square().sum()).backward()
            optimizer.step()
        return loss.detach(), read(module, range(4))

    torch.testing.assert_close(train(True), train(False))
