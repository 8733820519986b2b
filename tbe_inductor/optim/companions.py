"""The `tbe.optim` optimizers that a `torch.optim` one steps, zeroes, schedules and saves too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from . import checkpoint
from .torch_engine import TorchEngine

KEY = "tbe_optimizers"


def follow(leader: TorchEngine, companion: Any) -> None:
    if companion not in leader.companions:
        companion._tbe.follow(leader)
        _join(leader, companion)


def _join(leader: TorchEngine, companion: Any) -> None:
    """GradScaler, trainers' clipping and distributed checkpoints all go by the groups, so the tables join the last."""
    own = set(map(id, leader.parameters()))
    added = [weight for weight in companion._tbe.parameters() if id(weight) not in own]
    leader.companions.append(companion)
    leader.added += added
    leader.groups[-1]["params"] += added
    if "param_names" in leader.groups[-1]:
        leader.groups[-1]["param_names"] += [f"{KEY}.{number}" for number in range(len(added))]
    _share_state(leader)


def dismiss(leader: TorchEngine) -> None:
    added = set(map(id, leader.added))
    for group in leader.groups:
        kept = [id(weight) not in added for weight in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = [own for own, is_kept in zip(group[key], kept, strict=True) if is_kept]
    for companion in leader.companions:
        companion._tbe.leader = None
        for weight in companion._tbe.parameters():
            leader.attributes["state"].pop(weight, None)


def pickled(leader: TorchEngine) -> tuple[Any, ...]:
    return 1, leader.companions, [companion._tbe.rates for companion in leader.companions], leader.added


def unpickle(leader: TorchEngine, _version: int, companions: Sequence[Any], rates: Any, added: list[Tensor]) -> None:
    leader.added = added
    for companion, own in zip(companions, rates, strict=True):
        companion._tbe.leader, companion._tbe.rates = leader, own
        _join(leader, companion)


def _share_state(leader: TorchEngine) -> None:
    """Not before the first step: a distributed checkpoint has torch make its own state only if there is none at all."""
    steps = (state["step"] for companion in leader.companions for state in companion.state.values())
    if leader.attributes["state"] or any(step.is_meta or step for step in steps):
        leader.share_state()


def add_state(optimizer: Any, state_dict: dict[str, Any]) -> None:
    if companions := optimizer._tbe.companions:
        state_dict[KEY] = [companion.state_dict() for companion in companions]


def take_state(optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any] | None:
    """Checks the companions' part of a state dict, and takes it out: torch would cast it to the tables' dtypes."""
    leader: TorchEngine = optimizer._tbe
    stored = state_dict.pop(KEY, None)
    if not leader.companions and not stored:
        return None
    groups = _with_added(leader, state_dict["param_groups"])
    keys = dict(zip(map(id, leader.parameters()), (key for group in groups for key in group["params"]), strict=False))
    state = dict(state_dict["state"])
    entries = [[state.pop(keys.get(id(w)), None) for w in own._tbe.parameters()] for own in leader.companions]
    if stored is None and any(map(any, entries)):  # a distributed checkpoint keeps only the state by Parameter
        stored = list(map(_with_entries, leader.companions, entries))
    if len(stored or ()) != len(leader.companions):
        raise CheckpointError(
            f"The state dict has the state of {len(stored or ())} tbe.optim optimizers, and this optimizer steps "
            f"{len(leader.companions)}. Construct the same ones before tbe.optimize(). Nothing was loaded."
        )
    for companion, own in zip(leader.companions, stored, strict=True):
        checkpoint.check(companion._tbe, own)
    leader.loading = stored
    return {**state_dict, "state": state, "param_groups": groups}


def load_state(optimizer: torch.optim.Optimizer) -> None:
    leader: TorchEngine = vars(optimizer)["_tbe"]
    stored, leader.loading = leader.loading, []
    for companion, own in zip(leader.companions, stored, strict=True):
        companion.load_state_dict(own)
    _share_state(leader)
    leader.forget()


def _with_entries(companion: Any, entries: Sequence[Any]) -> dict[str, Any]:
    """A frozen table has none, and keeps its state."""
    own = companion.state_dict()
    return {**own, "state": {number: entry or own["state"][number] for number, entry in enumerate(entries)}}


def _with_added(leader: TorchEngine, groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Release 0.1.0 left the tables of an optimizer with `in_backward=True` out of the groups."""
    added = set(map(id, leader.added))
    filled = list(groups)
    for position, (own, stored) in enumerate(zip(leader.groups, groups, strict=False)):
        if 0 < (lacking := len(own["params"]) - len(stored["params"])) <= sum(id(w) in added for w in own["params"]):
            filled[position] = {**stored, "params": [*stored["params"], *(f"{KEY}.{i}" for i in range(lacking))]}
    return filled
