"""A lookup module's tables."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..memory import empty_table
from ..ops import owners, replicated
from ..runtime import cache
from ..spec import Table
from .placement import PlacedTable

_weight, _text = operator.itemgetter("weight"), operator.attrgetter("owner.text")
_NOBODY = owners.Owner("", text="")


class EmbeddingTable(PlacedTable):
    """Holds a table's rows as `weight`. Pass it to a `tbe.optim` optimizer to train this table apart from the rest."""

    owner = _NOBODY
    optimizer: Any = None  # one of `tbe.optim`, which the table keeps alive

    def __init__(self, name: str, table: Table, device: torch.device | str | None) -> None:
        super().__init__(table.placement, device)
        self.name, self.padding_idx = name, table.padding_idx
        self.weight = nn.Parameter(empty_table((table.rows, table.dim), table.dtype, self._home()))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.write_back(empty=True)
        bound = self.weight.shape[0] ** -0.5
        self.weight.uniform_(-bound, bound)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and name in _compat.own_parameters(self):
            self._claim(param)
        super().register_parameter(name, param)
        self._note_weight()

    def _apply(self, *args: Any, **kwargs: Any) -> "EmbeddingTable":
        super()._apply(*args, **kwargs)
        self._note_weight()
        return self

    def _note_weight(self) -> None:
        if self.owner.text and (weight := _compat.own_parameters(self).get("weight")) is not None:
            self.owner.note(weight)

    def attach(self, owner: owners.Owner | None, optimizer: Any = None) -> None:
        self.owner, self.optimizer = owner or _NOBODY, optimizer
        self._note_weight()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """`parameters()` of any model comes this way, for an EMA or an export. No optimizer of ours needs it."""
        if self.placement == "cached" and not torch.compiler.is_dynamo_compiling():
            for weight in _compat.own_parameters(self).values():
                cache.hand_to_host(weight, not self.owner.text)  # an EMA's copy is written through `.data`
        return super().named_modules(*args, **kwargs)

    def current_weight(self) -> Tensor:
        """`prune` and `weight_norm` compute the weight in a forward pre-hook, and a table has no forward."""
        if "weight" not in _compat.own_parameters(self):
            if self.placement == "cached" and not torch.compiler.is_compiling():
                for source in self.parameters():
                    cache.drop(source)
            _compat.run_forward_pre_hooks(self)
        return self.weight

    def extra_repr(self) -> str:
        rows, dim = self.weight.shape
        return f"{rows}, {dim}, dtype={self.weight.dtype}{super().extra_repr()}"

    def __getstate__(self) -> dict[str, Any]:
        """As with any module, the original's optimizer does not train a copy. One that is copied along reattaches."""
        return {key: value for key, value in super().__getstate__().items() if key not in ("owner", "optimizer")}


class _View:
    """Each table's dict of Parameters. Going through the modules for them would cost more than a small lookup."""

    def __init__(self, tables: dict[str, Any]) -> None:
        self.version = _compat.dict_version(tables)
        self.parameters = list(map(_compat.own_parameters, tables.values()))


class NamedTables(nn.ModuleDict):
    """Tables by any name, even that of one of its own attributes."""

    def __init__(self, tables: Mapping[str, nn.Module] | None = None) -> None:
        super().__init__()
        # Item assignment would refuse a table called "items", "values" or "type", as ModuleDict has such methods.
        _compat.submodules(self).update(tables or {})

    def _indexes(self, names: Sequence[str]) -> list[Tensor]:
        """Of the tables that have keys."""
        tables = _compat.submodules(self)
        return [_compat.own_buffers(tables[name])["index"] for name in names]

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = not isinstance(value, nn.Module) and (name in vars(self) or hasattr(type(self), name))
        (object.__setattr__ if is_own else nn.ModuleDict.__setattr__)(self, name, value)


class TableDict(NamedTables):
    """A float module's tables."""

    _view: _View | None = None

    def _weights(self) -> Sequence[Tensor]:
        tables = _compat.submodules(self)
        if not torch.compiler.is_dynamo_compiling():
            if self._view is None or self._view.version != _compat.dict_version(tables):
                self._view = _View(tables)
            try:
                return tuple(map(_weight, self._view.parameters))
            except KeyError:  # a parametrisation computes a weight
                pass
        return [table.current_weight() for table in tables.values()]

    def _row_maps(self) -> list[Tensor]:
        return []

    def _owners(self, weights: Sequence[Tensor], needs_them: bool = False) -> str:
        """Which tables get a held gradient. Not one that is computed, or that `functional_call` has swapped in.

        With `needs_them`, the backward refuses a table that has keys and no owner.
        """
        replicated.note_active_ddp()
        tables = _compat.submodules(self).values()
        if needs_them:
            texts = self._owners(weights).split(",")
            if len(texts) < len(tables) or not all(texts):
                owned = zip(tables, texts * (len(tables) // len(texts)), strict=True)
                texts = [text or (owners.UNOWNED if table.keys is not None else "") for table, text in owned]
            return ",".join(texts)
        if not torch.compiler.is_dynamo_compiling() and set(map(type, weights)) == {nn.Parameter}:
            return owners.join(tuple(map(_text, tables)))
        for weight in weights:
            _compat.guard_parameter(weight)
        pairs = zip(tables, weights, strict=True)
        return owners.join([table.owner.text if owners.is_parameter(weight) else "" for table, weight in pairs])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_view"}
