"""The ops `map_ids` and `admit_ids`, which give a lookup rows for raw ids.

The second writes to the indexes, and to rows that no id had. Its schema does not say so, because nothing that a
graph has computed can change by it: until the next step, the same call gives the same rows and writes nothing. So a
forward may be recomputed, a table that a backward has saved stays valid, and no functional graph copies a table.
"""

import functools
import warnings
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .. import _compat, meta
from ..errors import FullTableWarning, ShapeError
from ..launch import Address
from ..launch.id_map import Layout, MapPlan
from ..meta import Batch
from ..ops import library
from ..runtime import bounds, loader, lookups
from ..runtime.launcher import launcher_for
from ..runtime.prepared import Prepared
from ..spec import Keying, Spec
from .id_index import FIELDS

_MOST_PLANS = 1024
_plans: dict[Hashable, "CheckedMap"] = {}


class CheckedMap(MapPlan):
    """The plan of all eager calls on these tables."""

    def __init__(
        self, spec: Spec, keying: Keying, weights: Sequence[Tensor], indexes: Sequence[Tensor], device: torch.device
    ) -> None:
        check_indexes(spec, keying, weights, indexes, device)
        super().__init__(launcher_for(device), spec, keying, weights, indexes)
        self.spec, self.names = keying.reporting(spec), [spec.tables[i].name for i in keying.keyed]
        for own in self.fields:  # or the plan would keep the tables alive
            own.update({name: field.buffer.data_ptr() for name, field in own.items() if isinstance(field, Address)})
        self.prepared = Prepared(None, [*weights, *indexes])


def check_indexes(
    spec: Spec, keying: Keying, weights: Sequence[Tensor], indexes: Sequence[Tensor], device: torch.device
) -> None:
    if (len(weights), len(indexes)) != (len(spec.tables), len(keying.keyed)):
        raise ShapeError(f"The lookup has {len(spec.tables)} tables, of which {len(keying.keyed)} need an index.")
    for i, index in zip(keying.keyed, indexes, strict=True):
        table, length = spec.tables[i], index_length(spec, keying, i)
        meta.check_table(table, weights[i], device)
        is_alike = (index.dtype, index.device, index.dim()) == (torch.int64, device, 1)
        if not is_alike or meta.checks.known(index.shape[0] != length) or not index.is_contiguous():
            raise ShapeError(
                f"The index of table {table.name!r} must be {length} adjacent int64 on {device}. Use the table's own."
            )


def index_length(spec: Spec, keying: Keying, table: int) -> int:
    return sum(Layout.of(spec.tables[table].rows, keying.tables[table]).lengths)  # type: ignore[arg-type]


def plan_for(spec: Spec, batch: Batch, weights: Sequence[Tensor], indexes: Sequence[Tensor], keys: str) -> CheckedMap:
    """Raises unless the call is valid, as far as that shows without reading a tensor."""
    device = indexes[0].device
    meta.check_batch(spec, batch, device)
    key = spec, keys, loader.backend_setting(), indexes[0].data_ptr()
    if (plan := _plans.get(key)) is None or not plan.prepared.fits(None, (*weights, *indexes)):
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = CheckedMap(spec, Keying.parse(keys), weights, indexes, device)
    return plan


def map_eagerly(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], indexes: Sequence[Tensor], keys: str, admits: bool
) -> Tensor:
    plan = plan_for(spec, batch, weights, indexes, keys)
    mapped, full = lookups.reporting(plan, {}, weights[0], functools.partial(plan.run, batch, admits=admits))
    if admits and not bounds.is_asynchronous(plan.launcher.device) and full.item():
        warn_if_full(plan.names, indexes)
    return mapped


def warn_if_full(names: Sequence[str], indexes: Sequence[Tensor]) -> None:
    """Once for each table that has refused an id."""
    for name, index in zip(names, indexes, strict=True):
        if index[FIELDS["refused"]] and not index[FIELDS["warned"]]:
            with torch.inference_mode():
                index[FIELDS["warned"]] = 1
            warnings.warn(
                f"Table {name!r} is full, so it has refused new ids, which read as zeros. Give it more rows, or let "
                "its keys evict. Its stats() count the refusals; it will not warn again.",
                FullTableWarning,
                stacklevel=2,
            )


def fake_map(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], indexes: Sequence[Tensor], keys: str, *_: object
) -> Tensor:
    check_indexes(spec, Keying.parse(keys), weights, indexes, indexes[0].device)
    meta.check_batch(spec, batch, indexes[0].device)
    return batch.indices.new_empty(batch.indices.shape, dtype=torch.int64)


def map_ids(
    spec: str, batch: Batch, weights: Sequence[Tensor], indexes: Sequence[Tensor], keys: str, admits: bool
) -> Tensor:
    """Each id's row, or -1. A call that nothing observes skips the dispatcher."""
    if torch.compiler.is_compiling() or not _compat.is_plain_call(*batch[:3], *indexes, tables=weights):
        ops = torch.ops.tbe_inductor
        return (ops.admit_ids if admits else ops.map_ids).default(*batch, spec, weights, indexes, keys)
    return map_eagerly(Spec.parse(spec), batch, weights, indexes, keys, admits)


# `indexes` has one for each table that `keys` gives keys. A saved program finds arguments by name, so the names stay.
ARGUMENTS = "(..., Tensor[] weights, Tensor[] indexes, str keys) -> Tensor"
read_op = library.define_batched(f"map_ids{ARGUMENTS}", functools.partial(map_eagerly, admits=False), fake_map)
admit_op = library.define_batched(f"admit_ids{ARGUMENTS}", functools.partial(map_eagerly, admits=True), fake_map)
torch.fx.node.has_side_effect(admit_op)
