"""`tbe.optimize` and `tbe.release`."""

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._compat import distributed
from ..errors import ArgumentTypeError, ConfigError, SlowPathWarning
from ..memory import gather_pages
from ..modules.stock import StockTable, unsupported
from ..ops import held, owners
from ..spec import TableSpec, check_choice
from . import formulas
from .exchange import IgnoredByDDP
from .fused import FusedOptimizer
from .optimized import Optimized, subclass
from .ownership import AnyTable, TableBinding, as_list, excluded_tables, find_tables
from .replicas import refuse_fsdp
from .torch_tables import Group, TorchTable, TorchTables


def optimize(
    model: nn.Module, optimizer: Any, *, rows: str = "all", exclude: nn.Module | Iterable[nn.Module] = ()
) -> Any:
    """Has `optimizer` step the tables of `model` with no table-sized gradient, and to the same numbers. Returns it.

    Args:
        optimizer: A `torch.optim` optimizer. It also steps, zeroes, schedules and saves any `tbe.optim` optimizer that
            holds tables of `model`.
        rows: "all", or "touched" to update only the rows that were looked up. That changes the numbers of a rule that
            moves other rows too: Adam, momentum, weight decay.
        exclude: Modules whose tables are left alone.
    """
    inner = optimizer
    while isinstance(getattr(inner, "optimizer", None), torch.optim.Optimizer):  # a trainer's wrapper
        inner = inner.optimizer
    if not isinstance(model, nn.Module) or not isinstance(inner, torch.optim.Optimizer):
        raise ArgumentTypeError(
            f"optimize() takes a model and its optimizer, not {type(model).__name__} and {type(optimizer).__name__}."
        )
    check_choice("rows", rows, ("all", "touched"))
    if isinstance(inner, FusedOptimizer):
        return optimizer
    exclude = as_list(exclude)
    excluded = excluded_tables(exclude)
    found = [table for table in find_tables(_unwrapped(model)) if table not in excluded]
    refuse_fsdp(found)
    companions = list(dict.fromkeys(t.owner.optimizer for t in found if isinstance(t.owner, TableBinding)))
    formula = formulas.formula_for(getattr(inner, "_stock_class", type(inner)))
    if companions and isinstance(inner, torch.optim.LBFGS):
        raise ConfigError("LBFGS evaluates the loss many times in a step, so it cannot step a tbe.optim optimizer.")
    if rows == "touched" and formula is None:
        raise ConfigError(f'rows="touched" needs one of the optimizers that are fused, and not {type(inner).__name__}.')

    own = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
    by_weight: dict[int, list[AnyTable]] = {}
    for table in found:
        if not isinstance(table.owner, TableBinding) and own.intersection(map(id, _module(table).parameters())):
            by_weight.setdefault(id(next(_module(table).parameters())), []).append(table)
    if not by_weight and not companions:
        message = f"{type(inner).__name__} holds no table of this model, so optimize() does nothing."
        warnings.warn(message, SlowPathWarning, stacklevel=2)
        return optimizer
    tables = _tables_of(inner, formula, rows == "touched") if formula or companions else None
    for modules in by_weight.values():
        _take(tables, modules, "" if formula else f"{type(inner).__name__} has a step of its own, which is not fused")
    for companion in companions:
        _follow(inner, companion, own)
    if tables:
        tables.retakes[id(model)] = functools.partial(
            _again, weakref.ref(_unwrapped(model)), list(map(weakref.ref, exclude))
        )
    if tables and tables.by_weight:
        ignored = distributed.ignored_names(_unwrapped(model))
        earlier = ignored.tables if isinstance(ignored, IgnoredByDDP) else []
        names = IgnoredByDDP(list(ignored), list(dict.fromkeys([*earlier, *tables.by_weight.values()])))
        distributed.set_ignored_names(_unwrapped(model), names)
    return optimizer


def _again(model: weakref.ref[nn.Module], excluded: list[weakref.ref[nn.Module]], optimizer: Any) -> None:
    """For the tables of a new parameter group."""
    if (alive := model()) is not None:
        exclude = [module for own in excluded if (module := own()) is not None]
        optimize(alive, optimizer, rows="touched" if optimizer._tbe.touched_only else "all", exclude=exclude)


