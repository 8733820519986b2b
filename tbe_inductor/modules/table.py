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
from ..memory import empty_table
from ..runtime.backward import Optimizer, Seats, new_handle, shares_of
from ..spec import Table
from .placement import PlacedTable


class EmbeddingTable(PlacedTable):
    """Holds a table's rows as `weight`. Pass it to a `tbe.optim` optimizer to train this table apart from the rest."""

    # Set by the optimizer that takes the table over. A graph is specialised on the rule's key, never on the owner.
    owner: Any = None
    rule_key = ""

    def __init__(self, name: str, table: Table, device: torch.device | str | None) -> None:
        super().__init__(table.placement, device)
        self.name, self.padding_idx = name, table.padding_idx
        self.weight = nn.Parameter(empty_table((table.rows, table.dim), table.dtype, self._home()))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.settle(empty=True)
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

    def attach(self, owner: Any, rule_key: str) -> None:
        self.owner, self.rule_key = owner, rule_key
        _View.drop_all()

    def rule_for(self, weight: Tensor) -> str:
        """A weight that was swapped in is not the one that the optimizer trains, and gets an ordinary gradient."""
        if not self.rule_key or weight is not self.own.weight:
            return ""
        _compat.guard_parameter(weight)
        return self.rule_key

    def extra_repr(self) -> str:
        rows, dim = self.weight.shape
        return f"{rows}, {dim}, dtype={self.weight.dtype}{super().extra_repr()}"

    def __getstate__(self) -> dict[str, Any]:
        """As with any module, the original's optimizer does not train a copy. One that is copied along reattaches."""
        return {key: value for key, value in super().__getstate__().items() if key not in ("owner", "rule_key")}


@dataclasses.dataclass  # torch.export would replace a tuple with a copy that holds its fake tensors
class _View:
    """What an eager call needs of its tables, kept because a Python loop over them costs more than a small lookup."""

    tables: tuple[EmbeddingTable, ...]
    version: tuple[int, int]  # `changes`, and that of the dict of tables
    parameters: list[dict[str, Any]]
    own: list[Tensor]
    rules: str
    shares: dict[str, Mapping[Optimizer, Seats]]

    changes: ClassVar[int] = 0  # of any table's owner or Parameter, so far
    holders: ClassVar[weakref.WeakSet["TableDict"]] = weakref.WeakSet()

    @classmethod
    def drop_all(cls) -> None:
        """Outdates every view, and frees them, as one would keep an old optimizer or Parameter alive."""
        cls.changes += 1
        with contextlib.suppress(KeyError):
            while True:
                cls.holders.pop()._view = None


class TableDict(nn.ModuleDict):
    """A module's tables by name, and the handle by which a backward finds their optimizers."""

    _view: _View | None = None

    def __init__(self, tables: Mapping[str, EmbeddingTable] | None = None) -> None:
        super().__init__()
        # Item assignment would refuse a table called "items", "values" or "type", as ModuleDict has such methods.
        _compat.submodules(self).update(tables or {})
        self._handle = new_handle(self)

    def _weights(self) -> Sequence[Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            try:
                return tuple(map(operator.itemgetter("weight"), self._current_view().parameters))
            except KeyError:  # a parametrisation computes a weight
                pass
        return [table.weight for table in _compat.submodules(self).values()]

    def _row_maps(self) -> list[Tensor]:
        return []

    def _rules(self, weights: Sequence[Tensor]) -> str:
        """The key of each table's rule, joined; "" if no fused optimizer trains any."""
        if not torch.compiler.is_dynamo_compiling():
            view = self._current_view()
            if all(map(operator.is_, weights, view.own)):
                return view.rules
        return _join([table.rule_for(w) for table, w in zip(_compat.submodules(self).values(), weights, strict=True)])

    def _shares(self, kinds: str, members: tuple[int, ...]) -> Mapping[Optimizer, Seats]:
        view = self._current_view()
        if kinds not in view.shares:
            view.shares[kinds] = shares_of([table.owner for table in view.tables], kinds)
        return view.shares[kinds]

    def _current_view(self) -> _View:
        view, version = self._view, (_View.changes, _compat.dict_version(_compat.submodules(self)))
        if view is None or view.version != version:
            tables = tuple(_compat.submodules(self).values())
            parameters, rules = list(map(_compat.own_parameters, tables)), _join([t.rule_key for t in tables])
            view = self._view = _View(tables, version, parameters, [t.own.weight for t in tables], rules, {})
            _View.holders.add(self)
        return view

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key not in ("_handle", "_view")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = new_handle(self)  # with the original's handle, a copy would train the original


def _join(keys: list[str]) -> str:
    return ",".join(keys) if any(keys) else ""
