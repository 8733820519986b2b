"""`nn.Embedding` and `nn.EmbeddingBag` over a quantised table."""

import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._compat import module_state, submodules
from ..modules import symbolic
from ..modules.stock import Stock, embed, embed_bags
from ..ops.stock import look_up, single_spec
from ..runtime import bounds
from ..spec import Spec
from .table import QuantizedTable, Reader


class QuantizedStock(Reader):
    """Stands in for a stock module, and is called as that is."""

    table: QuantizedTable
    output_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:
        """For a model that reads the rows themselves, as a tied output layer does."""
        return self.table.decode_with_warning().to(self.output_dtype)

    def __dir__(self) -> list[str]:
        """`torch.jit.trace`, like a debugger, reads every attribute that is listed."""
        return [name for name in super().__dir__() if name != "weight"]

    def _look_up(self, *arguments: Any) -> Tensor:
        return look_up(*arguments, self._spec_text, self.table.weight, None, "", self.table.row_map)

    def _table_texts(self) -> tuple[str, ...]:
        return (submodules(self)["table"]._text,)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._stock_class,), self.__getstate__()


class _Embedding(QuantizedStock, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return symbolic.record(input.tracer, "_own_forward", self, input)
        return embed(self._look_up, input)

    _own_forward = forward  # what a traced graph calls, whatever a subclass overrides


class _EmbeddingBag(QuantizedStock, nn.EmbeddingBag):  # type: ignore[override]
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        for argument in (input, offsets, per_sample_weights):
            if isinstance(argument, fx.Proxy):
                return symbolic.record(argument.tracer, "_own_forward", self, input, offsets, per_sample_weights)
        return embed_bags(self._look_up, input, offsets, per_sample_weights, self.include_last_offset)

    _own_forward = forward


def _blank(stock: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(stock))


@functools.cache
def _subclass(stock: type) -> Any:
    """A class with the name of `stock`. Ours goes beneath a user's subclass, whose forward reaches it by `super()`."""
    ours = _EmbeddingBag if issubclass(stock, nn.EmbeddingBag) else _Embedding
    bases = (ours,) if stock in (nn.Embedding, nn.EmbeddingBag) else (stock, ours)
    return type(stock)(stock.__name__, bases, {"__module__": __name__, "_stock_class": stock})


def stand_in(
    module: Stock, table: QuantizedTable, output_dtype: torch.dtype, bounds_check: str, memo: dict[int, Any]
) -> None:
    """Has `deepcopy` with this `memo` give a module over `table`, with all else that `module` has, in its place."""
    served = memo[id(module)] = _blank(getattr(module, "_stock_class", type(module)))
    vars(served).update(copy.deepcopy(module_state(module, without="weight"), memo))
    served.table = table
    text = single_spec(table.spec, isinstance(module, nn.EmbeddingBag), output_dtype)
    spec = dataclasses.replace(Spec.parse(text), bounds_check=bounds_check)
    bounds.warn_again(spec)
    served.__setstate__({"output_dtype": output_dtype, "_spec_text": spec.text})
