"""Keyed tables under DDP. Every rank admits the ids of all, in one order, so an id has the same row on each."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import distributed
from ..errors import UsageError
from ..meta import Batch
from ..ops import library, replicated
from ..spec import Spec
from . import mapping
from .id_index import FIELDS

_COMPARED = [FIELDS[name] for name in ("seed", "digest", "live", "clock", "filled")]
_met: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()  # each DDP's indexes, by address


def _admit(spec: Spec, batch: Batch, weights: Sequence[Tensor], indexes: Sequence[Tensor], keys: str) -> Tensor:
    ddp = distributed.active_ddp()
    if ddp is None or ddp.process_group.size() == 1:  # a backward may recompute the forward
        return mapping.map_eagerly(spec, batch, weights, indexes, keys, True)
    plan, group = mapping.plan_for(spec, batch, weights, indexes, keys), ddp.process_group
    pieces = [batch.indices.long(), batch.offsets.long(), indexes[0].new_tensor(batch.batch_sizes or [])]
    summary = torch.stack([index[_COMPARED] for index in indexes]).sum(0)
    told = replicated.gather(torch.cat([summary.new_tensor(list(map(len, pieces))), summary]), group).tolist()
    lengths, are_alike = [own[:3] for own in told], all(own[3:] == told[0][3:] for own in told)
    _meet(ddp, indexes, are_alike, plan.names)

    gathered = replicated.gather(torch.cat(pieces), group, max(map(sum, lengths)))
    for rank, (words, own) in enumerate(zip(gathered, lengths, strict=True)):
        ids, offsets, sizes = words[: sum(own)].split(own)
        theirs = Batch(ids, offsets, None, sizes.tolist() or None)
        plan.run(theirs, plan.launcher.errors(), admits=True, rank=0 if rank == group.rank() else rank + 1)
    mapping.warn_if_full(plan.names, indexes)
    return mapping.map_eagerly(spec, batch, weights, indexes, keys, False)  # only now may a bad batch raise


def _meet(ddp: Any, indexes: Sequence[Tensor], are_alike: bool, names: Sequence[str]) -> None:
    met = _met.setdefault(ddp, set())
    if indexes[0].data_ptr() not in met:
        met.add(indexes[0].data_ptr())
        distributed.spare_buffers(ddp, indexes)
        for index in () if are_alike else indexes:  # DDP has given all ranks the first one's rows
            dist.broadcast(index, group=ddp.process_group, group_src=0)
    elif not are_alike:
        raise UsageError(
            f"The ranks hold different ids in the tables {list(names)}. One has looked ids up in train() mode outside "
            "DDP's forward, or has removed or loaded some by itself. Load the same checkpoint on all ranks."
        )


admit_op = library.define_batched(f"admit_ids_of_ranks{mapping.ARGUMENTS}", _admit, mapping.fake_map, on_host=True)
torch.fx.node.has_side_effect(admit_op)
