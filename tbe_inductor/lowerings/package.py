"""A lookup inside an AOT package, which has to run where this library is not installed."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from .._compat import V, aot, ir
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
    if variant.op != "lookup":
        raise SetupError(f"An AOT package can hold lookups, but not their {variant.op}. Export the forward alone.")
    spec, batch, weights, output, row_maps = arguments
    node = V.graph.current_node
    sources: Any = node.kwargs.get("row_maps") or library.row_maps_of(node.args[6:])
    return spec, batch, weights, output, list(map(aot.replaceable, sources, row_maps))


def write_lookup(wrapper: Any, node: fx.Node, variant: Variant, arguments: Sequence[Any]) -> None:
    """Defines the kernel and its entry, and calls that. `node` is the op's, and the tensors are Inductor's buffers."""
    spec, batch, weights, output, row_maps = arguments
    entry = _entry(variant, spec, weights)
    units = render_entry(entry)
    for unit in units:
        _define(wrapper, unit)
    aot.let_messages_out(wrapper)
    if aot.is_main_graph():
        _check_sources(wrapper, node)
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


def _check_sources(wrapper: Any, lookup: fx.Node) -> None:
    """Checks the package's inputs that reach `lookup` through other ops, as when ids are concatenated.

    A package trusts its inputs to be like the example, and the lookup would be handed well-formed nonsense.
    """
    pending, sources = [node for node in lookup.all_input_nodes if node.op != "placeholder"], set()
    while pending:
        if (node := pending.pop()) not in sources:
            sources.add(node)
            pending += node.all_input_nodes
    names = {node.target for node in sources if node.op == "placeholder"}
    for position, name in reversed(list(enumerate(V.graph.graph_inputs))):
        if name in names and name in V.graph.graph_inputs_original:
            buffer = V.graph.graph_inputs_original[name]
            dtype = f"aoti_torch_dtype_{dtype_name(buffer.get_dtype())}()"
            layout = f"{aot.cpp_sizes(buffer.get_size())}, {aot.cpp_sizes(buffer.get_stride())}"
            aot.write_first(wrapper, f'tbe_check_input("Input {position}", {name}, {dtype}, {layout});')
