"""`step()` of an optimizer that `tbe.optimize` has seen, as Dynamo traces it. See `traced`.

Torch's own `step` breaks the graph on purpose, so dense parameters go through our formulas too.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import engine
from ..ops import held
from ..ops.training import TracedStep, TracedTable
from ..runtime.backward_queue import named_by
from . import formulas, traced
from .ownership import groups_of


def can_trace(optimizer: Any) -> bool:
    """Not if a gradient has come from outside the graph, held or sparse."""
    grads = [p.grad for group in groups_of(optimizer._tbe) for p in group["params"] if p.grad is not None]
    is_plain = not any(isinstance(grad, held.HeldGradient) or grad.is_sparse for grad in grads)
    return is_plain and optimizer._tbe.formula is not None and not hasattr(optimizer, "found_inf")


@torch.no_grad()
def step(optimizer: Any) -> None:
    tables, groups = optimizer._tbe, groups_of(optimizer._tbe)
    due = tuple(tuple(p.grad is not None for p in group["params"]) for group in groups)
    text, fused, dense, assumed = _prepare(tables.handle, due)
    for now, then in zip(_assumptions(tables), assumed, strict=True):
        # They are equal. This makes Dynamo guard on each, and unlike == leaves a float an input of the graph.
        if now < float(then) - 1e-12 or now > float(then) + 1e-12:
            raise AssertionError

    device = groups[0]["params"][0].device
    values = [traced.as_tensors(f.numbers(group), device) for f, group in zip(tables.formulas, groups, strict=True)]
    if fused:
        weights, state, _ = tables.tensors([number for _, number in fused])
        rows = {n: [*values[g], tables.count_of(w).add_(1).double()] for (g, n), w in zip(fused, weights, strict=True)}
        unused = rows[fused[0][1]]
        hypers = torch.stack([value for number in range(len(tables.tables)) for value in rows.get(number, unused)])
        grads = [weight.grad for weight in weights]
        torch.ops.tbe_inductor.update.default(tables.handle, weights, state, [], grads, hypers, text)
        for weight in weights:
            weight.grad = None  # as a result of the graph it would have to be made
    for g, position in dense:
        _step_dense(tables, tables.formulas[g], groups[g]["params"][position], values[g])
    for companion in tables.companions:
        traced.step(companion)


class _Values:
    """Dynamo cannot construct a SimpleNamespace."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


def _step_dense(tables: Any, formula: formulas.Formula, parameter: Tensor, values: list[Tensor]) -> None:
    count = tables.count_of(parameter).add_(1).double()
    hyper = _Values(dict(zip((*formula.options, "step"), (*values, count), strict=True)))
    old = {name: tables.state[parameter][name] for name in formula.state()}
    state = _Values(old)
    parameter.copy_(formula.update(parameter, parameter.grad, state, hyper))  # type: ignore[arg-type]
    for name, tensor in old.items():
        tensor.copy_(getattr(state, name))


def _assumptions(tables: Any) -> tuple[Any, ...]:
    """What `_prepare` goes by, beyond the tensors. That includes the decay which sleeping rows are waiting for."""
    groups = groups_of(tables)
    flags = [1 if flag else 0 for group in groups for flag in formulas.Flags.of(group)]
    return (
        tables.version,
        *flags,
        *(group["betas"][1] if "betas" in group else group.get("alpha", 0) for group in groups),
    )


@torch.compiler.assume_constant_result
def _prepare(handle: Tensor, due: tuple[tuple[bool, ...], ...]) -> tuple[Any, ...]:
    """`update`'s text, its tables' groups and numbers, other Parameters' groups and positions, and its assumptions."""
    tables = named_by(handle)
    optimizer, described, fused, dense = tables.optimizer, [], [], []
    _compat.note_step(optimizer)
    tables.formulas = list(map(tables.formula_of, optimizer.param_groups))
    for g, (group, formula) in enumerate(zip(optimizer.param_groups, tables.formulas, strict=True)):
        for position, weight in enumerate(group["params"]):
            if not due[g][position] or any(id(weight) in map(id, c._tables.weights()) for c in tables.companions):
                continue
            table = tables.by_weight.get(id(weight))
            if table and (obstacle := tables.obstacle(table, group)):
                held.warn_slow(table.spec, obstacle)
                tables.hand_back(table)
                table = None

            if table is None:
                tables.init_state(weight, group, formula)
                dense.append((g, position))
            else:
                tables.make_ready(table, group, formula, formula.decay_rates(group))
                fused.append((g, table.number))
            count = tables.count_of(weight)
            count.data = count.data.to(weight.device)  # or its increment would cut a CUDA graph
            for tensor in (count, *tables.state.get(weight, {}).values(), table and table.stamps):
                if isinstance(tensor, Tensor):
                    engine.mark_static(tensor)
    for _, number in fused:
        target, (sweep, visits_all) = tables.updater.targets[number], tables.sweeps.get(number, (None, False))
        described.append(
            TracedTable(number, target.rule.key, target.first_hyper, False, sweep and sweep.rule.key, visits_all)
        )
    on_host = len({tables.tables[number].weight.device for _, number in fused}) > 1
    text = TracedStep(False, on_host, described, [number for _, number in fused]).text
    return text, tuple(fused), tuple(dense), tuple(map(str, _assumptions(tables)))
