"""Checks and errors under Inductor's C++ wrapper. In an AOT package they run where this library is not installed."""

from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

from .._compat import aot, codegen, inductor, leaves
from ..errors import SetupError
from ..launch import Unpacked
from ..meta import Batch, info_B_num_bits, output_shape
from ..ops import library
from ..runtime import cache
from ..spec import Spec, dtype_name
from ..templates import CPP_TYPES
from . import cpp
from .launcher import GraphLauncher


def admit(launcher: GraphLauncher, spec: Spec, sources: Sequence[Any], row_maps: Sequence[Any]) -> Sequence[Any]:
    """Refuses a lookup that this wrapper cannot hold. Returns its row maps, with none turned into code."""
    if launcher.backend == "triton" and launcher.device.type == "cpu":
        raise SetupError("Triton's interpreter cannot run under a C++ wrapper or in a package. Unset TBE_BACKEND.")
    if not aot.has_tensor_handles():
        raise SetupError("A lookup cannot check buffers on the stack. Turn off aot_inductor.allow_stack_allocation.")
    if launcher.device.type != "cpu":
        inductor.disable_cudagraphs("under cpp_wrapper the host waits for a lookup's bounds errors")
    if not inductor.is_package():
        return row_maps
    placements = ("cached",) if launcher.device.type == "cpu" else ("cached", "host")
    for placement in placements:
        if names := [table.name for table in spec.tables if table.placement == placement]:
            raise SetupError(
                f"An AOT package cannot hold the {placement} tables {names}, as this library's runtime is what reaches "
                'them. Load their state dict into tables with placement="device", and export those.'
            )
    return list(map(aot.replaceable, sources, row_maps))


def take_turns(launcher: GraphLauncher) -> None:
    """Under either wrapper, has the graph wait for other threads that use a cache."""

    def write(wrapper: Any, _: object) -> None:
        root = codegen.root_of(wrapper)
        codegen.define_once(root, "tbe_turns", "", lambda _: aot.decorate_call(root, cache.taking_turns))

    codegen.Statement(launcher.device, write).is_kept = True


def write_checks(
    wrapper: Any, spec: Spec, vectors: Sequence[Any], batch_sizes: Any, example: Batch, stored: Sequence[Any]
) -> None:
    """`vectors` are the batch's tensors, and `stored` the tables and then their row maps."""
    features, T = _features(wrapper, spec), len(spec.features)
    if inductor.is_package():
        _check_package(wrapper, spec, vectors, stored, codegen.write_line)
    N, entries, *weights = map(_length, vectors)
    calls = [f"tbe::check_ids({N}, {[*weights, N][0]})"]
    B = f"tbe::check_offsets({T}, {entries}, {info_B_num_bits(T)})"
    if batch_sizes is not None:
        calls.append(f"tbe::check_batch_sizes({features}, {_sizes(batch_sizes)}, {entries}, {info_B_num_bits(T)})")
    else:
        rows, width = map(codegen.size_of, output_shape(spec, example))
        calls += [B, f"tbe::check_output({{{B if spec.pooled else N}, {width}}}, {_sizes([rows, width])})"]
    # Triton has the sizes that export saw in its text.
    if inductor.is_package() and not _is_on_cpu(vectors[0]):
        named = zip(Batch._fields, vectors, strict=False)
        calls += [f"{_tensor(name, vector)}.expect({_sizes(vector.shape)}, {{1}})" for name, vector in named]
    codegen.write_line(wrapper, f"TBE_CHECK({'; '.join(calls)});")


def check_gather(launcher: GraphLauncher, spec: Spec, ids: Sequence[Any], weights: Sequence[Any]) -> None:
    """The host reads the ids itself, which costs less than a tensor for a kernel's verdict."""
    if launcher.device.type != "cpu":
        raise SetupError("This program was fused for a CPU, and then moved. Call tbe.fuse() after moving it.")
    admit(launcher, spec, (), ())
    ids, weights = list(map(launcher.contiguous, ids)), list(map(codegen.in_memory, weights))

    def write(wrapper: Any, _: object) -> None:
        features = _features(wrapper, spec)
        if inductor.is_package():
            _check_package(wrapper, spec, (), weights, aot.write_first)  # the gather may come before these lines
        gathered = (
            f"{{(const {CPP_TYPES[own.dtype]}*){inductor.reference(own)}.data_ptr(), "
            f"{codegen.expression(sympy.prod(own.shape))}}}"
            for own in ids
        )
        codegen.write_line(wrapper, f"TBE_CHECK(tbe::check_gathered({{{', '.join(gathered)}}}, {features}));")

    launcher.check(write, [*ids, *weights])


