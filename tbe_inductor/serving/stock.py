"""`nn.Embedding` and `nn.EmbeddingBag` over a quantised table."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import module_state
from ..modules.stock import Stock, embed, embed_bags, single_spec
from ..ops.stock import look_up
from .table import QuantizedTable


class QuantizedStock(nn.Module):
    """Stands in for a stock module, and is called as that is."""

    table: QuantizedTable
    output_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:
        """For a model that reads the rows themselves, as a tied output layer does."""
        name = self.table.spec.name
        warnings.warn(f"Reading the weight of table {name!r} decodes all of it, each time.", stacklevel=2)
        return self.table.decode().to(self.output_dtype)

    def __dir__(self) -> list[str]:
        """`torch.jit.trace`, like a debugger, reads every attribute that is listed."""
        return [name for name in super().__dir__() if name != "weight"]

    def _look_up(self, *arguments: Any) -> Tensor:
        return look_up(*arguments, self._spec_text, self.table.weight, None, "", self.table.row_map)

    def _tables_changed(self) -> None:
        self._spec_text = single_spec(self.table.spec, isinstance(self, nn.EmbeddingBag), self.output_dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._stock_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.table.readers.add(self)
        self._tables_changed()


class _Embedding(QuantizedStock, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return embed(self._look_up, input)


class _EmbeddingBag(QuantizedStock, nn.EmbeddingBag):  # type: ignore[override]
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return embed_bags(self._look_up, input, offsets, per_sample_weights, self.include_last_offset)


def _blank(stock: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(stock))


@functools.cache
def _subclass(stock: type) -> Any:
    """A class with the name of `stock`. Ours goes beneath a user's subclass, whose forward reaches it by `super()`."""
    ours = _EmbeddingBag if issubclass(stock, nn.EmbeddingBag) else _Embedding
    bases = (ours,) if stock in (nn.Embedding, nn.EmbeddingBag) else (stock, ours)
    return type(stock)(stock.__name__, bases, {"__module__": __name__, "_stock_class": stock})


def stand_in(module: Stock, table: QuantizedTable, output_dtype: torch.dtype, memo: dict[int, Any]) -> None:
    """Has `deepcopy` with this `memo` give a module over `table`, with all else that `module` has, in its place."""
    served = memo[id(module)] = _blank(getattr(module, "_stock_class", type(module)))
    vars(served).update(copy.deepcopy(module_state(module, without="weight"), memo))
    served.table = table
    served.__setstate__({"output_dtype": output_dtype})
