"""The limits, and the paths that only large batches take."""

import concurrent.futures
import os
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tbe_inductor as tbe
from benchmarks.measure import peak_bytes

from ..rig import Rig, assert_same_bits, snapshot


def test_a_table_of_more_than_2_to_the_31_elements(device, monkeypatch):
    # Left uninitialised, so that only the touched pages take memory.
    monkeypatch.setattr(tbe.modules.EmbeddingTable, "reset_parameters", lambda self: None)
    for rows, dim in ((2**27 + 9, 16), (2**31 + 9, 1)):
        bags = tbe.EmbeddingBags([tbe.Table(rows, dim, dtype=torch.float16)], device=device)
        tbe.optim.SGD(bags, lr=0.5, in_backward=True)
        ids, weight = torch.tensor([rows - 1, 8, rows - 1], device=device), bags.table_weights()[0].detach()
        weight[rows - 1], weight[8] = 3, 5
        output = bags(ids, torch.tensor([0, 1, 3], device=device))
        assert output.tolist() == [[3] * dim, [8] * dim]
        output.sum().backward()
        assert weight[ids[:2]].tolist() == [[2] * dim, [4.5] * dim]


@pytest.mark.slow
def test_a_thousand_tables(device):
    T = 150 if os.environ.get("TBE_BACKEND") == "triton" else 1000  # the interpreter takes 35 ms for each
    rig = Rig(device, tables=[tbe.Table(2 + t % 3, (3, 12)[t % 2], pooling="mean") for t in range(T)]).attach()
    rig.train(rig.draw(B=2, longest=2))


@pytest.mark.slow
def test_the_widest_rows(device):
    rig = Rig(device, tables=[tbe.Table(3, 4096)]).attach("PartialRowwiseAdam")
    rig.train(rig.draw(B=2, shortest=1, longest=2))


