"""`nn.Embedding` and `nn.EmbeddingBag` under a fused optimizer.

Such a module keeps its Parameter and its state dict, and gets a subclass whose training forward calls our op. Dynamo
guards on the class, so a graph is never run for a module that has changed hands since it was compiled.
"""

import copy
import dataclasses
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import distributed, engine
from ..errors import ConfigError
from ..ops import owners
from ..ops.stock import look_up
from ..runtime import backward_queue, bounds
from ..spec import FLOAT_DTYPES, INDEX_DTYPES, MAX_DIM, FeatureSpec, Spec, TableSpec

Stock = nn.Embedding | nn.EmbeddingBag
_OPTIONS = ("weight", "mode", "padding_idx", "max_norm", "scale_grad_by_freq", "sparse")


def unsupported(module: Stock, for_training: bool = True) -> str | None:
    """What keeps our kernels from serving this module, if anything does."""
    shape = tuple(module.weight.shape)  # FSDP flattens it between calls
    reasons = {
        'mode="max"': getattr(module, "mode", None) == "max",
        "max_norm": module.max_norm is not None,
        "scale_grad_by_freq": module.scale_grad_by_freq and for_training,
        f"{module.weight.dtype} rows": module.weight.dtype not in FLOAT_DTYPES,
        f"shape {shape}": len(shape) != 2 or not all(shape) or shape[1] > MAX_DIM,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def table_spec(module: Stock, name: str) -> TableSpec:
    rows, dim = module.weight.shape
    padding_idx = None if module.padding_idx is None else module.padding_idx % rows
    return TableSpec(name, rows, dim, getattr(module, "mode", "sum"), padding_idx)


def single_spec(module: nn.Module, table: TableSpec, output_dtype: torch.dtype, sparse: bool = False) -> str:
    pooled = isinstance(module, nn.EmbeddingBag)
    return Spec((table,), (FeatureSpec(table.name, 0),), pooled, output_dtype, "error", sparse, stock=True).text


@dataclasses.dataclass
class StockTable:
    """A stock module, as an optimizer sees it: with the interface of `EmbeddingTable`."""

    module: Stock
    name: str = dataclasses.field(compare=False)

    def __hash__(self) -> int:
        return id(_compat.own_parameters(self))  # `module` may be a weak proxy

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    @property
    def _parameters(self) -> dict[str, Any]:
        return _compat.own_parameters(self.module)

    @property
    def is_sparse(self) -> bool:
        return self.module.sparse

    @property
    def training(self) -> bool:
        return self.module.training

    @property
    def owner(self) -> Any:
        return self.module._tbe.owner if isinstance(self.module, _Trained) else None

    @property
    def owner_text(self) -> str:
        return self.module._tbe.owner_text if isinstance(self.module, _Trained) else ""

    def attach(self, owner: Any, handle: Tensor | None, text: str) -> None:
        """With no owner, the module is the stock one again."""
        owners.note(_compat.own_parameters(self).get("weight"), self.name, owner is not None)
        if owner is None:
            del vars(self.module)["_tbe"]
            if "_stock_class" in vars(self.module.__class__):
                self.module.__class__ = stock_class(self.module)
            else:  # a parametrization has given it a subclass of its own
                self.module.__class__.__bases__ = (stock_class(self.module),)
            return
        if not isinstance(self.module, _Trained):
            vars(self.module)["_tbe"] = _Attachment()
            ours: type = _TrainedEmbeddingBag if isinstance(self.module, nn.EmbeddingBag) else _TrainedEmbedding
            self.module.__class__ = subclass(stock_class(self.module), ours)
        attachment = vars(self.module)["_tbe"]
        attachment.name, attachment.owner, attachment.handle, attachment.owner_text = self.name, owner, handle, text
        attachment.optimizer = owner.optimizer
        attachment.describe(self.module)


class _Attachment:
    """What a module's forward and backward need to know of its optimizer."""

    name: str
    owner: Any
    optimizer: Any  # which the module keeps alive
    handle: Tensor | None  # None if its gradient is held
    owner_text: str

    def __deepcopy__(self, memo: object) -> "_Attachment":
        """`parametrize` copies a module's attributes as they are. No optimizer trains that copy."""
        idle = copy.copy(self)
        vars(idle).update(owner=None, optimizer=None, handle=None, owner_text="", weight=None)
        return idle

    def describe(self, module: Stock) -> None:
        self.weight = _compat.own_parameters(module).get("weight")
        self.refusal, self.dtype, self.shape = unsupported(module), module.weight.dtype, tuple(module.weight.shape)
        is_sparse = module.sparse and self.handle is None
        if not self.refusal:
            self.spec = single_spec(module, table_spec(module, self.name), module.weight.dtype, is_sparse)


def _is_ordinary(input: Any) -> bool:
    is_jagged = getattr(input, "layout", None) == torch.jagged
    return is_jagged or ((type(input) is Tensor or torch.compiler.is_compiling()) and not input.is_nested)


@torch.compiler.disable
def _apply_after(output: Tensor, handle: Tensor) -> None:
    if output.requires_grad:
        output.register_hook(lambda _: backward_queue.submit(backward_queue.named_by(handle), []))


class _Trained(nn.Module):
    _tbe: _Attachment
    sparse: bool
    weight: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(module)(...)` gives a stock one."""
        return cls._stock_class(*args, **kwargs) if args or kwargs else super().__new__(cls)  # type: ignore[attr-defined]

    def _is_training(self, input: Any) -> bool:
        """A weight that `functional_call` swapped in is not the optimizer's, and gets an ordinary gradient."""
        if _compat.is_exporting():
            return False
        weight, attachment = self.weight, self._tbe
        if weight is not attachment.weight or not attachment.owner_text:
            return False
        if attachment.owner_text == owners.HELD and engine.is_transformed():
            return False
        if weight.dtype != attachment.dtype or weight.shape != attachment.shape:  # changed through `.data`
            attachment.describe(self)  # type: ignore[arg-type]
        if attachment.owner_text == owners.HELD and (attachment.refusal or not _is_ordinary(input)):
            return False  # torch's own lookup gives the same numbers
        if attachment.refusal:
            raise ConfigError(
                f"Table {attachment.name!r} now has {attachment.refusal}, which its optimizer cannot train."
            )
        _compat.guard_parameter(weight)
        distributed.note_active_ddp()
        # DDP takes only a real sparse tensor for a sparse table.
        return weight.requires_grad and not (self.sparse and distributed.active_ddp() is not None)

    def _from_torch(self, output: Tensor) -> Tensor:
        """What torch's own lookup gave. The sparse gradient that it makes for DDP is applied as the pass ends."""
        if self.sparse and self._tbe.handle is not None and distributed.active_ddp() is not None:
            _apply_after(output, self._tbe.handle)
        return output

    def _look_up(self, *arguments: Any) -> Tensor:
        return look_up(*arguments, self._tbe.spec, self.weight, self._tbe.handle, self._tbe.owner_text)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OPTIONS:
            self._tbe.describe(self)  # type: ignore[arg-type]
        elif name == "qconfig":  # which torch.ao sets on every module, going by its exact class
            warnings.warn(
                f"torch.ao.quantization may pass over table {self._tbe.name!r} while an optimizer has it. First call "
                "tbe.release(model), or the release() of a tbe.optim optimizer.",
                stacklevel=2,
            )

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
        if not torch.is_grad_enabled():  # first, as Dynamo guards on each method and attribute of each table
            return super().forward(input)
        return embed(self, input) if self._is_training(input) else self._from_torch(super().forward(input))


class _TrainedEmbeddingBag(_Trained, nn.EmbeddingBag):
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled() and self._is_training(input):
            return embed_bags(self, input, offsets, per_sample_weights)
        if isinstance(per_sample_weights, Tensor) and per_sample_weights.is_floating_point():
            per_sample_weights = per_sample_weights.to(self.weight.dtype)  # as ours takes any
        output = super().forward(input, offsets, per_sample_weights)
        return self._from_torch(output) if torch.is_grad_enabled() else output


def embed(module: Any, input: Any) -> Tensor:
    """`nn.Embedding.forward`, by the module's `_look_up`."""
    if getattr(input, "layout", None) == torch.jagged:
        return _compat.jagged_like(input, module._look_up(input.values(), None, None, False))
    return module._look_up(input, None, None, False)


def embed_bags(module: Any, input: Any, offsets: Tensor | None, per_sample_weights: Tensor | None) -> Tensor:
    """`nn.EmbeddingBag.forward`, likewise."""
    if getattr(input, "is_nested", False) and input.dim() == 2:
        scales = None if per_sample_weights is None else per_sample_weights.values()
        return module._look_up(input.values(), input.offsets(), scales, True)
    if isinstance(input, Tensor) and isinstance(offsets, Tensor) and input.dtype != offsets.dtype:
        wider = torch.promote_types(input.dtype, offsets.dtype)  # as torch does, which lets either be int16 or less
        if wider in INDEX_DTYPES:
            input = input if input.dtype in INDEX_DTYPES else input.to(wider)
            offsets = offsets if offsets.dtype in INDEX_DTYPES else offsets.to(wider)
    return module._look_up(input, offsets, per_sample_weights, module.include_last_offset)


@functools.cache
def subclass(stock: type, ours: type) -> Any:
    """A class with the name of `stock`. Ours goes beneath a user's subclass, whose forward reaches it by `super()`."""
    bases = (ours,) if stock in (nn.Embedding, nn.EmbeddingBag) else (stock, ours)
    return type(stock)(stock.__name__, bases, {"__module__": __name__, "_stock_class": stock})


def stock_class(module: nn.Module) -> type:
    return getattr(module, "_stock_class", module.__class__)
