"""Runs one workload: every contender is verified, then all are timed in turn on fresh batches."""

import dataclasses
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from . import contenders, measure
from .contenders import Contender, Scenario
from .verify import verify
from .workloads import Workload


@dataclasses.dataclass
class Result:
    contender: str
    ours: bool
    milliseconds: float
    gigabytes_per_second: float  # of rows looked up
    peak_megabytes: float | None  # beyond tables, state and inputs


class Run:
    def __init__(self, workload: Workload, scenario: Scenario, device: torch.device) -> None:
        self.workload, self.scenario, self.device = workload, scenario, device
        self.generator = torch.Generator().manual_seed(0)
        shape = (workload.batch_size, sum(workload.dims)) if scenario.pooled else (workload.most_ids, workload.dims[0])
        self.grad = torch.randn(shape, generator=self.generator).to(device, scenario.dtype)
        self.contenders = contenders.ours(workload, scenario, device)

    def add_peers(self) -> list[str]:
        """Returns the reasons why any is missing."""
        peers = [make(self.workload, self.scenario, self.device) for make in (contenders.loop, contenders.fbgemm)]
        for peer in peers:
            if isinstance(peer, Contender):
                for theirs, ours in zip(peer.weights, self.contenders[0].weights, strict=True):
                    theirs.detach().copy_(ours.detach())
                self.contenders.append(peer)
        return [f"FBGEMM is left out: {peer}" for peer in peers if isinstance(peer, str)]

    def verify(self) -> None:
        for contender in self.contenders:
            for state in contender.optimizer.state.values() if contender.ours and contender.optimizer else ():
                for tensor in state.values():  # our forms share an optimizer
                    tensor.zero_()
            verify(contender, self.scenario, *self._draw())

    def time(self, task: str, rounds: int) -> list[Result]:
        taking_part = [contender for contender in self.contenders if task == "step" or not contender.whole_step]
        entrants = [functools.partial(self.work, contender, task) for contender in taking_part]
        samples = measure.race(entrants, rounds, self.device)

        row_bytes = self.workload.elements * self.scenario.dtype.itemsize
        results = []
        for contender, seconds in zip(taking_part, map(statistics.median, samples), strict=True):
            peak = measure.peak_bytes(self.work(contender, task), self.device)
            results.append(
                Result(contender.name, contender.ours, seconds * 1e3, row_bytes / seconds / 1e9, peak and peak / 1e6)
            )
        return results

    def _draw(self) -> tuple[Tensor, Tensor, Tensor]:
        indices, offsets = (tensor.to(self.device) for tensor in self.workload.draw(self.generator))
        return indices, offsets, self.grad if self.scenario.pooled else self.grad[: len(indices)]

    def work(self, contender: Contender, task: str) -> Callable[[], object]:
        """A "lookup" or a "step" on a fresh batch."""
        indices, offsets, grad = self._draw()
        arguments = contender.arguments(indices, offsets)
        if task == "lookup":
            return functools.partial(contender.lookup, arguments)
        return functools.partial(contender.step, arguments, grad)


def speedup(results: list[Result]) -> float:
    """The fastest peer's time over that of our fastest form."""
    return min(r.milliseconds for r in results if not r.ours) / min(r.milliseconds for r in results if r.ours)
