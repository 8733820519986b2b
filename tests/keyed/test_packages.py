"""Exported programs and AOT packages look raw ids up themselves."""

import pytest
import torch
from torch._inductor import aoti_compile_and_package, aoti_load_package

import tbe_inductor as tbe

from ..rig import assert_same_bits, our_python
from .rig import EXTREMES, Rig, embeddings, read
from .test_tables import check_mixed, mixed

IDS = torch.tensor([*EXTREMES, *range(2, 40)])


def exported(module):
    return torch.export.export(module, (IDS[:5],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def test_an_exported_program_admits_nothing():
    module = embeddings()
    module(IDS[:4])
    assert_same_bits(exported(module).module()(IDS).detach(), read(module, IDS))
    assert len(module.tables["user"].ids()) == 4


def test_a_delta_reaches_a_running_package(tmp_path):
    rig = Rig(rows=16)
    rig.step(EXTREMES)
    stream, served = tbe.DeltaStream(rig.module), tbe.quantize(rig.module, "int8")
    package = aoti_load_package(aoti_compile_and_package(exported(served), package_path=str(tmp_path / "ids.pt2")))
    assert_same_bits(package(IDS), read(served, IDS))
    package.load_constants(dict(served.named_buffers()), check_full_update=True, user_managed=True)
    for start in range(2, 30, 5):
        rig.step(list(range(start, start + 6)))
        tbe.apply_delta(served, stream.next(), grace=0)
        with our_python() as called:
            output = package(IDS)
        assert not called
        assert_same_bits(output, read(tbe.quantize(rig.module, "int8"), IDS))
    assert rig.oracle.evicted
    package.load_constants({"tables.user.index": torch.zeros(9).long()}, check_full_update=False, user_managed=True)
    with pytest.raises(RuntimeError, match="The index of table 'user' has shape"):
        package(IDS)


@pytest.mark.slow
@torch.no_grad()
def test_the_cpp_wrapper_admits_ids():
    module = mixed()
    check_mixed(module, torch.compile(module, fullgraph=True, dynamic=True, options={"cpp_wrapper": True}), "cpu")
