"""Launches the kernel that sums each touched row's gradients and applies a rule to it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..errors import ShapeError
from ..memory import pin
from ..meta import Batch, check_table
from ..rules import GRADIENT, Rule
from ..spec import Spec, dtype_name
from ..templates import Kind, TableRecord, sort_kinds
from . import cache, faults, overlap
from .loader import Kernel, inputs_of
from .plan import Location, Plan, alignment, with_adjacent_columns
from .ragged import concatenate, on_device


class Gradient(NamedTuple):
    """What one lookup's backward contributes to an update."""

    spec: Spec
    batch: Batch
    grad: Tensor
    kinds: str  # see encode_kinds
    kernel: Kernel | None = None


class Trainee(NamedTuple):
    """A table with all that an update of it needs."""

    weight: Tensor
    rule: Rule
    step: Tensor
    state: Sequence[Tensor] = ()
    seed: int = 0
    group: int = 0  # which of a launch's sets of hyperparameters it takes


def encode_kinds(dtypes: Sequence[torch.dtype], rules: Sequence[str]) -> str:
    """Each table's dtype and rule key, as an op's argument. A table whose key is "" is left alone."""
    return ",".join(rule and f"{dtype_name(dtype)}:{rule}" for dtype, rule in zip(dtypes, rules, strict=True))


@functools.lru_cache(maxsize=1024)
def decode_kinds(spec: Spec, text: str) -> tuple[Kind | None, ...]:
    fields = (item.partition(":") for item in text.split(","))
    return tuple(
        Kind(table.dim, getattr(torch, dtype), Rule.by_key[rule]) if rule else None
        for table, (dtype, _, rule) in zip(spec.tables, fields, strict=True)
    )


class UpdatePlan(Plan):
    """Updates `trainees[g][i]` from table i of `gradients[g]`. A trainee that occurs several times is one table."""

    def __init__(self, gradients: Sequence[Gradient], trainees: Sequence[Sequence[Trainee | None]]) -> None:
        specs, distinct, device = [gradient.spec for gradient in gradients], {}, gradients[0].grad.device
        caches: dict[int, cache.RowCache] = {}
        for gradient, of_gradient in zip(gradients, trainees, strict=True):
            for table, trainee in zip(gradient.spec.tables, of_gradient, strict=True):
                if trainee is not None:
                    # What the rule of a dense gradient writes to is not the table, and is always on the device.
                    table = table._replace(placement="device") if trainee.rule is GRADIENT else table
                    check_table(table, trainee.weight, gradient.grad.device)
                    _check_state(table.name, trainee)
                    for tensor in (trainee.weight, trainee.step, *trainee.state):
                        pin(tensor, device)
                    if table.placement == "cached" and trainee.rule.new_weight is not None:
                        caches[id(trainee)] = cache.of(table, trainee.weight, device)
                    distinct[id(trainee)] = trainee

        # Ordered by kind, so that each kind has one span of tables and one of row keys.
        own_kinds = sort_kinds(map(_kind, distinct.values()))
        tables = sorted(distinct.values(), key=lambda trainee: own_kinds.index(_kind(trainee)))
        kinds, positions = list(map(_kind, tables)), {id(trainee): i for i, trainee in enumerate(tables)}
        # Tables that are another optimizer's keep their place in the kernel, so that the graph's kernel serves all.
        traced = [kind for g in gradients if g.kinds for kind in decode_kinds(g.spec, g.kinds) if kind]
        layout = [[positions.get(id(trainee)) for trainee in of_gradient] for of_gradient in trainees]
        locations = [Location.of(table.weight) for table in tables]
        for key, own in caches.items():
            locations[positions[key]] = locations[positions[key]]._replace(cache=own.address)
        super().__init__(specs, layout, [table.weight for table in tables], kinds, traced, locations, device)
        self._cached = {own: distinct[key].weight for key, own in caches.items()}

        slots = max(len(kind.rule.state) for kind in self.kinds if kind.rule)
        first_rows = [0, *itertools.accumulate(table.weight.shape[0] for table in tables)]
        records = [
            [*TableRecord(t.step.data_ptr(), t.seed, first_row), *_padded([s.data_ptr() for s in t.state], slots)]
            for t, first_row in zip(tables, first_rows, strict=False)
        ]
        self.tables = on_device(records, torch.int64, self.device)
        self.table_alignment = alignment([tensor for table in tables for tensor in (table.weight, *table.state)])
        self.key_dtype = torch.int32 if first_rows[-1] < 2**31 else torch.int64
        self.spans = []
        for kind in own_kinds:
            first, end = kinds.index(kind), kinds.index(kind) + kinds.count(kind)
            self.spans.append((self.kinds.index(kind), range(first, end), range(first_rows[first], first_rows[end])))
        self._written = [table.weight for table in tables if table.rule.new_weight is not None]
        self._groups = on_device([table.group for table in tables], torch.int64, self.device)
        self._hypers: tuple[object, Tensor] = None, self._groups
        self._addresses = {i: trainee.weight.data_ptr() for i, trainee in enumerate(trainees[0]) if trainee}

    @functools.cached_property
    def _forecast(self) -> overlap.Forecast:
        return overlap.Forecast(self, self.tables, self._addresses)

    def prepare(
        self, gradients: Sequence[Gradient], hyperparameters: Sequence[Sequence[float]] = ((),)
    ) -> Callable[[], None]:
        """Does all that can fail, and returns the launch that updates each touched row once, from all `gradients`."""
        batches, (_, batch, grad, _, kernel) = [gradient.batch for gradient in gradients], gradients[0]
        if len(gradients) == 1:
            grad = with_adjacent_columns(grad)
        else:
            batch, grad = concatenate(batches), torch.cat([gradient.grad.reshape(-1) for gradient in gradients])
        variant = self.variant("update", inputs_of(kernel, batch, grad.dtype))
        if hyperparameters != self._hypers[0]:
            by_group = [_padded(values, variant.hyper_slots) for values in hyperparameters]
            self._hypers = hyperparameters, on_device(by_group, torch.float64, self.device)[self._groups]
        for own, weight in self._cached.items():
            own.follow(weight)
        record = None
        if variant.inputs.backend == "triton" and len(gradients) == 1 and not overlap.is_capturing(grad):
            kernel, record = self._forecast.claim(kernel, variant, batch, grad)
        if record is None:
            record = faults.record_for(grad)
        launch = self.bind(
            kernel, variant, batches, batch, grad, grad=grad, tables=self.tables, hypers=self._hypers[1], faults=record
        )

        def update() -> None:
            for own in self._cached:
                own.soil()
            launch()
            faults.raise_after_backward(record, self.specs)
            torch.autograd.graph.increment_version(self._written)  # a backward that saved the old rows must refuse
            for own, weight in self._cached.items():
                own.version = _compat.version(weight)

        return functools.partial(cache.in_turn, self._cached, update)


