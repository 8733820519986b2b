"""The lowering of an optimizer's step. If the graph has made all its gradients, it launches the kernels itself."""

from collections.abc import Sequence
from typing import Any

from .._compat import codegen, inductor
from ..launch import PendingGradient, SweepPlan, Target, UpdatePlan, by_launch
from ..ops import training
from ..ops.training import TracedStep
from ..rules import Rule
from ..templates import Pass
from . import checks, map_ids
from .held import Terms, by_lookup
from .launcher import GraphLauncher, LoweringState
from .ops import lowers


@lowers(training.update)
def _(
    handle: Any, weights: list[Any], state: list[Any], seeds: list[Any], grads: list[Any], hypers: Any, text: str
) -> None:
    step = TracedStep.parse(text)
    if not all(isinstance(grad, Terms) for grad in grads):
        # The handle comes first and is on the CPU, so the call stays out of CUDA graphs.
        codegen.fallback(training.update)(handle, weights, state, seeds, grads, hypers, text)
        codegen.mark_written(inductor.last_call(training.update), _written_unseen(step, weights))
        return

    targets, tensors, remaining_seeds = {}, iter(state), iter(seeds)
    kept, indexes = [], iter(seeds[len(seeds) - sum(table.keys is not None for table in step.tables) :])
    for table, weight in zip(step.tables, weights, strict=True):
        rule = Rule.by_key[table.rule]
        count, torch_step = (next(tensors) if has else None for has in (table.has_step, table.has_torch_step))
        own, seed = [next(tensors) for _ in rule.state], next(remaining_seeds) if rule.stochastic_rounding else None
        index = None if table.keys is None else next(indexes)
        passes = tuple(Pass(Rule.by_key[key], visits) for key, visits in table.passes)
        target = Target(weight, rule, count, own, seed, table.first_hyper, None, torch_step, index, passes)
        targets[table.number] = target
        if table.keys is not None:
            kept.append(map_ids.kept(target, *table.keys))
    for group in by_launch(by_lookup(step.graded, grads), inductor.device_of):
        _update(group, targets, hypers)
    if swept := [target for target in targets.values() if target.passes]:
        launcher = GraphLauncher(inductor.device_of(hypers))
        SweepPlan(launcher, swept).run(launcher.contiguous(hypers))
    if kept:
        map_ids.keep_up(kept)


def _update(gradients: Sequence[PendingGradient], targets: dict[int, Target], hypers: Any) -> None:
    launcher = GraphLauncher(inductor.device_of(gradients[0].grad))
    launcher.after += LoweringState.of_graph().bounds_errors  # a bad batch of any lookup raises before any change
    plan = UpdatePlan(launcher, gradients, targets)
    checks.report_backward(launcher, plan.specs, plan.run(*plan.bind(gradients, launcher.contiguous(hypers))))


def _written_unseen(step: TracedStep, weights: Sequence[Any]) -> list[Any]:
    """The inputs that the host may write, though no op names them: tables in host memory, and what may be state."""
    shapes, names = [(), *(tuple(w.shape) for w in weights)], set(map(inductor.name_of, weights))
    inputs = [own for name, own in inductor.inputs().items() if own is not None and name not in names]
    state = [own for own in inputs if step.on_host and tuple(own.shape) in shapes and own.dtype.is_floating_point]
    return [*LoweringState.of_graph().hosted, *state]
