"""`tbe.optimize` and `tbe.release`."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import _compat, callers
from ..errors import ArgumentTypeError, ConfigError, SlowPathWarning
from ..memory import gather_pages
from ..modules import watched
from ..modules.keyed_table import check_before_loading
from ..modules.stock import StockTable, unsupported
from ..ops import held, owners
from ..runtime.loader import unsupported_device
from ..spec import check_choice
from . import companions, exchange, formulas, optimized, slow, stepping
from .discovery import AnyTable, by_weight, excluded_tables, find_tables, module_of
from .fused import FusedOptimizer
from .replicas import refuse_fsdp


def optimize(
    model: nn.Module, optimizer: Any = None, *, rows: str = "all", exclude: nn.Module | Iterable[nn.Module] = ()
) -> Any:
    """Has the tables of `model` trained with no table-sized gradient, and to the same numbers. Returns `optimizer`.

    Any `torch.optim` optimizer that steps these tables from now on is fused, whoever makes it.

    Args:
        optimizer: A `torch.optim` optimizer, to take at once. It also steps, zeroes, schedules and saves any
            `tbe.optim` optimizer that holds tables of `model`.
        rows: "all", or "touched" to update only the rows that were looked up. That changes the numbers of a rule that
            moves other rows too: Adam, momentum, weight decay.
        exclude: Modules whose tables are left alone.
    """
    inner = optimizer
    while isinstance(getattr(inner, "optimizer", None), torch.optim.Optimizer):  # a trainer's wrapper
        inner = inner.optimizer
    if not isinstance(model, nn.Module) or not isinstance(inner, torch.optim.Optimizer | None):
        raise ArgumentTypeError(
            f"optimize() takes a model and its optimizer, not {type(model).__name__} and {type(optimizer).__name__}."
        )
    check_choice("rows", rows, ("all", "touched"))
    if isinstance(inner, FusedOptimizer):
        return optimizer
    model, excluded = _compat.graphs.uncompiled(model), excluded_tables(exclude)
    found = [table for table in find_tables(model) if table not in excluded]
    refuse_fsdp((table.name, module_of(table)) for table in found)
    rules = list(dict.fromkeys(table.optimizer for table in found if table.optimizer is not None))
    is_fused = inner is None or formulas.formula_for(type(inner)) is not None
    if rules and isinstance(inner, torch.optim.LBFGS):
        raise ConfigError("LBFGS evaluates the loss many times in a step, so it cannot step a tbe.optim optimizer.")
    if rows == "touched" and not is_fused:
        raise ConfigError(f'rows="touched" needs one of the optimizers that are fused, and not {type(inner).__name__}.')

    stepped = {id(weight) for group in (inner.param_groups if inner else ()) for weight in group["params"]}
    causes, holds_tables = {}, False
    for tied in by_weight(table for table in found if table.optimizer is None):
        is_stepped = inner is None or not stepped.isdisjoint(map(id, module_of(tied[0]).parameters()))
        holds_tables |= is_stepped
        owner = _own(tied, "" if is_fused or not is_stepped else optimized.unfused(inner))
        owner.touched_only = rows == "touched" if is_stepped else owner.touched_only
        if is_stepped and not owner.text and not owners.is_tiny(next(module_of(tied[0]).parameters())):
            causes[owner.name] = slow.Cause(owner.cause)
    if inner is not None and (rules or (is_fused and found)):
        tables = optimized.take(inner)
        tables.touched_only = rows == "touched"
        tables.forget()
        for rule in rules:
            companions.follow(tables, rule)
    check_before_loading(model)
    stepping.teach_dynamo()
    optimized.watch_optimizers()
    exchange.watch_ddp(model)
    if causes:
        slow.warn_of_dense(causes)
    elif not holds_tables and not rules:
        holder = "The model has no table" if inner is None else f"{type(inner).__name__} holds no table of this model"
        callers.warn(f"{holder}, so optimize() does nothing.", SlowPathWarning)
    return optimizer


def _own(tied: list[AnyTable], obstacle: str) -> owners.Owner:
    """Gives tables an owner. It has resigned if they are left to torch."""
    owner = tied[0].owner
    if owner is None or not owner.text:
        owner = owners.Owner(tied[0].name, module=weakref.ref(module_of(tied[0])))
    if obstacle := obstacle or next(filter(None, map(_obstacle, tied)), ""):
        owner.resign(obstacle)
    else:
        gather_pages(tied[0].weight)
    for table in tied:
        table.attach(owner)
    return owner


def _obstacle(table: AnyTable) -> str:
    if not isinstance(_compat.own_parameters(module_of(table)).get("weight"), nn.Parameter):
        return "its weight is computed"
    if not owners.is_parameter(table.weight):
        return f"its weight is a {type(table.weight).__name__}"
    if refusal := unsupported_device(table.weight.device):
        return refusal
    if isinstance(table, StockTable):
        return ((reason := unsupported(table.module)) and f"it has {reason}") or ""
    return "" if table.placement == "device" else f"it has placement={table.placement!r}, which only tbe.optim fuses"


def release(model: nn.Module) -> None:
    """Gives the tables of `model` back to torch, from `tbe.optimize` and from any `tbe.optim` optimizer."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"release() takes the model, not {type(model).__name__}.")
    tables = [table for table in find_tables(model) if table.owner is not None]
    weights = {id(weight): weight for table in tables for weight in module_of(table).parameters()}
    for table in tables:
        table.owner.resign()  # type: ignore[union-attr]
        table.attach(None)
    for engine in optimized.engines():
        own = engine.parameters()
        if not weights.keys().isdisjoint(map(id, own)) and not any(map(owners.of, own)):
            optimized.release(engine)
        else:
            engine.forget()
    for weight in weights.values():
        watched.unwatch(weight)
        if weight.grad is not None:
            weight.grad = held.ordinary(weight.grad)


def describe_updates(model: nn.Module) -> dict[str, str]:
    """How each table is updated, for `tbe.explain`."""
    tables = [table for table in find_tables(model) if any(own.requires_grad for own in module_of(table).parameters())]
    return {table.name: _describe(table) for table in tables}


def _describe(table: AnyTable) -> str:
    owner = table.owner
    if table.optimizer is not None:
        when = "backward()" if table.optimizer._in_backward else "step()"
        return f"tbe.optim.{type(table.optimizer).__name__}, on the touched rows, in {when}"
    if owner is None or not owner.text:
        return f"by torch, as {(owner and owner.cause) or 'no tbe.optimize() or tbe.optim has it'}"
    if (
        isinstance(table, StockTable)
        and not owner.touched_only
        and not table.module.sparse
        and owners.is_tiny(table.weight)
    ):
        return "by torch, as it is too small to gain, unless its lookup is compiled"
    engines = optimized.engines()
    places = ((own, group) for own in engines for group in own.groups if own.formula)
    engine, group = next((p for p in places if any(own is table.weight for own in p[1]["params"])), (None, {}))
    if engine is None:
        return "fused, by the optimizer that first steps it"
    name, formula = type(engine.optimizer).__name__, engine.formula_of(group)
    if cause := engine.obstacle(table.weight, group) or owner.cause:
        return f"{name}, with a gradient as large as the table, as {cause}"
    if formula.has_stamps and (formula.flags.weight_decay or formula.momentum()):
        rows = "all rows, for weight decay" if formula.flags.weight_decay else "the rows that momentum still moves"
        return f"{name}, fused, on {rows}"
    return f"{name}, fused, on the touched rows"