@pytest.mark.parametrize("repeated", [False, True], ids=["one long bag", "one hot id"])
def test_a_million_ids(fast_device, repeated):
    N, bags = 10**6, tbe.EmbeddingBags([tbe.Table(1000, 12)], device=fast_device)
    tbe.optim.SGD(bags, lr=1.0, in_backward=True)
    weight = bags.table_weights()[0].detach().random_(4)  # small integers, whose sums are exact
    ids = torch.full((N,), 7) if repeated else torch.randint(1000, (N,))
    ids, offsets = ids.to(fast_device), torch.arange(0, N + 1, 100 if repeated else N, device=fast_device)
    before = weight.clone()
    output = bags(ids, offsets)
    assert_same_bits(output, before[ids].view(len(output), -1, 12).sum(1))
    grad = torch.randint_like(output, 4)
    output.backward(grad)
    assert_same_bits(weight, before.index_add(0, ids, grad.repeat_interleave(N // len(output), 0), alpha=-1))


@pytest.mark.parametrize("dim", [3, 259])
def test_long_bags_and_long_rows_match_the_oracle(fast_device, dim):
    rig = Rig(fast_device, tables=[tbe.Table(9, dim, pooling="mean", padding_idx=2)], bounds_check="ignore").attach()
    lengths = [5001, 0, 1, 8, 9, 17]  # on a CPU: two pieces, and each side of eight rows abreast
    rig.train(rig.call(torch.randint(10, (sum(lengths),)).tolist(), lengths, weighted=True))


def test_a_bad_id_deep_in_a_long_bag_is_found(fast_device):
    bags = tbe.EmbeddingBags([tbe.Table(1000, 12)], device=fast_device)
    ids = torch.zeros(50_000, dtype=torch.int64, device=fast_device)
    ids[43_210] = 1000
    with pytest.raises(IndexError, match=r"indices\[43210\] is 1000"):
        bags(ids, torch.tensor([0, len(ids)], device=fast_device)), tbe.check(bags)


def test_runs_that_cross_the_gpu_kernels_chunks(device):
    rig = Rig(device).attach(max_gradient=0.5)
    ids = torch.tensor([1] * 5 + [2] * 200 + [4] * 64 + [0] * 3)[torch.randperm(272)].tolist()
    rig.train(rig.call([*ids, *[3] * 128], [17] * 16 + [8] * 16 + [0] * 16, weighted=True))


def train_hot_rows(device, threads, B, longest):
    torch.manual_seed(0)
    rig, default = Rig(device).attach(), torch.get_num_threads()
    call = rig.draw(B=B, longest=longest, weighted=True)
    torch.set_num_threads(threads)
    try:
        output = rig.run(call)
        output.backward(torch.randn_like(output))
        rig.optimizer.step()
    finally:
        torch.set_num_threads(default)
    return [output, call.weights.grad, *snapshot(rig.module, rig.optimizer)]


@pytest.mark.parametrize("sizes", [(1000, 60), (4, 60_000)], ids=["small tables, unsorted", "long bags and hot rows"])
def test_the_bits_depend_on_neither_the_threads_nor_the_run(fast_device, sizes):
    expected = train_hot_rows(fast_device, 1, *sizes)
    for threads in (2, 3, 8, 8):
        assert_same_bits(train_hot_rows(fast_device, threads, *sizes), expected)


def test_a_batch_that_is_split_over_threads_matches_the_oracle(fast_device):
    rig = Rig(fast_device, tables=[tbe.Table(5000, 12), tbe.Table(2, 3, pooling="mean")]).attach()
    rig.train(rig.draw(B=700, longest=30), make_grad=lambda output: torch.randn_like(output) / 10)


def test_a_thread_with_a_small_stack_trains():
    rig = Rig(tables=[tbe.Table(2000, 12), tbe.Table(5, 3, pooling="mean")]).attach(in_backward=True)
    rig.train(rig.draw())  # compiles
    call, default = rig.draw(B=2, shortest=4200, longest=4200), threading.stack_size(128 << 10)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(rig.train, call, make_grad=lambda output: torch.randn_like(output) / 10).result()
    finally:
        threading.stack_size(default)


def test_threads_look_up_at_once_and_get_their_own_errors():
    rig = Rig()
    calls = [rig.draw(B=300) for _ in range(4)]
    expected = [rig.run(call) for call in calls]
    calls[0].indices[5] = -3

    def serve(worker):
        for _ in range(100):
            if worker == 0:
                with pytest.raises(IndexError, match="is -3"):
                    rig.run(calls[0])
            else:
                assert_same_bits(rig.run(calls[worker]), expected[worker])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


def step_memory(device, rows, N, compiled=False):
    bags = tbe.EmbeddingBags([tbe.Table(rows, 12)], device=device)
    optimizer = tbe.optim.RowwiseAdagrad(bags)
    forward = torch.compile(bags, fullgraph=True, dynamic=True) if compiled else bags
    batch = torch.randint(rows, (N,), device=device), torch.arange(0, N + 1, 20, device=device)

    def step():
        forward(*batch).sum().backward()
        optimizer.step()

    step()
    peak = peak_bytes(step, torch.device(device))
    return pytest.skip("this system does not report peak memory") if peak is None else peak


def test_a_steps_memory_does_not_grow_with_the_rows(fast_device, compiled):
    assert step_memory(fast_device, 4_000_000, 20_000, compiled) < 3e6  # a byte for each row would be more


def test_a_steps_memory_grows_in_proportion_to_the_ids(fast_device):
    """A small step may fit in memory that the allocator has kept, so it is no yardstick for a large one."""
    bytes_per_id = 30 if fast_device == "cpu" else 100
    for ids in (4 * 10**5, 4 * 10**6):
        assert step_memory(fast_device, 10**5, ids) < bytes_per_id * ids + 5e6


def test_no_tensor_of_a_step_is_as_large_as_a_table():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and not op.is_view:  # a held gradient has a shape, and no memory
                Largest.size = max(Largest.size, result.numel())
            return result

    rig = Rig(tables=[tbe.Table(10_000, 12)]).attach(in_backward=False)
    calls = rig.draw(), rig.draw()
    with Largest():
        sum(rig.run(call).sum() for call in calls).backward()
        torch.nn.utils.clip_grad_norm_(rig.module.parameters(), 1.0)
        rig.optimizer.step()
    assert 0 < Largest.size < 1000
