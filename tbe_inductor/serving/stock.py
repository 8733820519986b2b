"""`nn.Embedding` and `nn.EmbeddingBag` over a quantised table."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._compat import module_state, submodules
from ..modules import symbolic
from ..modules.stock import Stock, embed, embed_bags, single_spec, stock_class, subclass
from ..ops.stock import look_up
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
        return _blank, (stock_class(self),), self.__getstate__()


class _Embedding(QuantizedStock, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return symbolic.record(input.tracer, "_own_forward", self, input)
        return embed(self, input)

    _own_forward = forward  # what a traced graph calls, whatever a subclass overrides


class _EmbeddingBag(QuantizedStock, nn.EmbeddingBag):  # type: ignore[override]
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        for argument in (input, offsets, per_sample_weights):
            if isinstance(argument, fx.Proxy):
                return symbolic.record(argument.tracer, "_own_forward", self, input, offsets, per_sample_weights)
        return embed_bags(self, input, offsets, per_sample_weights)

    _own_forward = forward


def _blank(stock: type) -> Any:
    """Pickles name this function."""
    return object.__new__(subclass(stock, _EmbeddingBag if issubclass(stock, nn.EmbeddingBag) else _Embedding))


def stand_in(
    module: Stock, table: QuantizedTable, output_dtype: torch.dtype, bounds_check: str, memo: dict[int, Any]
) -> None:
    """Has `deepcopy` with this `memo` give a module over `table`, with all else that `module` has, in its place."""
    served = memo[id(module)] = _blank(stock_class(module))
    state = {key: value for key, value in module_state(module, without="weight").items() if key != "_tbe"}
    vars(served).update(copy.deepcopy(state, memo))
    served.table = table
    spec = dataclasses.replace(Spec.parse(single_spec(module, table.spec, output_dtype)), bounds_check=bounds_check)
    bounds.warn_again(spec)
    served.__setstate__({"output_dtype": output_dtype, "_spec_text": spec.text})
