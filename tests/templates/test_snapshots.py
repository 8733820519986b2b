"""The plain kernels whole, and the lines that each major variant adds. Accept changes with EXPECTTEST_ACCEPT=1."""

import re
from pathlib import Path

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import templates
from tbe_inductor.launch import reading_variant
from tbe_inductor.review.capture import listing
from tbe_inductor.spec import Spec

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
    rig.module.optimizer = tbe.optimize(rig.module, torch.optim.Adam(rig.module.parameters()))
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


def text_of(case, target):
    module, call = case()
    options = {"batch_sizes": call.batch_sizes} if call.batch_sizes else {}
    return listing(tbe.kernels(module, call.indices, call.offsets, call.weights, target=target, **options), target)


def helpers(target):
    backend, own = ("cpp", "describe") if target == "cpu" else ("triton", "log_errors")
    texts = [templates.render(templates.Helper(op, backend)) for op in ("pack", "locate_bags", own)]
    if target == "cpu":
        inputs = templates.Inputs(backend, torch.int64, torch.int64, torch.float32, False, False, in_pieces=True)
        spec = Spec.parse(tbe.EmbeddingBags([tbe.Table(9, 16)])._spec_text)
        texts += [templates.render(reading_variant("lookup", spec, [torch.float32], inputs))]
    return "\n".join(texts)


@pytest.mark.parametrize(("target", "suffix"), [("cpu", "cpp"), ("cuda", "py")])
def test_generated_source(target, suffix):
    module, call = plain()
    path = SNAPSHOTS / f"plain.{suffix}.expect"
    tbe.testing.assert_expected_kernels(module, call.indices, call.offsets, path=path, target=target)

    texts = {case.__name__: text_of(case, target) for case in (full, optimized, unpooled, quantised, cached)}
    seen, added = set(map(str.strip, path.read_text().splitlines())), []
    for name, text in {**texts, "helpers": helpers(target)}.items():
        added += ["", f"======== {name} ========"]
        for line in text.splitlines():
            added += [line] * (line.strip() not in seen)
            seen.add(line.strip())
        for constant in re.findall(r"^(\w+) = tl.constexpr", text, re.MULTILINE):
            assert len(re.findall(rf"\b{constant}\b", text)) > 1
    tbe.testing._assert_expected("\n".join([*added[1:], ""]), SNAPSHOTS / f"variants.{suffix}.expect")


def test_no_template_has_a_line_over_120_columns():
    for path in Path(templates.__file__).parent.rglob("*.jinja"):
        assert max(map(len, path.read_text(encoding="utf-8").splitlines())) <= 120, path


def test_every_template_has_text_of_its_own_in_some_snapshot():
    pinned = "".join(path.read_text(encoding="utf-8") for path in SNAPSHOTS.iterdir())
    sources = {path.name: path.read_text(encoding="utf-8") for path in Path(templates.__file__).parent.rglob("*.jinja")}
    everything = "".join(sources.values())
    del sources["records.py.jinja"], sources["host.h.jinja"]  # a macro; and checks, which tests/aot runs
    for name, source in sources.items():
        pieces = re.split(r"\{[{%#].*?[}%#]\}", source) + source.splitlines()
        assert any(len(piece) > 20 and piece in pinned and everything.count(piece) == 1 for piece in pieces), name


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_kernel_grows_with_the_kinds_of_table_and_not_their_number(target):
    def texts(count, dims):
        rig = Rig(tables=[tbe.Table(3 + t, dims[t % len(dims)]) for t in range(count)]).attach()
        call = rig.draw()
        found = tbe.kernels(rig.module, call.indices, call.offsets, target=target)
        return {op: found[op] for op in ("lookup", "update")}

    few = texts(2, (4, 8))
    assert texts(200, (4, 8)) == few
    assert all(len(text) > len(few[op]) for op, text in texts(3, (4, 8, 12)).items())
