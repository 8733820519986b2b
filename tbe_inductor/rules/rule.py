"""A row update as a straight-line program on floats. Booleans are 0 and 1."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

REDUCTIONS = ("sum", "max")


class Scope(enum.IntEnum):
    """What a value varies with, and so how often a kernel computes it."""

    CONSTANT = 0
    TABLE = 1  # from hyperparameters and the step alone; computed once per table, in float64
    ROW = 2
    ELEMENT = 3


class Node(NamedTuple):
    op: str  # a key of the printers' tables, or "input" or "constant"
    args: tuple[int, ...]  # positions of earlier nodes
    scope: Scope
    value: str = ""  # an input's name, or a constant's repr


class State(NamedTuple):
    name: str
    rowwise: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """One row's update. `interned` gives one object per distinct rule, which ops then name by its `key`."""

    name: str
    hyperparameters: tuple[str, ...]  # the order in which a launch passes them
    state: tuple[State, ...]
    nodes: tuple[Node, ...]
    new_weight: int | None  # None only measures: the state is then indexed by the position of one of the row's ids
    new_state: tuple[int, ...]
    stochastic_rounding: bool

    by_key: ClassVar[dict[str, "Rule"]] = {}

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]

    def interned(self) -> "Rule":
        return self.by_key.setdefault(self.key, self)

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.new_state if self.new_weight is None else (self.new_weight, *self.new_state)

    @property
    def is_elementwise(self) -> bool:
        """Whether it treats each element alike, whichever row it is in."""
        has_rows = any(self.nodes[position].scope == Scope.ROW for position in self.per_row)
        return not has_rows and not any(state.rowwise for state in self.state)

    @property
    def reads_weight(self) -> bool:
        return any(self.nodes[position].value == "weight" for position in self.per_row)

    @property
    def max_gradient(self) -> int | None:
        """Which hyperparameter limits the output's gradient. The clamp precedes the sum, so it is not a node."""
        return self.hyperparameters.index("max_gradient") if "max_gradient" in self.hyperparameters else None

    def needed_for(self, results: Iterable[int], *scopes: Scope) -> list[int]:
        """The constants and the nodes of `scopes` that compute `results`, given the values of all other nodes."""
        needed, wanted = [], set(results)
        for position, node in reversed(list(enumerate(self.nodes))):
            if position in wanted and node.scope in (Scope.CONSTANT, *scopes):
                needed.append(position)
                wanted.update(node.args)
        return needed[::-1]

    @functools.cached_property
    def per_row(self) -> list[int]:
        """The nodes that are computed for every row."""
        return self.needed_for(self.outputs, Scope.ROW, Scope.ELEMENT)

    @functools.cached_property
    def per_table(self) -> list[int]:
        """The values that a table's rows share."""
        read = {*self.outputs, *(arg for position in self.per_row for arg in self.nodes[position].args)}
        return sorted(position for position in read if self.nodes[position].scope == Scope.TABLE)
