"""A quantised table that takes raw ids."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError
from ..memory import reserved_zeros
from ..modules.keyed_table import Keyed
from ..ops import decoding
from ..spec import Keys, TableSpec
from . import checkpoint
from .table import QuantizedTable, refuse_ids


class QuantizedKeyedTable(Keyed, QuantizedTable):
    """No lookup gives it ids. They come from `tbe.quantize`, a state dict or a delta."""

    def __init__(self, spec: TableSpec, device: torch.device | str | None = None, seed: int = 0) -> None:
        QuantizedTable.__init__(self, spec, device)
        self.name = spec.name
        self._start(Keys(evict=None), seed)

    def decode(self) -> Tensor:
        """A float32 copy of the row of each of `ids()`."""
        return decoding.decode(self.spec, self.weight[self.id_index().find(self.ids())])

    def decode_with_warning(self) -> Tensor:
        raise UsageError(f"Table {self.name!r} has keys, so its copy keeps rows in another order. Look them up by id.")

    def check_stored(self, state: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        stored = super().check_stored(state, prefix)
        checkpoint.check_layout(self.spec._replace(rows=0), state, prefix)
        return {**stored, "layout": state[prefix + "layout"]}

    def _zeros(self, rows: int) -> Tensor:
        return reserved_zeros((rows, self.spec.row_bytes), torch.uint8, self.weight.device)

    def _rows_to_update(self, ids: Tensor) -> Tensor:
        rows = self.id_index().find(ids)
        refuse_ids(ids, rows < 0, f"table {self.name!r} has no row for it. tbe.apply_delta gives new ids rows")
        return rows

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "layout"] = checkpoint.header(self.spec._replace(rows=0))["layout"]  # any number fits
