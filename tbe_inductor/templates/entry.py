"""Renders the C++ that launches a lookup's kernel inside an AOT package, in place of the `runtime` layer."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import memory
from ..spec import MAX_IDS, Spec
from .records import FeatureRecord
from .render import cpp_types, environment, render
from .variant import Variant

_SIZES = "std::initializer_list<int64_t>"
_CHECKS = (
    "void tbe_check_loaded(const char* name, AtenTensorHandle tensor)",
    f"void tbe_check_input(const char* name, AtenTensorHandle tensor, int32_t dtype, {_SIZES} sizes, {_SIZES} strides)",
    f"void tbe_check_equal(const char* equation, {_SIZES} sides)",
)


class Unit(NamedTuple):
    """A piece of C++ that a package defines once, however many lookups need it."""

    name: str
    source: str
    declarations: Sequence[str] = ()  # what the package's wrapper may call


class Stored(NamedTuple):
    """What a package expects of a table or a row map."""

    name: str
    dtype: torch.dtype
    length: int  # 0 for any
    width: int  # 0 if it is 1-D
    alignment: int


class Entry(NamedTuple):
    """One lookup. At each call its entry lists 0, and then the address and the length of each of `stored`."""

    variant: Variant
    spec: Spec
    stored: Sequence[Stored]
    records: Sequence[FeatureRecord]
    late_fields: Sequence[str]  # those of a record that are positions in that list
    owner: str  # tells equal lookups of two modules apart, as each warns once


def render_entry(entry: Entry) -> list[Unit]:
    """The units of one lookup, in order. The last is called as `name({*stored, *batch, output}, {*batch_sizes})`."""
    variant, spec = entry.variant, entry.spec
    kernel = _kernel(variant)
    identity = repr((kernel.name, spec.text, entry.stored, entry.owner))
    name = f"tbe_lookup_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    declarations = [f"void {name}(std::initializer_list<AtenTensorHandle> tensors, {_SIZES} batch_sizes)"]
    if spec.pooled:
        declarations.append(f"void {name}_check({_SIZES} sizes)")
    source = environment.get_template("cpp/entry.cpp.jinja").render(
        name=name,
        declarations=declarations,
        **entry._asdict(),
        kernel=kernel.name,
        arguments=_arguments(variant),
        literal=literal,
    )
    return [_host(), kernel, Unit(name, source, declarations)]


def literal(text: str) -> str:
    """`text` as a C++ string. A table's name can hold anything."""
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(escaped)}"'


def _host() -> Unit:
    source = environment.get_template("cpp/host.h.jinja").render(
        declarations=_CHECKS, MAX_IDS=MAX_IDS, HUGE_PAGE=memory._HUGE_PAGE, ALWAYS_FRESH=memory._ALWAYS_FRESH
    )
    return Unit("tbe_host", source, _CHECKS)


def _kernel(variant: Variant) -> Unit:
    """The text that runs everywhere else, word for word, under a name and in a namespace of its own."""
    text, name = render(variant), f"tbe_kernel_{variant.key}"
    includes = re.findall(r"^#include .*", text, re.MULTILINE)  # so that those within the namespace do nothing
    lines = [*includes, f"namespace {name}_variant {{", f"#define kernel {name}", text, "#undef kernel", "}"]
    return Unit(name, "\n".join(lines))


def _arguments(variant: Variant) -> list[str]:
    types = dict(zip(variant.parameters, cpp_types(variant), strict=True))
    values = {
        "features": "reinterpret_cast<const int64_t*>(features.data())",
        **{name: f"{name}.data" for name in ("indices", "offsets", "per_sample_weights")},
        **{name: f"located.{name}.data()" for name in ("bag_starts", "row_offsets")},
        "output": f"static_cast<{types['output']}>(output.data)",
        "faults": "reinterpret_cast<int64_t*>(&faults)",
        "T": "T",
        "bags": "offsets.size - 1",
        "N": "N",
        "stride": "0" if variant.inputs.ragged else "output.strides[0]",
    }
    return [values[name] for name in variant.parameters]
