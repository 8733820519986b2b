"""The launches that sum each touched row's gradients and apply a rule to it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..meta import Batch
from ..rules import Rule
from ..spec import Spec
from ..templates import CHUNK, Inputs, Pass, RowType, TableRecord, Variant, sort_row_types
from .batches import batch_arguments, column_alignment, concatenate
from .features import Location, feature_records
from .launcher import Address, Buffer, Launcher, Size, floor_div, known_divisor

aten = torch.ops.aten


class PendingGradient(NamedTuple):
    """What one lookup's backward contributes to one optimizer's update."""

    spec: Spec
    batch: Batch
    grad: Buffer
    tables: tuple[int | None, ...]  # the number of each table among the optimizer's, or None if it is not to update it
    scale: Buffer | None = None  # of all of `grad`


class Target(NamedTuple):
    """A table with all that an update of it needs."""

    weight: Buffer
    rule: Rule
    step: Buffer | None = None
    state: Sequence[Buffer] = ()
    seed: Buffer | None = None
    first_hyper: int = 0
    cache: Buffer | None = None
    torch_step: Buffer | None = None
    id_index: Buffer | None = None  # of a table with keys, which tells a sweep how many rows have been used
    passes: tuple[Pass, ...] = ()  # of the sweep that follows its update

    @property
    def counts(self) -> list[Buffer]:
        return [count for count in (self.step, self.torch_step) if count is not None]

    @property
    def written(self) -> list[Buffer]:
        return [*self.state] if self.rule.new_weight is None else [self.weight, *self.state]


def by_launch(gradients: Sequence[PendingGradient], device_of: Callable[[Buffer], Any]) -> list[list[PendingGradient]]:
    """One launch takes all on a device, unless their bounds checks differ. Those that share a table stay together."""
    groups: dict[Any, list[PendingGradient]] = {}
    for gradient in gradients:
        groups.setdefault((device_of(gradient.grad), gradient.spec.bounds_check), []).append(gradient)
    joined: list[tuple[set[int | None], list[PendingGradient]]] = []
    for group in groups.values() if len(groups) > 1 else ():
        tables = {number for gradient in group for number in gradient.tables} - {None}
        for other in [other for other in joined if other[0] & tables]:
            joined.remove(other)
            tables, group = tables | other[0], other[1] + group
        joined.append((tables, group))
    return [group for _, group in joined] or list(groups.values())


class UpdatePlan:
    """Updates each touched row once, from gradients with the specs and tables of these. It holds their targets."""

    def __init__(self, launcher: Launcher, gradients: Sequence[PendingGradient], targets: Mapping[int, Target]) -> None:
        self.launcher, self.specs = launcher, [gradient.spec for gradient in gradients]
        numbers = list(dict.fromkeys(n for gradient in gradients for n in gradient.tables if n is not None))
        shapes = {n: [launcher.constant(size) for size in targets[n].weight.shape] for n in numbers}
        row_types = {n: RowType(shapes[n][1], targets[n].weight.dtype, targets[n].rule) for n in numbers}
        self.row_types = sort_row_types(row_types.values())
        # Each type has one span of tables, and one of the keys that number all their rows.
        types = {n: self.row_types.index(row_types[n]) for n in numbers}
        numbers.sort(key=types.__getitem__)
        self.targets, sorted_types = [targets[n] for n in numbers], sorted(types.values())
        self._first_tables = [*map(sorted_types.index, range(len(self.row_types))), len(numbers)]
        self._first_keys = [0, *itertools.accumulate(shapes[n][0] for n in numbers)]

        locations: dict[int | None, Location] = {None: Location()}
        slots, tables = max(len(target.rule.state) for target in self.targets), []
        for position, (n, target) in enumerate(zip(numbers, self.targets, strict=True)):
            locations[n] = Location(types[n], Address(target.weight), cache=_address(target.cache), table=position)
            counts, first_key = (_address(target.step), _address(target.torch_step)), self._first_keys[position]
            record = TableRecord(*counts, _address(target.seed), target.first_hyper, first_key)
            tables.append([*record, *map(Address, target.state), *[0] * (slots - len(target.state))])
        features = [record for g in gradients for record in feature_records(g.spec, [locations[n] for n in g.tables])]
        self.T, self._variants = len(features), dict[Inputs, Variant]()
        self._written = [buffer for target in self.targets for buffer in target.written]
        self._steps = [count for target in self.targets for count in target.counts]
        self._column_alignment = column_alignment(self.specs)
        self._fixed = {
            "TABLE_BYTES": launcher.alignment([buffer for t in self.targets for buffer in (t.weight, *t.state)]),
            "features": launcher.records(features, lasting=True),
            "tables": launcher.records(tables, lasting=True),
        }

    def bind(self, gradients: Sequence[PendingGradient], hypers: Buffer) -> tuple[Variant, dict[str, Any]]:
        """The arguments of `run`. Making them writes to no table."""
        launcher, (_, batch, grad, _, scale) = self.launcher, gradients[0]
        if len(gradients) == 1:
            grad, stride = launcher.by_rows(_scaled(grad, scale))
        else:
            is_shared = all(gradient.scale is scale for gradient in gradients)
            grads = [own.grad if is_shared else _scaled(own.grad, own.scale) for own in gradients]
            flat = [launcher.call(aten.reshape.default, own, [-1]) for own in grads]
            batch, stride = concatenate(launcher, [gradient.batch for gradient in gradients]), 0
            grad = launcher.contiguous(_scaled(launcher.call(aten.cat.default, flat), scale if is_shared else None))
        inputs = Inputs.of(launcher.backend, batch, grad.dtype)
        if inputs not in self._variants:
            self._variants[inputs] = Variant.of("update", self.specs, self.row_types, inputs)
        arguments = batch_arguments(launcher, batch, [gradient[:2] for gradient in gradients], self.T)
        arguments.update(self._fixed, grad=grad, stride=stride, hypers=hypers)
        return self._variants[inputs], arguments

    def run(self, variant: Variant, arguments: dict[str, Any]) -> Buffer:
        """Returns the batch's bounds errors. With one that raises, nothing has changed."""
        errors = arguments["errors"] = self.launcher.errors()
        if self.launcher.backend == "cpp":
            self.launcher.run(variant, arguments, [errors, *self._written, *self._steps])
        else:
            self._update_runs(variant, arguments | self._group_by_row(variant, arguments))
        return errors

    def _group_by_row(self, variant: Variant, arguments: dict[str, Any]) -> dict[str, Buffer]:
        """Sorts the ids by row. It reads neither the gradient nor a table."""
        launcher, N = self.launcher, arguments["N"]
        keys = launcher.empty([N], torch.int32 if self._first_keys[-1] < 2**31 else torch.int64)
        entries = {"keys": keys, "sources": launcher.empty([N], torch.int64)}
        if variant.scaled:
            entries["scales"] = launcher.empty([N], torch.float32)
        written = [arguments["errors"], *entries.values()]
        programs = floor_div(arguments["bags"], variant.bags_per_program) + 1
        launcher.run(variant, arguments | entries, written, kernel="collect", programs=programs)
        entries["keys"], entries["order"] = launcher.call(aten.sort.stable, keys, stable=True)
        return entries

    def _update_runs(self, variant: Variant, arguments: dict[str, Any]) -> None:
        launcher, N = self.launcher, arguments["N"]
        chunks: Size = floor_div(N, CHUNK) + 1
        partials = launcher.empty([chunks, self.row_types[-1].dim], torch.float32)
        shared = launcher.empty([len(self.targets), variant.shared_slots], torch.float32)
        alignment = known_divisor(self._column_alignment, arguments["stride"])
        arguments.update(partials=partials, shared=shared, OUTPUT_ELEMENTS=alignment)
        for i, (first, end) in enumerate(itertools.pairwise(self._first_tables)):
            row_type, targets, end_key = self.row_types[i], self.targets[first:end], self._first_keys[end]
            arguments.update(first_table=first, first_key=self._first_keys[first], end_key=end_key)
            steps = [count for target in targets for count in target.counts]
            if steps or targets[0].rule.per_table:
                launcher.run(variant, arguments, [shared, *steps], kernel=f"begin_step{i}", programs=end - first)
            warps = max(row_type.columns // 512, 1)
            launcher.run(variant, arguments, [partials], kernel=f"sum_chunks{i}", programs=chunks, warps=warps)
            written = [buffer for target in targets for buffer in target.written]
            programs = floor_div(N, row_type.window) + 1
            launcher.run(variant, arguments, written, kernel=f"update{i}", programs=programs, warps=warps)


def _scaled(grad: Buffer, scale: Buffer | None) -> Buffer:
    """float32 keeps what unscaling makes small. Only an eager gradient has a scale."""
    return grad if scale is None else grad.float() * scale


def _address(buffer: Buffer | None) -> Any:
    return 0 if buffer is None else Address(buffer)
