"""One quantised table."""

import functools
import json
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import ArgumentTypeError, IdError, QuantizationError, ShapeError
from ..memory import empty_table
from ..modules.placement import PlacedTable
from ..ops import decoding
from ..runtime import bounds, cache
from ..spec import FORMATS, INDEX_DTYPES, Spec, TableSpec, check_choice
from . import checkpoint, formats, pruning

_CHUNK = 1 << 20  # elements that are converted at a time


class Loss(NamedTuple):
    """What quantising a table saved, and what it cost in the rows that were kept."""

    bytes_before: int
    bytes_after: int  # with the row map
    kept_rows: int
    max_error: float  # of any element
    relative_error: float  # the L2 norm of the errors over that of the rows


class _Ties(weakref.WeakSet["QuantizedTable"]):
    """Tables that were made from one weight. A copy starts empty, and each table that is copied joins it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ties, ()


class QuantizedTable(PlacedTable):
    """Holds uint8 rows as the buffer `weight` and, if the table is pruned, the map from id to row as `row_map`.

    A new table is all zeros. `spec` describes it, and changes when its pruning does.
    """

    row_map: Tensor | None
    format_version = layout = None  # as in `Keyed`, for the keys that only the state dict has
    loss: Loss | None = None  # known to the table that `quantize` made
    # For each layer that keeps the rows as floats, its dict of Parameters and the key there. Export would copy a list.
    tied_floats = SimpleNamespace(places=())

    def __init__(self, spec: TableSpec, device: torch.device | str | None = None, remapping: Tensor | None = None):
        super().__init__(spec.placement, device)
        check_choice(f"Table {spec.name!r}: dtype", spec.format, FORMATS)
        self.spec = spec
        self._ties = _Ties([self])
        self.register_buffer("weight", torch.empty(0, device=self._home()))
        self.register_buffer("row_map", None)
        row_map, rows = (None, spec.rows) if remapping is None else self._map_of(remapping)
        self.adopt(self._zeros(rows), row_map)

    @property
    def spec(self) -> TableSpec:
        return self._spec

    @spec.setter
    def spec(self, spec: TableSpec) -> None:
        self._spec, self._text = spec, _text_of(spec)

    def adopt(self, weight: Tensor, row_map: Tensor | None) -> None:
        """Makes these tensors the table's buffers, with no copy and no check. `load_rows` does both."""
        self.weight, self.row_map = weight, row_map
        self.spec = self.spec._replace(pruning=pruning.kind_of(row_map))

    def tied(self, spec: TableSpec) -> "QuantizedTable":
        """A second table that shares these rows, as tied weights do, with the name, pooling and padding of `spec`."""
        table = QuantizedTable(spec, "meta")
        table.adopt(self.weight, self.row_map)
        table._device, table.loss, table._ties = self._device, self.loss, self._ties
        self._ties.add(table)
        return table

    def remap(self, remapping: Tensor | None) -> None:
        """Keeps the stored rows, and has id i read row `remapping[i]`, or nothing for -1. None is the identity."""
        if remapping is None:
            self.spec = self.spec._replace(rows=len(self.weight))
            return self.adopt(self.weight, None)
        row_map, _ = self._map_of(remapping, len(self.weight))
        self.spec = self.spec._replace(rows=len(remapping))
        return self.adopt(self.weight, row_map)

    def decode(self) -> Tensor:
        """A float32 `[rows, dim]` copy, with zeros for pruned rows."""
        values = self.weight.new_zeros(self.spec.rows, self.spec.dim, dtype=torch.float32)
        for part in self.chunks(self.spec.rows):
            ids = torch.arange(part.start, part.stop, device=values.device)
            rows = self.stored_rows(ids)
            kept = rows < len(self.weight)
            values[ids[kept]] = decoding.decode(self.spec, self.weight[rows[kept]])
        return values

    def decode_with_warning(self) -> Tensor:
        """For a model that reads the float rows themselves."""
        warnings.warn(
            f"Reading the weight of table {self.spec.name!r} decodes all of it, each time, into a copy. To change "
            "rows, call update_rows.",
            stacklevel=3,
        )
        return self.decode()

    @torch.inference_mode()  # the only mode that can write to a table that was loaded or moved in it
    def update_rows(self, ids: Tensor, values: Tensor) -> None:
        """Overwrites the rows of `ids` with float `values`. An id that is repeated takes its last value."""
        name, dim = f"table {self.spec.name!r}", self.spec.dim
        if not isinstance(ids, Tensor) or ids.dtype not in INDEX_DTYPES:
            raise ArgumentTypeError(f"The ids for {name} must be an int32 or int64 tensor, not {_describe(ids)}.")
        if not isinstance(values, Tensor) or not values.is_floating_point():
            raise ArgumentTypeError(f"The values for {name} must be a float tensor, not {_describe(values)}.")
        if ids.dim() != 1 or values.shape != (len(ids), dim):
            raise ShapeError(
                f"The ids and values for {name} have shapes {tuple(ids.shape)} and {tuple(values.shape)}, "
                f"but must have (n,) and (n, {dim})."
            )
        ids, values = ids.to(self.weight.device, torch.int64), values.to(self.weight.device, torch.float32)
        stored = self._rows_to_update(ids)
        formats.check_range(self.spec, values, ids)
        self.overwrite(stored, formats.encode(self.spec, values))
        for parameters, key in self.tied_floats.places:
            rows_there, last = _last_of_each(ids)
            parameters[key][rows_there.to(parameters[key].device)] = values[last].to(parameters[key])

    @torch.inference_mode()
    def load_rows(self, rows: Tensor, layout: str = "fbgemm") -> None:
        """Overwrites all stored rows with another library's bytes.

        Args:
            layout: "fbgemm" for the rows of FBGEMM's inference module, with any padding, or "torch" for those of
                `torch.ops.quantized.embedding_bag_{byte,4bit,2bit}_prepack`.
        """
        spec, coded = self.spec, self.spec.format.startswith("int")
        name = f"{spec.format} table {spec.name!r}"
        check_choice(f"The layout for {name}", layout, ("fbgemm", "torch") if coded else ("fbgemm",))
        if not isinstance(rows, Tensor) or rows.dtype != torch.uint8:
            raise ArgumentTypeError(f"The rows for {name} must be a uint8 tensor, not {_describe(rows)}.")
        size = formats.prepacked_bytes(spec) if layout == "torch" else spec.row_bytes
        lengths = {size} if layout == "torch" else {size + -size % (1 << bits) for bits in range(8)}
        if rows.dim() != 2 or len(rows) != len(self.weight) or rows.shape[1] not in lengths:
            raise ShapeError(
                f"The rows for {name} have shape {tuple(rows.shape)}, but layout {layout!r} needs "
                f"{(len(self.weight), size)}."
            )

        def converted(part: slice) -> Tensor:
            return formats.from_prepacked(spec, rows[part]) if layout == "torch" else rows[part, :size]

        for part in self.chunks(len(rows)):
            values = (decoding.header if coded else lambda x: decoding.decode(spec, x))(converted(part))
            if not (finite := values.isfinite().all(1)).all():
                raise QuantizationError(
                    f"Row {part.start + int((~finite).nonzero()[0])} for {name} holds NaN, or a number beyond its "
                    "format's range. Check the layout, or repair the row. The table was not changed."
                )
        self.write_back(empty=True)
        for part in self.chunks(len(rows)):
            self.weight[part] = converted(part)

    def chunks(self, rows: int) -> Iterator[slice]:
        step = _CHUNK // self.spec.dim
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def extra_repr(self) -> str:
        pruned = f", {len(self.weight)} rows stored" if self.spec.pruning else ""
        return f"{self.spec.rows}, {self.spec.dim}, {self.spec.format}{pruned}{super().extra_repr()}"

    def _twins(self) -> list["QuantizedTable"]:
        """The other tables that are still over this one's memory. torch keeps Parameters tied, but not buffers."""
        others = [table for table in self._ties if table is not self and table.placement == self.placement]
        return [table for table in others if table.weight.untyped_storage() is self.weight.untyped_storage()]

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        twins = self._twins()
        super()._apply(convert, recurse)
        for twin in twins:
            twin.weight, twin.row_map, twin._device = self.weight, self.row_map, self._device
        return self

    def _rows_to_update(self, ids: Tensor) -> Tensor:
        name, rows = f"table {self.spec.name!r}", self.spec.rows
        refuse_ids(ids, (ids < 0) | (ids >= rows), f"{name} has {rows} rows, so its ids go from 0 to {rows - 1}")
        stored = self.stored_rows(ids)
        pruned = stored >= len(self.weight)
        refuse_ids(ids, pruned, f"that row of {name} was pruned. Leave it out, or quantise again and keep it")
        return stored

    def _zeros(self, rows: int) -> Tensor:
        return self._allocate(rows).zero_()

    def stored_rows(self, ids: Tensor) -> Tensor:
        """Where `weight` has these ids. That of a pruned one is beyond it."""
        if self.row_map is None:
            return ids
        return decoding.stored_rows(self.spec, self.row_map, ids.to(self.row_map.device)).to(ids.device)

    def overwrite(self, stored: Tensor, rows: Tensor) -> None:
        """Writes `rows` at the positions `stored`."""
        stored, last = _last_of_each(stored)
        cache.overwrite(self.weight, stored, rows[last])

    @torch.inference_mode(False)
    def _allocate(self, rows: int) -> Tensor:
        return empty_table((rows, self.spec.row_bytes), torch.uint8, self.weight.device)

    def _map_of(self, remapping: Tensor, limit: int | None = None) -> tuple[Tensor, int]:
        """The row map, and how many stored rows it needs. There is always one, so that the table has an address."""
        name = f"The remapping of table {self.spec.name!r}"
        if not isinstance(remapping, Tensor) or remapping.dtype not in INDEX_DTYPES:
            raise ArgumentTypeError(f"{name} must be an int32 or int64 tensor, not {_describe(remapping)}.")
        if remapping.dim() != 1 or not len(remapping) or (limit is None and len(remapping) != self.spec.rows):
            raise ShapeError(f"{name} has shape {tuple(remapping.shape)}, but needs one entry for each id.")
        low, high = map(int, remapping.aminmax())
        if low < -1 or high >= (limit := limit or self.spec.rows):
            raise IdError(f"{name} holds {low if low < -1 else high}, but must hold -1 or a row below {limit}.")
        ids = (remapping >= 0).nonzero()[:, 0]
        return pruning.build(len(remapping), ids, remapping[ids].long()).to(self.device), max(high, 0) + 1

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        bounds.synchronise([self.weight])
        destination.update({prefix + key: value for key, value in checkpoint.header(self.spec).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: Mapping[str, Any], prefix: str, metadata: Any, _: bool, missing: Any, unexpected: Any, *rest: Any
    ) -> None:
        keys = {key for key in state if key.startswith(prefix)}
        if not keys:
            return missing.append(prefix + "weight")
        checkpoint.check_table(self.spec, state, prefix)
        unexpected += sorted(keys - {prefix + key for key in (*checkpoint.header(self.spec), "weight", "row_map")})
        weight, row_map = state[prefix + "weight"], state.get(prefix + "row_map")
        assigned = metadata.get("assign_to_params_buffers", False)
        if self.weight.is_meta and not assigned:
            raise checkpoint.refusal(f"table {self.spec.name!r} has no memory to copy into. Pass assign=True")
        self.write_back(empty=True)
        if not assigned:
            own = self.weight if self.weight.shape == weight.shape else self._allocate(len(weight))
            with torch.inference_mode():
                weight = own.copy_(weight)
        twins = [] if assigned else self._twins()  # assigned tables are tied as the state dict's are
        self.weight = weight
        row_map = None if row_map is None else row_map.to(self.device, copy=not assigned)
        for table in (self, *twins):
            table.loss = None
            table.adopt(weight, row_map)
        return None

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key not in ("_spec", "_text")}
        return {**state, "spec": self.spec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.spec = vars(self).pop("spec")
        self._ties.add(self)


class Reader(nn.Module):
    """A module that looks quantised tables up. Its spec is put together at each call, from what they are then.

    That is done on the text, since Dynamo follows a join of strings, and guards on each of them.
    """

    _around: tuple[str, str]  # what stands before the tables in the text, and after them

    def _table_texts(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def _spec_text(self) -> str:
        return (_join if torch.compiler.is_compiling() else _joined)(self._around, self._table_texts())

    @_spec_text.setter
    def _spec_text(self, text: str) -> None:
        spec = Spec.parse(text)
        before, _, after = spec.text.partition(",".join(map(_text_of, spec.tables)))
        self._around = before, after

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in super().__getstate__().items() if key != "_around"}
        return {**state, "_spec_text": self._spec_text}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._spec_text = vars(self).pop("_spec_text")


def _text_of(spec: TableSpec) -> str:
    return json.dumps(spec, separators=(",", ":"))


def _join(around: tuple[str, str], tables: tuple[str, ...]) -> str:
    return around[0] + ",".join(tables) + around[1]


_joined = functools.lru_cache(maxsize=4096)(_join)  # one object for each text, which is then hashed only once


def _last_of_each(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows, and where each stands last. Two writes of one row could interleave."""
    rows, order = rows.sort(stable=True)
    last = rows.diff(append=rows.new_full((1,), -1)) != 0
    return rows[last], order[last]


def _describe(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def refuse_ids(ids: Tensor, bad: Tensor, reason: str) -> None:
    if bad.any():
        position = int(bad.nonzero()[0])
        raise IdError(f"ids[{position}] is {int(ids[position])}, but {reason}. No row was changed.")
