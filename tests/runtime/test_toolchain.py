"""Other compilers, other systems, and a cache that a killed process has left."""

import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache

import tbe_inductor as tbe
from tbe_inductor import templates
from tbe_inductor.lowerings import cpp
from tbe_inductor.runtime import loader, lookups

from .. import oracle
from ..rig import Rig, assert_close
from ..test_programs import ROOT


def run(program, **environment):
    command, env = [sys.executable, "-c", program], {**os.environ, **environment}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


# Momentum moves rows that were not looked up, which takes a sweep. Row 0 is hot, so it is summed as OpenMP tasks.
TRAINING = """
import copy, os, torch, tbe_inductor as tbe

torch.manual_seed(0)
torch.set_num_threads(2)
start, offsets = torch.nn.EmbeddingBag(30_000, 16, mode="sum"), torch.arange(0, 100_000, 2)
ids = (torch.randint(33_000, (3, 100_000)) - 3_000).clamp(min=0)
grads = torch.randn(3, 50_000, 16)

def train(model, look_up, line):
    optimizer, outputs = line(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)), []
    for own, grad in zip(ids, grads):
        optimizer.zero_grad()
        outputs.append(look_up(own, offsets))
        outputs[-1].backward(grad.to(model.weight.dtype))
        optimizer.step()
    return [tensor.detach().double() for tensor in (model.weight, *outputs)]

def threads():
    return set(os.listdir("/proc/self/task"))

expected = train(model := copy.deepcopy(start).double(), model, lambda _, optimizer: optimizer)
before = threads()
torch.testing.assert_close(train(model := copy.deepcopy(start), model, tbe.optimize), expected, rtol=1e-4, atol=1e-4)
assert len(threads() - before) < 4, "a kernel has taken more threads than torch was given"
compiled = torch.compile(model := copy.deepcopy(start), backend="tbe", fullgraph=True)
torch.testing.assert_close(train(model, compiled, tbe.optimize), expected, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("clang++"), reason="needs clang++ on Linux")
@pytest.mark.slow
def test_the_kernels_are_right_under_clang_and_keep_to_torchs_threads():
    """Inductor has clang's regions run on libomp, while the `omp_*` functions bind to torch's libgomp."""
    run(TRAINING, CXX="clang++", OMP_NUM_THREADS="8", TORCHINDUCTOR_COMPILE_THREADS="1")


DAMAGE = {
    "empty": lambda whole: b"",
    "cut short": lambda whole: whole[:5000],
    "unfilled": lambda whole: whole[:1000].ljust(len(whole), b"\0"),  # gold makes the file at its full size first
}


def forget_kernels():
    torch.compiler.reset()
    loader.load.cache_clear()
    PyCodeCache.cache_clear()
    lookups.plan_cache.clear()
    CppPythonBindingsCodeCache.cache.clear()


@pytest.mark.parametrize(
    ("compiled", "threads", "damage"), [(False, 1, "empty"), (True, 1, "cut short"), (True, 2, "unfilled")]
)
def test_a_kernel_whose_linker_was_killed_is_built_again(monkeypatch, compiled, threads, damage):
    """It stops the first build after linking, so that this process has not yet loaded a library of that name."""
    build, left = torch._inductor.cpp_builder.CppBuilder.build, []

    def killed_once(builder):
        build(builder)
        library = Path(builder.get_target_file_path())
        if not left and library.name.endswith(".main.so") and stamp in library.with_suffix(".cpp").read_text():
            left.append(library)
            library.write_bytes(DAMAGE[damage](library.read_bytes()))
            raise ChildProcessError("killed")

    def look_up():
        forget_kernels()
        rig = Rig(compiled=compiled)
        with torch.no_grad():
            assert_close(rig.run(call := rig.draw(shortest=1)), oracle.lookup(*rig.terms(call)))

    # So that the lookup's library is this test's own.
    stamp, render = f"// {uuid.uuid4()}\n", templates.render
    for module in (loader, cpp):
        monkeypatch.setattr(module, "render", lambda source: render(source) + stamp * (source.op == "lookup"))
    monkeypatch.setattr(torch._inductor.cpp_builder.CppBuilder, "build", killed_once)
    with torch._inductor.config.patch(compile_threads=threads, fx_graph_cache=False):
        with pytest.raises(Exception, match="killed"):
            look_up()
        look_up()
        built = left[0].stat().st_mtime_ns
        look_up()
    assert left[0].stat().st_mtime_ns == built


@pytest.mark.parametrize(
    ("system", "device", "reason"),
    [
        ("linux", "cpu", ""),
        ("linux", "cuda:1", ""),
        ("darwin", "cpu", ""),
        ("darwin", "mps", "there are no kernels for mps tensors"),
        ("linux", "xpu", "there are no kernels for xpu tensors"),
        ("win32", "cpu", "there are no kernels for Windows"),
        ("win32", "cuda", "there are no kernels for Windows"),
        ("win32", "meta", ""),
    ],
)
def test_what_has_no_kernels_is_refused_by_name(system, device, reason):
    with mock.patch.object(sys, "platform", system):
        assert loader.unsupported_device(torch.device(device)) == reason
        if reason:
            with pytest.raises(tbe.errors.SetupError, match=reason):
                loader.backend_for(torch.device(device))


# Torch is imported first, as it would look for its DLLs.
ON_WINDOWS = """
import ctypes, mmap, os, signal, sys, pytest, torch, torch._inductor.compile_fx, torch._inductor.select_algorithm

for module, prefixes in [(mmap, ("MAP_", "MADV_", "PROT_")), (os, ("sysconf", "register_at_fork", "sched_", "fork")),
                         (signal, ("SIGKILL", "pthread_", "setitimer"))]:
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
sys.platform, ctypes.CDLL = "win32", None
sys.modules.update(fcntl=None, resource=None)

import tbe_inductor as tbe

bags = tbe.EmbeddingBags([tbe.Table(100_000, 16)])
with pytest.raises(tbe.errors.SetupError, match="no kernels for Windows"):
    bags(torch.tensor([1]), torch.tensor([0, 1]))
"""


def test_the_package_imports_on_windows_and_its_modules_are_refused():
    run(ON_WINDOWS)


def test_kernels_are_shared_by_cpus_of_one_kind_whatever_their_size(monkeypatch):
    def stamp(**changes):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**own, **changes})
        return loader.cpu_stamp.__wrapped__()

    own = torch.cpu.get_capabilities()
    assert stamp() == stamp(num_logical_cores=999, l2_cache_size=1) != stamp(avx512_f=not own.get("avx512_f"))


def test_a_missing_triton_gets_a_plain_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(tbe.errors.SetupError, match="Triton was not found"):
        loader.load.__wrapped__(templates.Helper("log_errors", "triton"))


def test_installing_brings_no_triton_over_the_one_that_torch_has():
    project = (ROOT / "pyproject.toml").read_text()
    assert "triton" not in re.search(r"^dependencies = \[.*?^\]", project, re.MULTILINE | re.DOTALL)[0]
