"""Hands a held gradient's penalty to the rule, which adds it to every row as it does weight decay."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import engine
from ..errors import UsageError
from ..ops import held, penalty
from ..runtime.commit import Commit
from .engine import Grads, Group, Seat
from .formulas import Adam, Formula
from .torch_tables import TorchTables

_PATIENCE = 64  # steps without a penalty, after which a table's rule drops it


def _of(grad: Any) -> tuple[penalty.Penalty, ...]:
    return grad.content.penalties if isinstance(grad, held.HeldGradient) else ()


def admit(tables: TorchTables, wanted: list[int], grads: Grads) -> list[int]:
    """Notes which tables are penalised. Leaves out any whose penalty is not of the rows that it has now."""
    found = [number for number in wanted if _of(grads[number])]
    if not found and not tables.penalised:
        return wanted
    parameters, stale = tables.parameters(), set[int]()
    for number in found:
        basis = _of(grads[number])[0].basis
        basis.check()
        if tables.touched_only or not basis.is_current or basis.weight.data_ptr() != parameters[number].data_ptr():
            grads[number].ordinary("it was changed or stepped since a penalty on it was taken")
            stale.add(number)
    waited = {number: steps + 1 for number, steps in tables.penalised.items() if steps < _PATIENCE}
    tables.penalised = dict(sorted((waited | {number: 0 for number in found if number not in stale}).items()))
    return wanted if tables.touched_only else [number for number in wanted if number not in stale]


def with_factors(tables: TorchTables, grads: Grads, numbers: Any, groups: Sequence[Group]) -> Any:
    """The groups' numbers, and then for each penalised table those of its group and its two factors."""
    if not tables.penalised:
        return numbers
    device, positions = tables.parameters()[next(iter(tables.penalised))].device, tables.positions()
    hypers = numbers.to(device) if isinstance(numbers, Tensor) else tables.uploaded(numbers, device)
    by_group = hypers.view(len(groups), -1).unbind()
    factors = penalty.factors([_of(grads[number]) for number in tables.penalised], device)
    own = torch.cat([torch.stack([by_group[positions[number]] for number in tables.penalised]), factors], 1)
    return torch.cat([hypers, own.flatten()])


def keep_bases(tables: TorchTables, due: Sequence[int], grads: Grads, groups: Sequence[Group], commit: Commit) -> None:
    """The program may read a gradient after the step. The rows that its penalty was of are then worked out again."""
    if not penalty.has_bases():
        return
    positions, stepped = tables.positions(), {_of(grads[n])[0].basis: n for n in due if _of(grads[n])}
    for basis in penalty.bases_of(
        [weight for weight, grad in zip(tables.parameters(), grads, strict=True) if grad is not None]
    ):
        number = stepped.get(basis)
        # Only Adam moves by its state alone, and so can be undone whatever the penalty.
        if number is None or (tables.formula is not Adam and any(own.power == 1 for own in _of(grads[number]))):
            basis.keep()
            continue
        group, grad = groups[positions[number]], grads[number]
        formula = tables.formula_of(group, is_penalised=True)
        factors = [own._replace(basis=None) for own in _of(grad)]  # type: ignore[arg-type]
        step = formula, list(map(float, formula.numbers(group))), grad.with_parts(grad.content.parts), factors
        commit.afterwards.append(functools.partial(_note_step, basis, tables.seats[number], step))


def _note_step(basis: penalty.Basis, seat: Seat, step: tuple[Any, ...]) -> None:
    def undo() -> Tensor:
        if not _marks(seat).equal(marks) or not (is_traced or _compat.version(weight) == version):
            raise UsageError(penalty.LOST)
        return _undo(seat, *step)

    is_traced = engine.traces_backward()  # a graph counts its write only as it ends
    weight = basis.weight  # and not `basis`, which would be a cycle
    marks, version, basis.undo = _marks(seat), _compat.version(weight), undo


def _marks(seat: Seat) -> Tensor:
    """They change with nearly any write to a table or to its state."""
    target: Any = seat.target
    with _compat.without_subclasses():
        return torch.cat([penalty.sample_of(own) for own in (target.weight, *target.state) if own.dim() == 2])


def _undo(seat: Seat, formula: Formula, numbers: list[float], rows: Any, factors: Sequence[penalty.Penalty]) -> Tensor:
    target: Any = seat.target
    _, l2 = penalty.factors([factors], target.weight.device)[0]
    hyper = SimpleNamespace(**dict(zip(formula.options, numbers, strict=True)), l2=l2)
    hyper.step = target.torch_step.double()
    state = SimpleNamespace(**dict(zip(formula.state(), target.state, strict=False)))
    return formula.undo(target.weight.detach(), rows.ordinary("").to_dense(), state, hyper)
