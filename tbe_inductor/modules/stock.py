"""`nn.Embedding` and `nn.EmbeddingBag` under an optimizer of ours.

Such a module keeps its class, its Parameter and its state dict. It gets a `forward` of its own, which calls our op
while the table is being trained. Dynamo guards on that, so no graph outlives a change of hands.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .. import _compat, binding
from .._compat import engine
from ..errors import ConfigError
from ..ops import owners, replicated
from ..ops.owners import Owner
from ..ops.stock import Arguments, embedding_arguments, look_up, single_spec
from ..runtime import bounds
from ..runtime.loader import unsupported_device
from ..spec import FLOAT_DTYPES, INDEX_DTYPES, MAX_DIM, TableSpec

Stock = nn.Embedding | nn.EmbeddingBag


class Options(NamedTuple):
    """Of a stock lookup. A `mode` of None is `nn.Embedding`'s."""

    mode: str | None
    padding_idx: int | None
    max_norm: float | None
    scale_grad_by_freq: bool
    sparse: bool

    @staticmethod
    def of(module: Stock) -> "Options":
        mode = module.mode if isinstance(module, nn.EmbeddingBag) else None
        return Options(mode, module.padding_idx, module.max_norm, module.scale_grad_by_freq, module.sparse)


def unsupported(module: Stock, for_training: bool = True) -> str | None:
    """What keeps our kernels from serving this module, if anything does."""
    options = Options.of(module)._replace(scale_grad_by_freq=module.scale_grad_by_freq and for_training)
    return _unsupported(options, tuple(module.weight.shape), module.weight.dtype)


