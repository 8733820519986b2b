import contextlib
import faulthandler
import mmap
import os
import re
import resource
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from tbe_inductor import errors, memory
from tbe_inductor.interop import fbgemm


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
def test_tables_that_share_huge_pages_share_no_small_one():
    tables = [memory.empty_table((rows, 33), torch.float32, "cpu").fill_(rows) for rows in range(1000, 16000, 700)]
    assert all((table == len(table)).all() and table.data_ptr() % mmap.PAGESIZE == 0 for table in tables)


def huge_bytes():
    """Of this process, as Linux counts them."""
    return int(re.search(r"AnonHugePages: +(\d+) kB", Path("/proc/self/smaps_rollup").read_text())[1]) << 10


def linux_collapses_pages():
    with mmap.mmap(-1, 128 << 20, flags=mmap.MAP_PRIVATE) as pages:
        pages.write(b"1" * len(pages))
        before = huge_bytes()
        with contextlib.suppress(OSError):
            pages.madvise(25)  # MADV_COLLAPSE
        return huge_bytes() - before > 0.9 * len(pages)


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
def test_moving_a_table_onto_huge_pages_keeps_its_address_and_values():
    if not linux_collapses_pages():
        pytest.skip("Linux has too few huge pages to collapse into, or makes them huge from the start")
    table = torch.randn(100_000, 128)  # so large that malloc maps it afresh
    before = table.data_ptr(), table.clone()
    small = huge_bytes()
    memory.gather_pages(table)
    assert huge_bytes() - small > table.nbytes // 2
    assert table.data_ptr() == before[0]
    assert torch.equal(table, before[1])


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
@pytest.mark.parametrize(
    ("container", "is_moved"),
    [
        ({}, True),
        ({"memory.max": "max", "memory.current": "1"}, True),
        ({"memory.max": 1 << 30, "memory.current": 1 << 30, "memory.stat": "anon 99\ninactive_file 0"}, False),
        ({"memory.max": 1 << 30, "memory.current": 1 << 30, "memory.stat": f"anon 99\nactive_file {1 << 29}"}, True),
        ({"memory/memory.limit_in_bytes": 1 << 20, "memory/memory.usage_in_bytes": 0, "memory/memory.stat": ""}, False),
    ],
    ids=["no container", "no limit", "full", "full of cached files", "cgroup v1"],
)
def test_a_table_is_moved_if_there_is_room_once_cached_files_are_dropped(monkeypatch, tmp_path, container, is_moved):
    (tmp_path / "memory").mkdir()
    for name, text in {"meminfo": "MemFree:  4 kB\nMemAvailable:  8000000 kB", **container}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    with mock.patch.object(memory, "_advise") as advise:
        memory.gather_pages(torch.empty(2 << 20))
    assert advise.called == is_moved


GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for the calls of CUDA that pinning makes."""
    calls = mock.Mock(**{"cudaHostRegister.return_value": 0}, shift=0)

    def device_pointer(found, address, flags):
        found._obj.value = address.value + calls.shift
        return 0

    monkeypatch.setattr(memory, "_device_pointer_function", lambda: device_pointer)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: calls)
    monkeypatch.setattr(torch.cuda, "synchronize", calls.synchronize)
    yield calls
    for known in memory._pinned.values():
        known.release()
    memory._pinned.clear()


def test_memory_that_has_moved_is_pinned_anew(cuda):
    table = torch.ones(100, 4)
    addresses = [table.data_ptr()]
    for _ in range(2):
        memory.pin(table, GPU)
    addresses.append(table.share_memory_().data_ptr())
    memory.pin(table, GPU)
    assert [call.args[0] for call in cuda.cudaHostRegister.call_args_list] == addresses
    cuda.cudaHostUnregister.assert_called_once_with(addresses[0])


def test_a_gpu_that_sees_a_table_at_another_address_is_refused(cuda):
    cuda.shift, table = 1 << 40, torch.ones(100, 4)
    for _ in range(2):
        with pytest.raises(errors.SetupError, match=r'another address.*placement="device"'):
            memory.pin(table, GPU)
    assert cuda.cudaHostUnregister.call_args_list == [mock.call(table.data_ptr())] * 2


@pytest.mark.skipif(not (torch.version.cuda or torch.version.hip), reason="needs a GPU build of torch")
def test_the_runtime_can_be_asked_for_that_address():
    assert memory._device_pointer_function().__name__.endswith("HostGetDevicePointer")


def status_of_child(work):
    """Of a fork that exits with what `work` returns."""
    if not (pid := os.fork()):
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os._exit(int(work()))
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTFORK"), reason="needs Linux")
def test_a_fork_gets_no_copy_of_a_pinned_table_and_all_else(cuda):
    table, shared, other = (torch.full([2 << 20], 7.0) for _ in range(3))
    memory.pin(table, GPU)
    memory.pin(shared.share_memory_(), GPU)
    assert status_of_child(lambda: table[1 << 20]) == -signal.SIGSEGV
    assert status_of_child(lambda: shared[1 << 20] + other[1 << 20]) == 14
    assert status_of_child(lambda: memory.wait_for_gpu(table) or cuda.synchronize.call_count) == 0
    memory._pinned.pop(table.untyped_storage()).release()
    assert status_of_child(lambda: table[1 << 20]) == 7


def test_a_failure_to_pin_leaves_no_error_for_the_next_launch(cuda):
    cuda.cudaHostRegister.return_value, table = 2, torch.ones(100, 4)
    with mock.patch("torch.ones", side_effect=RuntimeError) as launch, pytest.raises(errors.SetupError, match="pin"):
        memory.pin(table, GPU)
    launch.assert_called_once_with(1, device=GPU)


@pytest.mark.parametrize(
    "use", [lambda m: m.split_optimizer_states(), lambda m: m.get_optimizer_state(), lambda m: m.set_optimizer_step(3)]
)
def test_the_host_waits_before_it_hands_out_state_that_kernels_write(cuda, use):
    where = fbgemm.EmbeddingLocation.MANAGED, fbgemm.ComputeDevice.CPU
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(5, 8, *where)], optimizer=fbgemm.OptimType.ADAM)
    for buffer in (module.momentum1_uvm, module.iter):
        memory.pin(buffer, GPU)
    use(module)
    cuda.synchronize.assert_called_with(GPU)
