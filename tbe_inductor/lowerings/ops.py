"""The lowerings of the ops that read tables."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx

from .. import launch
from .._compat import codegen, graphs, inductor
from ..errors import ShapeError
from ..meta import Batch
from ..ops import library, sparse, stock
from ..spec import Spec
from ..templates import Inputs
from . import checks, epilogue, package
from .launcher import GraphLauncher, LoweringState

aten = torch.ops.aten


def lowers(op: Any, gives_tensors: bool = True) -> Callable[[Callable[..., Any]], None]:
    """Registers a lowering that takes all of the op's arguments, in order."""

    def register(function: Callable[..., Any]) -> None:
        def lower(*args: Any, **kwargs: Any) -> Any:
            return function(*graphs.named_arguments(op, args, kwargs).values())

        inductor.register(op, lower, gives_tensors)

    return register


class _LookupArguments:
    """The start of an op that reads tables: its checks, and then its plan."""

    def __init__(self, args: Sequence[Any], row_maps: Sequence[Any] | None) -> None:
        self.spec, self.batch, weights = library.parse(args[:6])
        self.node = inductor.current_node()
        self.sources = graphs.named_arguments(self.node.target, self.node.args, self.node.kwargs)
        self.example = Batch(*fx.node.map_arg(list(self.sources.values())[:4], lambda node: node.meta["val"]))
        self.launcher = GraphLauncher(self.example.indices.device)
        if inductor.has_cpp_wrapper():
            row_maps = package.admit(self.launcher, self.spec, self.sources["row_maps"] or (), row_maps or ())
        self.weights, self.row_maps = (list(map(self.launcher.contiguous, own or ())) for own in (weights, row_maps))
        self._guard_tables()

    def plan(self, op: str, **inputs: Any) -> tuple[launch.LookupPlan, Any]:
        """The plan, and the record for its errors."""
        launcher, spec, weights = self.launcher, self.spec, self.weights
        errors = checks.check_sizes(launcher, spec, self.batch, self.example, [*weights, *self.row_maps])
        given = Inputs.of(launcher.backend, self.batch, spec.output_dtype)._replace(**inputs)
        given = given._replace(in_pieces=isinstance(self.batch.indices, launch.Unpacked))
        variant = launch.reading_variant(op, spec, [weight.dtype for weight in weights], given)
        return launch.LookupPlan(launcher, variant, spec, weights, self.row_maps, self._open_caches()), errors

    def _guard_tables(self) -> None:
        """A size that is symbolic has passed the op's checks unseen."""
        pruned = [table for table in self.spec.tables if table.pruning]
        expected: list[tuple[Any, ...]] = [
            (t.name, None if t.pruning else t.rows, t.row_bytes if t.format else t.dim) for t in self.spec.tables
        ]
        expected += [(t.name, None, 2) if t.pruning == "hash" else (t.name, t.rows) for t in pruned]
        for (name, *shape), buffer in zip(expected, [*self.weights, *self.row_maps], strict=True):
            if any(size and self.launcher.constant(own) != size for size, own in zip(shape, buffer.shape, strict=True)):
                raise ShapeError(
                    f"Table {name!r} or its row map has shape {buffer.shape}, but must have shape {shape}."
                )
        for table, source in zip(self.spec.tables, self.sources["weights"], strict=True):
            if table.format and isinstance(offset := source.meta["val"].storage_offset(), int) and offset % 4:
                raise ShapeError(f"Table {table.name!r} must start at a multiple of 4 bytes. Call .clone() on it.")

    def _open_caches(self) -> dict[int, Any]:
        """A cache, and the pinning of host memory, belong to the host: one call of it comes before the kernels."""
        launcher, spec = self.launcher, self.spec
        cached = [i for i in spec.hosted if spec.tables[i].placement == "cached"]
        LoweringState.of_graph().hosted += [self.weights[i] for i in spec.hosted]
        if not cached and (launcher.device.type == "cpu" or not spec.hosted):
            return {}
        inductor.disable_cudagraphs("a lookup reads tables in host memory")
        is_aligned = all(self.sources["weights"][i].meta["val"].storage_offset() == 0 for i in spec.hosted)
        launcher.aligned.update(inductor.name_of(self.weights[i]) for i in spec.hosted if is_aligned)
        records = launcher.call(library.open_caches, spec.text, self.weights, launcher.device, is_aligned)
        launcher.after += records
        if cached:
            package.take_turns(launcher)
        inductor.keep_from_reuse(inductor.name_of(record) for record in records)
        by_table = {inductor.name_of(self.weights[i]): record for i, record in zip(cached, records, strict=False)}
        return {i: by_table[inductor.name_of(self.weights[i])] for i in cached}


