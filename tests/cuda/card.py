"""A real GPU, behind the simulator's interface, so that the same tests run on both."""

import contextlib
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering
from torch.utils import _pytree as pytree

from tbe_inductor import patterns


def batch_lookups(module, _):
    """For `before=`: the part of `backend="tbe"` that the simulator can run."""
    patterns.batch_lookups(module)


def moved(gpu, *values):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(gpu.device), values)


class Card:
    device = "cuda"

    def __init__(self):
        self.codes = []
        self.syncs = []  # stays empty, as compiling and recording wait too. tests/test_gpu.py looks for waits.

    @contextlib.contextmanager
    def watching(self):
        with mock.patch.object(GraphLowering, "save_output_code", self.codes.append):
            yield self

    def compile(self, fn, dynamic=True, mode=None, options=None, before=None):
        backend = {None: "inductor", batch_lookups: "tbe"}[before]
        # A cached graph would not show what a test has patched.
        settings = {**torch._inductor.list_mode_options(mode or "default"), **(options or {}), "fx_graph_cache": False}
        compiled = torch.compile(fn, fullgraph=True, dynamic=dynamic, backend=backend, options=settings)

        def call(*args, **kwargs):
            torch.compiler.cudagraph_mark_step_begin()
            result = compiled(*args, **kwargs)
            torch.cuda.synchronize()  # as in the simulator, the next call finds a bad batch in the log
            return result

        return call
