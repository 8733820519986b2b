"""The optimizer's state dict: torch's, with a header that says what it belongs to."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import CheckpointError, Error
from . import by_id, settings
from .rule_engine import RuleEngine

FORMAT_VERSION = 1


def header(engine: RuleEngine) -> dict[str, Any]:
    for member in engine.members:
        engine.state(member)  # catches up with a table that was moved or replaced
    return {
        "format_version": FORMAT_VERSION,
        "optimizer": type(engine.optimizer).__name__,
        "tables": [(m.owner.name, 0 if m.owner.is_keyed else len(m.weight), m.weight.shape[1]) for m in engine.members],
        "seed": engine.seed,
    }


def by_number(engine: RuleEngine, stored: Any) -> Any:
    """Undoes `torch.distributed.checkpoint`'s `get_state_dict`, and returns any other state dict as it is.

    That names each table by its path in the model, and drops the header, for which this optimizer's own stands in.
    """
    if not isinstance(stored, Mapping) or stored.keys() != {"state", "param_groups"}:
        return stored
    paths = [path for group in stored["param_groups"] for path in group.get("params", ())]
    if not paths or not all(isinstance(path, str) for path in paths):
        return stored
    own, numbers = engine.optimizer.state_dict(), {path: number for number, path in enumerate(paths)}
    # It also leaves out the state of a frozen table.
    state = {n: own["state"][n] for n, member in enumerate(engine.members) if not member.weight.requires_grad}
    state.update({numbers[path]: entry for path, entry in stored["state"].items() if path in numbers})
    groups = [{**group, "params": [numbers[path] for path in group["params"]]} for group in stored["param_groups"]]
    return {**own, "state": state, "param_groups": groups}


def check(engine: RuleEngine, stored: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Refuses a state dict that does not fit. Otherwise pairs each tensor of the optimizer's with the stored one."""
    own = engine.optimizer.state_dict()
    if not isinstance(stored, Mapping) or not set(own) <= set(stored):
        raise _refusal(f"it needs the keys {list(own)}, as the state_dict() of a tbe.optim optimizer has")
    for key in ("format_version", "optimizer"):
        if stored[key] != own[key]:
            raise _refusal(f"its {key!r} is {stored[key]!r}, and this one's is {own[key]!r}")
    if not isinstance(stored["seed"], int | None):
        raise _refusal(f"its seed is {stored['seed']!r}, not an integer")
    if (tables := [tuple(table) for table in stored["tables"]]) != own["tables"]:
        raise _refusal(f"it has the tables (name, rows, dim) {tables}, and this optimizer has {own['tables']}")
    groups, own_groups = ([group.get("params") for group in d["param_groups"]] for d in (stored, own))
    if groups != own_groups:
        raise _refusal(f"it groups the tables as {groups}, and this optimizer as {own_groups}")
    for group in stored["param_groups"]:
        try:
            settings.read(group, engine.optimizer._options)
        except (KeyError, Error) as error:
            raise _refusal(f"an option of its parameter groups is missing or wrong: {error}") from error

    pairs = []
    for number, (name, *_) in enumerate(tables):
        if by_id.is_packed(like := own["state"][number]):
            by_id.check(engine.members[number].owner.module(), stored["state"].get(number, {}), like)
            continue
        for key, tensor in own["state"][number].items():
            found = stored["state"].get(number, {}).get(key)
            if (
                not isinstance(found, Tensor)
                or found.is_meta
                or (found.shape, found.dtype) != (tensor.shape, tensor.dtype)
            ):
                raise _refusal(f"table {name!r} needs {key!r} as {tensor.dtype} of shape {tuple(tensor.shape)}")
            pairs.append((tensor, found))
    return pairs


def _refusal(reason: str) -> CheckpointError:
    return CheckpointError(f"The optimizer's state dict does not fit: {reason}. Nothing was loaded.")
