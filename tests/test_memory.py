import mmap

import pytest
import torch

from tbe_inductor import memory


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
def test_tables_that_share_huge_pages_share_no_small_one():
    tables = [memory.empty_table((rows, 33), torch.float32, "cpu").fill_(rows) for rows in range(1000, 16000, 700)]
    assert all((table == len(table)).all() and table.data_ptr() % mmap.PAGESIZE == 0 for table in tables)


def test_moving_a_table_onto_huge_pages_keeps_its_address_and_values():
    table = torch.randn(20_000, 128)
    before = table.data_ptr(), table.clone()
    memory.gather_pages(table)
    assert table.data_ptr() == before[0]
    assert torch.equal(table, before[1])
