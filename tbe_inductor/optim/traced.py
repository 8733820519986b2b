"""`step()` as Dynamo traces it, in a graph that can hold the whole training step.

What is checked or made once runs as plain Python while the graph is traced. The traced code reads all that this
depends on, so that Dynamo guards on it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._compat import engine
from ..ops.training import TracedStep, TracedTable
from ..runtime.handles import named_by
from .engine import Engine


def is_whole_step() -> bool:
    return torch.compiler.is_dynamo_compiling() and engine.traces_backward()


@torch.no_grad()
def step(tables: Engine, keeps_grads: bool = False, step_others: Callable[..., None] | None = None) -> None:
    """`step_others` takes the numbers of Parameters that are no tables, and the hyperparameters."""
    parameters = tables.parameters()
    graded = tuple(number for number, parameter in enumerate(parameters) if parameter.grad is not None)
    if not graded:
        return
    fused, others = _plan(tables.handle, graded)
    on_host = tables.is_for_host(graded)
    written, given = ((*fused, *others), graded) if on_host else (fused, fused)
    values = as_tensors(tables.numbers(), torch.device("cpu") if on_host else parameters[graded[0]].device)
    grads = [as_real(parameters[number].grad) for number in given]
    if given:
        text = _describe(tables.handle, on_host, written, given)
        weights, state, seeds = tables.tensors(TracedStep(on_host, written, given))
        seeds = seeds + tables.upkeep.indexes(() if on_host else written)
        # Inductor (2.14) cannot have an op write to a complex tensor, or to a view of one.
        passed = [own.clone() if parameters[n].is_complex() else own for n, own in zip(written, weights, strict=True)]
        torch.ops.tbe_inductor.update.default(tables.handle, passed, state, seeds, grads, torch.stack(values), text)
        for number, own in zip(written, passed, strict=True):
            if parameters[number].is_complex():
                parameters[number].copy_(torch.view_as_complex(own))
    if step_others is not None and not on_host:
        step_others(others, values)

    # As a result of the graph, a held gradient has to be made by the host.
    stepped = graded if step_others is None else fused
    kept = [parameters[number].grad for number in stepped] if keeps_grads else []
    kept = torch.ops.tbe_inductor.outlasting_grads.default(kept) if kept else [None] * len(stepped)
    for number, grad in zip(stepped, kept, strict=True):
        parameters[number].grad = grad


def as_real(tensor: Any) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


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


@torch.compiler.assume_constant_result
def _plan(handle: Tensor, graded: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    tables: Engine = named_by(handle)
    _compat.note_step(tables.optimizer)
    with tables.lock:
        return tuple(map(tuple, tables.plan_trace(graded)))


@torch.compiler.assume_constant_result
def _describe(handle: Tensor, on_host: bool, written: tuple[int, ...], graded: tuple[int, ...]) -> str:
    tables, described = named_by(handle), []
    for number in () if on_host else written:
        target = tables.seats[number].target
        for tensor in (*target.counts, target.seed, *target.state):
            if tensor is not None:
                engine.mark_static(tensor)
        counts = target.step is not None, target.torch_step is not None
        keys = [(rule.key, visits) for rule, visits in target.passes]
        described.append(
            TracedTable(number, target.rule.key, target.first_hyper, *counts, keys, tables.upkeep.describe(number))
        )
    return TracedStep(on_host, written, graded, described).text
