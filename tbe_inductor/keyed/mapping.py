"""The ops `map_ids` and `admit_ids`, which give a lookup rows for raw ids.

The second writes to the indexes, and to rows that no id had. Its schema does not say so, because nothing that a
graph has computed can change by it: until the next step, the same call gives the same rows and writes nothing. So a
forward may be recomputed, a table that a backward has saved stays valid, and no functional graph copies a table.
"""

import array
import copy
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat, meta
from ..errors import FullTableWarning, ShapeError
from ..launch import Address
from ..launch.id_map import Layout, MapPlan
from ..meta import Batch
from ..ops import library, vmap
from ..runtime import bounds, loader, lookups
from ..runtime.launcher import launcher_for
from ..runtime.prepared import Prepared
from ..spec import MAX_IDS, Keying, Spec
from ..templates import KeyKernel
from .id_index import FIELDS

_MOST_PLANS = 1024
_plans: dict[Hashable, "CheckedMap"] = {}


class _Thread(threading.local):
    """The flag by which a kernel says that a table is full, which Python can read without a call into torch."""

    def __init__(self) -> None:
        self.flag = array.array("q", [0])
        self.full = torch.frombuffer(self.flag, dtype=torch.int64)


_thread = _Thread()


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
        self.fits_batch: Callable[..., bool] = lambda *_: False  # whether ids and offsets are like those of `kernel`
        self.kernel: Any = None

    def run_common(self, batch: Batch, admits: bool, first_table: Tensor) -> tuple[Tensor, int]:
        """The commonest call, spelt out: the general way costs more than mapping a small batch."""
        (indices, offsets, _, _), errors = batch, bounds.of_thread
        N, bags = indices.numel(), offsets.numel() - 1
        mapped = _compat.empty_on_cpu((N,), (1,), torch.int64)
        tensors = self.features, indices.contiguous(), offsets.contiguous(), mapped, errors.record, _thread.full
        self.kernel(*tensors, self.T, bags, N, N, 0, self.strictness, int(admits), 0)
        if errors.fields != bounds.NONE:
            bounds.report(self.spec, errors.fields, first_table)
        return mapped, _thread.flag[0]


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
    key = spec, keys, loader.backend_setting(), indexes[0].data_ptr()
    if (plan := _plans.get(key)) is None or not plan.prepared.fits(None, (*weights, *indexes)):
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = CheckedMap(spec, Keying.parse(keys), weights, indexes, device)
    if not _is_common(plan, batch):
        meta.check_batch(spec, batch, device)
        if plan.launcher.backend == "cpp" and batch[2] is None and batch[3] is None:
            plan = _plans[key] = copy.copy(plan)  # another thread may be between the old one's guard and its kernel
            plan.kernel = loader.load(KeyKernel("map_ids", "cpp", batch.indices.dtype, batch.offsets.dtype))
            plan.fits_batch = _compat.tensor_guard(batch[:2], any_size=True)
    return plan


def _is_common(plan: CheckedMap, batch: Batch) -> bool:
    """The kernel sees to such a batch's sizes."""
    return batch[2] is None and batch[3] is None and plan.fits_batch(*batch[:2]) and batch[0].numel() <= MAX_IDS


def map_eagerly(
    spec: Spec, batch: Batch, weights: Sequence[Tensor], indexes: Sequence[Tensor], keys: str, admits: bool
) -> Tensor:
    plan = plan_for(spec, batch, weights, indexes, keys)
    if plan.kernel and batch[2] is None and batch[3] is None:
        mapped, is_full = plan.run_common(batch, admits, weights[0])
    else:
        mapped, full = lookups.reporting(plan, {}, weights[0], functools.partial(plan.run, batch, admits=admits))
        is_full = admits and not bounds.is_asynchronous(plan.launcher.device) and full.item()
    if is_full:
        warn_if_full(plan.names, indexes)
    return mapped


def warn_if_full(names: Sequence[str], indexes: Sequence[Tensor]) -> None:
    """Once for each table that has refused an id."""
    for name, index in zip(names, indexes, strict=True):
        if index[FIELDS["refused"]] and not index[FIELDS["warned"]]:
            with torch.inference_mode():
                index.data[FIELDS["warned"]] = 1
            warnings.warn(
                f"Table {name!r} is full, so it has refused new ids, which read as zeros. Give it more rows. It makes "
                "room only in an optimizer's step, and only if its keys evict. Its stats() count the refusals; it will "
                "not warn again.",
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
vmap.loop_over(read_op, admit_op)
