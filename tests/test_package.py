"""The rules of the house, and the package's edges."""

import ast
import graphlib
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering

import tbe_inductor as tbe
from tbe_inductor import _compat

from .rig import Rig

PACKAGE = Path(tbe.__file__).parent


def sources():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        yield path, parts, list(ast.walk(ast.parse(path.read_text())))


def test_a_layer_imports_only_from_the_layers_beneath_it():
    lint_imports = pytest.importorskip("importlinter.cli").lint_imports
    assert lint_imports(str(PACKAGE.parent / "pyproject.toml"), no_cache=True) == 0


def test_no_modules_import_one_another():
    imports = {}
    for path, parts, nodes in sources():
        own = imports[path] = set()
        for node in (node for node in nodes if isinstance(node, ast.ImportFrom) and node.level):
            base = PACKAGE.joinpath(*parts[: len(parts) - node.level], *(node.module or "").split("."))
            for alias in node.names:
                files = (base / f"{alias.name}.py", base / alias.name / "__init__.py", base / "__init__.py")
                own.add(next((file for file in files if file.exists()), base.with_suffix(".py")))
    graphlib.TopologicalSorter(imports).prepare()


# Subclasses override these, as torch's own modules do.
OVERRIDDEN = ("_apply", "_get_name", "_load_from_state_dict", "_save_to_state_dict")


def private_uses(source):
    """What the text names of torch's private modules, of its classes' private attributes, and of Inductor's objects."""
    module = torch.nn.Linear(1, 1)
    public_objects = module, module.weight, torch.optim.SGD(module.parameters())
    private = {name for own in public_objects for name in dir(own) if re.match("_[a-z]", name)}
    inductors = {*dir(ir.Buffer), *dir(PythonWrapperCodegen), *dir(GraphLowering)}
    private |= {name for name in inductors if re.match("(get|maybe|codegen|generate|define)_|writeline", name)}
    private -= {name for name in dir(module) if not name.startswith("_")}
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            name, owner = ast.unparse(node), ast.unparse(node.value)
            is_op = owner.endswith("aten")
            is_own = owner in ("self", "super()", "cls", "nn.Module") and node.attr in OVERRIDDEN
            found += [name] * (name.startswith("torch.") and "._" in name and not is_op)
            found += [name] * (node.attr in private and not is_op and not is_own)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found += [node.value] * ((node.value in private and node.value[0] == "_") or "torch._C" in node.value)
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            found += [name for name in names if name.startswith("torch.") and "._" in name]
    return found


def test_only_compat_touches_private_torch():
    for sample in (
        "from torch import _C",
        "torch._C.x",
        "x._version",
        "self._buffers",
        "x['_modules']",
        "x.get_name()",
    ):
        assert private_uses(sample)
    assert not {
        str(path): uses
        for path, parts, _ in sources()
        if parts[0] != "_compat"
        if (uses := private_uses(path.read_text()))
    }


def test_compat_hands_out_none_of_torchs_modules_or_state():
    for path, _, nodes in sources():
        names = [
            ((node.module or "").removeprefix("_compat"), alias.name)
            for node in nodes
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("_compat")
            for alias in node.names
        ]
        for node in (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)):
            owner = node.value.id
            names += [("", node.attr)] if owner == "_compat" else [(f".{owner}", node.attr)] * (("", owner) in names)
        for inner, name in names:
            found = getattr(importlib.import_module(f"tbe_inductor._compat{inner}"), name, None)
            is_ours = getattr(found, "__name__", "").startswith("tbe_inductor")
            assert is_ours or callable(found) or isinstance(found, str | tuple), f"{path} takes {name}"


def test_nothing_imports_triton():
    for path, parts, nodes in sources():
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        if parts != ("review", "offline"):  # which imports it only when asked to compile for a GPU
            assert not [name for name in names if name.startswith("triton")], path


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
