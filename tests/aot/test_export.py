import io
from pathlib import Path

import numpy as np
import pytest
import torch

import tbe_inductor as tbe

from .. import oracle
from ..rig import Rig, assert_close
from ..serving.rig import Served

DATA = Path(__file__).parents[1] / "data"


def unpooled():
    return Rig(tables=[tbe.Table(9, 5), tbe.Table(4, 5)], pooled=False)


def trained():
    return Rig().attach("Adam")


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("make", [trained, unpooled, Served])
def test_a_saved_program_takes_any_batch(make, strict):
    rig = make()

    def arguments(call):
        return (call.indices, call.offsets, *([call.weights.detach()] if rig.pooled else []))

    example, N = arguments(rig.draw(shortest=1, weighted=rig.pooled)), torch.export.Dim("N")
    shapes = [{0: N}, {0: len(rig.features) * torch.export.Dim("B") + 1}, {0: N}]
    program = torch.export.export(rig.module, example, dynamic_shapes=shapes[: len(example)], strict=strict)
    assert [node.target for node in program.graph.nodes].count(torch.ops.tbe_inductor.lookup.default) == 1
    file = io.BytesIO()
    torch.export.save(program, file)
    program = torch.export.load(file)
    for B, longest in [(7, 5), (2, 0), (1, 1)]:
        # Torch's own check of the output's contiguity leaves a guard that B is 2 or more. No op depends on it.
        loaded = program.module(check_guards=B > 1)
        call = rig.draw(B, longest, weighted=rig.pooled)
        assert_close(loaded(*arguments(call)), oracle.lookup(*rig.terms(call)))


@pytest.mark.parametrize("strict", [True, False])
def test_a_size_oblivious_export_has_no_guard_against_small_batches(strict):
    rig, dynamic = Rig(), {0: torch.export.Dim.DYNAMIC}
    call = rig.draw(shortest=1)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = torch.export.export(
            rig.module, (call.indices, call.offsets), dynamic_shapes=(dynamic, dynamic), strict=strict
        )
    for B in (1, 0):
        call = rig.draw(B)
        assert_close(program.module()(call.indices, call.offsets), oracle.lookup(*rig.terms(call)))


def test_a_program_that_the_first_release_saved_still_runs():
    """Torch 2.11 saved it, from a module with these tables and features, and weights that count up in eighths."""
    a, b = np.arange(6 * 4).reshape(6, 4) / 8, np.arange(5 * 3).reshape(5, 3) / 8
    features = [oracle.Table(a), oracle.Table(b, "mean", padding_idx=1), oracle.Table(a)]
    batch = [5, 0, 1, 4, 2, 3, 3], [0, 2, 2, 5, 5, 6, 7], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
    program = torch.export.load(DATA / "program-v1.pt2")
    assert '"version":1,' in program.graph_module.code
    assert_close(
        program.module()(*map(torch.tensor, batch)), oracle.lookup(*oracle.terms(features, *batch, None, True))
    )
