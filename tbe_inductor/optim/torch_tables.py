"""The tables of a `torch.optim` optimizer: their rules, and their state in torch's form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import callers
from ..errors import CheckpointError, ShapeError, SlowPathWarning
from ..launch import Target
from ..memory import empty_like
from ..ops import owners
from ..runtime.loader import unsupported_device
from ..spec import TableSpec
from ..templates import RowType, Sweep
from . import by_id, formulas
from .engine import Engine, Group, Seat
from .formulas import Formula
from .sleep import Clock, State, entries_of

_OFTEN = 20  # steps in a row


class TorchTables(Engine):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self.formula: Any = formulas.formula_for(type(optimizer))  # None if the class has a step of its own
        self.touched_only = False
        self.clocks: dict[int, Clock] = {}
        self.counts: dict[int, Tensor] = {}  # of steps, where torch has no tensor of them
        self.penalised: dict[int, int] = {}  # tables whose rules take a penalty, and the steps since they had one
        self._has_warned_of_watching = False

    def forget(self) -> None:
        super().forget()
        self.owners: dict[int, owners.Owner] = {}  # of all that are tables
        self.left: dict[int, str] = {}  # Parameters that are torch's to step, with the reason if they are tables
        self._kept: list[tuple[Tensor, dict[str, Any], Sequence[str]]] = []  # each seat's weight, state and its names
        self._sleepers: dict[int, State] = {}

    def release(self) -> None:
        self.forget()
        state = self.attributes["state"]
        state.update({weight: dict(own) for weight, own in state.items() if isinstance(own, State)})

    def formula_of(self, group: Group, is_penalised: bool = False) -> Formula:
        flags = formulas.Flags.of(group, self.formula.flag_names)
        return formulas.interned(self.formula, flags, self.touched_only, is_penalised)

    def obstacle(self, weight: Tensor, group: Group) -> str:
        """What keeps the kernels from stepping this table, whatever its gradient."""
        if weight.dtype != torch.float32:
            return f"it is {weight.dtype}, in which torch also keeps its state"
        if reason := unsupported_device(weight.device) or ("" if weight.is_contiguous() else "it is not contiguous"):
            return reason
        if group.get("differentiable") or any(isinstance(beta, Tensor) for beta in group.get("betas", ())):
            return "its group is differentiable, or has tensors for betas"
        if group.get("capturable"):
            return "its group is capturable, and a CUDA graph cannot replay our host's part of a step"
        return "its optimizer lists it twice" if sum(own is weight for own in group["params"]) > 1 else ""

    def positions(self) -> list[int]:
        """Of each Parameter's group."""
        return [position for position, group in enumerate(self.groups) for _ in group["params"]]

    def hide_state(self, due: Sequence[int]) -> None:
        """Lets the rows of these tables sleep again, if the program has let go of their state."""
        shown = [state for number in due if (state := self._sleepers.get(number)) is not None and state.is_shown]
        if looked_at := [state for state in shown if state.is_due_to_hide()]:
            self.forget()
            for state in looked_at:
                state.hide()
        if not self._has_warned_of_watching and any(own.shown_steps >= _OFTEN and own.is_shown for own in shown):
            self._has_warned_of_watching = True
            message = (
                "optimizer.state is read after every step, or the program has kept one of its tensors, as in a "
                "checkpoint that it has loaded. Each step then updates all rows of a table, so that its state stays "
                "current. `del` what was kept."
            )
            callers.warn(message, SlowPathWarning)

    def _is_settled(self, wanted: set[int]) -> bool:
        return not wanted.difference(self.seats, self.left)

    def _dependencies(self, groups: Sequence[Group]) -> tuple[object, Sequence[Any]]:
        state, formulas = self.attributes["state"], list(map(self.formula_of, groups))
        options = [
            (f, f.decay_rates(g), g.get("capturable"), *map(id, g["params"]))
            for f, g in zip(formulas, groups, strict=True)
        ]
        entries = [id(state.get(weight)) for weight, _, names in self._kept if names]
        tensors = [entries_of(own).get(name) for _, own, names in self._kept for name in names]
        return (options, entries, list(self.penalised)), [*(weight for weight, _, _ in self._kept), *tensors]

    def _make_seats(self, groups: Sequence[Group], wanted: set[int]) -> dict[int, Seat]:
        """A table that is not wanted keeps its seat, unless that would make state which torch has not made."""
        members, width = list(zip(self.parameters(), self.positions(), strict=True)), len(self.formula.options)
        stateless = [not self.formula_of(group).state() for group in groups]
        kept = {
            n
            for n, (w, g) in enumerate(members)
            if n in self.seats and (stateless[g] or self.attributes["state"].get(w))
        }
        seats, self.left, self._kept, self._sleepers = {}, {}, [], {}
        self.owners = {number: owner for number, (weight, _) in enumerate(members) if (owner := owners.of(weight))}
        # A penalised table has numbers of its own, after those of the groups.
        first_hypers = {number: len(groups) * width + i * (width + 2) for i, number in enumerate(self.penalised)}
        for number in sorted(wanted | kept):
            weight, g = members[number]
            if number not in self.owners:
                self.left[number] = ""
            elif obstacle := self.obstacle(weight, groups[g]) or self._foreign_state(weight):
                self.left[number] = obstacle
            else:
                seats[number] = self._seat(number, weight, groups[g], first_hypers.get(number, g * width))
        return seats

    def _seat(self, number: int, weight: Tensor, group: Group, first_hyper: int) -> Seat:
        formula, all_state = self.formula_of(group, number in self.penalised), self.attributes["state"]
        name, names, is_new = self.owners[number].name, formula.state(), weight not in all_state
        count = self.init_state(number, weight, group, formula, name)
        state, clock, index = all_state[weight] if names else {}, None, self.upkeep.index(number)
        if formula.has_stamps:
            clock = self.clocks.get(number)
            is_own = isinstance(state, State) and state.clock is clock
            if not (
                clock and clock.fits(weight, formula, group) and clock.id_index is index and is_own == formula.sleeps
            ):
                clock = self.clocks[number] = Clock(weight, formula, group, is_new, index)
                if formula.sleeps:
                    state = all_state[weight] = _adopted(state, clock, is_new)
        if isinstance(state, State) and state.clock is not clock:
            state = all_state[weight] = dict(state)
        tensors = [entries_of(state)[own] for own in names]
        if wrong := [own for own, tensor in zip(names, tensors, strict=True) if tensor.shape != weight.shape]:
            raise ShapeError(f"The optimizer's state {wrong} of table {name!r} is not of the table's shape.")
        if isinstance(state, State):
            self._sleepers[number] = state
        self._kept.append((weight, state, (*names, *["step"] * (number not in self.counts)) if names else ()))

        dim, ticks, stamps = weight.shape[1], clock and clock.ticks, [clock.stamps] if clock else []
        target = Target(weight, formula.rule(dim), ticks, [*tensors, *stamps], None, first_hyper, None, count, index)
        return Seat(TableSpec(name, len(weight), dim), weight.device, target._replace(passes=formula.passes(dim)))

    def _foreign_state(self, weight: Tensor) -> str:
        for name, own in entries_of(self.attributes["state"].get(weight, {})).items():
            is_like = not isinstance(own, Tensor) or own.dtype == weight.dtype
            if not is_like or (name != "step" and isinstance(own, Tensor) and not _is_plain(own, weight.device)):
                return f"its optimizer's state {name!r} is not a contiguous float32 tensor on its device"
        return ""

    @torch.inference_mode(False)
    def init_state(self, number: int, weight: Tensor, group: Group, formula: Formula, name: str) -> Tensor:
        """Makes what torch would at a Parameter's first step. Returns the float32 count of its steps."""
        names = formula.state()
        state = self.attributes["state"][weight] if names else {}
        missing = [own for own in (*["step"] * formula.counts_steps, *names) if entries_of(state).get(own) is None]
        if missing and state and formula.counts_steps:
            raise CheckpointError(
                f"The optimizer's state of {name!r} lacks {missing}. Load a state dict that has them."
            )
        for own in missing:
            if own == "step":
                state[own] = (
                    0 if self.formula is formulas.SparseAdam else torch.zeros((), dtype=torch.float32, device="cpu")
                )
            else:
                first = self.attributes["defaults"].get("initial_accumulator_value", 0)
                is_keyed = number in self.upkeep.keys
                state[own] = by_id.blank(weight, weight.shape, first) if is_keyed else empty_like(weight).fill_(first)
        for own in names:
            if entries_of(state)[own].is_sparse:
                state[own] = state[own].to_dense()
        if isinstance(count := state.get("step"), Tensor) and self.formula.counts_steps:
            if count.device != weight.device:  # a kernel advances it, unless the batch is bad
                count.data = count.data.to(weight.device)
            return count
        # Torch's SGD starts its momentum from the first gradient.
        if missing or number not in self.counts or self.counts[number].device != weight.device:
            self.counts[number] = torch.tensor(float(not missing), dtype=torch.float32, device=weight.device)
        return self.counts[number]

    def kernels(self, backend: str) -> tuple[dict[int, RowType], list[Sweep]]:
        groups = self.groups if self.formula else ()
        tables = [(w, self.formula_of(group)) for group in groups for w in group["params"] if owners.of(w)]
        sweeps = [
            Sweep(backend, weight.shape[1], passes)
            for weight, formula in tables
            if not owners.of(weight).is_rule and (passes := formula.passes(weight.shape[1]))  # type: ignore[union-attr]
        ]
        return {id(w): RowType(w.shape[1], w.dtype, formula.rule(w.shape[1])) for w, formula in tables}, sweeps


def _adopted(entries: dict[str, Any], clock: Clock, is_new: bool) -> State:
    """A state that the program may have kept stays the same object."""
    if isinstance(entries, State):
        entries.show()
        entries.clock = clock
        return entries
    return State.of(entries, clock, is_new)


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    return type(tensor) is Tensor and tensor.device == device and (tensor.is_sparse or tensor.is_contiguous())
