"""The launch that applies rules, with no gradient, to rows that a step did not look up."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from ..templates import Sweep, SweepRecord
from .launcher import Address, Buffer, Launcher
from .update import Target


class SweepPlan:
    def __init__(self, launcher: Launcher, targets: Iterable[Target]) -> None:
        self.launcher, self._launches = launcher, []
        by_type: dict[Sweep, list[Target]] = {}
        for target in targets:
            source = Sweep(launcher.backend, launcher.constant(target.weight.shape[1]), target.passes)
            by_type.setdefault(source, []).append(target)
        for source, own in by_type.items():
            rows = [launcher.constant(t.weight.shape[0]) for t in own]
            starts = [0, *itertools.accumulate(-(-count // source.rows_per_block) for count in rows)]
            addresses: list[Any] = [map(Address, (t.weight, t.step, t.torch_step)) for t in own]
            records = [
                [
                    *SweepRecord._make((*first, count, target.first_hyper, start, _index(target))),
                    *map(Address, target.state),
                ]
                for target, first, count, start in zip(own, addresses, rows, starts, strict=False)
            ]
            moves = any(rule.new_weight is not None for rule in source.rules)
            written = [buffer for target in own for buffer in (*[target.weight] * moves, *target.state)]
            arguments = {"tables": launcher.records(records, lasting=True), "count": len(own), "blocks": starts[-1]}
            self._launches.append((source, {**arguments, "TABLE_BYTES": launcher.alignment(written)}, written))

    @property
    def sources(self) -> list[Sweep]:
        return [source for source, _, _ in self._launches]

    def run(self, hypers: Buffer) -> None:
        for source, fixed, written in self._launches:
            arguments = {**fixed, "hypers": hypers}
            if source.backend == "triton":
                shape = [fixed["count"], source.shared_starts[-1] + 1]
                shared = arguments["shared"] = self.launcher.empty(shape, torch.float32)
                self.launcher.run(source, arguments, [shared], kernel="begin_sweep", programs=fixed["count"])
            warps = max(source.row_type.columns // 512, 1)
            self.launcher.run(source, arguments, written, programs=fixed["blocks"], warps=warps)


def _index(target: Target) -> Any:
    return 0 if target.id_index is None else Address(target.id_index)
