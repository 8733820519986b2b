import contextlib
import warnings

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import errors
from tbe_inductor.runtime import bounds

from ..rig import Rig, assert_same_bits, snapshot

IDS, LENGTHS = [1, 2, 3, 4, 0, 1, 22, 5], [2, 1, 1, 2, 0, 2]


def fail(rig, call):
    rig.run(call).sum().backward()
    tbe.check(rig.module)


@pytest.mark.parametrize(
    ("position", "value", "table", "rows"),
    [(0, 23, r"'a' \(feature 'x'\)", 23), (4, 5, r"'b' \(feature 'y'\)", 5), (7, -1, "'a'", 23), (2, 2**32, "'a'", 23)],
)
def test_a_bad_id_is_named_and_changes_nothing(device, compiled, position, value, table, rows):
    rig = Rig(device, compiled).attach()
    before, call = snapshot(rig.module, rig.optimizer), rig.call(IDS, LENGTHS)
    call.indices[position] = value
    with pytest.raises(
        IndexError, match=rf"indices\[{position}\] is {value}, but table {table}.* has {rows} rows"
    ) as e:
        fail(rig, call)
    assert isinstance(e.value, tbe.Error)
    assert call.indices[position] == value
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    rig.train(rig.call(IDS, LENGTHS))


@pytest.mark.parametrize("bounds_check", ["error", "ignore"])
def test_bad_offsets_are_always_an_error(device, compiled, bounds_check):
    rig = Rig(device, compiled, bounds_check=bounds_check).attach()
    before = snapshot(rig.module, rig.optimizer)
    for offsets, message in [
        ([1, 2, 3, 4, 6, 6, 8], r"offsets\[0\] is 1.*must start at 0"),
        ([-(2**40), 2, 3, 4, 6, 6, 8], "must start at 0"),
        ([0, 2, 3, 1, 6, 6, 8], r"offsets\[3\] is 1, in the bags of table 'b'.*the one before is 3"),
        ([0, 2, 3, 4, 6, 6, 7], r"offsets\[6\] is 7.*number of ids, which is 8"),
        ([0, 2, 3, 4, 6, 6, 9], r"offsets\[6\] is 9.*number of ids, which is 8"),
        ([0, 2**40, 3, 4, 6, 6, 8], r"offsets\[1\] is 1099511627776"),
    ]:
        call = rig.call(IDS, LENGTHS)
        call.offsets = torch.tensor(offsets, device=device)
        with pytest.raises(errors.OffsetsError, match=message):
            fail(rig, call)
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    rig.train(rig.call(IDS, LENGTHS))


def test_ids_without_any_bag_are_an_error(device):
    rig = Rig(device).attach()
    with pytest.raises(errors.OffsetsError, match="number of ids, which is 2"):
        fail(rig, rig.call([0, 0], []))


@pytest.mark.parametrize("bounds_check", ["warn", "ignore"])
def test_lenient_modes_read_zero_rows_and_train_no_other(device, compiled, bounds_check):
    rig = Rig(device, compiled, bounds_check=bounds_check).attach()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            rig.train(rig.call([1, 23, 3, 4, -7, 1, 2**32, 5], LENGTHS, weighted=True))
            tbe.check(rig.module)
    ours = [str(w.message) for w in caught if w.category is errors.IdWarning]
    assert len(ours) == (bounds_check == "warn")
    assert all("(3 out of range in all)" in message for message in ours)


def test_ids_that_are_overwritten_behind_autograd_change_nothing():
    rig = Rig().attach(in_backward=True)
    before, call = snapshot(rig.module, rig.optimizer), rig.call(IDS, LENGTHS)
    output = rig.run(call)
    call.indices.numpy()[-1] = 10**9
    with pytest.raises(errors.IdError, match="1000000000"):
        output.sum().backward()
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)


@pytest.fixture
def late_device(triton_device, monkeypatch):
    """A device that cannot raise at once. The interpreter is made to act as one."""
    monkeypatch.setattr(bounds, "is_asynchronous", lambda device: True)
    return triton_device


@pytest.mark.parametrize("asker", ["check", "module state", "optimizer state", "next call"])
def test_a_gpu_skips_the_update_and_raises_later(late_device, asker):
    rig = Rig(late_device).attach("Adam", in_backward=True)
    before, good = snapshot(rig.module, rig.optimizer), rig.call(IDS, LENGTHS)
    rig.run(rig.call([*IDS[:-1], 99], LENGTHS)).sum().backward()
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    ask = {
        "check": lambda: tbe.check(torch.nn.Sequential(rig.module)),
        "module state": rig.module.state_dict,
        "optimizer state": rig.optimizer.state_dict,
        "next call": lambda: rig.run(good),
    }[asker]
    with pytest.raises(errors.IdError, match=r"indices\[7\] is 99"):
        ask()
    rig.train(good)


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.AdamW])
def test_a_gpus_bad_batch_moves_no_row_by_momentum_and_is_not_counted(late_device, make):
    results = []
    for batches in ([IDS, [*IDS[:-1], 99], IDS[::-1]], [IDS, IDS[::-1]]):
        torch.manual_seed(0)
        table = torch.nn.Embedding(23, 12, device=late_device)
        optimizer = tbe.optimize(table, make(table.parameters(), lr=0.1))
        for ids in batches:
            optimizer.zero_grad()
            table(torch.tensor(ids, device=late_device)).sum().backward()
            optimizer.step()
            with pytest.raises(errors.IdError) if 99 in ids else contextlib.nullcontext():
                tbe.check(table)
        results.append((table.weight, optimizer.state_dict()["state"]))
    assert_same_bits(*results)


def test_a_gpu_skips_a_merged_update_when_one_call_ends_short(late_device):
    rig = Rig(late_device).attach(in_backward=True)
    before, short = snapshot(rig.module, rig.optimizer), rig.call(IDS, [2, 1, 1, 2, 0, 1])
    (rig.run(rig.call(IDS, LENGTHS)).sum() + rig.run(short).sum()).backward()
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    with pytest.raises(errors.OffsetsError):
        tbe.check(rig.module)


def test_a_gpus_bad_micro_batch_does_not_take_the_good_ones_with_it(late_device):
    rig = Rig(late_device).attach(in_backward=False)
    rig.backward(rig.draw())
    for bad in (rig.call([*IDS[:-1], 99], LENGTHS), rig.call(IDS, [*LENGTHS[:-1], 1])):
        with pytest.raises(tbe.Error):
            fail(rig, bad)
    rig.train(rig.draw())


def test_bad_offsets_on_a_gpu_leave_no_output_unwritten(late_device, monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(7))
    rig = Rig(late_device, tables=[tbe.Table(6, 12)], pooled=False)
    assert not rig.run(rig.call([1, 2, 3], [1]))[1:].any()
