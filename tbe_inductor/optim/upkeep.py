"""What a step does for its keyed tables once it has updated them: it evicts ids, together with their state."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat.engine import traces_backward
from ..errors import UsageError
from ..launch.id_map import Kept, UpkeepPlan
from ..modules import custody
from ..modules.keyed_table import Keyed
from ..ops import held, owners
from ..runtime.commit import Commit
from ..runtime.launcher import launcher_for
from ..runtime.prepared import Prepared
from ..spec import Keys
from . import by_id
from .sleep import State, entries_of


class Upkeep:
    """Of one engine. Like that, it keeps no module alive, and none of the optimizer's state."""

    def __init__(self, engine: Any, is_rule: bool) -> None:
        self.engine, self.is_rule = weakref.proxy(engine), is_rule
        self.keys: dict[int, Keys] = {}  # by the tables' numbers
        self.buffers: dict[int, dict[str, Any]] = {}  # of their modules, in which `.to()` may replace the index
        self._versions: dict[int, int] = {}  # of their weights, as the last step left them
        self._plans: dict[tuple[int, ...], tuple[Prepared, list[UpkeepPlan]]] = {}

    def find_tables(self) -> list[tuple[int, Any]]:
        pairs = enumerate(self.engine.parameters())
        found = [(n, t) for n, w in pairs if (t := by_id.table_of(w)) and owners.of(w).is_rule == self.is_rule]  # type: ignore[union-attr]
        for _, table in found:
            custody.of(table).followers.add(self)
        return found

    def refresh(self) -> None:
        """Before the engine makes its seats."""
        found, all_state = self.find_tables(), self.engine.attributes["state"]
        groups = [group for group in self.engine.groups for _ in group["params"]] if found else []
        for number, table in found:
            if not self.is_rule and (obstacle := self.engine.obstacle(table.weight, groups[number])):
                raise UsageError(
                    f"Table {table.name!r} has keys, so only a fused step can train it, but {obstacle}. Change that, "
                    "or train the table with tbe.optim. Nothing was changed."
                )
            if by_id.is_packed(all_state.get(table.weight, {})):
                by_id.unpack(table, all_state[table.weight], self._first_values())
        self.keys = {number: table.keys for number, table in found}
        self.buffers = {number: _compat.own_buffers(table) for number, table in found}
        self._plans = {}

    def before_rows_change_hands(self, table: Keyed) -> None:
        if self.engine.optimizer is None:
            return
        with self.engine.lock:
            all_state = self.engine.attributes["state"]
            if state := all_state.get(table.weight):
                entries = by_id.packed(table, state)  # type: ignore[arg-type]
                self.engine.forget()
                if isinstance(state, State):
                    all_state[table.weight] = entries
                else:  # an optimizer that steps this one has the same dict
                    state.clear()
                    state.update(entries)

    def load(self, stored: Mapping[int, Mapping[str, Tensor]]) -> None:
        """For a `tbe.optim` optimizer, from the state of a state dict that has been checked."""
        for number, table in self.find_tables():
            if by_id.is_packed(stored[number]):
                self.engine.forget()
                state = self.engine.attributes["state"][table.weight]
                entries = {name: own.to(table.weight.device, copy=True) for name, own in stored[number].items()}
                state.clear()
                state.update(entries)

    def index(self, number: int) -> Tensor | None:
        return self.buffers[number]["index"] if number in self.buffers else None

    def indexes(self, numbers: Iterable[int] | None = None) -> list[Tensor]:
        """Dynamo traces this."""
        return [self.buffers[n]["index"] for n in (self.buffers if numbers is None else numbers) if n in self.buffers]

    def describe(self, number: int) -> Any:
        """For a traced step: a table's keys, and the first value of each state."""
        return (dataclasses.astuple(self.keys[number]), self._first_values()) if number in self.keys else None

    def add_to(self, commit: Commit, stepped: Iterable[int], grads: Sequence[Any]) -> None:
        """`grads` are by number."""
        if not self.keys or not (due := tuple(number for number in stepped if number in self.keys)):
            return
        parameters = self.engine.parameters()
        for number in due:
            if held.is_expired(grads[number]):
                raise UsageError(
                    f"Table {owners.of(parameters[number]).name!r} has keys, and a gradient that has been stepped "  # type: ignore[union-attr]
                    "already, or is from before a load or a reset. Its rows may now be other ids'. Call zero_grad() "
                    "after each of those. Nothing was changed."
                )
        written = [number for number in due if self._versions.get(number) != _compat.version(parameters[number])]
        if traces_backward():  # a graph counts its own write only as it ends
            written = [number for number in written if number not in self._versions]
        commit.afterwards += [functools.partial(held.expire, grads[number]) for number in due]
        commit.afterwards.append(functools.partial(self._run, due, written))

    def _first_values(self) -> dict[str, float]:
        first = 0 if self.is_rule else self.engine.attributes["defaults"].get("initial_accumulator_value")
        return {"sum": float(first)} if first else {}

    def _run(self, due: tuple[int, ...], written: Sequence[int]) -> None:
        """Torch may have made the state only now, if it has stepped a table by a dense gradient."""
        parameters, all_state = self.engine.parameters(), self.engine.attributes["state"]
        weights = [parameters[number] for number in due]
        states = [entries_of(all_state.get(weight, {})) for weight in weights]
        by_row = [own for state in states for name, own in state.items() if name != "step" and own is not None]
        tensors = [*weights, *self.indexes(due), *by_row]
        if due not in self._plans or not self._plans[due][0].fits(None, tensors):
            if len(self._plans) > len(self.keys):
                self._plans.clear()
            self._plans[due] = Prepared(None, tensors), self._plan(due, weights, states)
        for plan in self._plans[due][1]:
            plan.run()
        for table in filter(None, map(by_id.table_of, weights)):
            custody.of(table).count_step()
        for number in written:  # by the program, or before the first step
            state = entries_of(all_state.get(parameters[number], {}))
            by_id.table_of(parameters[number]).clear_vacant(self._by_row(state))  # type: ignore[union-attr]
        self._versions.update(zip(due, map(_compat.version, weights), strict=True))

    def _by_row(self, state: Mapping[str, Any]) -> list[tuple[Tensor, float]]:
        """Each tensor, with the value that a row starts from."""
        first = self._first_values()
        return [(own, first.get(name, 0.0)) for name, own in state.items() if by_id.is_by_row(name, own)]

    def _plan(self, due: Sequence[int], weights: Sequence[Tensor], states: Sequence[Any]) -> list[UpkeepPlan]:
        tables = []
        for number, weight, state in zip(due, weights, states, strict=True):
            by_row = self._by_row(state)
            if not all(_can_be_cleared(own, weight) for own, _ in by_row):
                raise UsageError(
                    "The optimizer's state of a table with keys must be contiguous float32, with a row for each of "
                    "the table's, so that it can be evicted. Write to it in place, or use load_state_dict()."
                )
            tables.append(Kept(self.keys[number], self.index(number), weight, by_row))
        by_device = itertools.groupby(tables, lambda table: table.weight.device)
        return [UpkeepPlan(launcher_for(device), list(own)) for device, own in by_device]


def _can_be_cleared(state: Tensor, weight: Tensor) -> bool:
    return (state.dtype, state.device, len(state)) == (
        torch.float32,
        weight.device,
        len(weight),
    ) and state.is_contiguous()
