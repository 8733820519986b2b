"""A lookup module's tables."""

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import distributed
from ..memory import empty_table
from ..ops import owners
from ..runtime import cache
from ..spec import Table
from .placement import PlacedTable

_weight = operator.itemgetter("weight")


class EmbeddingTable(PlacedTable):
    """Holds a table's rows as `weight`. Pass it to a `tbe.optim` optimizer to train this table apart from the rest."""

    # Set by the optimizer that takes the table over. A graph reads the last two.
    owner: Any = None
    _optimizer: Any = None  # which the table keeps alive
    handle: Tensor | None = None
    owner_text = ""
    is_sparse = False  # whether its module gives sparse gradients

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
        """Remembers the table's own Parameter. `functional_call` swaps another in behind the module's back."""
        self.own = SimpleNamespace(weight=_compat.own_parameters(self).get("weight"))
        _View.drop_all()

    def attach(self, owner: Any, handle: Tensor | None, text: str) -> None:
        self.owner, self.handle, self.owner_text, self._optimizer = owner, handle, text, owner and owner.optimizer
        owners.note(self.own.weight, self.name, owner is not None and self.placement == "device")
        _View.drop_all()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """`parameters()` of any model comes this way, for an EMA or an export. No optimizer of ours needs it."""
        if self.placement == "cached" and not torch.compiler.is_dynamo_compiling() and self.own.weight is not None:
            cache.hand_to_host(self.own.weight, self.owner is None)  # an EMA's copy is written through `.data`
        return super().named_modules(*args, **kwargs)

    def current_weight(self) -> Tensor:
        """`prune` and `weight_norm` compute the weight in a forward pre-hook, and a table has no forward."""
        if "weight" not in _compat.own_parameters(self):
            if self.placement == "cached" and self.own.weight is not None and not torch.compiler.is_compiling():
                cache.drop(self.own.weight)
            _compat.run_forward_pre_hooks(self)
        return self.weight

    def owner_of(self, weight: Tensor) -> str:
        """A weight that was swapped in is not the one that the optimizer trains, and gets an ordinary gradient."""
        if not self.owner_text or weight is not self.own.weight:
            return ""
        _compat.guard_parameter(weight)
        return self.owner_text

    def extra_repr(self) -> str:
        rows, dim = self.weight.shape
        return f"{rows}, {dim}, dtype={self.weight.dtype}{super().extra_repr()}"

    def __getstate__(self) -> dict[str, Any]:
        """As with any module, the original's optimizer does not train a copy. One that is copied along reattaches."""
        state = super().__getstate__()
        return {
            key: value for key, value in state.items() if key not in ("owner", "handle", "owner_text", "_optimizer")
        }


@dataclasses.dataclass  # torch.export would replace a tuple with a copy that holds its fake tensors
class _View:
    """What an eager call needs of its tables, kept because a Python loop over them costs more than a small lookup."""

    version: tuple[int, int]  # `changes`, and that of the dict of tables
    parameters: list[dict[str, Any]]
    own: list[Tensor]
    owners: tuple[Any, ...]

    changes: ClassVar[int] = 0  # of any table's owner or Parameter, so far
    holders: ClassVar[weakref.WeakSet["TableDict"]] = weakref.WeakSet()

    @classmethod
    def drop_all(cls) -> None:
        """Outdates every view, and frees them, as one would keep an old optimizer or Parameter alive."""
        cls.changes += 1
        with contextlib.suppress(KeyError):
            while True:
                cls.holders.pop()._view = None


class NamedTables(nn.ModuleDict):
    """Tables by any name, even that of one of its own attributes."""

    def __init__(self, tables: Mapping[str, nn.Module] | None = None) -> None:
        super().__init__()
        # Item assignment would refuse a table called "items", "values" or "type", as ModuleDict has such methods.
        _compat.submodules(self).update(tables or {})

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = not isinstance(value, nn.Module) and (name in vars(self) or hasattr(type(self), name))
        (object.__setattr__ if is_own else nn.ModuleDict.__setattr__)(self, name, value)


class TableDict(NamedTables):
    """A float module's tables."""

    _view: _View | None = None

    def _weights(self) -> Sequence[Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            try:
                return tuple(map(_weight, self._current_view().parameters))
            except KeyError:  # a parametrisation computes a weight
                pass
        return [table.current_weight() for table in _compat.submodules(self).values()]

    def _row_maps(self) -> list[Tensor]:
        return []

    def _owners(self, weights: Sequence[Tensor]) -> tuple[Any, ...]:
        """The arguments by which a lookup's backward finds the tables' fused optimizers."""
        distributed.note_active_ddp()
        if not torch.compiler.is_dynamo_compiling():
            view = self._current_view()
            if all(map(operator.is_, weights, view.own)):
                return view.owners
        tables = _compat.submodules(self).values()
        texts = [table.owner_of(weight) for table, weight in zip(tables, weights, strict=True)]
        return owners.join([table.handle for table in tables], texts)

    def _current_view(self) -> _View:
        view, version = self._view, (_View.changes, _compat.dict_version(_compat.submodules(self)))
        if view is None or view.version != version:
            tables = _compat.submodules(self).values()
            joined = owners.join([table.handle for table in tables], [table.owner_text for table in tables])
            parameters = list(map(_compat.own_parameters, tables))
            view = self._view = _View(version, parameters, [table.own.weight for table in tables], joined)
            _View.holders.add(self)
        return view

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_view"}
