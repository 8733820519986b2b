"""Whole kernels, for each template and major variant. Accept changes with EXPECTTEST_ACCEPT=1."""

import re
from pathlib import Path

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import templates

from ..rig import Rig

SNAPSHOTS = Path(__file__).parent / "snapshots"


def plain():
    rig = Rig(tables=[tbe.Table(9, 128), tbe.Table(5, 16)]).attach()
    return rig.module, rig.draw()


def full():
    rig = Rig(tables=[tbe.Table(9, 50, pooling="mean", padding_idx=0, dtype=torch.float16)])
    return rig.attach("Adam", max_gradient=1.0).module, rig.draw(weighted=True, batch_sizes=[[1, 2]])


def optimized():
    rig = Rig(tables=[tbe.Table(9, 16)])
    tbe.optimize(rig.module, torch.optim.Adam(rig.module.parameters()))
    return rig.module, rig.draw()


def unpooled():
    rig = Rig(tables=[tbe.Table(9, 64)], pooled=False, bounds_check="ignore")
    return rig.module.requires_grad_(False), rig.draw()


def quantised():
    rig = Rig(tables=[tbe.Table(9, 64), tbe.Table(9, 16)])
    dtypes, keep = {"0": "int4", "1": "fp8"}, {"0": torch.arange(9) > 2}
    return tbe.quantize(rig.module, dtypes, keep=keep, output_dtype=torch.uint8), rig.draw()


def cached():
    rig = Rig(tables=[tbe.Table(9, 32, placement="cached")])
    rig.module.register_forward_pre_hook(lambda module, batch: module.prefetch(*batch[:2]))
    return rig.module.requires_grad_(False), rig.draw()


@pytest.mark.parametrize(("target", "suffix"), [("cpu", "cpp"), ("cuda", "py")])
@pytest.mark.parametrize("case", [plain, full, optimized, unpooled, quantised, cached])
def test_generated_source(case, target, suffix):
    (module, call), path = case(), SNAPSHOTS / f"{case.__name__}.{suffix}.expect"
    batch, keywords = (
        (call.indices, call.offsets, call.weights),
        {"batch_sizes": call.batch_sizes} if call.batch_sizes else {},
    )
    tbe.testing.assert_expected_kernels(module, *batch, path=path, target=target, **keywords)


def test_the_helpers():
    helpers = [(op, backend) for op in ("pack", "locate_bags") for backend in ("cpp", "triton")]
    helpers += [("describe", "cpp"), ("log_errors", "triton")]
    texts = [*(templates.render(templates.Helper(*helper)) for helper in helpers), templates.render_host(True)]
    tbe.testing._assert_expected("\n".join(texts), SNAPSHOTS / "helpers.expect")


def test_every_template_has_text_of_its_own_in_some_snapshot():
    pinned = "".join(path.read_text(encoding="utf-8") for path in SNAPSHOTS.iterdir())
    sources = {path.name: path.read_text(encoding="utf-8") for path in Path(templates.__file__).parent.rglob("*.jinja")}
    everything = "".join(sources.values())
    del sources["records.py.jinja"]  # a macro, with no text
    for name, source in sources.items():
        pieces = re.split(r"\{[{%#].*?[}%#]\}", source) + source.splitlines()
        assert any(len(piece) > 20 and piece in pinned and everything.count(piece) == 1 for piece in pieces), name


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_kernel_grows_with_the_kinds_of_table_and_not_their_number(target):
    lengths = []
    for count in (2, 200):
        rig = Rig(tables=[tbe.Table(3 + t, (4, 8)[t % 2]) for t in range(count)]).attach()
        call = rig.draw()
        lengths.append(
            {op: len(text) for op, text in tbe.kernels(rig.module, call.indices, call.offsets, target=target).items()}
        )
    assert lengths[0] == lengths[1]
