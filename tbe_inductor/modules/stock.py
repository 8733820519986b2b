"""`nn.Embedding` and `nn.EmbeddingBag` under a fused optimizer.

Such a module keeps its Parameter and its state dict, and gets a subclass whose training forward calls our op. Dynamo
guards on the class, so a graph is never run for a module that has changed hands since it was compiled.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import distributed
from ..errors import ConfigError
from ..ops.stock import look_up
from ..runtime import bounds
from ..spec import FLOAT_DTYPES, MAX_DIM, FeatureSpec, Spec, TableSpec

Stock = nn.Embedding | nn.EmbeddingBag
_OPTIONS = ("weight", "mode", "padding_idx", "max_norm", "scale_grad_by_freq")


def unsupported(module: Stock, for_training: bool = True) -> str | None:
    """What keeps our kernels from serving this module, if anything does."""
    reasons = {
        'mode="max"': getattr(module, "mode", None) == "max",
        "max_norm": module.max_norm is not None,
        "scale_grad_by_freq": module.scale_grad_by_freq and for_training,
        f"{module.weight.dtype} rows": module.weight.dtype not in FLOAT_DTYPES,
        f"shape {tuple(module.weight.shape)}": not module.weight.numel() or module.weight.shape[-1] > MAX_DIM,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def table_spec(module: Stock, name: str) -> TableSpec:
    rows, dim = module.weight.shape
    padding_idx = None if module.padding_idx is None else module.padding_idx % rows
    return TableSpec(name, rows, dim, getattr(module, "mode", "sum"), padding_idx)


def single_spec(module: nn.Module, table: TableSpec, output_dtype: torch.dtype) -> str:
    pooled = isinstance(module, nn.EmbeddingBag)
    return Spec((table,), (FeatureSpec(table.name, 0),), pooled, output_dtype, "error", False).text


@dataclasses.dataclass
class StockTable:
    """A stock module, as an optimizer sees it: with the interface of `EmbeddingTable`."""

    module: Stock
    name: str = dataclasses.field(compare=False)

    def __hash__(self) -> int:
        return id(self.module)

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    @property
    def _parameters(self) -> dict[str, Any]:
        return _compat.own_parameters(self.module)

    @property
    def owner(self) -> Any:
        return self.module._tbe.owner if isinstance(self.module, _Trained) else None

    @property
    def owner_text(self) -> str:
        return self.module._tbe.owner_text if isinstance(self.module, _Trained) else ""

    def attach(self, owner: Any, handle: Tensor | None, text: str) -> None:
        """With no owner, the module is the stock one again."""
        if owner is None:
            vars(self.module).pop("_tbe").release()
            self.module.__class__ = stock_class(self.module)
            return
        if not isinstance(self.module, _Trained):
            vars(self.module)["_tbe"] = _Attachment()
            ours: type = _TrainedEmbeddingBag if isinstance(self.module, nn.EmbeddingBag) else _TrainedEmbedding
            self.module.__class__ = subclass(stock_class(self.module), ours)
        attachment = vars(self.module)["_tbe"]
        attachment.name, attachment.owner, attachment.handle, attachment.owner_text = self.name, owner, handle, text
        attachment.describe(self.module)


class _Attachment:
    """What a module's forward and backward need to know of its optimizer."""

    name: str
    owner: Any
    handle: Tensor
    owner_text: str

    def __init__(self) -> None:
        self._hook = contextlib.ExitStack()

    def describe(self, module: Stock) -> None:
        self.weight = _compat.own_parameters(module).get("weight")
        self.refusal, self.dtype = unsupported(module), module.weight.dtype
        self._hook.close()
        if self.weight is not None and self.weight.requires_grad:
            # A pass in which the module is never called would otherwise go by unchecked.
            self._hook.callback(self.weight.register_post_accumulate_grad_hook(_refuser(self)).remove)
        if not self.refusal:
            self.spec = single_spec(module, table_spec(module, self.name), module.weight.dtype)

    def release(self) -> None:
        self.owner = None
        self._hook.close()


def _refuser(attachment: _Attachment) -> Callable[[Tensor], None]:
    reference = weakref.ref(attachment)  # the collector cannot see through a tensor's hooks

    def refuse(weight: Tensor) -> None:
        if weight.grad is not None and (alive := reference()):
            alive.owner.optimizer._tables.refuse_dense_gradients(changed=False)

    return refuse


class _Trained(nn.Module):
    _tbe: _Attachment
    weight: Tensor

    def _is_training(self) -> bool:
        """A weight that `functional_call` swapped in is not the optimizer's, and gets an ordinary gradient."""
        if not torch.is_grad_enabled() or _compat.is_exporting():
            return False
        weight, attachment = self.weight, self._tbe
        if weight is not attachment.weight:
            return False
        if weight.dtype != attachment.dtype:  # converted through `.data`
            attachment.describe(self)  # type: ignore[arg-type]
        if attachment.refusal:
            raise ConfigError(
                f"Table {attachment.name!r} now has {attachment.refusal}, which its optimizer cannot train."
            )
        _compat.guard_parameter(weight)
        distributed.note_active_ddp()
        return weight.requires_grad

    def _look_up(self, *arguments: Any) -> Tensor:
        return look_up(*arguments, self._tbe.spec, self.weight, self._tbe.handle, self._tbe.owner_text)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OPTIONS:
            self._tbe.describe(self)  # type: ignore[arg-type]

    def _apply(self, *args: Any, **kwargs: Any) -> "_Trained":
        super()._apply(*args, **kwargs)
        self._tbe.describe(self)  # type: ignore[arg-type]
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        bounds.synchronise([self.weight])
        super()._save_to_state_dict(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is the stock module again. An optimizer that is copied along takes it over anew."""
        state = {key: value for key, value in self.__getstate__().items() if key != "_tbe"}
        return object.__new__, (stock_class(self),), state


class _TrainedEmbedding(_Trained, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input, None, None, False) if self._is_training() else super().forward(input)


class _TrainedEmbeddingBag(_Trained, nn.EmbeddingBag):
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if self._is_training():
            return self._look_up(input, offsets, per_sample_weights, self.include_last_offset)
        return super().forward(input, offsets, per_sample_weights)


@functools.cache
def subclass(stock: type, ours: type) -> Any:
    """A class with the name of `stock`. Ours goes beneath a user's subclass, whose forward reaches it by `super()`."""
    bases = (ours,) if stock in (nn.Embedding, nn.EmbeddingBag) else (stock, ours)
    return type(stock)(stock.__name__, bases, {"__module__": __name__, "_stock_class": stock})


def stock_class(module: nn.Module) -> type:
    return getattr(module, "_stock_class", type(module))
