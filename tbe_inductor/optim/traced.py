"""`step()` and `zero_grad()` as Dynamo traces them, in a graph that can hold the whole training step.

What is checked or made once runs as plain Python while the graph is traced. The traced code reads all that this
depends on, so that Dynamo guards on it.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat import engine
from ..ops.training import TracedStep
from ..runtime.backward_queue import named_by
from . import settings

if TYPE_CHECKING:
    from .fused import FusedOptimizer


def is_whole_step() -> bool:
    return torch.compiler.is_dynamo_compiling() and engine.traces_backward()


def step(optimizer: "FusedOptimizer") -> None:
    tables = optimizer._tables
    text, numbers = _prepare(tables.handle, len(tables.lost), len(tables.bindings), _has_kept(optimizer))
    weights, state, seeds = tables.tensors(numbers)
    for binding in tables.bindings:
        # An equal optimizer may have another rule.
        if binding.tables[0].owner_text and binding.tables[0].weight.grad is not None:
            _refuse_dense_gradient(tables.handle, binding.number)
    like = weights[0] if weights else tables.handle
    one = like.new_ones((), dtype=torch.float64)
    values = [value for group in optimizer.param_groups for value in _numbers(group, optimizer._options)]
    hypers = torch.stack([value.to(one).reshape(()) if isinstance(value, Tensor) else one * value for value in values])
    with torch.no_grad():
        torch.ops.tbe_inductor.update.default(tables.handle, weights, state, seeds, hypers, text)


def zero_grad(optimizer: "FusedOptimizer") -> None:
    if optimizer._accumulator is not None:
        torch.ops.tbe_inductor.discard.default(optimizer._tables.handle, _has_kept(optimizer))
    for binding in optimizer._tables.bindings:
        if (weight := binding.tables[0].weight).grad is not None:
            weight.grad = None


def _has_kept(optimizer: "FusedOptimizer") -> bool:
    return optimizer._accumulator is not None and optimizer._accumulator.probe is not None


def _numbers(group: dict[str, Any], options: tuple[str, ...]) -> list[Any]:
    """`settings.read(group).values`, of numbers that may be symbolic. Looking at each option guards on it."""
    numbers = []
    for option in options:
        value = group[option]
        for item in value if isinstance(value, tuple | list) else [value]:
            if item is None or isinstance(item, bool | str):
                _guard(item)
            elif isinstance(item, Tensor) or settings.is_valid(option, item):
                numbers.append(item)
    return numbers


@torch.compiler.assume_constant_result
def _guard(_: object) -> None:
    pass


@torch.compiler.assume_constant_result
def _prepare(handle: Tensor, lost: int, count: int, has_kept: bool) -> tuple[str, tuple[int, ...]]:
    """The text of the step, and the numbers of the tables that the graph is to write."""
    tables = named_by(handle)
    tables.optimizer._check_step()
    tables.refresh()
    bindings = [b for b in tables.bindings if all(getattr(t, "placement", "device") == "device" for t in b.tables)]
    targets = {binding.number: tables.targets[binding.number] for binding in bindings}
    for target in targets.values():
        for tensor in (target.step, target.seed, *target.state):
            if tensor is not None:
                engine.mark_static(tensor)
    on_host = has_kept or len(targets) < count or len({target.weight.device for target in targets.values()}) > 1
    described = [(number, target.rule.key, target.first_hyper) for number, target in targets.items()]
    return TracedStep(tables.optimizer._accumulator is None, on_host, described).text, tuple(targets)


@torch.compiler.assume_constant_result
def _refuse_dense_gradient(handle: Tensor, number: int) -> None:
    tables = named_by(handle)
    tables.refuse_dense_gradients(changed=False, dense=[tables.bindings[number].name])
