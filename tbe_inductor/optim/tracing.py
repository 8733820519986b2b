"""Wraps an optimizer's `update` in the options that all optimizers take, and traces it."""

import weakref
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentTypeError, RuleError
from ..rules import Rule, trace
from .settings import Shape


def check_declarations(optimizer: Any, defaults: Mapping[str, Any], weight_decay: float, mode: str) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer.elementwise_state, str) or isinstance(optimizer.rowwise_state, str):
        raise RuleError(f"{name}: elementwise_state and rowwise_state must be tuples of names, not strings.")
    for names in ([*optimizer.elementwise_state, *optimizer.rowwise_state], list(defaults)):
        if len({"step", *names}) <= len(names) or not all(n.isascii() and n.isidentifier() for n in names):
            raise RuleError(f"{name}: the names {names} must be distinct identifiers, and 'step' is taken.")
    if "lr" not in defaults:
        raise RuleError(f"{name}: defaults must hold 'lr'.")
    if "weight_decay" in defaults and (weight_decay or (mode != "l2" and "weight_decay_mode" not in defaults)):
        raise ArgumentTypeError(f"{name} applies weight decay in its own way, and takes no other option for it.")


def trace_rule(optimizer: Any, shape: Shape, dim: int, narrow: bool) -> Rule:
    """The rule for rows of width `dim`, which are `narrow` if they are stored in 16 bits."""
    name, declared = type(optimizer).__name__, optimizer._declared_state
    optimizer = weakref.proxy(optimizer)  # tracing leaves `update` in a reference cycle

    def update(
        weight: Tensor, grad: Tensor, state: dict[str, Tensor], values: dict[str, Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        hyper = SimpleNamespace(**shape.assemble(values), step=values["step"])
        mode = None if optimizer._decays_itself else hyper.weight_decay_mode
        decay = 0 if mode is None else hyper.weight_decay * weight  # before `update` can change `weight` in place
        new_state = SimpleNamespace(**state)
        new_weight = optimizer.update(weight, grad + decay if mode == "l2" else grad, new_state, hyper)

        if set(vars(new_state)) != set(state):
            raise RuleError(f"{name}.update left the state {list(vars(new_state))}, but declares {list(state)}.")
        if not all(isinstance(value, Tensor) for value in (new_weight, *vars(new_state).values())):
            raise RuleError(f"{name}.update must return the row's new value, and assign only tensors to its state.")
        if mode == "decoupled":
            new_weight = new_weight - hyper.lr * decay
        if hyper.max_norm is not None:
            new_weight = new_weight * (hyper.max_norm / torch.linalg.vector_norm(new_weight)).clamp(max=1)
        return new_weight, [getattr(new_state, key) for key, _ in declared]

    stochastic = narrow and bool(dict(shape.constants).get("stochastic_rounding"))
    return trace(name, update, dim, declared, shape.names(), stochastic)
