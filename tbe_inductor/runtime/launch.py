"""Launches the kernels. With no `kernel` given, the variant that the arguments call for is rendered and compiled."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..errors import UsageError
from ..meta import Batch, check_sizes
from ..rules import Rule
from ..spec import Spec, dtype_name
from ..templates import Faults, Inputs, Kind, Variant
from . import faults, passes, ragged
from .loader import Kernel, backend_for, inputs_of, load
from .plan import Plan, Trainee, lookup_plan, on_device, update_plan


class Gradient(NamedTuple):
    """What one lookup's backward contributes to an update."""

    spec: Spec
    batch: Batch
    grad: Tensor
    kinds: str  # see encode_kinds
    kernel: Kernel | None = None


@functools.lru_cache(maxsize=1024)
def encode_kinds(dtypes: tuple[torch.dtype, ...], rules: tuple[str, ...]) -> str:
    """Each table's dtype and rule as an op's argument. A table with no rule is left alone."""
    return ",".join(rule and f"{dtype_name(dtype)}:{rule}" for dtype, rule in zip(dtypes, rules, strict=True))


@functools.lru_cache(maxsize=1024)
def decode_kinds(spec: Spec, text: str) -> tuple[Kind | None, ...]:
    fields = (item.partition(":") for item in text.split(","))
    return tuple(
        Kind(table.dim, getattr(torch, dtype), Rule.by_key[rule]) if rule else None
        for table, (dtype, _, rule) in zip(spec.tables, fields, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def update_variant(spec: Spec, kinds: str, inputs: Inputs) -> Variant:
    return Variant.of("update", [spec], filter(None, decode_kinds(spec, kinds)), inputs)


def lookup(kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], output: Tensor) -> None:
    if _compat.backward_task() is not None:
        passes.join()
    if kernel is not None and _compat.in_dual_level():
        raise UsageError(
            "A compiled graph would drop the tangents of its inputs. Use forward-mode AD on the uncompiled module, "
            "or compile a function that has the torch.func.jvp call inside it."
        )
    log = faults.log_of(spec, weights[0])
    record = log.before_launch()
    _read_tables("lookup", kernel, spec, batch, weights, output, {"output": output, "faults": record})
    log.after_launch(record)


def weight_grad(
    kernel: Kernel | None, spec: Spec, batch: Batch, weights: Sequence[Tensor], grad: Tensor, output: Tensor
) -> None:
    grad, record = _with_adjacent_columns(grad), faults.new_record(grad.device)
    _read_tables("weight_grad", kernel, spec, batch, weights, grad, {"grad": grad, "output": output, "faults": record})
    _raise_now(record, [spec])


def table_grads(
    kernel: Kernel | None, spec: Spec, batch: Batch, grad: Tensor, kinds: str, outputs: list[Tensor]
) -> None:
    """Writes the dense gradient of each table that has a kind."""
    zeros = (output.zero_() for output in outputs)
    steps = grad.new_zeros(len(spec.tables), dtype=torch.int64)
    trainees = [
        Trainee(next(zeros), kind.rule, step) if kind and kind.rule else None
        for kind, step in zip(decode_kinds(spec, kinds), steps, strict=True)
    ]
    prepare_update([Gradient(spec, batch, grad, kinds, kernel)], [trainees])()


def prepare_update(gradients: Sequence[Gradient], trainees: Sequence[Sequence[Trainee | None]]) -> Callable[[], None]:
    """Does all that can fail, and returns the launch that updates each touched row once, from all `gradients`."""
    first, specs = gradients[0], [gradient.spec for gradient in gradients]
    backend = first.kernel.backend if first.kernel else backend_for(first.grad.device)
    calls = [(gradient.spec, gradient.batch) for gradient in gradients]
    traced = None
    if len(gradients) == 1:
        batch, grad = first.batch, _with_adjacent_columns(first.grad)
        # Tables that are another optimizer's keep their place in the kernel, so that one kernel serves them all.
        if first.kinds:
            traced = update_variant(first.spec, first.kinds, inputs_of(backend, batch, grad.dtype))
    else:
        batch = ragged.concatenate([gradient.batch for gradient in gradients])
        grad = torch.cat([gradient.grad.reshape(-1) for gradient in gradients])

    plan, tables = update_plan(specs, trainees, traced.kinds if traced else ())
    variant = plan.variant("update", inputs_of(backend, batch, grad.dtype))
    hypers = _hypers(tuple([table.hyperparameters for table in tables]), variant.hyper_slots, plan.device)
    record = faults.new_record(plan.device)
    arguments = {"grad": grad, "tables": plan.tables, "hypers": hypers, "faults": record}
    launch = _bind(first.kernel if variant is traced else None, variant, plan, calls, batch, grad, arguments)

    def update() -> None:
        launch()
        _raise_now(record, specs)
        if tables[0].rule.new_weight is not None:
            # Autograd must refuse a backward that saved the rows as they were.
            torch.autograd.graph.increment_version([table.weight for table in tables])

    return update


def _read_tables(
    op: str,
    kernel: Kernel | None,
    spec: Spec,
    batch: Batch,
    weights: Sequence[Tensor],
    dense: Tensor,
    arguments: dict[str, Any],
) -> None:
    if kernel is not None:
        check_sizes(spec, batch)
    plan = lookup_plan(spec, weights)
    variant = plan.variant(op, inputs_of(kernel.backend if kernel else backend_for(plan.device), batch, dense.dtype))
    _bind(kernel, variant, plan, [(spec, batch)], batch, dense, arguments)()


def _bind(
    kernel: Kernel | None,
    variant: Variant,
    plan: Plan,
    calls: Sequence[tuple[Spec, Batch]],
    batch: Batch,
    dense: Tensor,
    arguments: dict[str, Any],
) -> Callable[[], None]:
    function = kernel.function if kernel else load(variant)
    arguments.update(
        features=plan.features,
        indices=batch.indices.contiguous(),
        offsets=batch.offsets.contiguous(),
        T=plan.features.shape[0],
        bags=batch.offsets.shape[0] - 1,
        N=batch.indices.shape[0],
        stride=dense.stride(0) if dense.dim() == 2 else 0,
    )
    if batch.per_sample_weights is not None:
        arguments["per_sample_weights"] = batch.per_sample_weights.contiguous()
    if variant.inputs.ragged:
        arguments.update(ragged.locate_bags(calls))
    values = [arguments[name] for name in variant.parameters]

    def launch() -> None:
        if variant.inputs.backend == "cpp":
            torch.get_num_threads()  # in a new thread, this is what applies torch's thread count to OpenMP
            function(*values)
        else:
            with torch.cuda.device(plan.device) if plan.device.type == "cuda" else contextlib.nullcontext():
                function(*values, plan)

    return launch


def _with_adjacent_columns(grad: Tensor) -> Tensor:
    """Kernels take any row stride, so neither a slice of a wider gradient nor an expanded one is copied whole."""
    grad = grad.resolve_neg()
    if grad.dim() == 2 and grad.stride(1) == 1:
        return grad
    if grad.dim() == 2 and grad.stride(0) == 0:
        return grad[:1].contiguous().expand_as(grad)
    return grad.contiguous()


@functools.lru_cache(maxsize=64)
def _hypers(by_table: tuple[tuple[float, ...], ...], slots: int, device: torch.device) -> Tensor:
    return on_device([(*values, *[0.0] * (slots - len(values))) for values in by_table], torch.float64, device)


def _raise_now(record: Tensor, specs: Sequence[Spec]) -> None:
    """Raises a backward kernel's fault. On a GPU the forward has recorded the same one, for a later call to raise."""
    if faults.is_asynchronous(record.device) or not any(fields := record.tolist()):
        return
    if len(specs) > 1:
        raise UsageError("The ids or offsets of a lookup were overwritten before its backward. No table was changed.")
    faults.raise_errors(Faults(*fields), specs[0])
