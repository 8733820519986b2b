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
def gpu(_build_kernel):
    from .simulator import Simulator

    torch.compiler.reset()
    yield Simulator(_build_kernel)
    torch.compiler.reset()
