"""Compiles the serving kernels for a GPU that is not there: `python -m tests.serving.offline cuda 90`."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import tbe_inductor as tbe
from tbe_inductor.runtime import loader, lookups

from ..rig import Rig
from ..templates.offline import describe
from .rig import Served


def plain():
    rig = Served(tables=[tbe.Table(9, 128)] * 2, dtypes={"0": "int8", "1": "int4"}, keep={})
    rig.run(rig.draw())


def everything():
    tables = [tbe.Table(9, 133, pooling="mean", padding_idx=0), tbe.Table(9, 1), tbe.Table(9, 8)]
    dtypes, keep = {"0": "int2", "1": "fp8", "2": "fp16"}, {"0": torch.arange(9) > 3}
    rig = Served(tables=tables, dtypes=dtypes, keep=keep, placement="cached", output_dtype=torch.uint8)
    rig.run(rig.draw(weighted=True, batch_sizes=[[1], [2], [3]]))


def cached_training():
    rig = Rig(tables=[tbe.Table(9, 128, placement="cached")]).attach()
    rig.run(rig.draw(weighted=True)).sum().backward()


def main(backend, architecture):
    target = GPUTarget(backend, int(architecture), 32) if backend == "cuda" else GPUTarget(backend, architecture, 64)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    loader.backend_for = lookups.backend_for = lambda device: "triton"
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        print(json.dumps({"case": case.__name__, "kernel": kernel.name, **describe(kernel)}))

    triton.JITFunction.run = compile_only
    for case in (plain, everything, cached_training):
        case()


if __name__ == "__main__":
    main(*sys.argv[1:])
