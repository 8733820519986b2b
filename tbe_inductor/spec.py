"""Frozen descriptions of tables, and of the lookup that a module performs on them.

Notation, here and in every kernel: T features, B bags per feature, N ids in all, D the width of a row.
"""

import dataclasses
import functools
import itertools
import json
import operator
import urllib.parse
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from .errors import ArgumentTypeError, ConfigError

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)

# The bits of an element in each format of quantised row. State dicts name a format by its position here.
FORMATS = {"fp32": 32, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4, "int2": 2}

PLACEMENTS = ("device", "host", "cached")

MAX_DIM = 4096
MAX_FEATURES = 2**20 - 1
# The CPU update sorts 32-bit row numbers and counts them in 32 bits.
MAX_ROWS = 2**32 - 1
MAX_IDS = 2**31 - 1
MAX_KEYED_ROWS = 2**30  # an index has up to two slots for each, and numbers them in 32 bits

# Each version has only added fields that have defaults, so an older text reads as it is.
_FORMAT_VERSION = 3
_KEYS_VERSION = 1


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def loads(text: str) -> Any:
    """JSON that an op was passed. Inductor's C++ wrapper escapes no string, so there it is percent-encoded."""
    return json.loads(urllib.parse.unquote(text) if text.startswith("%") else text)


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ConfigError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def home_slot(keys: torch.Tensor, slots: int) -> torch.Tensor:
    """Where int64 keys belong among `slots`. Kernels compute the same, and stored hash maps depend on it."""
    keys = keys * 0x9E3779B1 & 0xFFFFFFFF
    return ((keys ^ keys >> 15) * 0x85EBCA6B & 0xFFFFFFFF) * slots >> 32