def check_indexes(
    spec: Spec, names: Sequence[str], indexes: Sequence[Any], lengths: Sequence[int], wrapper: Any, _: object
) -> None:
    """Those of a package's tables that have keys. They are read before the lookup has checked anything."""
    _features(wrapper, spec)
    for name, index, length in zip(names, indexes, lengths, strict=True):
        codegen.write_line(
            wrapper, f"tbe::check_stored({_tensor(f'The index of table {name!r}', index)}, {length}, 0, 8);"
        )


def write_report(wrapper: Any, spec: Spec, errors: Any, first_table: Any) -> None:
    def define(name: str) -> None:
        _define(wrapper, name, f"static std::atomic<bool> {name};")

    warned = "nullptr"
    if spec.bounds_check == "warn":  # equal lookups of two modules each warn once
        warned = "&" + codegen.define_once(wrapper, "tbe_warned", spec.text + inductor.name_of(first_table), define)
    found = f"tbe::read_errors({inductor.name_of(errors)})"
    codegen.write_line(wrapper, f"TBE_CHECK(tbe::report({found}, {_features(wrapper, spec)}, {warned}));")


def write_backward_report(wrapper: Any, specs: Sequence[Spec], errors: Any) -> None:
    found, features = f"tbe::read_errors({inductor.name_of(errors)})", _features(wrapper, specs[0])
    quiet = "nullptr" if specs[0].bounds_check == "error" else "&tbe::quiet"
    call = f"report_merged({found})" if specs[1:] else f"report({found}, {features}, {quiet})"
    codegen.write_line(wrapper, f"TBE_CHECK(tbe::{call});")


def literal(text: str) -> str:
    """`text` as a C++ string, which may itself stand in a Python one. A table's name can hold anything."""
    plain = set(range(32, 127)) - set(b'"\\?')
    escaped = "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode())
    return '"' + escaped.replace("''", "'\\047") + '"'


def _features(wrapper: Any, spec: Spec) -> str:
    """Names what messages say of the features. It comes first, so it also defines what all lookups share."""
    cpp.define_host(wrapper)
    rows = (spec.tables[feature.table].rows for feature in spec.features)
    items = ", ".join(
        f"{{{literal(spec.label(t))}, {literal(spec.ids_label(t))}, {count}, {spec.stock:d}}}"
        for t, count in enumerate(rows)
    )
    return codegen.define_once(
        wrapper, "tbe_features", items, lambda name: _define(wrapper, name, f"const tbe::About {name}[] = {{{items}}};")
    )


def _define(wrapper: Any, name: str, source: str) -> None:
    """The graph of folded constants has another wrapper, but the same source file."""
    codegen.write_header(wrapper, f"#ifndef {name.upper()}\n#define {name.upper()}\n{source}\n#endif")


def _length(vector: Any) -> str:
    """Pieces have the sizes of the graph. An input may have any."""
    if isinstance(vector, Unpacked):
        return codegen.expression(vector.shape[0])
    return f"tbe::length({inductor.reference(vector)})"


def _is_on_cpu(vector: Any) -> bool:
    return isinstance(vector, Unpacked) or inductor.device_of(vector).type == "cpu"


def _sizes(sizes: Iterable[Any]) -> str:
    return "{" + ", ".join(map(codegen.expression, sizes)) + "}"


def _tensor(name: str, buffer: Any) -> str:
    dtype, on_cpu = f"aoti_torch_dtype_{dtype_name(buffer.dtype)}()", inductor.device_of(buffer).type == "cpu"
    return f"tbe::Tensor({literal(name)}, {inductor.reference(buffer)}, {dtype}, {str(on_cpu).lower()})"


