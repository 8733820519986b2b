import contextlib
import mmap
import re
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
    with mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE) as pages:
        pages.write(b"1" * len(pages))
        before = huge_bytes()
        with contextlib.suppress(OSError):
            pages.madvise(25)  # MADV_COLLAPSE
        return huge_bytes() > before


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
def test_moving_a_table_onto_huge_pages_keeps_its_address_and_values():
    if not linux_collapses_pages():
        pytest.skip("Linux does not collapse pages here, or makes them huge from the start")
    table = torch.randn(100_000, 128)  # so large that malloc maps it afresh
    before = table.data_ptr(), table.clone()
    small = huge_bytes()
    memory.gather_pages(table)
    assert huge_bytes() - small > table.nbytes // 2
    assert table.data_ptr() == before[0]
    assert torch.equal(table, before[1])


GPU = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for the calls of CUDA that pinning makes."""
    calls = mock.Mock(**{"cudaHostRegister.return_value": 0})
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
