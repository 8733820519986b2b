"""A quantised module beside an oracle that reads its bytes."""

import torch

import tbe_inductor as tbe

from ..rig import Rig
from . import oracle

# Every format, at widths that end within a byte and within a vector. "hashed" and "int4" are read twice.
DTYPES = {"fp32": "fp32", "fp16": "fp16", "fp8": "fp8", "int8": "int8", "int4": "int4", "hashed": "int2"}
TABLES = (
    tbe.Table(7, 3, name="fp32"),
    tbe.Table(7, 3, name="fp16", pooling="mean"),
    tbe.Table(9, 11, name="fp8"),
    tbe.Table(9, 13, name="int8", padding_idx=2, pooling="mean"),
    tbe.Table(11, 37, name="int4", pooling="mean"),
    tbe.Table(40, 41, name="hashed"),
)
FEATURES = {"first": "hashed", **{name: name for name in DTYPES}, "last": "int4"}
KEEP = {"int4": torch.arange(11) % 3 > 0, "hashed": torch.arange(40) % 5 == 1}


class Served(Rig):
    def __init__(
        self,
        device="cpu",
        compiled=False,
        tables=TABLES,
        dtypes=DTYPES,
        keep=KEEP,
        pooled=True,
        check="error",
        **options,
    ):
        super().__init__(device, False, tables, FEATURES if tables is TABLES else None, pooled, bounds_check=check)
        self.source, self.dtypes, self.keep = self.module, dtypes, keep
        self.module = tbe.quantize(self.source, dtypes, keep=keep, **options)
        self.forward = torch.compile(self.module, fullgraph=True, dynamic=True) if compiled else self.module
        self.read_tables()

    def read_tables(self):
        for name, table in self.tables.items():
            rows, dim = self.module.tables[name].weight, table.weight.shape[1]
            table.weight = oracle.decode(rows, self.dtypes[name], dim, self.keep.get(name))
