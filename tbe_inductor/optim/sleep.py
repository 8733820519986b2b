"""Keeps sleeping rows out of the program's sight.

The state of a sleeping row is behind torch's. So rows sleep only while the program cannot reach the state's tensors
but through their dict, which wakes all rows when it is read. From then on none falls asleep, until a step finds that
the program has let go of every tensor over that memory.
"""

import collections
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..launch import SweepPlan, Target
from ..memory import empty_like
from ..runtime import loader
from ..runtime.handles import named_by, new_handle
from ..runtime.launcher import launcher_for
from . import by_id
from .formulas import Formula

_SELDOM = 64  # steps between two looks at a state that the program has kept


class Clock:
    """A table's own count of steps, and its rows' stamps. The program may edit torch's count, which stops at 2**24."""

    @torch.inference_mode(False)
    def __init__(
        self,
        weight: Tensor,
        formula: Formula,
        group: Mapping[str, Any],
        is_asleep: bool,
        id_index: Tensor | None = None,
    ) -> None:
        self.formula, self.rates, self.shape = formula, formula.decay_rates(group), weight.shape
        self.signature = repr((formula.flags, formula.touched_only, formula.is_penalised, self.rates))
        self.numbers = list(map(float, formula.numbers(group)))
        # The count, whether the program is watching, and the count at which resting rows last had their weight decay.
        self.ticks = torch.tensor([0, not is_asleep, 0], device=weight.device)
        self.id_index, stamp = id_index, -1.0 if is_asleep else 1.0
        if id_index is None:
            self.stamps = torch.full(weight.shape[:1], stamp, dtype=torch.float32, device=weight.device)
        else:
            self.stamps = by_id.first_stamps(weight, id_index, stamp)

    def fits(self, weight: Tensor, formula: Formula, group: Mapping[str, Any]) -> bool:
        is_alike = self.shape == weight.shape and self.stamps.device == weight.device
        return is_alike and self.formula is formula and self.rates == formula.decay_rates(group)

    def copy_of(self, state: Tensor) -> Tensor:
        return empty_like(state).copy_(state) if self.id_index is None else by_id.copy_rows(state, self.id_index)

    def alarm(self, state: Sequence[Tensor]) -> Callable[[], None]:
        """A call that wakes all rows. It is one kernel, so that it can come from any thread, and between any two."""
        waking, unused = self.formula.waking(self.shape[1]), self.stamps[:1]
        target = Target(state[0], waking.rule, self.ticks, [*state, self.stamps], torch_step=unused, passes=(waking,))
        plan = SweepPlan(launcher_for(self.stamps.device), [target])
        loader.load(*plan.sources)  # now, and not in a signal handler
        hypers, watched = torch.tensor(self.numbers, dtype=torch.float64, device=self.stamps.device), self.ticks[1]

        def wake() -> None:
            watched.fill_(1)
            plan.run(hypers)

        return wake


_Dict: Any = dict  # mypy finds no order for the two bases below


class State(MutableMapping[str, Any], _Dict):
    """`optimizer.state[weight]` of a table whose rows sleep. A copy or a pickle of it is an ordinary dict.

    As a dict it has only the keys, so that nothing reaches the values unnoticed.
    """

    entries: dict[str, Any]
    handle: Tensor
    clock: Clock | None = None
    is_shown = True
    is_pinned = False  # a compiled graph reads it
    unread_steps = shown_steps = 0  # since the program last read it, and since it was hidden
    _wake: Callable[[], None] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(state)(...)`, by which trainers move a state, gives a plain dict."""
        return dict(*args, **kwargs)

    @staticmethod
    def of(entries: Mapping[str, Any], clock: Clock, is_new: bool) -> "State":
        """With `is_new`, nothing else has the tensors of `entries`."""
        self = _Dict.__new__(State)
        _Dict.update(self, dict.fromkeys(entries))
        self.entries = dict(entries)
        self.clock, self.handle = clock, new_handle(self)
        if is_new:
            self.is_shown, self._wake = False, clock.alarm(self.tensors())
        return self

    def tensors(self) -> list[Tensor]:
        """For our own use."""
        return [self.entries[name] for name in self.clock.formula.state()]  # type: ignore[union-attr]

    def show(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            _pin(self.handle)
            assert self.is_pinned  # for Dynamo to guard on
            return
        self.unread_steps = 0
        if not self.is_shown:
            if wake := self._wake:
                wake()
            self.is_shown, self._wake = True, None

    def is_due_to_hide(self) -> bool:
        """Counts a step. A look costs a copy of the state, so it is rare if the program keeps reading or holding it."""
        steps, self.unread_steps, self.shown_steps = self.unread_steps, self.unread_steps + 1, self.shown_steps + 1
        return steps > 0 and not self.is_pinned and (steps & (steps - 1) == 0 or steps % _SELDOM == 0)

    @torch.inference_mode(False)
    def hide(self) -> None:
        """Unless the program has one of the tensors. Nothing else of ours may have any."""
        clock: Any = self.clock
        self.is_shown = False  # first, so that a read from another thread or a signal handler shows it again
        is_hidden = False
        try:
            if all(map(self._take_back, clock.formula.state())):
                self._wake = clock.alarm(self.tensors())
                clock.ticks[1] = 0
                is_hidden = not self.is_shown
        finally:
            if is_hidden:
                self.shown_steps = 0
            else:
                self.is_shown, self._wake = True, None
                clock.ticks[1] = 1

    def _take_back(self, name: str) -> bool:
        """Lets go of a tensor, and then of its memory, to see whether either lives on. If so it stays the state."""
        tensor = self.entries[name]
        if type(tensor) is not Tensor or (tensor.is_cpu and tensor.is_shared()):
            return False
        marks, offset = vars(tensor), tensor.storage_offset()
        seen, memory = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self.entries[name] = tensor.data
        del tensor
        if (kept := seen()) is None:
            kept = self.clock.copy_of(self.entries[name])  # type: ignore[union-attr]
            vars(kept).update(marks)
            self.entries[name] = kept
            if (storage := memory()) is None:
                return True
            kept.set_(storage, offset, kept.shape, kept.stride())
        self.entries[name] = kept
        return False

    def __getitem__(self, name: str) -> Any:
        value = self.entries[name]  # first, so that `hide` either sees it held or is undone
        if name != "step":
            self.show()
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self.show()
        self.entries[name] = value
        _Dict.__setitem__(self, name, None)

    def __delitem__(self, name: str) -> None:
        self.show()
        del self.entries[name]
        _Dict.__delitem__(self, name)

    def __iter__(self) -> Iterator[str]:
        """Python copies a dict by its own methods only if this one is overridden."""
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.entries)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __ior__(self, other: Any) -> "State":
        self.update(other)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """`weights_only=True` loads an OrderedDict from a call, and no dict."""
        return collections.OrderedDict, (), None, None, iter(list(self.items()))


_compat.treat_as_dict(State)


def entries_of(state: dict[str, Any]) -> dict[str, Any]:
    """For our own use: reading these wakes no row."""
    return state.entries if isinstance(state, State) else state


@torch.compiler.assume_constant_result
def _pin(handle: Tensor) -> None:
    state = named_by(handle)
    state.is_pinned = True
    state.show()