def _integer(option: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{option} must be an integer, not {value!r}.")
    if not low <= value <= high:
        raise ConfigError(f"{option} must be from {low} to {high}, not {value}.")
    return operator.index(value)


@dataclasses.dataclass(frozen=True)
class Keys:
    """Makes a table take any int64 as an id. Each id has a row of its own or none, and one with none reads as zeros.

    Args:
        admit: How often training has to see an id before it gets a row.
        evict: Which rows make room for new ids: the least recently ("lru") or least frequently ("lfu") seen, or None.
        ttl: Evicts an id that has not been seen for so many steps.
        init: A new row is uniform between `-init` and `init`.
    """

    admit: int = 1
    evict: str | None = "lru"
    ttl: int | None = None
    init: float = 0.01

    def __post_init__(self) -> None:
        normalise = functools.partial(object.__setattr__, self)
        normalise("admit", _integer("Keys: admit", self.admit, 1, 255))
        check_choice("Keys: evict", self.evict, ("lru", "lfu", None))
        if self.ttl is not None:
            normalise("ttl", _integer("Keys: ttl", self.ttl, 1, 2**31 - 1))
        if isinstance(self.init, bool) or not isinstance(self.init, int | float):
            raise ArgumentTypeError(f"Keys: init must be a number, not {self.init!r}.")
        if not 0 <= self.init <= torch.finfo(torch.float16).max:
            raise ConfigError(f"Keys: init must be from 0 to 65504, not {self.init}.")
        normalise("init", float(self.init))


@dataclasses.dataclass(frozen=True)
class Table:
    """Describes one embedding table of `rows` rows, each `dim` wide.

    Args:
        name: The key in `module.tables`. An unnamed table is named after its position: "0", "1", ...
        pooling: "sum" or "mean".
        padding_idx: An id that is left out of its bag and is never trained, as in `nn.EmbeddingBag`.
        dtype: How rows are stored: float32, float16 or bfloat16. Arithmetic is always float32.
        placement: "device", the memory of the module's device; "host", pinned memory that a GPU reads directly; or
            "cached", the same behind a cache of rows on the device.
        keys: A `tbe.Keys`, for ids that are any int64. `rows` is then the most ids that the table holds.
    """

    rows: int
    dim: int
    _: dataclasses.KW_ONLY
    name: str | None = None
    pooling: str = "sum"
    padding_idx: int | None = None
    dtype: torch.dtype = torch.float32
    placement: str = "device"
    keys: Keys | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise ArgumentTypeError(f"A table's name must be a string, not {self.name!r}.")
        if self.name is not None and (not self.name or "." in self.name):
            raise ConfigError(f"Table name {self.name!r} is part of a state-dict key: it cannot be empty or hold '.'.")
        table = "Table" if self.name is None else f"Table {self.name!r}"
        normalise = functools.partial(object.__setattr__, self)
        normalise("rows", _integer(f"{table}: rows", self.rows, 1, MAX_ROWS))
        normalise("dim", _integer(f"{table}: dim", self.dim, 1, MAX_DIM))
        if self.padding_idx is not None:
            padding_idx = _integer(f"{table}: padding_idx", self.padding_idx, -self.rows, self.rows - 1)
            normalise("padding_idx", padding_idx % self.rows)
        check_choice(f"{table}: pooling", self.pooling, ("sum", "mean"))
        check_choice(f"{table}: dtype", self.dtype, FLOAT_DTYPES)
        check_choice(f"{table}: placement", self.placement, PLACEMENTS)
        if self.keys is None:
            return
        if not isinstance(self.keys, Keys):
            raise ArgumentTypeError(f"{table}: keys must be a tbe.Keys(), not {self.keys!r}.")
        _integer(f"{table}: with keys, rows", self.rows, 1, MAX_KEYED_ROWS)
        if self.padding_idx is not None:
            raise ConfigError(
                f"{table} has keys, so every int64 is an id and none is a padding_idx. Leave padding out of its bag, "
                "or give it a per-sample weight of 0."
            )
        if self.placement != "device":
            raise ConfigError(f'{table} has keys, which need placement="device", not {self.placement!r}.')


def header_bytes(format: str) -> int:
    """Integer codes follow a float16 scale and a float16 bias."""
    return 4 * format.startswith("int")


class TableSpec(NamedTuple):
    """A table as the ops see it. Its dtype is its tensor's, so that `module.half()` needs no new spec."""

    name: str
    rows: int
    dim: int
    pooling: str = "sum"
    padding_idx: int | None = None
    reads_padding: bool = False  # the padding row is pooled and counted, but not trained: a sum over `nn.Embedding`
    masked: bool = False  # a per-sample weight of 0 adds exactly 0, even for a row or a gradient that is NaN
    format: str = ""  # one of FORMATS if the tensor is uint8 `[stored rows, row_bytes]`
    pruning: str = ""  # "array" or "hash" if a row map takes the `rows` ids to the stored rows
    placement: str = "device"
    cache: float = 0.0  # the fraction of the stored rows that a cached table's cache holds
    cache_policy: str = ""

    def placed(self, placement: str, cache: float, cache_policy: str) -> "TableSpec":
        check_choice(f"Table {self.name!r}: placement", placement, PLACEMENTS)
        check_choice("cache_policy", cache_policy, ("lru", "lfu"))
        if isinstance(cache, bool) or not isinstance(cache, int | float) or not 0 < cache <= 1:
            raise ConfigError(f"cache is the fraction of rows held: above 0 and at most 1, not {cache!r}.")
        if placement != "cached":
            cache, cache_policy = 0.0, ""
        return self._replace(placement=placement, cache=float(cache), cache_policy=cache_policy)

    @property
    def row_bytes(self) -> int:
        """Of a quantised row."""
        return header_bytes(self.format) + (self.dim * FORMATS[self.format] + 7) // 8


class FeatureSpec(NamedTuple):
    name: str
    table: int


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """All that is static about a lookup. Ops take it as `text`; `parse` gives one object per text."""

    tables: tuple[TableSpec, ...]
    features: tuple[FeatureSpec, ...]
    pooled: bool
    output_dtype: torch.dtype
    bounds_check: str
    sparse: bool
    stock: bool = False  # each feature is a call of a stock module, and errors speak of that call's arguments

    def __post_init__(self) -> None:
        _integer("The number of features", len(self.features), 1, MAX_FEATURES)
        quantized = all(table.format for table in self.tables)
        check_choice("output_dtype", self.output_dtype, (*FLOAT_DTYPES, torch.uint8) if quantized else FLOAT_DTYPES)
        check_choice("bounds_check", self.bounds_check, ("error", "warn", "ignore"))
        check_choice("sparse", self.sparse, (False, True))
        for table in () if self.pooled else self.tables:
            if table.dim != self.tables[0].dim:
                raise ConfigError(
                    f"An unpooled output has one width, but table {table.name!r} has {table.dim} and "
                    f"{self.tables[0].name!r} has {self.tables[0].dim}. Use one module for each width."
                )
            if table.pooling != "sum":
                raise ConfigError(f"Table {table.name!r} has pooling={table.pooling!r}, but this lookup does not pool.")

    @functools.cached_property
    def dims(self) -> tuple[int, ...]:
        """The width of each feature."""
        return tuple(self.tables[feature.table].dim for feature in self.features)

    @functools.cached_property
    def widths(self) -> tuple[int, ...]:
        """The width of each feature's output. uint8 codes are followed by a float32 scale and a float32 bias."""
        return tuple(dim + 8 * (self.output_dtype == torch.uint8) for dim in self.dims)

    @functools.cached_property
    def columns(self) -> tuple[int, ...]:
        """Where each feature starts in a row of pooled output, and last the row's width."""
        return (0, *itertools.accumulate(self.widths))

    @functools.cached_property
    def hosted(self) -> tuple[int, ...]:
        """The tables that are in host memory, wherever the lookup runs."""
        return tuple(i for i, table in enumerate(self.tables) if table.placement != "device")

    @functools.cached_property
    def text(self) -> str:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps({"version": _FORMAT_VERSION, **fields}, default=dtype_name, separators=(",", ":"))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Spec":
        fields = loads(text)
        if (version := fields.pop("version")) > _FORMAT_VERSION:
            raise ConfigError(f"This lookup was stored in format {version}. Upgrade tbe-inductor to read it.")
        fields["tables"] = tuple(TableSpec(*table) for table in fields["tables"])
        fields["features"] = tuple(FeatureSpec(*feature) for feature in fields["features"])
        fields["output_dtype"] = getattr(torch, fields["output_dtype"])
        return Spec(**fields)

    def label(self, feature: int) -> str:
        """Names a feature's table in a message."""
        name, table = self.features[feature]
        table_name = self.tables[table].name
        return f"table {table_name!r}" + ("" if name == table_name or self.stock else f" (feature {name!r})")

    def ids_label(self, feature: int) -> str:
        """Names the ids through which a message counts. A stock feature whose ids were permuted is named for that."""
        name, table = self.features[feature]
        return f"{'input' if name == self.tables[table].name else name}.flatten()" if self.stock else "indices"


@dataclasses.dataclass(frozen=True, eq=False)
class Keying:
    """All that is static about a module's map from ids to rows.

    The lookup that follows the map ignores ids outside their tables, which is how it passes over those with no row.
    So the map checks the other tables' ids, and has the module's `bounds_check`.
    """

    tables: tuple[Keys | None, ...]
    bounds_check: str

    @functools.cached_property
    def keyed(self) -> tuple[int, ...]:
        return tuple(i for i, keys in enumerate(self.tables) if keys)

    @functools.cached_property
    def text(self) -> str:
        tables = [keys and dataclasses.astuple(keys) for keys in self.tables]
        return json.dumps([_KEYS_VERSION, self.bounds_check, tables], separators=(",", ":"))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Keying":
        version, *fields = loads(text)
        if version > _KEYS_VERSION:
            raise ConfigError(f"These keys were stored in format {version}. Upgrade tbe-inductor to read them.")
        bounds_check, tables = fields
        return Keying(tuple(keys and Keys(*keys) for keys in tables), bounds_check)

    def reporting(self, spec: Spec) -> Spec:
        """The spec by which the map's errors are reported."""
        return Spec.parse(dataclasses.replace(spec, bounds_check=self.bounds_check).text)
