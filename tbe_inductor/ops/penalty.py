"""A penalty on a whole table: the sum of its squares or of its absolute values. Its gradient is held as one number."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..errors import UsageError

_BLOCK, _CACHED, _SAMPLE = 4096, 1 << 18, 256  # elements
LOST = (
    "A table or its optimizer's state was changed in place after a penalty on the table was taken, so the penalty's "
    "gradient is lost. Call `weight.grad = weight.grad + 0` before that change, or pass the table's module in exclude=."
)

_bases: weakref.WeakValueDictionary[tuple[int, int], "Basis"] = weakref.WeakValueDictionary()


class Basis:
    """A table as it was when a penalty was taken. It is copied only if that is wanted after the table has changed."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.version = weight, _compat.version(weight)
        self.undo: Callable[[], Tensor] | None = None  # gives the rows as they were before the step that used them
        self.copy: Tensor | None = None
        self.sample = sample_of(weight)

    @staticmethod
    def of(weight: Tensor) -> "Basis":
        with _compat.without_subclasses():
            key = weight.data_ptr(), _compat.version(weight)
            if (basis := _bases.get(key)) is None or not basis.is_current:
                basis = _bases[key] = Basis(weight.detach())
        return basis

    @property
    def is_current(self) -> bool:
        return self.undo is None and self.copy is None and _compat.version(self.weight) == self.version

    @torch.no_grad()
    def rows(self) -> Tensor:
        if self.undo is not None:
            self.copy, self.undo = self.undo(), None
        if self.copy is None and not self.is_current:
            raise UsageError(LOST)
        return self.weight if self.copy is None else self.copy

    def check(self) -> None:
        """Looks for a write through an alias, which torch does not count. On a GPU that would be a wait."""
        if self.weight.is_cpu and self.is_current and not self.sample.equal(sample_of(self.weight)):
            raise UsageError(LOST)

    def keep(self) -> None:
        """The table is about to change."""
        if self.undo is not None:
            with contextlib.suppress(UsageError):  # which is for whoever reads the gradient
                self.rows()
        elif self.is_current:
            self.copy = self.weight.clone()


def sample_of(tensor: Tensor) -> Tensor:
    """The bits of some elements from all over a contiguous float32 tensor."""
    bits, step = tensor.view(torch.int32), tensor.numel() // _SAMPLE | 1
    return bits.as_strided([-(-bits.numel() // step)], [step]).clone()


def has_bases() -> bool:
    return bool(_bases)


def bases_of(weights: Sequence[Tensor]) -> list[Basis]:
    addresses = {weight.data_ptr() for weight in weights if _compat.is_plain(weight)} if _bases else ()
    return [basis for (address, _), basis in list(_bases.items()) if address in addresses] if addresses else []


class Penalty(NamedTuple):
    """Stands for `coefficient * scale` times the table, or if `power` is 1 times its signs."""

    basis: Basis
    power: int
    coefficient: Tensor  # 0-d
    total: Tensor | None  # the sum of the table's elements to that power, if it is known
    scale: Tensor | None = None

    @property
    def factor(self) -> Tensor:
        return self.coefficient if self.scale is None else self.coefficient * self.scale

    def dense(self) -> Tensor:
        rows = self.basis.rows()
        return rows.sign().mul_(self.factor) if self.power == 1 else rows * self.factor


def merged(penalties: Sequence[Penalty]) -> tuple[Penalty, ...] | None:
    """At most one of each power. None if they are of different tables."""
    if any(own.basis is not penalties[0].basis for own in penalties):
        return None
    by_power: dict[int, Penalty] = {}
    for own in penalties:
        if (first := by_power.get(own.power)) is not None:
            own = own._replace(coefficient=first.factor + own.factor, scale=None)
        by_power[own.power] = own
    return tuple(by_power.values())


def factors(tables: Sequence[Sequence[Penalty]], device: torch.device) -> Tensor:
    """For each table, in float64, those of its signs and of its rows."""
    zero, one = torch.arange(2, dtype=torch.float32, device=device)
    slots = [next((own for own in penalties if own.power == power), None) for penalties in tables for power in (1, 2)]
    coefficients = torch.stack([zero if own is None else own.coefficient.to(device) for own in slots])
    scales = torch.stack([one if own is None or own.scale is None else own.scale.to(device) for own in slots])
    return (coefficients * scales).view(-1, 2).double()


def squared_norms(tables: Sequence[Sequence[Penalty]], factors: Tensor) -> Tensor:
    """Of the penalties' gradients. A sum of squares has already read the table for it."""
    zero, sums = factors.new_zeros((), dtype=torch.float32), []
    for penalties in tables:
        known = {
            own.power: total_of(own.basis.rows(), own.power) if own.total is None else own.total for own in penalties
        }
        nonzero = penalties[0].basis.rows().count_nonzero().float() if 1 in known else zero
        sums += [nonzero, known.get(1, zero), known.get(2, zero)]
    (l1, l2), (nonzero, absolutes, squares) = factors.T, torch.stack(sums).view(-1, 3).T
    return l1 * l1 * nonzero + 2 * l1 * l2 * absolutes + l2 * l2 * squares


def total_of(weight: Tensor, power: int) -> Tensor:
    """One read of the table, with no temporary of its size. It goes by blocks, as one long float32 sum would drift."""
    if not _compat.is_plain(weight):  # Inductor fuses these
        return (weight.abs() if power == 1 else weight.square()).sum()
    flat = weight.reshape(-1)
    if power == 1 and weight.is_cpu:  # where torch's 1-norm is not vectorised
        return torch.stack([part.abs().sum() for part in flat.split(_CACHED)]).sum()
    blocks, rest = flat.split([len(flat) - len(flat) % _BLOCK, len(flat) % _BLOCK])
    norms = [torch.linalg.vector_norm(part, power, 1) for part in (blocks.view(-1, _BLOCK), rest[None])]
    return torch.cat(norms).pow_(power).sum()
