"""The lines of the output code that refuse a bad batch. Only a bad batch reaches Python of ours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import meta
from .._compat import DUAL_LEVEL, codegen, inductor
from ..meta import Batch
from ..runtime import bounds
from ..spec import Spec
from ..templates import BoundsErrors, Helper
from . import package
from .launcher import GraphLauncher, LoweringState
from .templates import Global


def check_sizes(launcher: GraphLauncher, spec: Spec, batch: Batch, example: Batch, stored: Sequence[Any]) -> Any:
    """Puts the checks before all launches. Returns the record for the errors that only a kernel can find."""
    conditions: dict[Any, None] = {}

    def note(condition: Any) -> bool:
        if isinstance(condition, torch.SymBool) and not statically_known_true(torch.sym_not(condition)):
            conditions[codegen.size_of(condition)] = None
        return False

    meta.check_sizes(spec, *example.sizes(), known=note)
    *sizes, batch_sizes = batch.sizes()
    given = [vector for vector in batch[:3] if vector is not None and inductor.has_cpp_wrapper()]
    vectors = [codegen.in_memory(vector) if inductor.is_buffer(vector) else vector for vector in given]

    def write(wrapper: Any, node: Any) -> None:
        if inductor.has_cpp_wrapper():
            package.write_checks(wrapper, spec, vectors, batch_sizes, example, stored)
        else:
            _refuse_tangents(wrapper)
        if conditions and not inductor.has_cpp_wrapper():
            listed = "None" if batch_sizes is None else f"[{', '.join(map(codegen.expression, batch_sizes))}]"
            arguments = ", ".join([_spec(wrapper, spec), *map(codegen.expression, sizes), listed])
            test = " or ".join(f"({codegen.expression(condition)})" for condition in conditions)
            codegen.write_line(wrapper, f"if {test}: {_module(wrapper, 'meta')}.check_sizes({arguments})")
        if launcher.backend == "triton":
            launcher.write_fill(wrapper, node, 0)

    inputs = [*filter(inductor.is_buffer, vectors), *stored] if inductor.has_cpp_wrapper() else []
    errors = launcher.words_by(write, len(BoundsErrors._fields), inputs, [*sizes, *(batch_sizes or ())])
    launcher.after.append(errors)
    return errors


def report(launcher: GraphLauncher, spec: Spec, errors: Any, features: Any, first_table: Any) -> None:
    """Follows a kernel that is the first to see its batch."""
    if inductor.has_cpp_wrapper():
        launcher.then(lambda wrapper, _: package.write_report(wrapper, spec, errors, first_table), [errors, features])
    elif bounds.is_asynchronous(launcher.device):
        _log(launcher, spec, errors, features)
    else:
        found, table = f"{inductor.name_of(errors)}.tolist()", codegen.in_memory(first_table)

        def write(wrapper: Any, _: object) -> None:
            call = f"report({_spec(wrapper, spec)}, {found}, {inductor.reference(table)})"
            codegen.write_line(wrapper, f"if any({found}): {_module(wrapper, 'bounds')}.{call}")

        launcher.then(write, [errors, features, table])
    LoweringState.of_graph().bounds_errors.append(errors)


def check_gather(launcher: GraphLauncher, spec: Spec, any_outside: Any, ids: Sequence[Any]) -> None:
    flag, *tensors = inputs = list(map(codegen.in_memory, [any_outside, *ids]))

    def write(wrapper: Any, _: object) -> None:
        call = f"refuse_ids({_spec(wrapper, spec)}, [{', '.join(inductor.reference(tensor) for tensor in tensors)}])"
        codegen.write_line(wrapper, f"if {inductor.reference(flag)}: {_module(wrapper, 'bounds')}.{call}")

    launcher.check(write, inputs)


def report_backward(launcher: GraphLauncher, specs: Sequence[Spec], errors: Any) -> None:
    """Follows a kernel whose batch a lookup has seen, but which may have been overwritten since."""
    if bounds.is_asynchronous(launcher.device):
        return

    def write(wrapper: Any, _: object) -> None:
        if inductor.has_cpp_wrapper():
            package.write_backward_report(wrapper, specs, errors)
            return
        found = f"{inductor.name_of(errors)}.tolist()"
        call = f"report_backward([{', '.join(_spec(wrapper, spec) for spec in specs)}], {found})"
        codegen.write_line(wrapper, f"if any({found}): {_module(wrapper, 'bounds')}.{call}")

    launcher.then(write, [errors])


def _refuse_tangents(wrapper: Any) -> None:
    line = f"if {DUAL_LEVEL} >= 0: {_module(wrapper, 'meta')}.refuse_tangents()"
    codegen.define_once(wrapper, "dual_level", "", lambda _: codegen.write_at_entry(wrapper, line))


def _log(launcher: GraphLauncher, spec: Spec, errors: Any, features: Any) -> None:
    """The log is polled as the graph starts, which is outside any CUDA graph."""
    identity = f"{spec.text} {launcher.device}"
    address = f"{codegen.name_for('bounds_log', identity)}_address"
    arguments = {"errors": errors, "features": features, "log_address": Global(address)}
    launcher.run(Helper("log_errors", "triton"), arguments, [])

    def write(wrapper: Any, _: object) -> None:
        def define(name: str) -> None:
            log = f"{_module(wrapper, 'bounds')}.log_of({_spec(wrapper, spec)}, torch.device('{launcher.device}'))"
            codegen.write_header(wrapper, f"{name} = {log}\n{address} = {name}.address")
            codegen.write_at_entry(wrapper, f"if {name}.fields[0]: {name}.take()")

        codegen.define_once(wrapper, "bounds_log", identity, define)

    launcher.then(write, [])


def _module(wrapper: Any, name: str) -> str:
    package_name = "tbe_inductor.runtime" if name == "bounds" else "tbe_inductor"
    codegen.write_import(wrapper, f"from {package_name} import {name} as tbe_{name}")
    return f"tbe_{name}"


def _spec(wrapper: Any, spec: Spec) -> str:
    def define(name: str) -> None:
        codegen.write_header(wrapper, f"{name} = {_module(wrapper, 'spec')}.Spec.parse({spec.text!r})")

    return codegen.define_once(wrapper, "lookup_spec", spec.text, define)
