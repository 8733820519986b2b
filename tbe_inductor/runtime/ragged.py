"""Batches whose features differ in their number of bags: variable batch sizes, and several calls merged into one.

Tables say where each bag's feature and output row are. Sizes are known on the host, so nothing here synchronises.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import ShapeError
from ..meta import Batch, info_B_num_bits, output_shape
from ..spec import MAX_IDS, Spec


def on_device(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Sends host values to the device, without waiting for it."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def locate_bags(calls: Sequence[tuple[Spec, Batch]]) -> dict[str, Tensor]:
    """`bag_starts`, `b_t_map` and `row_offsets` of these calls, whose outputs lie flat and back to back."""
    # A block is the bags of one feature and rank: (t, first bag of t, first bag, bags, dense offset, dense stride).
    blocks: list[tuple[int, ...]] = []
    bag_starts = [0]
    dense_start = id_start = 0
    for spec, batch in calls:
        for of_feature in _blocks(spec, batch, id_start):
            t, bag = len(bag_starts) - 1, bag_starts[-1]
            for bags, offset, stride in of_feature:
                blocks.append((t, bag_starts[t], bag, bags, dense_start + offset, stride))
                bag += bags
            bag_starts.append(bag)
        dense_start += torch.Size(output_shape(spec, batch)).numel()
        id_start += batch.indices.shape[0]

    device = calls[0][1].indices.device
    # Sizes tend to repeat from step to step. On a GPU another stream could meet the tables before they are made.
    return (_cached_tables if device.type == "cpu" else _tables)(tuple(blocks), tuple(bag_starts), device)


@torch.inference_mode(False)
def _tables(blocks: Sequence[tuple[int, ...]], bag_starts: Sequence[int], device: torch.device) -> dict[str, Tensor]:
    total, bits = bag_starts[-1], info_B_num_bits(len(bag_starts) - 1)
    t, feature_start, start, bags, offset, stride = on_device(blocks, torch.int64, device).unbind(1)
    block, bag = torch.repeat_interleave(bags, output_size=total), torch.arange(total, device=device)
    b = (bag - feature_start.index_select(0, block)) & ((1 << bits) - 1)
    return {
        "bag_starts": on_device(bag_starts, torch.int64, device),
        "b_t_map": ((t << bits).index_select(0, block) | b).to(torch.int32),
        "row_offsets": (offset - start * stride).index_select(0, block) + bag * stride.index_select(0, block),
    }


_cached_tables = functools.lru_cache(maxsize=8)(_tables)


def _blocks(spec: Spec, batch: Batch, id_start: int) -> list[list[tuple[int, int, int]]]:
    """For each feature and rank: its bags, and the offset and stride of their rows in the call's output."""
    T = len(spec.features)
    B = (batch.offsets.shape[0] - 1) // T
    if not spec.pooled:  # the kernel adds the id's position, counted over all calls, times the width
        return [[(B, -id_start * dim, 0)] for dim in spec.dims]
    if batch.batch_sizes is None:
        return [[(B, column, spec.columns[-1])] for column in spec.columns[:-1]]
    sizes, ranks = batch.batch_sizes, len(batch.batch_sizes) // T
    areas = (sizes[t * ranks + r] * spec.widths[t] for r in range(ranks) for t in range(T))
    starts = [0, *itertools.accumulate(areas)]
    return [[(sizes[t * ranks + r], starts[r * T + t], spec.widths[t]) for r in range(ranks)] for t in range(T)]


def concatenate(batches: Sequence[Batch]) -> Batch:
    """One batch that has the features of each of `batches` in turn. Its `batch_sizes` only marks it as ragged."""
    starts = [0, *itertools.accumulate(batch.indices.shape[0] for batch in batches)]
    if starts[-1] > MAX_IDS:
        raise ShapeError(f"One update would merge {starts[-1]} ids, and the limit is {MAX_IDS}. Step more often.")

    offsets = [batches[0].offsets.new_zeros(1, dtype=torch.int64)]
    for batch, start in zip(batches, starts, strict=False):
        # The kernel checks only the ends of the whole. A batch with a wrong end has to spoil the whole as well.
        sound = (batch.offsets[0] == 0) & (batch.offsets[-1] == batch.indices.shape[0])
        offsets.append(torch.where(sound, batch.offsets[1:].long() + start, -1))

    weights = None
    if any(batch.per_sample_weights is not None for batch in batches):
        weights = torch.cat([sample_weights(batch) for batch in batches])
    return Batch(torch.cat([batch.indices for batch in batches]), torch.cat(offsets), weights, ())


def sample_weights(batch: Batch) -> Tensor:
    if batch.per_sample_weights is None:
        return torch.ones_like(batch.indices, dtype=torch.float32)
    return batch.per_sample_weights


def has_sound_offsets(batch: Batch) -> bool:
    """Synchronises. For the rare paths on which a GPU's bad batch meets torch's own kernels."""
    offsets = batch.offsets
    return bool(offsets[0] == 0 and offsets[-1] == batch.indices.shape[0] and (offsets.diff() >= 0).all())


def is_sound(spec: Spec, batch: Batch) -> bool:
    """Whether a lookup of `batch` raises no error. Synchronises."""
    if not (sound := has_sound_offsets(batch)) or spec.bounds_check != "error":
        return sound
    rows = on_device([spec.tables[feature.table].rows for feature in spec.features], torch.int64, batch.indices.device)
    counts = batch.offsets[locate_bags([(spec, batch)])["bag_starts"]].diff()
    return bool(((batch.indices >= 0) & (batch.indices < rows.repeat_interleave(counts))).all())
