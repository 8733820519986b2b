"""The manual's code runs, its links lead somewhere, and what it quotes is current."""

import doctest
import os
import re
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import tbe_inductor as tbe
from docs import reference

from .rig import slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WHOLE_PROGRAMS = ("compiling", "deployment", "keyed-tables", "serving", "tutorial")
OPTIONAL = ("accelerate", "fbgemm_gpu", "lightning", "torchrec")
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """The number of lines before each block, and its text."""
    text = page.read_text(encoding="utf-8")
    return [(text.count("\n", 0, m.start(2)), textwrap.dedent(m[2])) for m in FENCE.finditer(text) if m[1] == language]


def run(page, namespace):
    for line, code in blocks(page, "python"):
        for package in OPTIONAL:
            if re.search(rf"\b(import|from) [\w.]*\b{package}\b", code):
                pytest.importorskip(package)
        if code.startswith(">>>"):
            session, report = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line), []
            session.globs = namespace  # the constructor takes a copy
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
            runner.run(session, out=report.append, clear_globs=False)
            assert not report, "".join(report)
        else:
            exec(compile("\n" * line + code, page, "exec"), namespace)  # so that a traceback shows the page's lines


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """That of an empty script in an empty directory. What a page sets for the whole process is undone afterwards."""
    script = types.ModuleType("page")  # Dynamo and pickle look a class's module up
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)
    monkeypatch.delenv("TBE_FUSE_SMALL")
    dynamo = torch._dynamo.config
    with mock.patch.dict(os.environ), dynamo.patch(trace_autograd_ops=False, compiled_autograd=False):
        yield vars(script)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.mark.parametrize(
    "page",
    [slow(page) if page.stem in WHOLE_PROGRAMS else page for page in PAGES if blocks(page, "python")],
    ids=lambda page: page.stem,
)
def test_a_page_runs_from_top_to_bottom(page, namespace):
    run(page, namespace)


def test_a_page_that_shows_a_wrong_result_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\n>>> x = 1\n```\n\n- ...\n\n  ```python\n  x += 1\n  ```\n```python\n>>> x\n3\n```\n")
    with pytest.raises(AssertionError, match=r"(?s)line 11.*Expected:\s+3\s+Got:\s+2"):
        run(page, {})


def test_the_api_reference_is_current():
    page, text = ROOT / "docs" / "api.md", reference.render()
    if pytest.importorskip("expecttest").ACCEPT:
        page.write_text(text, encoding="utf-8")
    assert page.read_text(encoding="utf-8") == text, "A docstring has changed. Run this with EXPECTTEST_ACCEPT=1."


def test_the_annotated_kernel_is_what_is_generated():
    bags = tbe.EmbeddingBags([tbe.Table(1000, 16)])
    tbe.optim.RowwiseAdagrad(bags)
    source = tbe.kernels(bags, torch.tensor([7, 9]), torch.tensor([0, 2]), target="cpu")["update"]
    [(_, excerpt)] = blocks(ROOT / "docs" / "reviewing-kernels.md", "cpp")
    assert textwrap.indent(re.sub(r" +// \(\d\)", "", excerpt), "  ") in source


def test_every_link_leads_to_a_file_and_a_heading():
    def prose(page):
        return FENCE.sub("", page.read_text(encoding="utf-8"))

    def anchors(page):
        return [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", prose(page))]

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
