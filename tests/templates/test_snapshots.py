"""One whole kernel for each template and major variant. Accept changes with EXPECTTEST_ACCEPT=1."""

import os
from pathlib import Path

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor.runtime import plan
from tbe_inductor.templates import render

from ..rig import Rig

expecttest = pytest.importorskip("expecttest")


def plain():
    rig = Rig(tables=[tbe.Table(9, 128), tbe.Table(5, 16)]).attach()
    return rig, rig.draw()


def full():
    rig = Rig(tables=[tbe.Table(9, 50, pooling="mean", padding_idx=0, dtype=torch.float16)])
    return rig.attach("Adam", max_gradient=1.0), rig.draw(weighted=True, batch_sizes=[[1, 2]])


def unpooled():
    rig = Rig(tables=[tbe.Table(9, 64)], pooled=False, bounds_check="ignore").attach("SGD")
    return rig, rig.draw()


@pytest.fixture(params=["cpp", "triton"])
def kernels(request, monkeypatch):
    """Gives the text of each kernel that a training step launches, by op, without compiling any."""
    texts = {}
    monkeypatch.setenv("TBE_BACKEND", request.param)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(plan, "load", lambda variant: texts.update({variant.op: render(variant)}) or (lambda *_: None))

    def step(rig, call):
        rig.run(call).sum().backward()
        return texts

    step.suffix = ".cpp.expect" if request.param == "cpp" else ".py.expect"
    return step


@pytest.mark.parametrize(
    ("case", "op"),
    [(plain, "lookup"), (plain, "update"), (full, "weight_grad"), (full, "update"), (unpooled, "lookup")],
)
def test_generated_source(kernels, case, op):
    text, path = kernels(*case())[op], Path(__file__).parent / "snapshots" / f"{case.__name__}_{op}{kernels.suffix}"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        path.write_text(text)
    expecttest.assert_expected_inline(text, path.read_text())


def test_a_kernel_grows_with_the_kinds_of_table_and_not_their_number(kernels):
    lengths = []
    for count in (2, 200):
        rig = Rig(tables=[tbe.Table(3 + t, (4, 8)[t % 2]) for t in range(count)]).attach()
        lengths.append({op: len(text) for op, text in kernels(rig, rig.draw()).items()})
    assert lengths[0] == lengths[1]
