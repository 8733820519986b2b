"""`step()` and `zero_grad()` as Dynamo traces them, in a graph that can hold the whole training step.

What is checked or made once runs as plain Python while the graph is traced. The traced code reads all that this
depends on, so that Dynamo guards on it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import engine
from ..ops.held import HeldGradient
from ..ops.training import TracedStep, TracedTable
from ..runtime.backward_queue import named_by
from . import settings
from .ownership import groups_of
from .protocol import Fused


def is_whole_step() -> bool:
    return torch.compiler.is_dynamo_compiling() and engine.traces_backward()


def with_hooks(function: Any) -> Any:
    """Torch's wrapper around `step` costs more than a small update, so it is entered only when it has work."""
    observed = torch.optim.Optimizer.profile_hook_step(function)

    @functools.wraps(function)
    @engine.only_inlined
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (observed if _compat.is_step_observed(self) else function)(self, *args, **kwargs)

    # A scheduler would otherwise set its flag from a wrapper of its own, which Dynamo refuses to trace (2.14).
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)
    return step


def can_trace(optimizer: Fused) -> bool:
    """Not if a gradient has come from outside the graph, held."""
    grads = [weight.grad for weight in _weights(optimizer)]
    return not hasattr(optimizer, "found_inf") and not any(isinstance(grad, HeldGradient) for grad in grads)


def step(optimizer: Fused) -> None:
    tables = optimizer._tables
    due = _weights(optimizer)
    graded = tuple(number for number, weight in enumerate(due) if weight.grad is not None)
    text, numbers = _prepare(tables.handle, len(tables.lost), len(tables.bindings), graded)
    guard(tuple(binding.text for binding in tables.bindings))  # they name the rules
    weights, state, seeds = tables.tensors(numbers)
    values = [
        value
        for position, group in enumerate(groups_of(tables))
        for value in _numbers(group, tables.rate(position), optimizer._options)
    ]
    hypers = torch.stack(as_tensors(values, weights[0].device if weights else torch.device("cpu")))
    grads = [due[number].grad for number in graded]
    with torch.no_grad():
        torch.ops.tbe_inductor.update.default(tables.handle, weights, state, seeds, grads, hypers, text)
    zero_grad(optimizer)


def zero_grad(optimizer: Fused) -> None:
    for weight in _weights(optimizer):
        if weight.grad is not None:
            weight.grad = None


def _weights(optimizer: Fused) -> list[Tensor]:
    return [own["weight"] for own in optimizer._tables.parameter_dicts]


def as_tensors(values: Sequence[Any], device: torch.device) -> list[Tensor]:
    """In float64. A float stays an input of the graph as long as it only multiplies a tensor."""
    one = torch.ones((), dtype=torch.float64, device=device)
    return [
        one * value if isinstance(value, int | float) else torch.as_tensor(value).to(one).reshape(())
        for value in values
    ]


@torch.compiler.assume_constant_result
def guard(_: object) -> None:
    """Makes Dynamo specialise on a value."""


def _numbers(group: dict[str, Any], rate: Any, options: tuple[str, ...]) -> list[Any]:
    """`settings.read(group).values`, of numbers that may be symbolic."""
    numbers = []
    for option in options:
        value = rate if option == "lr" else group[option]
        for item in value if isinstance(value, tuple | list) else [value]:
            if item is None or isinstance(item, bool | str):
                guard(item)
            elif not isinstance(item, int | float) or settings.is_valid(option, item):
                numbers.append(item)
    return numbers


@torch.compiler.assume_constant_result
def _prepare(handle: Tensor, lost: int, count: int, graded: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The text of the step, and the numbers of the tables that the graph is to write."""
    tables = named_by(handle)
    tables.optimizer._check_step()
    _compat.note_step(tables.optimizer)
    tables.refresh()
    if tables.optimizer._in_backward:
        tables.refuse_hooks(range(count))
    bindings = [b for b in tables.bindings if all(getattr(t, "placement", "device") == "device" for t in b.tables)]
    targets = {binding.number: tables.updater.targets[binding.number] for binding in bindings}
    for target in targets.values():
        for tensor in (target.step, target.seed, *target.state):
            if tensor is not None:
                engine.mark_static(tensor)
    on_host = len(targets) < count or len({target.weight.device for target in targets.values()}) > 1
    described = [TracedTable(number, target.rule.key, target.first_hyper) for number, target in targets.items()]
    return TracedStep(tables.optimizer._in_backward, on_host, described, graded).text, tuple(targets)
