import functools
import shutil

import pytest
import torch


@pytest.fixture(scope="session")
def _build_kernel():
    """Compiles a kernel's source, once for all tests."""
    pytest.importorskip("triton")
    if torch.version.cuda is None or not shutil.which("g++"):
        pytest.skip("the simulator needs g++ and a CUDA build of torch")
    if torch.cuda.is_available():
        pytest.skip("the simulator is for machines with no GPU")
    # Not above: Inductor imports Triton, which reads TRITON_INTERPRET only then.
    from .kernels import Kernel
    from .triton_worker import TritonWorker

    worker = TritonWorker()
    yield functools.cache(lambda name, source: Kernel(worker.compile(name, source)))
    worker.close()


@pytest.fixture
def simulator(_build_kernel, monkeypatch):
    from tbe_inductor.runtime import bounds

    from .devices import backward_on_device_thread
    from .simulator import Simulator

    # A GPU's log of bounds errors is in pinned memory.
    monkeypatch.setattr(bounds, "_logs", {})
    monkeypatch.setattr(bounds, "log_of", lambda spec, _, log_of=bounds.log_of: log_of(spec, torch.device("cpu")))
    with backward_on_device_thread():
        yield Simulator(_build_kernel)
    torch.compiler.reset()


@pytest.fixture
def card():
    from .card import Card

    with Card().watching() as card:
        yield card
    torch.compiler.reset()


@pytest.fixture(params=["simulator", pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)
