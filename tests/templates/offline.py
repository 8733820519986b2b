"""Compiles the Triton kernels for a GPU that is not there: `python -m tests.templates.offline cuda 90`.

Real calls run on CPU tensors, with Triton's launcher told to stop after compiling, so the kernels are specialised
just as they would be on that GPU. Prints a line of JSON for each kernel. It needs a process without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import tbe_inductor as tbe
from examples.custom_optimizers import CounterAdagrad
from tbe_inductor.runtime import loader

from ..rig import Rig


def plain():
    rig = Rig(tables=[tbe.Table(9, 128)]).attach()
    rig.run(rig.draw()).sum().backward()


def everything():
    tables = [
        tbe.Table(9, 21, pooling="mean", padding_idx=0, dtype=torch.bfloat16),
        tbe.Table(9, 1024, dtype=torch.float16),
    ]
    rig = Rig(tables=tables, output_dtype=torch.bfloat16, bounds_check="warn")
    rig.attach("PartialRowwiseLAMB", only=["0"], max_norm=1.0, max_gradient=1.0).attach(CounterAdagrad, only=["1"])
    rig.run(rig.draw(weighted=True, batch_sizes=[[1, 2], [3, 0]], dtypes=(torch.int32, torch.int32))).sum().backward()


def unpooled():
    rig = Rig(tables=[tbe.Table(9, 1)], pooled=False, bounds_check="ignore").attach("SGD", in_backward=False)
    rig.run(rig.draw()).sum().backward()
    rig.optimizer.clip_grad_norm_(1.0)


def describe(kernel):
    if "cubin" not in kernel.asm:
        return {"bytes": len(kernel.asm["hsaco"])}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "bytes": len(kernel.asm["cubin"]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall(r"ld\.global\.v4\.b32", kernel.asm["ptx"])),
        "float_atomics": len(re.findall(r"(?:atom|red)\.global\S*\.f(?:16|32|64)", kernel.asm["ptx"])),
    }


def main(backend, architecture):
    target = GPUTarget(backend, int(architecture), 32) if backend == "cuda" else GPUTarget(backend, architecture, 64)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    loader.backend_for = lambda device: "triton"
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        print(json.dumps({"case": case.__name__, "kernel": kernel.name, **describe(kernel)}))

    triton.JITFunction.run = compile_only
    for case in (plain, everything, unpooled):
        case()


if __name__ == "__main__":
    main(*sys.argv[1:])
