"""A keyed table as a Python dict, trained by stock PyTorch. It shares no code with the package."""

import collections
import struct
import zlib

import torch

MASK = 2**64 - 1


def mix(x):
    for _ in range(2):
        x = (x ^ x >> 32) * 0xD6E8FEB86659FD93 & MASK
    return x ^ x >> 32


def mix32(x):
    x = (x ^ x >> 16) * 0x7FEB352D & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x846CA68B & 0xFFFFFFFF
    return x ^ x >> 16


def first_row(seed, name, id, dim, init):
    """Checkpoints and replicas rely on this staying as it is."""
    key = mix(id & MASK ^ mix(seed + zlib.crc32(name.encode()) * 0x9E3779B97F4A7C15 & MASK))
    bits = [mix32(mix32(key + column * 0x9E3779B9 & 0xFFFFFFFF) ^ key >> 32) >> 9 for column in range(dim)]
    (init,) = struct.unpack("f", struct.pack("f", init))
    return torch.tensor([(2 * own + 1 - 2**23) / 2**23 * init for own in bits])


class Table:
    """Each admission takes a row of `weight` that has never been used, so no id can inherit anything."""

    def __init__(self, seed, name, rows, dim, keys, most_admissions=4000):
        self.seed, self.name, self.rows, self.keys = seed, name, rows, keys
        self.weight = torch.nn.Parameter(torch.zeros(1 + most_admissions, dim))  # the first stands for no row
        self.row, self.seen, self.uses = {}, {}, {}
        self.sightings, self.new_sightings, self.batches = collections.Counter(), collections.Counter(), []
        self.clock = self.removed = self.admitted = self.evicted = self.refused = 0
        self.before = 0, 0

    def stats(self):
        return {"rows": len(self.row), "admitted": self.admitted, "evicted": self.evicted, "refused": self.refused}

    def see(self, ids):
        counts = ids not in self.batches
        self.batches.append(ids)
        for id in ids:
            if id not in self.row and self.sightings[id] + 1 < self.keys.admit:
                self.new_sightings[id] += counts
            elif id not in self.row and len(self.row) + self.removed == self.rows:
                self.refused += counts
            elif id not in self.row:
                self.admitted += 1
                self.row[id], self.uses[id] = self.admitted, 0
                self.weight.data[self.admitted] = first_row(
                    self.seed, self.name, id, self.weight.shape[1], self.keys.init
                )
            if id in self.row:
                self.seen[id], self.uses[id] = self.clock, self.uses[id] + counts

    def look_up(self, ids):
        rows = torch.tensor([self.row.get(id, 0) for id in ids], dtype=torch.int64)
        return torch.nn.functional.embedding(rows, self.weight, padding_idx=0)

    def remove(self, ids):
        self.removed += sum(self.row.pop(id, None) is not None for id in ids)

    def end_step(self):
        ttl, held = self.keys.ttl, len(self.row)
        if ttl and (self.clock + 1) % max(ttl // 16, 1) == 0:
            self.row = {id: row for id, row in self.row.items() if self.clock - self.seen[id] < ttl}
        demand = self.admitted - self.before[0] + min(self.refused - self.before[1], self.rows // 8 + 1)
        lacking = demand + demand // 4 + min(2 * demand, 16) + self.rows // 128 - (self.rows - len(self.row))
        if self.keys.evict and demand and lacking > 0:
            by_uses = self.keys.evict == "lfu"
            order = sorted(
                (self.uses[id] * by_uses, self.seen[id], id) for id in self.row if self.seen[id] < self.clock
            )
            for *_, id in order[: lacking + self.rows // 32]:
                del self.row[id]
        self.evicted += held - len(self.row)
        self.sightings.update(self.new_sightings)
        self.new_sightings, self.batches, self.removed = collections.Counter(), [], 0
        self.clock, self.before = self.clock + 1, (self.admitted, self.refused)
