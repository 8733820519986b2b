"""The records that tell a kernel where its tables are. They are built once, and kept while the tensors stay put."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..errors import ShapeError
from ..meta import check_table, check_tables
from ..rules import Rule
from ..spec import Spec, dtype_name
from ..templates import FeatureRecord, Inputs, Kind, TableRecord, Variant, sort_kinds


class Trainee(NamedTuple):
    """A table with all that an update of it needs."""

    weight: Tensor
    rule: Rule
    step: Tensor
    state: Sequence[Tensor] = ()
    seed: int = 0
    hyperparameters: tuple[float, ...] = ()


def on_device(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


class Plan:
    """The features of `specs`, in order. `tables[s][i]` is the i-th table of `specs[s]`, as a position in `weights`."""

    def __init__(
        self,
        specs: Sequence[Spec],
        tables: Sequence[Sequence[int | None]],
        weights: Sequence[Tensor],
        kinds: Sequence[Kind],
        more_kinds: Iterable[Kind] = (),
    ) -> None:
        self.specs = specs
        self.device = weights[0].device
        self.kinds = sort_kinds([*kinds, *more_kinds])
        self.table_alignment = _alignment(weights)
        self._variants: dict[tuple[str, Inputs], Variant] = {}
        self._column_alignment = math.gcd(8, *(dim for spec in specs for dim in spec.dims))

        records = []
        for spec, positions in zip(specs, tables, strict=True):
            for feature, column in zip(spec.features, spec.columns, strict=False):
                table, position = spec.tables[feature.table], positions[feature.table]
                record = FeatureRecord(
                    weights=0 if position is None else weights[position].data_ptr(),
                    rows=table.rows,
                    kind=-1 if position is None else self.kinds.index(kinds[position]),
                    column=column,
                    padding_idx=-1 if table.padding_idx is None else table.padding_idx,
                    mean=table.pooling == "mean",
                    table=position or 0,
                    id_stride=0 if spec.pooled else table.dim,
                )
                records.append(record)
        self.features = on_device(records, torch.int64, self.device)

    def variant(self, op: str, inputs: Inputs) -> Variant:
        if (op, inputs) not in self._variants:
            self._variants[op, inputs] = Variant.of(op, self.specs, self.kinds, inputs)
        return self._variants[op, inputs]

    def dense_alignment(self, stride: int) -> int:
        """A number of elements that divides the offset of every row in the output, or in its gradient."""
        return math.gcd(self._column_alignment, stride)


class UpdatePlan(Plan):
    """Adds the tables' records, ordered by kind so that each kind has one span of tables and one of keys."""

    def __init__(
        self,
        specs: Sequence[Spec],
        tables: Sequence[Sequence[int | None]],
        trainees: Sequence[Trainee],
        more_kinds: Iterable[Kind],
    ) -> None:
        for spec, positions in zip(specs, tables, strict=True):
            for table, position in zip(spec.tables, positions, strict=True):
                if position is not None:
                    check_table(table, trainees[position].weight, trainees[0].weight.device)
                    _check_state(table.name, trainees[position])

        kinds = [Kind(t.weight.shape[1], t.weight.dtype, t.rule) for t in trainees]
        ranks = {kind: rank for rank, kind in enumerate(sort_kinds(kinds))}
        self.order = sorted(range(len(trainees)), key=lambda position: ranks[kinds[position]])
        moved = {old: new for new, old in enumerate(self.order)}
        trainees, kinds = [trainees[old] for old in self.order], [kinds[old] for old in self.order]
        tables = [[None if old is None else moved[old] for old in positions] for positions in tables]
        super().__init__(specs, tables, [t.weight for t in trainees], kinds, more_kinds)

        slots = max(len(kind.rule.state) for kind in self.kinds if kind.rule)
        first_rows = [0, *itertools.accumulate(t.weight.shape[0] for t in trainees)]
        records = [
            [
                *TableRecord(t.step.data_ptr(), t.seed, first),
                *map(Tensor.data_ptr, t.state),
                *[0] * (slots - len(t.state)),
            ]
            for t, first in zip(trainees, first_rows, strict=False)
        ]
        self.tables = on_device(records, torch.int64, self.device)
        self.table_alignment = _alignment([tensor for t in trainees for tensor in (t.weight, *t.state)])
        self.key_dtype = torch.int32 if first_rows[-1] < 2**31 else torch.int64
        self.spans = []
        for kind in ranks:
            first, end = kinds.index(kind), kinds.index(kind) + kinds.count(kind)
            self.spans.append((self.kinds.index(kind), range(first, end), range(first_rows[first], first_rows[end])))


def lookup_plan(spec: Spec, weights: Sequence[Tensor]) -> Plan:
    def build() -> Plan:
        check_tables(spec, weights)
        return Plan([spec], [range(len(weights))], weights, [Kind(w.shape[1], w.dtype) for w in weights])

    return _cached(spec, weights, build)


def update_plan(
    specs: Sequence[Spec], trainees: Sequence[Sequence[Trainee | None]], more_kinds: tuple[Kind, ...]
) -> tuple[UpdatePlan, list[Trainee]]:
    """The plan, and its tables in order. A trainee that several specs or names share is one table."""
    distinct = list({id(t): t for of_spec in trainees for t in of_spec if t is not None}.values())
    positions = {id(t): position for position, t in enumerate(distinct)}
    tables = tuple(tuple(map(positions.get, map(id, of_spec))) for of_spec in trainees)
    key = (tuple(specs), tables, more_kinds, tuple([(t.rule, t.seed) for t in distinct]))
    tensors = [tensor for t in distinct for tensor in (t.weight, t.step, *t.state)]
    plan = _cached(key, tensors, lambda: UpdatePlan(specs, tables, distinct, more_kinds))
    assert isinstance(plan, UpdatePlan)
    return plan, [distinct[position] for position in plan.order]


def _cached(key: Hashable, tensors: Sequence[Tensor], build: Callable[[], Plan]) -> Plan:
    # An address can be reused by a tensor of another shape, hence the guard. It also tells grad modes apart.
    candidates = _candidates(key, tuple(map(Tensor.data_ptr, tensors)))
    for guard, plan in tuple(candidates):
        if guard(*tensors):
            return plan
    plan = build()
    candidates.appendleft((_compat.tensor_guard(tensors), plan))
    return plan


@functools.lru_cache(maxsize=512)
def _candidates(key: Hashable, addresses: tuple[int, ...]) -> collections.deque[tuple[Callable[..., bool], Plan]]:
    if 0 in addresses:
        raise ShapeError("A table or its state has no memory. Call to_empty() on a module from the meta device.")
    return collections.deque(maxlen=8)


def _alignment(tensors: Sequence[Tensor]) -> int:
    return math.gcd(16, *map(Tensor.data_ptr, tensors))


def _check_state(name: str, trainee: Trainee) -> None:
    weight = trainee.weight
    expected = [("step", trainee.step, torch.int64, weight.shape[:0])]
    if trainee.rule.new_weight is not None:
        for (key, rowwise), tensor in zip(trainee.rule.state, trainee.state, strict=True):
            expected.append((key, tensor, torch.float32, weight.shape[:1] if rowwise else weight.shape))
    for key, tensor, dtype, shape in expected:
        if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, weight.device) or not tensor.is_contiguous():
            raise ShapeError(
                f"The optimizer's state {key!r} of table {name!r} must be a contiguous {dtype_name(dtype)} tensor of "
                f"shape {tuple(shape)} on {weight.device}. Write to it in place, or use load_state_dict()."
            )