def release(model: nn.Module) -> None:
    """Undoes `tbe.optimize`, for all optimizers that it has given tables of `model`."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"release() takes the model, not {type(model).__name__}.")
    owned = [table.owner for table in find_tables(model) if table.owner is not None]
    leaders = [own.optimizer if isinstance(own, TorchTable) else own.optimizer._tables.leader for own in owned]
    if owned and not any(leaders):
        warnings.warn(
            f"The tables {[own.name for own in owned]} belong to a tbe.optim optimizer, and go on being trained by it. "
            "tbe.release() only undoes tbe.optimize(). Call that optimizer's release().",
            stacklevel=2,
        )
    for optimizer in dict.fromkeys(leader for leader in leaders if isinstance(leader, Optimized)):
        for table in list(optimizer._tbe.by_weight.values()):
            optimizer._tbe.drop(table)
            for module in table.tables:
                if module.owner is table:
                    module.attach(None, None, "")
            if table.weight.grad is not None:
                table.weight.grad = held.ordinary(table.weight.grad)
        added = set(map(id, optimizer._tbe.added))
        for group in optimizer.param_groups:
            group["params"][:] = [parameter for parameter in group["params"] if id(parameter) not in added]
        for companion in vars(optimizer).pop("_tbe").companions:
            companion._tables.leader = None
        optimizer.__class__ = optimizer._stock_class


def describe_updates(model: nn.Module) -> dict[str, str]:
    """How each table is updated, for `tbe.explain`."""
    descriptions = {}
    for table in find_tables(model):
        owner, module = table.owner, _module(table)
        if isinstance(owner, TableBinding):
            when = "backward()" if owner.optimizer._in_backward else "step()"
            text = f"tbe.optim.{type(owner.optimizer).__name__}, on the touched rows, in {when}"
        elif isinstance(owner, TorchTable):
            text = _describe(owner)
        else:
            text = "by torch, as " + held.slow_causes.get(_spec(table)[:3], "no tbe.optimize() or tbe.optim has it")
        if any(parameter.requires_grad for parameter in module.parameters()):
            descriptions[table.name] = text
    return descriptions


def _describe(table: TorchTable) -> str:
    tables, name = table.optimizer._tbe, type(table.optimizer).__name__
    group: Group = next((g for g in table.optimizer.param_groups if any(p is table.weight for p in g["params"])), {})
    if cause := tables.obstacle(table, group) or held.slow_causes.get(table.spec[:3]):
        return f"{name}, with a gradient as large as the table, as {cause}"
    formula = tables.formula_of(group)
    if not formula.sweeps:
        return f"{name}, fused, on the touched rows"
    rows = "all rows, for weight decay" if formula.flags.weight_decay else "the rows that momentum still moves"
    return f"{name}, fused, on {rows}"


def _tables_of(optimizer: Any, formula: Any, touched_only: bool) -> TorchTables:
    if not isinstance(optimizer, Optimized):
        if _compat.has_schedulers_step(optimizer):  # which calls the old class's
            del optimizer.step
        optimizer.__class__ = subclass(optimizer.__class__)
        optimizer._tbe = TorchTables(optimizer, formula, touched_only)
    optimizer._tbe.version += optimizer._tbe.touched_only != touched_only
    optimizer._tbe.touched_only = touched_only
    return optimizer._tbe


def _take(tables: TorchTables | None, modules: list[AnyTable], obstacle: str) -> None:
    if tables and all(m.owner and m.owner is tables.by_weight.get(id(m.weight)) for m in modules):
        return
    spec = _spec(modules[0])
    held.slow_causes.pop(spec[:3], None)
    if obstacle := obstacle or next(filter(None, map(_obstacle, modules)), ""):
        held.warn_slow(spec, obstacle)
    elif tables:
        for module in modules:
            if module.owner is not None:
                module.owner.lose(module)
        table = tables.add(modules)
        gather_pages(table.weight)
        for module in modules:
            module.attach(table, None, owners.HELD)


def _obstacle(table: AnyTable) -> str:
    if not isinstance(_compat.own_parameters(table).get("weight"), nn.Parameter):
        return "its weight is computed"
    if type(table.weight) is not nn.Parameter:
        return f"its weight is a {type(table.weight).__name__}"
    if not isinstance(table, StockTable):
        return (
            "" if table.placement == "device" else f"it has placement={table.placement!r}, which only tbe.optim fuses"
        )
    return ((reason := unsupported(table.module)) and f"it has {reason}") or ""


def _follow(optimizer: Any, companion: FusedOptimizer, own: set[int]) -> None:
    if companion not in optimizer._tbe.companions:
        optimizer._tbe.companions.append(companion)
        companion._tables.follow(optimizer)
        if not companion._in_backward:  # GradScaler and trainers' clipping go by the parameter groups
            added = [weight for weight in companion._tables.weights() if id(weight) not in own]
            optimizer.param_groups[-1]["params"] += added
            optimizer._tbe.added += added


def _unwrapped(model: nn.Module) -> nn.Module:
    """So that a table has the same name, compiled or not."""
    return _compat.graphs.uncompiled(model)


def _module(table: AnyTable) -> nn.Module:
    return table.module if isinstance(table, StockTable) else table


def _spec(table: AnyTable) -> TableSpec:
    return TableSpec(table.name, table.weight.shape[0], table.weight.shape[-1], "sum", None)
