"""The launches on keyed tables: from raw ids to rows, and the upkeep that ends a step."""

import itertools
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..meta import Batch, bags_per_feature
from ..spec import FLOAT_DTYPES, Keying, Keys, Spec
from ..templates import FINGERPRINTS, HEADER_WORDS, SCAN, ClearedRecord, KeyKernel, MappedRecord, UpkeepRecord
from .launcher import Address, Buffer, Launcher, floor_div

STRICTNESS = {"ignore": 0, "warn": 1, "error": 2}
WARPS = 4  # of the one program that writes an index


class Layout(NamedTuple):
    """An index is one int64 tensor. After its header and the fingerprints of this step's batches it has these sections.

    | Section | Holds                                                               |
    |---------|---------------------------------------------------------------------|
    | ids     | Each row's id                                                       |
    | uses    | Each row's int32 number of uses, or `FREE` or `REMOVED`             |
    | seen    | Each row's int32 step, on its way into a slot or out of it          |
    | free    | The int32 rows below `top` that have no id, in order                |
    | sketch  | A count-min sketch of the ids that have no row, if `admit` is not 1 |
    | slots   | Pairs of an id and `step << 32 | row + 1`, by the id's hash         |

    All but the sketch are used from their start, so the rest of each is never touched.
    """

    rows: int
    cells: int

    @staticmethod
    def of(rows: int, keys: Keys) -> "Layout":
        return Layout(rows, 0 if keys.admit == 1 else min(max(1 << rows.bit_length(), 2**16), 2**24))

    @property
    def padded(self) -> int:
        return -(-self.rows // 16) * 16

    @property
    def lengths(self) -> list[int]:
        """In words: of the header, the fingerprints and each section."""
        return [HEADER_WORDS, FINGERPRINTS, self.padded, *[self.padded // 2] * 3, self.cells // 2, 4 * self.padded]


class MapPlan:
    """What the calls of `map_ids` on some tables share. `indexes` has one for each keyed table."""

    def __init__(
        self, launcher: Launcher, spec: Spec, keying: Keying, weights: Sequence[Buffer], indexes: Sequence[Buffer]
    ) -> None:
        self.launcher, self.T, self.strictness = launcher, len(spec.features), STRICTNESS[keying.bounds_check]
        index_of = dict(zip(keying.keyed, indexes, strict=True))
        self.fields: list[Any] = []
        last: dict[int, int] = {}  # the latest feature of each index, which two names may share
        for t, feature in enumerate(spec.features):
            table, keys, weight = spec.tables[feature.table], keying.tables[feature.table], weights[feature.table]
            # The log of errors knows a module by its first table, and takes that from the first record.
            fields: dict[str, Any] = dict.fromkeys(MappedRecord._fields, 0)
            fields.update(weights=Address(weight) if keys or not t else 0, rows=table.rows, next_feature=-1)
            if keys:
                index = index_of[feature.table]
                fields.update(index_address=Address(index), cells=Layout.of(table.rows, keys).cells, dim=table.dim)
                fields.update(admit=keys.admit, by_uses=int(keys.evict == "lfu"), init=float_bits(keys.init))
                fields.update(salt=zlib.crc32(table.name.encode()), is_first=int(id(index) not in last))
                fields.update(dtype=0 if table.format else FLOAT_DTYPES.index(weight.dtype))
                if id(index) in last:
                    self.fields[last[id(index)]]["next_feature"] = t
                last[id(index)] = t
            self.fields.append(fields)
        self.features = launcher.records([list(fields.values()) for fields in self.fields], lasting=True)

    def run(
        self, batch: Batch, errors: Buffer, written: Sequence[Buffer] = (), admits: bool = False, rank: int = 0
    ) -> tuple[Buffer, Buffer]:
        """Each id's row or -1, and a flag that is set if a table has to warn that it is full.

        A `rank` that is not 0 keeps another replica's batch from being taken for a repeat of this one's.
        """
        launcher, (indices, offsets, scales, sizes) = self.launcher, batch
        N, bags = indices.shape[0], offsets.shape[0] - 1
        source = KeyKernel("map_ids", launcher.backend, indices.dtype, offsets.dtype)
        mapped, is_cpp = launcher.empty([N], torch.int64), launcher.backend == "cpp"
        full = launcher.empty([1], torch.int64) if is_cpp else launcher.full([1], 0, torch.int64)
        arguments = {
            "features": self.features if sizes is None else self._with_bags(sizes),
            **{"indices": launcher.contiguous(indices), "offsets": launcher.contiguous(offsets), "mapped": mapped},
            **{"errors": errors, "full": full, "T": self.T, "bags": bags, "N": N},
            **{"scales": N if scales is None else scales.shape[0], "is_variable": int(sizes is not None)},
            **{"strictness": self.strictness, "admits": int(admits), "rank": rank},
        }
        if is_cpp:
            launcher.run(source, arguments, [mapped, errors, full, *written])
            return mapped, full
        verdict = arguments["verdict"] = launcher.full([1], 0, torch.int64)
        programs = floor_div(N + bags + self.T, SCAN) + 1
        launcher.run(source, arguments, [errors, verdict], kernel="check", programs=programs)
        launcher.run(source, arguments, [mapped, *written], kernel="probe", programs=floor_div(N, SCAN) + 1)
        if admits:
            launcher.run(source, arguments, [mapped, full, *written], kernel="admit", programs=self.T, warps=WARPS)
        return mapped, full

    def _with_bags(self, batch_sizes: Sequence[Any]) -> Buffer:
        spans = itertools.pairwise([0, *itertools.accumulate(bags_per_feature(self.T, batch_sizes))])
        pairs = zip(self.fields, spans, strict=True)
        return self.launcher.records([[*{**own, "first_bag": a, "end_bag": b}.values()] for own, (a, b) in pairs])


class Kept(NamedTuple):
    """A keyed table, with all that evicting from it has to clear."""

    keys: Keys
    id_index: Buffer
    weight: Buffer
    state: Sequence[tuple[Buffer, float]]  # float32, with the value that a row starts from


class UpkeepPlan:
    """It holds the tables' addresses, and none of their tensors."""

    def __init__(self, launcher: Launcher, tables: Sequence[Kept]) -> None:
        self.launcher, rows = launcher, list[list[Any]]()
        for keys, index, weight, state in tables:
            layout = Layout.of(launcher.constant(weight.shape[0]), keys)
            policy = int(keys.evict is not None), int(keys.evict == "lfu"), keys.ttl or 0
            rows.append([Address(index), *layout, *policy, 1 + len(state)])
            for tensor, fill in ((weight, 0.0), *state):
                width = launcher.constant(tensor.shape[1]) if tensor.shape[1:] else 1
                rows[-1] += [Address(tensor), width * tensor.dtype.itemsize // 2, float_bits(fill)]
        width = len(UpkeepRecord._fields) + len(ClearedRecord._fields) * (1 + max(len(own.state) for own in tables))
        records = launcher.records([row + [0] * (width - len(row)) for row in rows], lasting=True)
        self._arguments = {"tables": records, "count": len(tables), "width": width}

    def run(self, written: Sequence[Buffer] = ()) -> None:
        source, count = KeyKernel("upkeep", self.launcher.backend), self._arguments["count"]
        self.launcher.run(source, self._arguments, written, programs=count, warps=WARPS)


def float_bits(value: float) -> int:
    return struct.unpack("I", struct.pack("f", value))[0]