@lowers(library.lookup)
def _(*args: Any) -> Any:
    reading = _LookupArguments(args, library.LookupOptions(*args[6:]).row_maps)
    launcher, spec, node = reading.launcher, reading.spec, reading.node
    fusion = epilogue.find(node, spec)
    cat = _cat_of(fusion.nodes[-1] if fusion else node) if spec.pooled and spec.output_dtype != torch.uint8 else None
    if fusion and launcher.backend == "triton" and not cat:
        is_beyond_inductor = fusion.is_reshaped or (
            fusion.is_beyond_interpreter and not LoweringState.of_graph().backend
        )
        fusion = fusion if launcher.device.type == "cpu" and is_beyond_inductor else None
    if cat:
        launcher.into_cat = True
        codegen.replace_lowering(cat, lambda pieces, dim=0: inductor.cat_in_place(pieces, dim % 2))
    inputs = {"epilogue": fusion.epilogue, "output_dtype": fusion.nodes[-1].meta["val"].dtype} if fusion else {}

    def look_up(operands: dict[str, Any]) -> Any:
        with codegen.origin(node):
            plan, errors = reading.plan("lookup", **inputs)
            output = plan.look_up(reading.batch, list(map(codegen.size_of, node.meta["val"].shape)), errors, **operands)
            checks.report(launcher, spec, errors, plan.features, reading.weights[0])
        LoweringState.of_graph().lookups.append((spec, plan.variant, inductor.name_of(output)))
        return output

    return epilogue.defer(fusion, launcher, look_up) if fusion else look_up({})


def _cat_of(result: fx.Node) -> fx.Node | None:
    """The `cat` that alone uses `result`, if the lookup can write into it. Kernels take any row stride."""
    cat, example = next(iter(result.users), None), result.meta["val"]
    if len(result.users) != 1 or cat is None or not (cat.target is aten.cat.default or "tbe_cat" in cat.meta):
        return None
    pieces: Any = cat.args[0]
    if not all((piece.meta["val"].dim(), piece.meta["val"].dtype) == (2, example.dtype) for piece in pieces):
        return None
    # Inductor (2.14) allocates a cat's buffer anew in each CUDA graph that writes a piece of it, and where one
    # of those ends is decided only after lowering.
    if example.is_cuda and graphs.is_using_cudagraph_partition():
        return None
    cat.meta["tbe_cat"] = True
    return cat


@lowers(library.prefetch)
def _(*args: Any) -> None:
    reading = _LookupArguments(args, args[6])
    if any(table.placement == "cached" for table in reading.spec.tables):
        plan, errors = reading.plan("prefetch")
        plan.prefetch(reading.batch, errors)
        checks.report(reading.launcher, reading.spec, errors, plan.features, reading.weights[0])


@lowers(library.weight_grad)
def _(*args: Any) -> Any:
    reading = _LookupArguments(args, args[7])
    plan, errors = reading.plan("weight_grad")
    output = plan.weight_grad(reading.batch, args[6], errors)
    checks.report_backward(reading.launcher, [reading.spec], errors)
    return output


@lowers(library.table_grads)
def _(*args: Any) -> list[Any]:
    spec, batch, grad, dtypes = library.parse(args)
    launcher = GraphLauncher(inductor.device_of(grad))
    outputs, _, errors = library.launch_table_grads(launcher, spec, batch, grad, dtypes)
    checks.report_backward(launcher, [spec], errors)
    return outputs


@lowers(stock.pack, gives_tensors=False)
def _(ids: list[Any], offsets: list[Any], *sizes: Any) -> list[Any]:
    node, launcher = inductor.current_node(), GraphLauncher(inductor.device_of(ids[0]))
    pieces, given = launch.Pieces(ids, offsets, *sizes), [own for own in offsets if own is not None]
    dtypes = [{own.dtype for own in ids}, {own.dtype for own in given} or {torch.int64}]
    if launcher.backend != "cpp" or max(map(len, dtypes)) > 1 or not _feeds_one_lookup(node):
        return launch.pack(launcher, pieces)
    shapes = ([codegen.size_of(example.shape[0])] for example in node.meta["val"])
    return [launch.Unpacked(pieces, shape, dtype) for shape, (dtype,) in zip(shapes, dtypes, strict=True)]


@lowers(stock.check_gather)
def _(any_outside: Any, ids: list[Any], weights: list[Any], text: str) -> None:
    launcher, spec = GraphLauncher(inductor.device_of(ids[0])), Spec.parse(text)
    if inductor.has_cpp_wrapper():
        package.check_gather(launcher, spec, ids, weights)
    else:
        checks.check_gather(launcher, spec, any_outside, ids)


def _feeds_one_lookup(pack: fx.Node) -> bool:
    """Whether nothing needs the packed batch but a lookup that can read its pieces. A backward needs a copy."""
    lookup, *others = {user for part in pack.users for user in part.users} or [pack]
    if others or lookup.target is not library.lookup or set(lookup.args[:2]) != set(pack.users):
        return False
    return not Spec.parse(cast(str, lookup.args[4])).hosted and not graphs.written_between(pack, lookup)


@lowers(sparse.table_grads)
def _(*args: Any) -> Any:
    """Touches no table, so it stays a call. But Inductor (2.14) expects a dense sum of two sparse gradients."""
    sources = list(inductor.current_node().users)
    for node in sources:
        if node.target is aten.add.Tensor and node.meta["val"].is_sparse:
            node.target = _ADD_SPARSE
        if node.target in (operator.getitem, _ADD_SPARSE):
            sources += node.users
    return codegen.fallback(sparse.table_grads)(*args)


_ADD_SPARSE = torch.ops.tbe_inductor.add_sparse.default
inductor.keep_as_call(_ADD_SPARSE)
