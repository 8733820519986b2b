"""The rules of the house, and the package's edges."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tbe_inductor as tbe
from tbe_inductor import _compat

from .rig import Rig

PACKAGE = Path(tbe.__file__).parent
LAYERS = """
    _compat errors spec memory rules meta templates launch runtime ops lowerings patterns modules optim serving review
    testing __init__ interop demo __main__
""".split()


def sources():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        yield path, parts, list(ast.walk(ast.parse(path.read_text())))


def test_a_layer_imports_only_from_the_layers_before_it():
    for path, parts, nodes in sources():
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    layer = name if name in LAYERS else "__init__"
                    assert LAYERS.index(layer) < LAYERS.index(parts[0]), f"{path} imports {name}"


def test_only_compat_touches_private_torch_and_nothing_imports_triton():
    for path, parts, nodes in sources():
        names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [
            f"{n.module}.{a.name}" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level for a in n.names
        ]
        if parts != ("review", "offline"):  # which imports it only when asked to compile for a GPU
            assert not [name for name in names if name.startswith("triton")], path
        if parts[0] != "_compat":
            assert not [name for name in names if name.startswith("torch.") and "._" in name], path


def test_an_older_torch_is_refused_and_a_newer_one_warns():
    with pytest.raises(ImportError, match=r"supports torch 2\.11 to 2\.14"):
        _compat.check_torch_version("2.10.0+cpu")
    with pytest.warns(UserWarning, match="has not been tested with torch 2.15"):
        _compat.check_torch_version("2.15.0a0+git")


def test_a_missing_compiler_gets_a_plain_message():
    command = [sys.executable, "-m", "tbe_inductor", "demo"]
    result = subprocess.run(command, env={**os.environ, "CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "No C++ compiler was found" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("value", "message"), [("cuda", "must be 'cpp' or 'triton'"), ("triton", "TRITON_INTERPRET=1")]
)
def test_a_back_end_that_cannot_run_is_refused(monkeypatch, value, message):
    monkeypatch.setenv("TBE_BACKEND", value)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    rig = Rig()
    with pytest.raises(tbe.errors.SetupError, match=message):
        rig.run(rig.draw())
