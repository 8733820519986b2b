"""The lowerings of the ops that map raw ids to rows."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from .._compat import codegen, inductor
from ..keyed import mapping, ranks
from ..launch import Target
from ..launch.id_map import Kept, MapPlan, UpkeepPlan
from ..ops import library
from ..runtime import bounds
from ..spec import Keying, Keys
from . import checks, package
from .launcher import GraphLauncher
from .ops import lowers


def _lower(admits: bool, *args: Any) -> Any:
    spec, batch, weights, indexes, keys = library.parse(args)
    keying, launcher = Keying.parse(keys), GraphLauncher(inductor.device_of(batch.indices))
    names = [spec.tables[i].name for i in keying.keyed]
    # The plan knows an index that two names share by its being one object.
    distinct = {id(index): launcher.contiguous(index) for index in indexes}
    weights, indexes = list(map(launcher.contiguous, weights)), [distinct[id(index)] for index in indexes]
    if inductor.has_cpp_wrapper():
        package.admit(launcher, spec, (), ())
    if inductor.is_package():
        lengths = [mapping.index_length(spec, keying, i) for i in keying.keyed]
        write = functools.partial(package.check_indexes, spec, names, indexes, lengths)
        launcher.after.append(
            codegen.Statement(launcher.device, write, indexes, layout=launcher.layout([0], indexes[0].dtype))
        )
    plan, errors = MapPlan(launcher, spec, keying, weights, indexes), launcher.errors()
    written = [*indexes, *(weights[i] for i in keying.keyed)] if admits else []
    mapped, full = plan.run(batch, errors, written, admits)
    if plan.strictness and len(keying.keyed) < len(spec.tables):
        checks.report(launcher, keying.reporting(spec), errors, plan.features, weights[0])

    def warn(wrapper: Any, _: object) -> None:
        if not inductor.has_cpp_wrapper() and not bounds.is_asynchronous(launcher.device):
            codegen.write_import(wrapper, f"from {mapping.__name__} import warn_if_full")
            listed = ", ".join(map(inductor.reference, indexes))
            codegen.write_line(wrapper, f"if {inductor.name_of(full)}.item(): warn_if_full({names!r}, [{listed}])")

    if admits:  # which also keeps the launch if nothing reads its rows
        launcher.then(warn, [full, *indexes])
    return mapped


lowers(mapping.read_op)(functools.partial(_lower, False))
lowers(mapping.admit_op)(functools.partial(_lower, True))


@lowers(ranks.admit_op)
def _(*args: Any) -> Any:
    """The ranks' collectives are the host's."""
    _, _, weights, indexes, keys = library.parse(args)
    mapped = codegen.fallback(ranks.admit_op)(*args)
    codegen.mark_written(
        inductor.last_call(ranks.admit_op), [*indexes, *(weights[i] for i in Keying.parse(keys).keyed)]
    )
    return mapped


def kept(target: Target, keys: Sequence[Any], first_values: Mapping[str, float]) -> Kept:
    """A table of a traced step. A stamp needs no clearing: with a state of zeros, any is right."""
    pairs = zip(target.rule.state, target.state, strict=True)
    state = [
        (buffer, first_values.get(name, 0.0))
        for (name, _), buffer in pairs
        if name != "stamp" or target.torch_step is None
    ]
    return Kept(Keys(*keys), target.id_index, target.weight, state)


def keep_up(tables: Sequence[Kept]) -> None:
    launcher = GraphLauncher(inductor.device_of(tables[0].weight))
    written = [
        buffer for table in tables for buffer in (table.id_index, table.weight, *(own for own, _ in table.state))
    ]
    UpkeepPlan(launcher, tables).run(written)
