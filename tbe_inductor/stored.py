"""What pickles from release 0.1.0 need. They name classes that are gone, and hold an optimizer's tables in those."""

import sys
from typing import Any


class TableBinding:
    """A Parameter of a `tbe.optim` optimizer."""

    name: str
    group: int
    weight: Any
    tables: list[Any]


class Orphan:
    """Stood in a binding for a table whose module had been deleted."""


class Accumulator:
    """Marked `in_backward=False`."""


Seat = TableBinding


def __getattr__(name: str) -> Any:
    """The built-in optimizers."""
    return getattr(sys.modules[f"{__package__}.optim._builtin"] if name[0].isupper() else object(), name)


for _name in ("ownership", "accumulation", "builtin"):
    sys.modules[f"{__package__}.optim.{_name}"] = sys.modules[__name__]


def optimizer_state(state: dict[str, Any]) -> dict[str, Any]:
    """What `FusedOptimizer.__setstate__` takes, from what any release has pickled."""
    if "_roster" not in state:
        return state
    bindings, seed = state["_roster"]
    members = [(b.name, b.group, b.weight, [t for t in b.tables if not isinstance(t, Orphan)]) for b in bindings]
    kept = {
        key: value for key, value in state.items() if key not in ("_roster", "_accumulator", "_constructed", "_norms")
    }
    return {"_in_backward": state.get("_accumulator") is None, **kept, "_members": (1, members, seed)}
