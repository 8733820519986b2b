import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tbe_inductor as tbe

from ..rig import TABLES, Rig


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tbe_inductor":
            self.calls[op] = args
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("batch_sizes", [None, [[2, 1], [0, 3], [2, 2]]], ids=["fixed", "ragged"])
def test_every_op_passes_opcheck(device, batch_sizes):
    rig = Rig(device).attach(only=["a"])
    with Recorder() as recorder:
        rig.run(rig.draw(B=2, longest=2, weighted=True, batch_sizes=batch_sizes)).square().sum().backward()
    assert {op.name().split("::")[1] for op in recorder.calls} == {"lookup", "weight_grad", "submit", "table_grads"}
    rig.module.zero_grad()
    for op, args in recorder.calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_the_unpooled_lookup_passes_opcheck(device):
    rig = Rig(device, tables=[tbe.Table(5, 12)], pooled=False)
    with Recorder() as recorder:
        rig.run(rig.draw(shortest=1))
    ((op, args),) = recorder.calls.items()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_a_spec_of_a_later_format_is_refused():
    rig = Rig()
    call, text = rig.draw(), rig.module._spec_text.replace('"version":3', '"version":4')
    with pytest.raises(tbe.errors.ConfigError, match="format 4"):
        torch.ops.tbe_inductor.lookup(call.indices, call.offsets, None, None, text, rig.module.table_weights())


def test_an_exported_lookup_has_no_tie_to_the_optimizer():
    rig = Rig(tables=TABLES).attach()
    first, second = rig.draw(), rig.draw(B=5)
    sizes = ({0: torch.export.Dim.DYNAMIC},) * 2
    rig.run(first)
    program = torch.export.export(rig.module, (first.indices, first.offsets), dynamic_shapes=sizes)
    assert not program.constants
    torch.testing.assert_close(program.module()(second.indices, second.offsets), rig.run(second))
