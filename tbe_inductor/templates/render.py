"""Renders a variant's kernel from the Jinja files in `cpp/` and `triton/`."""

import functools
import hashlib
from pathlib import Path

import jinja2
import torch

from ..rules.printers import CppPrinter, TritonPrinter
from ..spec import dtype_name
from .records import WAYS, CacheRecord, Faults, FeatureRecord, TableRecord
from .variant import Variant

_CPP_TYPES = {
    torch.uint8: "uint8_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "at::Half",
    torch.bfloat16: "at::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_CPP_FORMATS = {"fp8": "Float8", "int8": "Codes<8>", "int4": "Codes<4>", "int2": "Codes<2>"}

environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
environment.filters.update(
    cpp=_CPP_TYPES.__getitem__,
    cpp_weight=lambda kind: _CPP_FORMATS[kind.format] if kind.format else _CPP_TYPES[kind.dtype],
    name=dtype_name,
    power_of_two=lambda n: 1 << (n - 1).bit_length(),
)
environment.globals.update(
    WAYS=WAYS, CacheRecord=CacheRecord, Faults=Faults, FeatureRecord=FeatureRecord, TableRecord=TableRecord
)


@functools.cache
def render(variant: Variant) -> str:
    """The source of a module whose function `kernel` takes `variant.parameters`."""
    cpp = variant.inputs.backend == "cpp"
    op = "gather" if variant.op == "lookup" and not variant.pooled else variant.op
    template = environment.get_template(f"cpp/{op}.cpp.jinja" if cpp else f"triton/{op}.py.jinja")
    printer = CppPrinter if cpp else TritonPrinter
    return "\n" + template.render(
        **vars(variant),
        **variant.inputs._asdict(),
        variant=variant,
        summary=_summary(variant),
        signature=[f"{ctype} {name}" for ctype, name in zip(cpp_types(variant), variant.parameters, strict=True)],
        scaled=variant.mean or variant.inputs.weighted,
        formats={kind.format for kind in variant.kinds} - {""},
        coded=any(kind.format.startswith("int") for kind in variant.kinds),
        requantizes=variant.inputs.dense_dtype == torch.uint8,
        printers=list(map(printer, variant.rules)),
        epilogue_lines=printer.of_epilogue(variant.epilogue),
        measures=any(rule.new_weight is None for rule in variant.rules),
        stochastic=any(rule.stochastic_rounding for rule in variant.rules),
    )


def cpp_types(variant: Variant) -> list[str]:
    return [
        "int64_t" if dtype is None else f"{'' if name in ('output', 'faults') else 'const '}{_CPP_TYPES[dtype]}*"
        for name, dtype in variant.parameters.items()
    ]


@functools.cache
def digest() -> str:
    """Changes with any file of the package, since nearly all of them shape what a compiled graph runs."""
    package = Path(__file__).parent.parent
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".jinja"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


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
        "an epilogue": variant.epilogue,
        "variable batch sizes": inputs.ragged,
        f"bounds_check={variant.bounds_check}": True,
    }
    return [
        f"tbe-inductor {variant.op}, specialised for",
        *(
            f"  tables: {format or dtype_name(dtype)} rows of width {dim}"
            + (f", updated by {rule.name}" if rule else "")
            for dim, dtype, rule, format in variant.kinds
        ),
        f"  {dtype_name(inputs.index_dtype)} ids, {dtype_name(inputs.offset_dtype)} offsets, "
        f"{dtype_name(inputs.dense_dtype)} {'output' if variant.op == 'lookup' else 'gradient'}",
        "  " + ", ".join(option for option, on in options.items() if on),
        "T features, B bags per feature, N ids in all, rows D wide.",
    ]