def table_grads(
    kernel: Kernel | None, spec: Spec, batch: Batch, grad: Tensor, kinds: str, outputs: list[Tensor]
) -> None:
    """Writes the dense gradient of each table that has a kind."""
    zeros = (output.zero_() for output in outputs)
    steps = grad.new_zeros(len(spec.tables), dtype=torch.int64)
    trainees = [
        Trainee(next(zeros), kind.rule, step) if kind and kind.rule else None
        for kind, step in zip(decode_kinds(spec, kinds), steps, strict=True)
    ]
    gradients = [Gradient(spec, batch, grad, kinds, kernel)]
    UpdatePlan(gradients, [trainees]).prepare(gradients)()


def _kind(trainee: Trainee) -> Kind:
    return Kind(trainee.weight.shape[1], trainee.weight.dtype, trainee.rule)


def _padded(values: Sequence[float], length: int) -> list[float]:
    return [*values, *[0] * length][:length]


def _check_state(name: str, trainee: Trainee) -> None:
    weight = trainee.weight
    if trainee.rule.new_weight is None:  # a measurement, whose tensors are not the user's
        return
    expected = [("step", trainee.step, torch.int64, weight.shape[:0])]
    for (key, rowwise), tensor in zip(trainee.rule.state, trainee.state, strict=True):
        expected.append((key, tensor, torch.float32, weight.shape[:1] if rowwise else weight.shape))
    for key, tensor, dtype, shape in expected:
        if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, weight.device) or not tensor.is_contiguous():
            raise ShapeError(
                f"The optimizer's state {key!r} of table {name!r} must be a contiguous {dtype_name(dtype)} tensor of "
                f"shape {tuple(shape)} on {weight.device}. Write to it in place, or use load_state_dict()."
            )
