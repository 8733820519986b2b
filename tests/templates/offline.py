"""Compiles the Triton kernels for a GPU that is not there: `python -m tests.templates.offline sm_90 [case ...]`.

Prints what each case's kernels use, as JSON. It needs a process without TRITON_INTERPRET.
"""

import json
import sys

import torch

import tbe_inductor as tbe
from examples.custom_optimizers import CounterAdagrad
from tbe_inductor.review.offline import compile_for

from ..rig import Rig


def step(rig, **options):
    output = rig.run(rig.draw(**options))
    output.backward(torch.ones_like(output))
    for optimizer in rig.optimizers:
        optimizer.step()


def plain():
    step(Rig(tables=[tbe.Table(9, 128)]).attach())


def narrow():
    tables = [tbe.Table(9, 16, dtype=torch.float16, pooling="mean")]
    step(Rig(tables=tables).attach("Adam"), weighted=True, dtypes=(torch.int32, torch.int32))


def odd():
    step(Rig(tables=[tbe.Table(9, 1)], pooled=False, bounds_check="ignore").attach("SGD"))


def everything():
    tables = [
        tbe.Table(9, 21, pooling="mean", padding_idx=0, dtype=torch.bfloat16),
        tbe.Table(9, 1024, dtype=torch.float16),
    ]
    rig = Rig(tables=tables, output_dtype=torch.bfloat16, bounds_check="warn")
    rig.attach("PartialRowwiseLAMB", only=["0"], max_norm=1.0, max_gradient=1.0).attach(CounterAdagrad, only=["1"])
    step(rig, weighted=True, batch_sizes=[[1, 2], [3, 0]], dtypes=(torch.int32, torch.int32))


def clipped():
    rig = Rig(tables=[tbe.Table(9, 64)], pooled=False)
    optimizer = tbe.optimize(rig.module, torch.optim.AdamW(rig.module.parameters()))
    step(rig)
    torch.nn.utils.clip_grad_norm_(rig.module.parameters(), 1.0)
    optimizer.step()


def optimized():
    rig = Rig(tables=[tbe.Table(9, 128)])
    optimizer = tbe.optimize(rig.module, torch.optim.Adam(rig.module.parameters()))
    step(rig)
    optimizer.step()


def cached():
    step(Rig(tables=[tbe.Table(9, 128, placement="cached")]).attach())


def serve(dtypes, **options):
    rig = Rig(tables=[tbe.Table(9, 128, name=dtype) for dtype in dtypes])
    call = rig.draw()
    tbe.quantize(rig.module, dict(zip(dtypes, dtypes, strict=True)), **options)(call.indices, call.offsets)


def fp8():
    serve(["fp8"])


def int8():
    serve(["int8"])


def int4():
    serve(["int4"])


def pruned():
    serve(["int4"], keep={"int4": torch.arange(9) > 2})


def coded():
    serve(["int8", "int4", "int2"], keep={"int4": torch.arange(9) > 2})


def requantised():
    serve(["fp16", "int4"], output_dtype=torch.uint8)


if __name__ == "__main__":
    cases = (plain, narrow, odd, everything, clipped, optimized, cached, fp8, int8, int4, pruned, coded, requantised)
    architecture, *names = sys.argv[1:]
    chosen = [case for case in cases if not names or case.__name__ in names]
    print(json.dumps({case.__name__: compile_for(architecture, case) for case in chosen}))
