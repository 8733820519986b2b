"""The CUDA output code of keyed tables: in the simulator, or on a card if there is one."""

import pytest
import torch

from ..keyed.rig import Rig
from ..keyed.test_streams import churn
from ..keyed.test_tables import check_mixed, mixed
from .output_code import calls


@pytest.mark.filterwarnings("ignore::tbe_inductor.errors.FullTableWarning")
def test_a_whole_step_admits_and_evicts_with_no_wait(gpu):
    rig = Rig(gpu.device, rows=16, admit=2, evict="lfu", ttl=5)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        rig.run = gpu.compile(rig.run)
        churn(rig)
    (code,) = gpu.codes
    assert all(f"    {name}_kernel(" in code for name in ("check", "probe", "admit", "upkeep"))
    assert not [name for name in calls(code) if "tbe_inductor" in name]
    assert not gpu.syncs


@pytest.mark.slow
@torch.no_grad()
def test_one_call_takes_raw_ids_and_row_numbers(gpu):
    module = mixed(gpu.device)
    check_mixed(module, gpu.compile(lambda *batch: module(*batch)), gpu.device)
    assert not gpu.syncs
