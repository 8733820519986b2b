"""A lookup inside an AOT package, which has to run where this library is not installed."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from .._compat import V, aot, graphs, ir, pytree
from ..errors import SetupError
from ..ops import library
from ..runtime.plan import Location, feature_records
from ..spec import Spec, dtype_name
from ..templates import Kind, Variant
from ..templates.entry import Entry, Stored, Unit, literal, render_entry


def admit(variant: Variant, arguments: Sequence[Any]) -> Sequence[Any]:
    """Refuses a launch that a package cannot hold. Returns its arguments, with no row map turned into code."""
    if not V.graph.aot_mode:
        raise SetupError("torch.compile runs the lookup under Inductor's Python wrapper only. Turn off cpp_wrapper.")
    if variant.inputs.backend != "cpp":
        raise SetupError(
            "An AOT package can hold the C++ kernels only, not the Triton ones. Export the model on the CPU and "
            "without TBE_BACKEND=triton, or serve it on the GPU with torch.compile."
        )
    if cached := [table.name for table in arguments[0].tables if table.placement == "cached"]:
        raise SetupError(
            f"An AOT package cannot hold the cached tables {cached}, as a cache lives in this library's runtime. "
            'Load their state dict into tables with placement="device", and export those.'
        )
    if variant.op != "lookup":
        raise SetupError(f"An AOT package can hold lookups, but not their {variant.op}. Export the forward alone.")
    if not aot.has_tensor_handles():
        raise SetupError("A lookup cannot check buffers on the stack. Turn off aot_inductor.allow_stack_allocation.")
    spec, batch, weights, output, row_maps = arguments
    node = V.graph.current_node
    sources = graphs.named_arguments(library.lookup, node.args, node.kwargs)["row_maps"] or ()
    return spec, batch, weights, output, list(map(aot.replaceable, sources, row_maps))


def write_lookup(wrapper: Any, variant: Variant, arguments: Sequence[Any]) -> None:
    """Defines the kernel and its entry, and calls that. The tensors are Inductor's buffers."""
    spec, batch, weights, output, row_maps = arguments
    entry = _entry(variant, spec, weights)
    units = render_entry(entry)
    for unit in units:
        _define(wrapper, unit)
    aot.let_messages_out(wrapper)
    if aot.is_main_graph():
        _check_equalities(wrapper)
        _check_divisors(wrapper)
        _check_inputs(wrapper)
        # With no constants loaded, a dense layer that comes before the lookup would crash.
        if isinstance(weights[0], ir.ConstantBuffer):
            aot.write_first(wrapper, f"tbe_check_loaded({literal(entry.stored[0].name)}, {weights[0].get_name()});")

    name, batch_sizes = units[-1].name, list(map(sympy.sympify, batch.batch_sizes or ()))
    if spec.pooled:
        sizes = aot.cpp_sizes(batch_sizes or batch.offsets.get_size())
        aot.write_before_allocation(wrapper, output.get_name(), f"{name}_check({sizes});")
    tensors = [tensor.codegen_reference() for tensor in (*weights, *row_maps, *batch[:3], output) if tensor is not None]
    wrapper.writeline(f"{name}({{{', '.join(tensors)}}}, {aot.cpp_sizes(batch_sizes)});")


def _entry(variant: Variant, spec: Spec, weights: Sequence[Any]) -> Entry:
    """A pruned table and its hash map take any length, so that one with other rows kept can be swapped in."""
    tables: list[Stored] = []
    maps: list[Stored] = []
    kinds, locations = [], []
    for table, weight in zip(spec.tables, weights, strict=True):
        dtype, hashed = weight.get_dtype(), table.pruning == "hash"
        kinds.append(variant.kinds.index(Kind.reading(table, dtype)))
        location = Location(weights=2 * len(tables) + 1, stored_rows=2 * len(tables) + 2)
        width, alignment = (table.row_bytes, 4) if table.format else (table.dim, dtype.itemsize)
        tables.append(Stored(f"Table {table.name!r}", dtype, 0 if table.pruning else table.rows, width, alignment))
        if table.pruning:
            address = 2 * (len(weights) + len(maps)) + 1
            location = location._replace(row_map=address, map_slots=address + 1 if hashed else 0)
            shape = (0, 2) if hashed else (table.rows, 0)
            maps.append(Stored(f"The row map of table {table.name!r}", torch.int32, *shape, 4))
        locations.append(location)
    records = feature_records([spec], [range(len(weights))], kinds, locations)
    return Entry(variant, spec, tables + maps, records, Location._fields, weights[0].get_name())


def _define(wrapper: Any, unit: Unit) -> None:
    if unit.name not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[unit.name] = unit.name
        guard = unit.name.upper()  # the graph of folded constants has another wrapper, but the same source file
        source = f"#ifndef {guard}\n#define {guard}\n{unit.source}\n#endif\n"
        declarations = "".join(f"{declaration};\n" for declaration in unit.declarations)
        wrapper.define_kernel(unit.name, source, gpu=False, cpp_definition=declarations)


def _check_inputs(wrapper: Any) -> None:
    """Checks the package's inputs that other ops read, which torch trusts to be like the example.

    Otherwise a lookup could be handed well-formed nonsense.
    """
    nodes = V.graph.graph.find_nodes(op="placeholder")
    for position, node in reversed(list(enumerate(nodes))):
        results = pytree.tree_leaves([user.meta.get("val") for user in node.users if user.target is not library.lookup])
        buffer = V.graph.graph_inputs_original.get(node.target)
        if buffer is not None and any(isinstance(result, torch.Tensor) for result in results):
            dtype = f"aoti_torch_dtype_{dtype_name(buffer.get_dtype())}()"
            layout = f"{aot.cpp_sizes(buffer.get_size())}, {aot.cpp_sizes(buffer.get_stride())}"
            aot.write_first(wrapper, f'tbe_check_input("Input {position}", {node.target}, {dtype}, {layout});')


def _check_equalities(wrapper: Any) -> None:
    """Checks how the inputs' sizes are related, as when a dense input has to have the B that offsets imply."""
    names = _size_names()
    for equality in aot.assumed_equalities():
        may_divide_by_zero = any(not call.args[-1].is_Integer for call in equality.atoms(sympy.Function))
        if equality.free_symbols <= names.keys() and not may_divide_by_zero:
            text = " == ".join(str(side.xreplace({s: names[s] for s in side.free_symbols})) for side in equality.args)
            aot.write_first(wrapper, f"tbe_check_equal({literal(text)}, {aot.cpp_sizes(equality.args)});")


def _check_divisors(wrapper: Any) -> None:
    """Refuses a size of 0 that others are divided by, at which a package of torch 2.11 dies of SIGFPE.

    `nn.EmbeddingBag` counts the bags of 2-D ids by dividing by their length.
    """
    divisors = aot.size_divisors()
    for size, name in _size_names().items():
        if size in divisors:
            message = literal(f"{name} is 0, but the model divides by it. Give it a size of 1 or more.")
            aot.write_first(wrapper, f"if ({aot.cpp_size(size)} == 0) throw std::invalid_argument({message});")


def _size_names() -> dict[sympy.Expr, sympy.Symbol]:
    """What a message calls each of the inputs' sizes."""
    names: dict[sympy.Expr, sympy.Symbol] = {}
    for position, name in enumerate(V.graph.graph_inputs):
        buffer = V.graph.graph_inputs_original.get(name)
        for d, size in enumerate(() if buffer is None else buffer.get_size()):
            names.setdefault(size, sympy.Symbol(f"inputs[{position}].shape[{d}]", integer=True))
    return names
