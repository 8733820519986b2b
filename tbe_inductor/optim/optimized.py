"""The methods that `tbe.optimize` puts before those of a `torch.optim` optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import distributed, engine
from ..errors import CheckpointError
from ..ops import held
from ..runtime import bounds
from ..runtime.commit import Commit, at_once, restoring, uninterruptible, without_grad
from . import formulas, traced, traced_torch
from .ownership import groups_of
from .replicas import refuse_fsdp
from .torch_tables import TorchTables

_COMPANIONS = "tbe_optimizers"


class Optimized(torch.optim.Optimizer):
    _tbe: TorchTables
    _stock_class: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(optimizer)(...)` gives a stock one."""
        return cls._stock_class(*args, **kwargs)

    @property
    def state(self) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._tbe.show_state()
        return self._tbe.state

    @state.setter
    def state(self, value: Any) -> None:
        self._tbe.show_state()
        vars(self)["state"] = self._tbe.state = value

    def add_param_group(self, *args: Any, **kwargs: Any) -> None:
        super().add_param_group(*args, **kwargs)
        for retake in list(self._tbe.retakes.values()):
            retake(self)

    @traced.with_hooks
    @engine.only_inlined
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        if traced.is_whole_step() and traced_torch.can_trace(self):
            traced_torch.step(self)
        else:
            self._step()
        return loss

    @engine.only_inlined
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if traced.is_whole_step():
            set_to_none = args[0] if args else kwargs.get("set_to_none", True)
            for group in groups_of(self._tbe):
                for parameter in group["params"]:
                    parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.zero_()
        else:
            _zero_grad(self, *args, **kwargs)
        for companion in self._tbe.companions:
            companion.zero_grad()

    @torch.compiler.disable
    def _step(self) -> None:
        with self._tbe.lock:
            without_grad(self._step_all)

    def _step_all(self) -> None:
        tables, numbers, has_slow_tables = self._tbe, {}, False
        _compat.note_step(self)
        if distributed.is_running():
            refuse_fsdp([module for table in tables.by_weight.values() for module in table.tables])
        for group in self.param_groups:
            due = [tables.by_weight[id(p)] for p in group["params"] if id(p) in tables.by_weight and p.grad is not None]
            formula = tables.formula_of(group) if due else None
            values, decays = (formula.numbers(group), formula.decay_rates(group)) if formula else ((), {})
            for table in due:
                cause = held.dense_cause(table.weight.grad)  # type: ignore[arg-type]
                obstacle = tables.obstacle(table, group) or ("" if tables.touched_only else cause)
                if obstacle or cause:
                    held.warn_slow(table.spec, obstacle or cause, is_by_rows=not obstacle)
                if obstacle or formula is None:
                    has_slow_tables = True
                    tables.hand_back(table)
                    table.weight.grad = held.ordinary(table.weight.grad)  # type: ignore[arg-type]
                else:
                    numbers[table.number] = values
                    tables.make_ready(table, group, formula, decays)
        numbers = dict(sorted(numbers.items()))
        weights = [tables.tables[number].weight for number in numbers]
        others = [weight for companion in tables.companions for weight in companion._tables.weights()]
        commit, companions = Commit(), tables.companions if self._unscale([*weights, *others]) else None
        if companions is not None and numbers:
            tables.prepare([*numbers], [w.grad for w in weights], tables.hypers(numbers), commit)  # type: ignore[misc]
            commit.calls.append(functools.partial(_compat.add_to_each, list(map(tables.count_of, weights)), 1))
        plain = [companion for companion in companions or () if companion._has_plain_step()]
        for companion in plain:  # whose `step()` then finds nothing left to apply
            companion._check_step()
            companion._tables.receive((), commit)

        def write() -> None:
            self._commit_with_the_rest(commit, [*weights, *others])
            for companion in companions or ():
                companion.step()

        (uninterruptible(write) if has_slow_tables or len(plain) < len(companions or ()) else write)()

    def _unscale(self, weights: list[Tensor]) -> bool:
        """GradScaler leaves that to a `fused=True` optimizer. Returns False if it has found an overflow."""
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for grad in (weight.grad for weight in weights if weight.grad is not None):
                grad.div_(scale.to(grad.device))
        return not getattr(self, "found_inf", False)

    def _commit_with_the_rest(self, commit: Commit, hidden: list[Tensor]) -> None:
        """Torch's own step comes first, and is not shown `hidden`. If it raises, those stay as they are."""
        tables, step, ids = self._tbe, self._stock_class.step, set(map(id, hidden))
        # Taking their `.grad`s away instead would crash a backward that another thread is running.
        hiding = [functools.partial(setattr, tables, "is_private", True)]
        showing = [functools.partial(setattr, tables, "is_private", False)]
        for group in self.param_groups:
            rest = [parameter for parameter in group["params"] if id(parameter) not in ids]
            hiding.append(functools.partial(group.update, params=rest))
            showing.append(functools.partial(group.update, params=group["params"]))
        own_step = functools.partial(step.__wrapped__ if getattr(step, "hooked", False) else step, self)
        commit.calls[:0] = [*hiding, own_step, *showing]
        restoring(commit.apply, lambda: at_once(showing) if tables.is_private else None)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._synchronise()
        with self._tbe.lock:
            stored = super().state_dict(*args, **kwargs)
        if self._tbe.formula is formulas.SparseAdam:
            stored["state"] = {key: {**own, "step": int(own["step"])} for key, own in stored["state"].items()}
        if self._tbe.companions:
            stored[_COMPANIONS] = [companion.state_dict() for companion in self._tbe.companions]
        return stored

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        tables, companions = self._tbe, state_dict.get(_COMPANIONS, ())
        if len(companions) != len(tables.companions):
            raise CheckpointError(
                f"The state dict has the state of {len(companions)} tbe.optim optimizers, and this optimizer steps "
                f"{len(tables.companions)}. Construct the same ones before tbe.optimize(). Nothing was loaded."
            )
        for companion, stored in zip(tables.companions, companions, strict=True):
            companion._check_state_dict(stored)
        own = {key: value for key, value in state_dict.items() if key != _COMPANIONS}
        tables.privately(functools.partial(super().load_state_dict, own, *args, **kwargs))
        tables.counts.clear()
        tables.version += 1
        for table in tables.by_weight.values():
            tables.hand_back(table, is_replaced=True)
        for companion, stored in zip(tables.companions, companions, strict=True):
            companion.load_state_dict(stored)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is the stock optimizer again, unless it has `tbe.optim` optimizers to step."""
        self._synchronise()
        tables, state = self._tbe, {k: v for k, v in self.__getstate__().items() if k != "_tbe"}
        if not tables.companions:
            return object.__new__, (self._stock_class,), state
        rates = [companion._tables.rates for companion in tables.companions]
        return _blank, (self._stock_class,), {**state, _COMPANIONS: (1, tables.companions, rates, tables.added)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if _COMPANIONS in state:  # load_state_dict comes here too
            vars(self)["state"] = state["state"]
            tables = self._tbe = TorchTables(self, formulas.formula_for(self._stock_class), False)
            _version, tables.companions, rates, tables.added = state.pop(_COMPANIONS)
            for companion, own in zip(tables.companions, rates, strict=True):
                companion._tables.leader, companion._tables.rates = self, own
        self._tbe.state = state.get("state", self._tbe.state)
        super().__setstate__(state)

    def _synchronise(self) -> None:
        bounds.synchronise(table.weight for table in self._tbe.by_weight.values())


@torch.compiler.disable
def _zero_grad(optimizer: Optimized, *args: Any, **kwargs: Any) -> None:
    with optimizer._tbe.lock:
        optimizer._stock_class.zero_grad(optimizer, *args, **kwargs)


def _blank(stock: type) -> Optimized:
    """Pickles name this function."""
    return object.__new__(subclass(stock))


@functools.cache
def subclass(stock: type) -> Any:
    """A class with the name of `stock`."""
    return type(stock)(stock.__name__, (Optimized, stock), {"__module__": __name__, "_stock_class": stock})
