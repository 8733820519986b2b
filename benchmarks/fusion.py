"""Times a lookup that is scaled, activated, cast and joined to dense features: in one kernel, and apart."""

import argparse
import functools
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import measure
from .contenders import SCENARIOS, Contender, Loop
from .run import Run
from .workloads import STANDARD, Workload


def join(dense: Tensor, pooled: Sequence[Tensor]) -> Tensor:
    return torch.cat([dense, *((part * 0.5).relu().to(dense.dtype) for part in pooled)], 1)


@torch.no_grad()
def compare(workload: Workload, device: torch.device, rounds: int) -> dict[str, float]:
    """Every contender's `join` is compiled, and the loop's is also spared its own `cat`."""
    run = Run(workload, SCENARIOS["float32"], device)
    run.add_peers()
    module, peers = run.contenders[0], [contender for contender in run.contenders if not contender.ours]
    dense, compiled_join = torch.rand(workload.batch_size, 16, dtype=torch.bfloat16, device=device), torch.compile(join)

    def apart(contender: Contender, *arguments: Any) -> Tensor:
        if isinstance(contender.forward, Loop):
            return compiled_join(dense, contender.forward.by_table(*arguments))
        return compiled_join(dense, [contender.forward(*arguments)])

    forms: dict[str, tuple[Contender, Callable[..., Tensor]]] = {
        "tbe fused": (
            module,
            torch.compile(lambda *batch: join(dense, [module.forward(*batch)]), fullgraph=True, dynamic=True),
        ),
        "tbe apart": (module, functools.partial(apart, module)),
        **{peer.name: (peer, functools.partial(apart, peer)) for peer in peers},
    }

    def bind(name: str, batch: Sequence[Tensor] = ()) -> Callable[[], Tensor]:
        contender, form = forms[name]
        batch = [tensor.to(device) for tensor in batch or workload.draw(run.generator)]
        return functools.partial(form, *contender.arguments(*batch))

    batch = workload.draw(run.generator)
    expected = join(dense, [peers[0].lookup(peers[0].arguments(*(tensor.to(device) for tensor in batch)))])
    for name in forms:
        torch.testing.assert_close(bind(name, batch)(), expected)
    samples = measure.race([functools.partial(bind, name) for name in forms], rounds, device)
    return dict(zip(forms, map(measure.milliseconds, samples), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fusion", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STANDARD, default=list(STANDARD))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=21, help="timed calls of each contender")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    print(f"{measure.hardware(args.device)}; torch {torch.__version__}")

    results = {}
    for name in args.workloads:
        times = results[name] = compare(STANDARD[name], args.device, args.rounds)
        cells = (f"{form} {time:.3f} ms ({time / times['tbe fused']:.2f}x)" for form, time in times.items())
        print(f"{name:<9}" + ", ".join(cells), flush=True)
        gc.collect()  # tables and their optimizer hold each other
    measure.save(args.json, args.device, results)


if __name__ == "__main__":
    main()
