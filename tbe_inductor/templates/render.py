"""Renders a kernel's text from the Jinja files in `cpp/` and `triton/`."""

import ast
import collections
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch

from .._compat import get_hash_for_files
from ..rules.printers import CppPrinter, TritonPrinter
from ..spec import FORMATS, MAX_FEATURES, MAX_IDS, dtype_name, header_bytes
from . import records
from .variant import CHUNK, IN_FLIGHT, PERIOD, SCAN, SEGMENT, KeyKernel, Source, Sweep, Variant

CPP_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "at::Half",
    torch.bfloat16: "at::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_CPP_FORMATS = {"fp8": "Float8", "int8": "Codes<8>", "int4": "Codes<4>", "int2": "Codes<2>"}
_DEFINITION = re.compile(
    r"^(\w+) = tl\.constexpr.*\n"
    r"|^@triton\.jit\ndef (?!\w+_kernel\()(\w+).*\n(?:[ )].*\n|\n(?= ))*"
    r"|^(?://.*\n)*template <.*\n\S+ (\w+)\(.*\n(?:[ #].*\n|\n)*}\n\n?",  # a C++ function template
    re.MULTILINE,
)

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.filters.update(
    cpp=CPP_TYPES.__getitem__,
    cpp_weight=lambda row_type: _CPP_FORMATS[row_type.format] if row_type.format else CPP_TYPES[row_type.dtype],
    name=dtype_name,
)
_environment.globals.update(
    vars(records),
    PERIOD=PERIOD,
    SCAN=SCAN,
    SEGMENT=SEGMENT,
    CHUNK=CHUNK,
    IN_FLIGHT=IN_FLIGHT,
    MAX_IDS=MAX_IDS,
    MAX_FEATURES=MAX_FEATURES,
)


class Entry(NamedTuple):
    """What Inductor writes of a Triton lookup, so that it can fuse the work that follows into the stores."""

    header: str  # in place of the kernel's signature
    store_output: Callable[..., str] | None  # (indices, values, mask, indentation, shape); None for a plain store


@functools.cache
def render(source: Source) -> str:
    """C++ that defines the function `kernel`, or a Python module of Triton kernels that are called `<name>_kernel`."""
    return render_with(source, None)


def render_with(source: Source, entry: Entry | None) -> str:
    context: dict[str, Any] = {"source": source}
    cpp, op = source.backend == "cpp", source.op
    if isinstance(source, Variant):
        op, context = "gather" if op == "lookup" and not source.pooled else op, _context(source)
    elif isinstance(source, Sweep):
        printers = list(map(CppPrinter if cpp else TritonPrinter, source.rules))
        context.update(printers=printers, variant=source, stochastic=False)
    signature = [f"{ctype} {name}" for ctype, name in zip(cpp_types(source), source.parameters, strict=True)]
    op = "base" if op == "prefetch" and not cpp else op  # Triton admits rows by kernels that the lookup has too
    template = _environment.get_template(f"cpp/{op}.cpp.jinja" if cpp else f"triton/{op}.py.jinja")
    text = "\n" + template.render(context, signature=signature, parameters=source.parameters, entry=entry)
    return _without_unused(text, "//" if cpp else "#")


def _without_unused(text: str, comment: str) -> str:
    """Drops the constants and helpers that no kernel of the text names. That saves a condition around each."""
    while True:
        definitions = list(_DEFINITION.finditer(text))
        uses = collections.Counter(re.findall(r"\w+", re.sub(f"{comment}.*", "", text)))
        uses.subtract(found[found.lastindex or 0] for found in definitions)
        unused = [found for found in definitions if not uses[found[found.lastindex or 0]]]
        if not unused:
            return re.sub(r"\n{4,}", "\n\n\n", text)
        for found in reversed(unused):
            text = text[: found.start()] + text[found.end() :]


@functools.cache
def triton_parameters(source: Source, kernel: str) -> list[str]:
    """The signature of one of a Triton text's kernels."""
    functions = {node.name: node for node in ast.parse(render(source)).body if isinstance(node, ast.FunctionDef)}
    return [argument.arg for argument in functions[kernel].args.args]


@functools.cache
def render_host(in_python: bool) -> str:
    """The checks and errors of Inductor's C++ wrapper, under `torch.compile` or else in a package."""
    return _environment.get_template("cpp/host.h.jinja").render(in_python=in_python)


def cpp_types(source: Source) -> list[str]:
    written: tuple[str, ...]
    written = ("output", "errors") if isinstance(source, Variant) else ("records", "row_offsets", "indices", "offsets")
    written = ("mapped", "errors", "full", "words", "hashes") if isinstance(source, KeyKernel) else written
    return [
        "int64_t" if dtype is None else f"{'' if name in written else 'const '}{CPP_TYPES[dtype]}*"
        for name, dtype in source.parameters.items()
    ]


@functools.cache
def digest() -> str:
    """Changes with any file of the package, since nearly all of them shape what a compiled graph runs."""
    files = (str(path) for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".jinja"))
    return get_hash_for_files(tuple(sorted(files))).hex()


def _context(variant: Variant) -> dict[str, Any]:
    printer, epilogue = CppPrinter if variant.backend == "cpp" else TritonPrinter, variant.inputs.epilogue
    formats = sorted({row_type.format for row_type in variant.row_types} - {""})
    return dict(
        vars(variant),
        **variant.inputs._asdict(),
        variant=variant,
        summary=_summary(variant),
        scaled=variant.scaled,
        formats=formats,
        bits={format: FORMATS[format] for format in formats},
        headers={format: header_bytes(format) for format in formats},
        by_format=_by_format,
        coded=any(map(header_bytes, formats)),
        has_floats=not all(row_type.format for row_type in variant.row_types),
        requantizes=variant.inputs.output_dtype == torch.uint8,
        printers=list(map(printer, variant.rules)),
        operands=epilogue.operands if epilogue else (),
        epilogue_lines=printer.of_epilogue(epilogue.steps[: epilogue.result + 1]) if epilogue else (),
        measures=any(rule.new_weight is None for rule in variant.rules),
        stochastic=any(rule.stochastic_rounding for rule in variant.rules),
    )


def _by_format(values: dict[str, int]) -> str:
    """A Triton expression of the constant FORMAT."""
    *_, last = values.values()
    return "".join(f'{value} if FORMAT == "{name}" else ' for name, value in values.items() if value != last) + str(
        last
    )


def _summary(variant: Variant) -> list[str]:
    """The lines of a kernel's header."""
    inputs = variant.inputs
    options = {
        "unpooled": not variant.pooled,
        "per-sample weights": inputs.weighted,
        "mean pooling": variant.mean,
        "padding ids": variant.padding,
        "masks": variant.masked,
        "pruned rows": variant.pruned,
        "cached rows": variant.cached,
        "an epilogue": inputs.epilogue,
        "variable batch sizes": inputs.variable_batch,
        "ids read in place": inputs.in_pieces,
        f"bounds_check={variant.bounds_check}": True,
    }
    return [
        f"tbe-inductor {variant.op}, specialised for",
        *(
            f"  tables: {format or dtype_name(dtype)} rows of width {dim}"
            + (f", updated by {rule.name}" if rule else "")
            for dim, dtype, rule, format in variant.row_types
        ),
        f"  {dtype_name(inputs.index_dtype)} ids, {dtype_name(inputs.offset_dtype)} offsets, "
        f"{dtype_name(inputs.output_dtype)} {'output' if variant.op == 'lookup' else 'gradient'}",
        "  " + ", ".join(option for option, on in options.items() if on),
        "T features, B bags per feature, N ids in all, rows D wide.",
    ]
