"""A table's gradient as the lookups' ids and output gradients, and what can be computed from those."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import PendingGradient, Target, UpdatePlan
from ..meta import Batch
from ..rules import Rule
from ..runtime import bounds
from ..runtime.launcher import launcher_for
from ..spec import FeatureSpec, Spec, TableSpec
from . import sparse
from .owners import encode_dtypes


@functools.lru_cache(maxsize=4096)
def _unpooled(table: TableSpec) -> Spec:
    plain = TableSpec(table.name, table.rows, table.dim, "sum", None, False, False, *table[7:])
    return Spec.parse(Spec((plain,), (FeatureSpec(table.name, 0),), False, torch.float32, "error", False).text)


@dataclasses.dataclass(eq=False)
class Call:
    """What one lookup's backward was given. Its tables share it, and nothing writes to its tensors."""

    spec: Spec
    batch: Batch
    grad: Tensor
    tables: Sequence[int]  # those that it is a gradient of
    is_compiled: bool = False
    keeps_terms: bool = False  # whether its terms must reach the update apart
    errors: int = dataclasses.field(default_factory=lambda: bounds.Log.raised)
    expired: set[int] = dataclasses.field(default_factory=set)  # tables whose rows may have changed hands since
    _rows: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of_rows(table: TableSpec, ids: Tensor, values: Tensor) -> "Call":
        """A gradient that has `values` for the rows `ids`."""
        spec = _unpooled(table)
        offsets = torch.arange(0, len(ids) + 1, len(ids), device=ids.device) if len(ids) else ids.new_zeros(2)
        return Call(spec, Batch(ids, offsets, None, None), values.float(), [0])

    @functools.cached_property
    def share(self) -> int:
        """The bytes that it keeps, for each of its tables."""
        return sum(own.nbytes for own in (self.grad, *self.batch[:3]) if own is not None) // len(self.tables)

    def take_rows(self, table: int) -> Tensor:
        """A sparse float32 tensor, with a row for each id. Those of all tables are gathered at once, and wait here."""
        if table not in self._rows:
            dtypes = encode_dtypes([torch.float32 if i in self.tables else None for i in range(len(self.spec.tables))])
            found = sparse.gather(self.spec, self.batch, self.grad, dtypes)
            self._rows = dict(zip(self.tables, found, strict=True))
        return self._rows.pop(table)

    def is_valid(self) -> bool:
        """A GPU reports a bad batch late. It must not take good ones with it, by being merged with them."""
        return self.errors == bounds.Log.raised or sparse.is_valid(self.spec, self.batch)


class Part(NamedTuple):
    call: Call
    table: int  # a position in the call's spec
    scale: Tensor | None = None  # 0-d

    def rows(self) -> Tensor:
        rows = self.call.take_rows(self.table)
        return rows if self.scale is None else rows * self.scale


class Factor:
    """Multiplies scales. Those that were one tensor stay one, so that a launch can apply it to all its tables."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._products: dict[tuple[int, torch.device], tuple[Tensor | None, Tensor]] = {}

    def times(self, scale: Tensor | None, device: torch.device) -> Tensor:
        if (key := (id(scale), device)) not in self._products:
            own = self.value.to(device, torch.float32, copy=True).reshape(())
            self._products[key] = scale, own if scale is None else own * scale
        return self._products[key][1]


def pending(parts: Iterable[tuple[int, Part]]) -> list[PendingGradient]:
    """The gradients of an update, from parts and the numbers of their tables."""
    by_call: dict[Call, list[tuple[list[int | None], list[Tensor | None]]]] = {}
    for number, (call, table, scale) in parts:
        layers = by_call.setdefault(call, [])  # a gradient that was added to itself has a part twice
        for numbers, scales in layers:  # noqa: B007
            if numbers[table] is None:
                break
        else:
            numbers, scales = [None] * len(call.spec.tables), [None] * len(call.spec.tables)
            layers.append((numbers, scales))
        numbers[table], scales[table] = number, scale
    return [
        _gradient(call, numbers, scales)
        for call, layers in by_call.items()
        if call.is_valid()
        for numbers, scales in layers
    ]


def _gradient(call: Call, numbers: Sequence[int | None], scales: Sequence[Tensor | None]) -> PendingGradient:
    used = {id(scale): scale for number, scale in zip(numbers, scales, strict=True) if number is not None}
    if len(used) == 1:
        return PendingGradient(call.spec, call.batch, call.grad, tuple(numbers), *used.values())
    return PendingGradient(call.spec, call.batch, _scaled(call, scales), tuple(numbers))


def measure(rule: Rule, gradients: Sequence[PendingGradient], weights: Sequence[Tensor], hypers: Tensor) -> Tensor:
    """For each table, the sum of `rule` over the rows that `gradients` touch. It waits for no device.

    `hypers` has a row for each table, which starts with its number.
    """
    like, ids = gradients[0].grad, sum(len(gradient.batch.indices) for gradient in gradients)
    state = like.new_zeros(2, 4 + ids - ids % 4, dtype=torch.float32).unbind()
    targets = {
        n: Target(weight, rule, state=state, first_hyper=n * hypers.shape[1]) for n, weight in enumerate(weights)
    }
    plan = UpdatePlan(launcher_for(like.device), gradients, targets)
    plan.run(*plan.bind(gradients, hypers))
    return like.new_zeros(len(weights), dtype=torch.float64).index_add_(0, state[1].long(), state[0].double())


def idle_tables(gradient: PendingGradient) -> list[int]:
    """The numbers of the tables for which a feature's gradient is all zero. This waits for the device."""
    spec, batch, grad, numbers, _ = gradient
    if not grad.numel():
        return []
    is_split = spec.pooled and batch.batch_sizes is None
    used = (
        [own.any() for own in grad.any(0).split(list(spec.widths))] if is_split else [grad.any()] * len(spec.features)
    )
    found = (
        numbers[feature.table]
        for feature, own in zip(spec.features, torch.stack(used).tolist(), strict=True)
        if not own
    )
    return [number for number in dict.fromkeys(found) if number is not None]


def _scaled(call: Call, scales: Sequence[Tensor | None]) -> Tensor:
    """The output's gradient, with each table's share multiplied. float32 keeps what unscaling makes small."""
    spec, (indices, offsets, _, sizes), one = call.spec, call.batch, call.grad.new_ones((), dtype=torch.float32)
    factors = [one if scales[feature.table] is None else scales[feature.table] for feature in spec.features]
    T = len(factors)
    if not spec.pooled:
        ends = offsets[torch.arange(1, T, device=one.device) * ((len(offsets) - 1) // T)].long()
        features = torch.searchsorted(ends, torch.arange(len(indices), device=one.device), right=True)
        return call.grad * torch.stack(factors)[features, None]  # type: ignore[arg-type]
    counts = spec.widths
    if sizes is not None:
        ranks = len(sizes) // T
        counts = tuple(sizes[t * ranks + r] * spec.widths[t] for r in range(ranks) for t in range(T))
    pairs = zip(itertools.cycle(factors), counts)
    return call.grad * torch.cat([factor.expand(count) for factor, count in pairs])  # type: ignore[union-attr]
