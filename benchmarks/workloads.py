"""The shapes that are timed, and their synthetic ids."""

import dataclasses

import torch
from torch import Tensor

# Table sizes of the Criteo Kaggle data set, and sizes and bag lengths of MLPerf's DLRM-DCNv2, both public.
_KAGGLE = (
    "1460 583 10131227 2202608 305 24 12517 633 3 93145 5683 8351593 3194 27 14992 5461306 10 5652 2173 4 7046547 "
    "18 15 286181 105 142572"
)
_MLPERF = (
    "40000000 39060 17295 7424 20265 3 7122 1543 63 40000000 3067956 405282 10 2209 11938 155 4 976 14 40000000 "
    "40000000 40000000 590152 12973 108 36"
)
_MLPERF_LENGTHS = "3 2 1 2 6 1 1 1 1 7 3 8 1 6 9 5 1 1 1 12 100 27 10 3 1 1"


@dataclasses.dataclass(frozen=True)
class Workload:
    rows: list[int]
    dims: list[int]
    lengths: list[int]
    batch_size: int
    zipf: float | None = None  # the exponent of the ids' power law; uniform ids if None
    jagged: bool = False  # a bag's length is then uniform from 0 to twice its table's
    same_ids: bool = False  # every id of a table is then one and the same
    long_bag: int = 0  # ids that are added to the first table's middle bag

    @property
    def most_ids(self) -> int:
        return sum(self.lengths) * self.batch_size * (1 + self.jagged) + self.long_bag

    @property
    def elements(self) -> int:
        """How many a lookup reads from the tables, on average."""
        per_sample = sum(length * dim for length, dim in zip(self.lengths, self.dims, strict=True))
        return per_sample * self.batch_size + self.long_bag * self.dims[0]

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A fresh `(indices, offsets)`."""
        means = torch.tensor(self.lengths)[:, None].expand(-1, self.batch_size)
        lengths = (torch.rand(means.shape, generator=generator) * (2 * means + 1)).long() if self.jagged else means
        lengths = lengths.contiguous()
        lengths[0, self.batch_size // 2] += self.long_bag
        counts = lengths.sum(1)
        rows = torch.tensor(self.rows).repeat_interleave(counts)
        quantile = torch.rand(len(rows), dtype=torch.float64, generator=generator)
        if self.same_ids:
            quantile = quantile[:1]
        if self.zipf is None:
            ids = (quantile * rows).long()
        else:
            # Popularity falls as rank ** -zipf. A large prime then scatters the popular rows over the table.
            exponent = 1 - self.zipf
            tail = (rows + 1).double() ** exponent
            rank = torch.lerp(torch.ones_like(tail), tail, quantile) ** (1 / exponent)
            ids = (rank.long() - 1) * 2654435761 % rows
        return ids, torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))


def _numbers(text: str, cap: int) -> list[int]:
    return [min(int(word), cap) for word in text.split()]


# Rows are capped so that every contender's copy of the tables fits in 24 GiB at once.
STANDARD = {
    "uniform": Workload([500_000] * 8, [128] * 8, [20] * 8, 2048),
    "zipf": Workload([500_000] * 16, [64] * 16, [20] * 16, 2048, zipf=1.05, jagged=True),
    "kaggle": Workload(_numbers(_KAGGLE, 2_000_000), [16] * 26, [1] * 26, 2048, zipf=1.05),
    "mlperf": Workload(_numbers(_MLPERF, 500_000), [128] * 26, _numbers(_MLPERF_LENGTHS, 100), 2048, zipf=1.05),
    "wide": Workload([50_000] * 128, [16, 32, 64, 128] * 32, [4] * 128, 64, zipf=1.05, jagged=True),
}

# Shapes that a kernel tuned for the standard ones could lose on.
EDGES = {
    "one-table": Workload([10_000_000], [64], [20], 8192, zipf=1.05, jagged=True),
    **{f"width-{dim}": Workload([500_000] * 8, [dim] * 8, [20] * 8, 2048) for dim in (1, 10, 50)},
    "width-1024": Workload([100_000] * 4, [1024] * 4, [10] * 4, 1024),
    "same-ids": Workload([500_000] * 8, [64] * 8, [20] * 8, 2048, same_ids=True),
    "long-bag": Workload([500_000] * 4, [64] * 4, [2] * 4, 2048, long_bag=200_000),
    "one-sample": Workload([500_000] * 8, [64] * 8, [20] * 8, 1),
}