def _unsupported(options: Options, shape: tuple[int, ...], dtype: torch.dtype) -> str | None:
    reasons = {
        'mode="max"': options.mode == "max",
        "max_norm": options.max_norm is not None,
        "scale_grad_by_freq": options.scale_grad_by_freq,
        f"{dtype} rows": dtype not in FLOAT_DTYPES,
        f"shape {shape}": len(shape) != 2 or not all(shape) or shape[1] > MAX_DIM,  # FSDP flattens it between calls
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def table_spec(module: Stock, name: str) -> TableSpec:
    return _table_spec(name, Options.of(module), *module.weight.shape)


def _table_spec(name: str, options: Options, rows: int, dim: int) -> TableSpec:
    padding_idx = None if options.padding_idx is None else options.padding_idx % rows
    return TableSpec(name, rows, dim, options.mode or "sum", padding_idx)


@functools.lru_cache(maxsize=4096)
def _described(
    name: str, options: tuple[Any, ...], shape: tuple[int, ...], dtype: torch.dtype, device: Any
) -> tuple[str, str]:
    """The text of a lookup's spec, or else what keeps it from having one."""
    options = Options(*options)
    if reason := _unsupported(options, shape, dtype) or (device and unsupported_device(device)):
        return "", reason
    return single_spec(_table_spec(name, options, *shape), options.mode is not None, dtype, options.sparse), ""


@torch.compiler.assume_constant_result
def _describe(*arguments: Any) -> tuple[str, str]:
    return _described(*arguments)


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
    def owner(self) -> Owner | None:
        return getattr(vars(self.module).get("_tbe"), "owner", None)

    @property
    def optimizer(self) -> Any:
        return getattr(vars(self.module).get("_tbe"), "optimizer", None)

    def attach(self, owner: Owner | None, optimizer: Any = None) -> None:
        """With no owner, the module is the stock one again."""
        lookups = vars(self.module).get("_tbe")
        if lookups is None and owner is not None:
            lookups = _Lookups(self.module)
            binding.bind(self.module, _tbe=lookups, forward=lookups.forward, _save_to_state_dict=lookups.save)
        elif lookups is not None and owner is None:
            binding.unbind(self.module)
        if lookups is not None:
            lookups.name, lookups.owner, lookups.optimizer = self.name, owner, optimizer
            lookups.note(_compat.own_parameters(self.module).get("weight"))


class _Lookups:
    """A module's methods. A strong reference to it would be a cycle, and deleting the model would free no table."""

    name: str
    owner: Owner | None
    optimizer: Any  # one of `tbe.optim`, which the module keeps alive
    weight: Callable[[], Tensor | None]  # that the owner knows of

    def __init__(self, module: Stock) -> None:
        self.module: Any = weakref.ref(module)
        self.covered = vars(module).get("forward")

    @property
    def forward(self) -> Callable[..., Tensor]:
        stock = type(self.module()).forward if self.covered is None else None
        if stock is nn.Embedding.forward:
            return self.embedding
        return self.embedding_bag if stock is nn.EmbeddingBag.forward else self.redirected

    def embedding(self, input: Tensor) -> Tensor:
        module = self.module()
        if torch.is_grad_enabled() and (call := self.call(module.weight, Options.of(module), input)) is not None:
            return embed(call, input)
        return nn.Embedding.forward(module, input)

    def embedding_bag(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        module = self.module()
        if torch.is_grad_enabled() and (call := self.call(module.weight, Options.of(module), input)) is not None:
            return embed_bags(call, input, offsets, per_sample_weights, module.include_last_offset)
        if isinstance(per_sample_weights, Tensor) and per_sample_weights.is_floating_point():
            per_sample_weights = per_sample_weights.to(module.weight.dtype)  # as ours takes any
        return nn.EmbeddingBag.forward(module, input, offsets, per_sample_weights)

    def redirected(self, *args: Any, **kwargs: Any) -> Any:
        """A forward of the program's own, which may reach torch's lookup through `super()`."""
        module = self.module()
        forward = functools.partial(type(module).forward, module) if self.covered is None else self.covered
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with _Redirection(self, _compat.own_parameters(module).get("weight")):
            return forward(*args, **kwargs)

    def save(self, *args: Any) -> None:
        module = self.module()
        bounds.synchronise(module.parameters(recurse=False))
        _compat.save_as_its_class(module, *args)

    def note(self, weight: Tensor | None) -> None:
        self.weight = type(None) if weight is None else weakref.ref(weight)
        if self.owner and weight is not None:
            self.owner.note(weight)

    def call(self, weight: Tensor, options: Options, input: Any) -> "LookUp | None":
        owner = self.owner
        if owner is None or (look_up := lookup_for(owner, self.name, weight, options, input)) is None:
            return None
        if weight is not self.weight() and not torch.compiler.is_dynamo_compiling():
            self.note(weight)
        return look_up


def lookup_for(owner: Owner, name: str, weight: Tensor, options: Options, input: Any) -> "LookUp | None":
    """None where torch's own lookup is to run. Dynamo 2.11 cannot take a function for true."""
    if not owner.text or not owners.is_parameter(weight) or not weight.requires_grad or _compat.is_exporting():
        return None
    is_eager = not torch.compiler.is_compiling()
    if not owner.is_rule and (
        not _is_ordinary(input) or (is_eager and _is_sooner_in_torch(owner, weight, options, input))
    ):
        return None
    if engine.is_transformed():
        return None
    _compat.guard_parameter(weight)
    replicated.note_active_ddp()
    arguments = name, tuple(options), tuple(weight.shape), weight.dtype, None if owner.is_rule else weight.device
    spec, refusal = (_described if is_eager else _describe)(*arguments)
    if refusal and owner.is_rule:
        raise ConfigError(f"Table {name!r} now has {refusal}, which its optimizer cannot train.")
    if refusal or (options.sparse and _compat.has_gradient_hooks(weight)):  # a hook may return a real sparse tensor
        return None
    text = owner.text
    return lambda *arguments: look_up(*arguments, spec, weight, None, text)


def _is_sooner_in_torch(owner: Owner, weight: Tensor, options: Options, input: Tensor) -> bool:
    """A sparse gradient of torch's is a held one already. It costs no Python, but a bag's has a row for each id."""
    if options.sparse:
        is_cheap = options.mode is None or input.numel() * weight.shape[-1] < owners.FEW_ELEMENTS
        return is_cheap and not owners.fuses_small()
    return not owner.touched_only and owners.is_tiny(weight)


def redirect(lookup_for: Callable[..., "LookUp | None"], function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The result of `F.embedding` or `F.embedding_bag` by our op, if `lookup_for` takes the table, options and ids."""
    if (function is functional.embedding or function is functional.embedding_bag) and torch.is_grad_enabled():
        given = (embedding_arguments if function is functional.embedding else Arguments)(*args, **kwargs)
        options = Options(given.mode, given.padding_idx, given.max_norm, given.scale_grad_by_freq, given.sparse)
        if (call := lookup_for(given.weight, options, given.input)) is not None:
            bags = given.offsets, given.per_sample_weights, given.include_last_offset
            return embed(call, given.input) if given.mode is None else embed_bags(call, given.input, *bags)
    return None


class _Redirection(TorchFunctionMode):
    """Sends `F.embedding` and `F.embedding_bag` of one table to our op."""

    def __init__(self, lookups: _Lookups, weight: Tensor | None) -> None:
        super().__init__()
        self.lookups, self.weight = lookups, weight

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = redirect(self.call, function, args, kwargs or {})
        return function(*args, **kwargs or {}) if output is None else output

    def call(self, weight: Tensor, options: Options, input: Any) -> "LookUp | None":
        return self.lookups.call(weight, options, input) if weight is self.weight else None


def _is_ordinary(input: Any) -> bool:
    if type(input) is Tensor and not input.is_nested:
        return True
    return getattr(input, "layout", None) == torch.jagged or (torch.compiler.is_compiling() and not input.is_nested)


# Takes the ids, offsets, per-sample weights and `include_last_offset` of one table's lookup.
LookUp = Callable[[Any, Any, Any, bool], Tensor]


def embed(look_up: LookUp, input: Any) -> Tensor:
    """`nn.Embedding.forward`."""
    if getattr(input, "layout", None) == torch.jagged:
        return _compat.jagged_like(input, look_up(input.values(), None, None, False))
    return look_up(input, None, None, False)


def embed_bags(
    look_up: LookUp, input: Any, offsets: Tensor | None, per_sample_weights: Tensor | None, include_last_offset: bool
) -> Tensor:
    """`nn.EmbeddingBag.forward`."""
    if getattr(input, "is_nested", False) and input.dim() == 2:
        scales = None if per_sample_weights is None else per_sample_weights.values()
        return look_up(input.values(), input.offsets(), scales, True)
    if isinstance(input, Tensor) and isinstance(offsets, Tensor) and input.dtype != offsets.dtype:
        wider = torch.promote_types(input.dtype, offsets.dtype)  # as torch does, which lets either be int16 or less
        if wider in INDEX_DTYPES:
            input = input if input.dtype in INDEX_DTYPES else input.to(wider)
            offsets = offsets if offsets.dtype in INDEX_DTYPES else offsets.to(wider)
    return look_up(input, offsets, per_sample_weights, include_last_offset)
