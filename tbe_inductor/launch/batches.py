"""Puts batches together, and locates their bags. Sizes are known on the host, so nothing here synchronises."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..meta import Batch, info_B_num_bits
from ..spec import Spec
from ..templates import SCAN, BlockRecord, Helper, PieceRecord
from .launcher import Address, Buffer, Launcher, Size, floor_div

aten = torch.ops.aten


@dataclasses.dataclass
class Pieces:
    """The ids of several features. Each has offsets of its own, with or without the last, or bags of one length."""

    ids: Sequence[Buffer]
    offsets: Sequence[Buffer | None]
    bags: Sequence[Size]
    lengths: Sequence[Size]

    def records(self, launcher: Launcher) -> Buffer:
        def vector(buffer: Buffer | None) -> tuple[Any, ...]:
            if buffer is None:
                return 0, 0, 0, 0
            buffer, (stride,) = launcher.strided(buffer)
            return Address(buffer), buffer.dtype.itemsize, stride * buffer.dtype.itemsize, buffer.shape[0]

        rows = zip(self.ids, self.offsets, self.bags, self.lengths, strict=True)
        return launcher.records([PieceRecord(*vector(ids), *vector(offsets), *sizes) for ids, offsets, *sizes in rows])


@dataclasses.dataclass
class Unpacked:
    """Stands for the indices or the offsets that `pack` would make, in a lookup that reads the pieces in place."""

    pieces: Pieces
    shape: Sequence[Size]
    dtype: torch.dtype


def pack(launcher: Launcher, pieces: Pieces) -> list[Buffer]:
    """`[indices, offsets]`. A piece whose offsets do not span its ids gets offsets of -1, for the lookup to refuse."""
    ids, bags = pieces.ids, pieces.bags
    N, dtype = sum(own.shape[0] for own in ids), max((own.dtype for own in ids), key=lambda dtype: dtype.itemsize)
    packed = {"indices": launcher.empty([N], dtype), "offsets": launcher.empty([sum(bags) + 1], torch.int64)}
    parts = floor_div(N + sum(bags), 8 * SCAN * len(ids)) + 1
    arguments = {"pieces": pieces.records(launcher), **packed, "count": len(ids), "parts": parts}
    launcher.run(Helper("pack", launcher.backend, dtype), arguments, [*packed.values()], programs=len(ids) * parts)
    return [*packed.values()]


def concatenate(launcher: Launcher, batches: Sequence[Batch]) -> Batch:
    """One batch that has the features of each of `batches` in turn. Its `batch_sizes` only marks it as variable."""
    ids, offsets, weights, _ = zip(*batches, strict=True)
    indices, ends = pack(launcher, Pieces(ids, offsets, [own.shape[0] - 1 for own in offsets], [0] * len(ids)))
    if all(own is None for own in weights):
        return Batch(indices, ends, None, ())
    pairs = zip(ids, weights, strict=True)
    parts = [launcher.full(own_ids.shape, 1, torch.float32) if own is None else own for own_ids, own in pairs]
    return Batch(indices, ends, launcher.call(aten.cat.default, parts), ())


def batch_arguments(launcher: Launcher, batch: Batch, calls: Sequence[tuple[Spec, Batch]], T: int) -> dict[str, Any]:
    """What a kernel is told of `batch`, which is those of all `calls`."""
    indices, offsets, weights, batch_sizes = batch
    arguments = {"T": T, "bags": offsets.shape[0] - 1, "N": indices.shape[0]}
    if isinstance(indices, Unpacked):
        arguments["pieces"] = indices.pieces.records(launcher)
    else:
        arguments.update(indices=launcher.contiguous(indices), offsets=launcher.contiguous(offsets))
    if weights is not None:
        arguments["per_sample_weights"] = launcher.contiguous(weights)
    return arguments if batch_sizes is None else arguments | locate_bags(launcher, calls)


def locate_bags(launcher: Launcher, calls: Sequence[tuple[Spec, Batch]]) -> dict[str, Buffer]:
    """Where each bag's feature and output row are, for calls whose outputs lie flat and back to back."""
    blocks: list[BlockRecord] = []
    bag_starts: list[Size] = [0]
    output_start = id_start = 0
    for spec, batch in calls:
        of_features, output_size = _blocks(spec, batch, id_start)
        for of_feature in of_features:
            t, bag = len(bag_starts) - 1, bag_starts[-1]
            for bags, offset, stride in of_feature:
                blocks.append(BlockRecord(t, bag_starts[t], bag, bags, output_start + offset, stride))
                bag += bags
            bag_starts.append(bag)
        output_start += output_size
        id_start += batch.indices.shape[0]

    bags, bits = bag_starts[-1], info_B_num_bits(len(bag_starts) - 1)
    located = {"row_offsets": launcher.empty([bags], torch.int64)}
    if launcher.backend == "triton":
        located["b_t_map"] = launcher.empty([bags], torch.int32)
    arguments = {"blocks": launcher.records(blocks), **located, "count": len(blocks), "bags": bags}
    helper, programs = Helper("locate_bags", launcher.backend), floor_div(bags, SCAN) + 1
    launcher.run(helper, {**arguments, "info_B_num_bits": bits}, [*located.values()], programs=programs)
    if launcher.backend == "cpp":
        located["bag_starts"] = launcher.records([[start] for start in bag_starts])
    return located


def _blocks(spec: Spec, batch: Batch, id_start: Size) -> tuple[list[list[tuple[Size, Size, int]]], Size]:
    """For each feature and rank: its bags, and the offset and stride of their rows in the output. Then that's size."""
    T = len(spec.features)
    B = floor_div(batch.offsets.shape[0] - 1, T)
    if not spec.pooled:  # the kernel adds the id's position, counted over all calls, times the width
        return [[(B, -id_start * dim, 0)] for dim in spec.dims], batch.indices.shape[0] * spec.widths[0]
    if batch.batch_sizes is None:
        return [[(B, column, spec.columns[-1])] for column in spec.columns[:-1]], B * spec.columns[-1]
    sizes, ranks = batch.batch_sizes, len(batch.batch_sizes) // T
    areas = (sizes[t * ranks + r] * spec.widths[t] for r in range(ranks) for t in range(T))
    starts = [0, *itertools.accumulate(areas)]
    blocks = [[(sizes[t * ranks + r], starts[r * T + t], spec.widths[t]) for r in range(ranks)] for t in range(T)]
    return blocks, starts[-1]


def column_alignment(specs: Sequence[Spec]) -> int:
    """A number of elements that divides where each feature starts in the output."""
    return math.gcd(8, *(width for spec in specs for width in spec.widths))
