"""The host's view of a keyed table's index. It edits the rows' entries with torch's ops, and a kernel the slots."""

import torch
from torch import Tensor

from ..launch.id_map import WARPS, Layout, MapPlan
from ..memory import reserved_zeros
from ..meta import Batch
from ..runtime.launcher import launcher_for
from ..spec import FeatureSpec, Keying, Keys, Spec, TableSpec
from ..templates import FREE, REMOVED, IndexHeader, KeyKernel

FIELDS = {name: position for position, name in enumerate(IndexHeader._fields)}
_FIRST_SLOTS = 256


def new_index(layout: Layout, seed: int, device: torch.device) -> Tensor:
    words = reserved_zeros([sum(layout.lengths)], torch.int64, device)
    IdIndex(words, layout).clear(seed, IndexHeader(*[0] * len(FIELDS)))
    return words


class IdIndex:
    """On a GPU, reading any of it waits for the device."""

    def __init__(self, words: Tensor, layout: Layout) -> None:
        self.words, self.layout = words.data, layout  # so that only others' writes change its version
        _, _, self.ids, *halves, slots = self.words.split(layout.lengths)
        self.uses, self.seen, self.free, self.sketch = (section.view(torch.int32) for section in halves)
        self.slots = slots.view(-1, 2)

    @property
    def header(self) -> IndexHeader:
        return IndexHeader(*self.words[: len(FIELDS)].tolist())

    @torch.inference_mode()  # the only mode that can write to a tensor that was moved in it
    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self.words[FIELDS[name]] = value

    @torch.inference_mode()
    def clear(self, seed: int, header: IndexHeader | None = None) -> None:
        """Writes only to what has been written before."""
        header = header or self.header
        self.slots[: header.slots] = self.uses[: header.top] = 0
        self.sketch[: len(self.sketch) * bool(header.filled)] = 0
        self.words[: len(FIELDS)] = 0
        self.set(seed=seed, slots=min(len(self.slots), _FIRST_SLOTS) if self.words.is_cpu else len(self.slots))

    def taken(self) -> Tensor:
        """The rows that have an id, in order."""
        return (self.uses[: self.header.top] > 0).nonzero()[:, 0]

    def vacant(self) -> Tensor:
        """The others, as far as any has been used."""
        return (self.uses[: self.header.top] <= 0).nonzero()[:, 0]

    def steps(self) -> Tensor:
        """When each row below `top` was last seen."""
        header = self.header
        places, steps = self.slots[: header.slots, 1:].view(torch.int32).unbind(1)
        return steps.new_zeros(header.top + 1).index_put_((places,), steps)[1:]

    def find(self, ids: Tensor) -> Tensor:
        """The row of each of a vector of ids, or -1."""
        launcher, ids = launcher_for(self.words.device), ids.to(self.words.device, torch.int64)
        table = TableSpec("", self.layout.rows, 1, format="int8")
        spec = Spec((table,), (FeatureSpec("", 0),), False, torch.float32, "ignore", False)
        keying = Keying((Keys(admit=1 + bool(self.layout.cells)),), "ignore")
        batch = Batch(ids, torch.tensor([0, len(ids)], device=ids.device), None, None)
        return MapPlan(launcher, spec, keying, [self.words], [self.words]).run(batch, launcher.errors())[0]

    @torch.inference_mode()
    def link(self, ids: Tensor, rows: Tensor, uses: Tensor | int = 1, steps: Tensor | None = None) -> None:
        """Gives vacant rows, in which their values already are, to distinct ids that have none."""
        if not len(rows):
            return
        header = self.header
        self.ids[rows], self.uses[rows], self.seen[rows] = ids, uses, header.clock if steps is None else steps
        self.set(live=header.live + len(rows), top=max(header.top, int(rows.max()) + 1))
        self._relink(rows, True)

    @torch.inference_mode()
    def unlink(self, rows: Tensor) -> None:
        """Takes the ids from distinct rows. No other id gets those until `free_vacant`, or the next step."""
        if not len(rows):
            return
        header, self.uses[rows] = self.header, REMOVED
        self.set(live=header.live - len(rows), removed_rows=header.removed_rows + len(rows))
        self._relink(rows, False)

    @torch.inference_mode()
    def free_vacant(self) -> None:
        """For when no optimizer has state by row."""
        rows = self.vacant()
        self.uses[rows], self.free[: len(rows)] = FREE, rows
        self.set(next_free=0, end_free=len(rows), removed_rows=0)

    def _relink(self, rows: Tensor, links: bool) -> None:
        self.words[FIELDS["digest"]] += (self.ids[rows] * (2 * rows + 1)).sum()
        launcher, changed = launcher_for(self.words.device), rows.long().contiguous()
        arguments = {"words": self.words, "changed": changed, "count": len(rows), "links": int(links)}
        launcher.run(KeyKernel("relink", launcher.backend), arguments | self.layout._asdict(), [], warps=WARPS)