def _check_package(wrapper: Any, spec: Spec, vectors: Sequence[Any], stored: Sequence[Any], write: Any) -> None:
    """Nothing guards a package's inputs and constants, as Dynamo does a graph's. `write` places a table's check."""
    aot.let_messages_out(wrapper)
    aot.check_copied_constants(codegen.root_of(wrapper))
    on_cpu, tables = all(map(_is_on_cpu, vectors)), [f"Table {table.name!r}" for table in spec.tables]
    # On a CPU, a pruned table and its hash map take any length, so that one with other rows kept can be swapped in.
    free = [bool(table.pruning) for table in spec.tables] + [t.pruning == "hash" for t in spec.tables if t.pruning]
    names = tables + [f"The row map of table {table.name!r}" for table in spec.tables if table.pruning]
    for name, is_free, buffer in zip(names, free, stored, strict=True):
        length, width, *_ = map(codegen.expression, [*buffer.shape, 0])
        is_aligned = not on_cpu and inductor.offset_of(buffer) == 0
        alignment = 16 if is_aligned else 4 if buffer.dtype == torch.uint8 else buffer.dtype.itemsize
        shape = f"{0 if is_free and on_cpu else length}, {width}, {alignment}"
        write(wrapper, f"tbe::check_stored({_tensor(name, buffer)}, {shape});")
        if inductor.is_constant(buffer):
            entry = f"tbe::stored_shapes[{literal(inductor.name_of(buffer))}] = {_sizes(buffer.shape)}"
            noted = codegen.name_for("tbe_shape", inductor.name_of(buffer))
            _define(wrapper, noted, f"static const bool {noted} = ({entry}, true);")
    if not aot.is_main_graph():
        return
    _check_equalities(wrapper)
    _check_divisors(wrapper)
    for name, vector in zip(Batch._fields, vectors, strict=False):
        if inductor.is_input(vector):
            aot.write_first(
                wrapper, f"tbe::accept_vector({_tensor(name, vector)}, {inductor.name_of(vector)}, {spec.stock:d});"
            )
    _check_inputs(wrapper)
    # With no constants loaded, a dense layer that comes before the lookup would crash.
    if inductor.is_constant(stored[0]):
        aot.write_first(wrapper, f"tbe::check_loaded({literal(tables[0])}, {inductor.name_of(stored[0])});")


def _check_inputs(wrapper: Any) -> None:
    """Checks the package's inputs that other ops read, which torch trusts to be like the example.

    Otherwise a lookup could be handed well-formed nonsense.
    """
    nodes, inputs = inductor.graph().find_nodes(op="placeholder"), inductor.inputs()
    for position, node in reversed(list(enumerate(nodes))):
        results = leaves([user.meta.get("val") for user in node.users if user.target is not library.lookup])
        buffer = inputs.get(str(node.target))
        if buffer is not None and any(isinstance(result, torch.Tensor) for result in results):
            layout = f"{_sizes(buffer.shape)}, {_sizes(inductor.strides_of(buffer))}"
            aot.write_first(wrapper, f"{_tensor(f'Input {position}', buffer)}.expect({layout});")


def _check_equalities(wrapper: Any) -> None:
    """Checks how the inputs' sizes are related, as when a dense input has to have the B that offsets imply."""
    names = _size_names()
    for equality in aot.assumed_equalities():
        may_divide_by_zero = any(not call.args[-1].is_Integer for call in equality.atoms(sympy.Function))
        if equality.free_symbols <= names.keys() and not may_divide_by_zero:
            text = " == ".join(str(side.xreplace({s: names[s] for s in side.free_symbols})) for side in equality.args)
            aot.write_first(wrapper, f"tbe::check_equal({literal(text)}, {_sizes(equality.args)[1:-1]});")


def _check_divisors(wrapper: Any) -> None:
    """Refuses a size of 0 that others are divided by, at which a package of torch 2.11 dies of SIGFPE.

    `nn.EmbeddingBag` counts the bags of 2-D ids by dividing by their length.
    """
    divisors = aot.size_divisors()
    for size, name in _size_names().items():
        if size in divisors:
            message = literal(f"{name} is 0, but the model divides by it. Give it a size of 1 or more.")
            aot.write_first(wrapper, f"if ({codegen.expression(size)} == 0) throw std::invalid_argument({message});")


def _size_names() -> dict[sympy.Expr, sympy.Symbol]:
    """What a message calls each of the inputs' sizes."""
    names: dict[sympy.Expr, sympy.Symbol] = {}
    for position, buffer in enumerate(inductor.inputs().values()):
        for d, size in enumerate(() if buffer is None else buffer.shape):
            names.setdefault(size, sympy.Symbol(f"inputs[{position}].shape[{d}]", integer=True))
    return names
