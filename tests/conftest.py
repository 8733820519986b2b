import gc
import logging
import os
import random

# Idle threads would spin on the cores that pytest's other process needs. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this once, when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("TBE_BACKEND", None)
os.environ["TBE_FUSE_SMALL"] = "1"  # or `tbe.optimize` would leave the tests' tables to torch

# Pytest adds its handlers to this logger too, which makes torch write out every graph that it compiles.
logging.getLogger("torch.__trace").addHandler = lambda handler: None

pytest.register_assert_rewrite("tests.rig")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        # tests/modules, tests/lowerings, tests/cuda and the whole step's tests run Triton under Inductor anyway.
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("device") == "interpreter" and parameters.get("compiled") and "modules" not in item.nodeid:
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # or each collection would walk through all that has been imported


@pytest.fixture(autouse=True)
def _fresh_start():
    from tbe_inductor.runtime import lookups  # not above, as Inductor imports Triton

    torch.manual_seed(0)
    random.seed(0)
    torch.compiler.reset()
    lookups.plan_cache.clear()  # it may hold a kernel that a test has replaced, under an address that is used again


def select_backend(name, monkeypatch):
    """Returns the device on which this back end runs."""
    if name == "interpreter":
        if HAS_GPU:
            pytest.skip("Triton runs on the GPU in this process")
        pytest.importorskip("triton")
        monkeypatch.setenv("TBE_BACKEND", "triton")
    return "cuda" if name == "gpu" else "cpu"


GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpp", "interpreter", GPU])
def device(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpp", GPU])
def fast_device(request, monkeypatch):
    """For batches that are too large for the interpreter."""
    return select_backend(request.param, monkeypatch)


@pytest.fixture(params=["interpreter", GPU])
def triton_device(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compiled(request):
    return request.param
