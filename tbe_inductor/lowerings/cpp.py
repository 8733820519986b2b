"""C++ kernels, which the output code defines and calls as it does Inductor's own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._compat import codegen, inductor
from ..launch import Address, Length
from ..runtime.loader import cpu_stamp, require_cpp_toolchain
from ..templates import ARGUMENTS, Helper, Source, cpp_types, render, render_host

_DESCRIBE = Helper("describe", "cpp")


class Words(codegen.Statement):
    """An int64 buffer of a C++ wrapper that is no tensor. A small model's package would notice what those cost."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.writers.append(self._declare)
        self.is_kept = True
        inductor.keep_from_reuse([inductor.name_of(self)])

    def should_allocate(self) -> bool:
        return False

    def _declare(self, wrapper: Any, node: Any) -> None:
        define_host(wrapper)
        codegen.write_line(wrapper, f"const tbe::Words {self.name}({node.shape[0]});")


def launch(
    device: torch.device,
    source: Source,
    arguments: Mapping[str, Any],
    others: Sequence[Any],
    written: Sequence[Any],
    layout: Any,
) -> codegen.Statement:
    """With a `layout`, the node is the kernel's "output" itself."""
    values = {name: arguments[name] for name in source.parameters if name in arguments}
    values = {name: codegen.in_memory(v) if inductor.is_buffer(v) else v for name, v in values.items()}

    def write(wrapper: Any, node: Any) -> None:
        if layout is not None:
            values.update(output=node, stride=inductor.strides_of(node)[0] if len(node.shape) == 2 else 0)
        texts = {name: _text(value) for name, value in values.items()}
        if inductor.is_package() and "indices" in texts and "N" in texts:  # export may have taken these for constants
            texts.update(N=_text(Length(values["indices"])), bags=_text(Length(values["offsets"])) + " - 1")
        _call(wrapper, device, source, texts)

    tensors = [value for value in values.values() if inductor.is_buffer(value)]
    return codegen.Statement(device, write, [*tensors, *others], values.values(), written, layout)


def describe(device: torch.device, records: Any, rows: Sequence[Sequence[Any]], after: Sequence[Any]) -> None:
    """Fills `records`. One kernel serves every lookup, so that a new set of tables compiles nothing."""
    fields = [field for row in rows for field in row]

    def write(wrapper: Any, node: Any) -> None:
        for start, pairs, addresses, sizes in _stretches(fields):
            texts = {"records": inductor.name_of(records), "fields": _constants(wrapper, pairs)}
            texts.update(start=str(start), count=str(len(pairs) // 2))
            for i in range(ARGUMENTS):
                texts[f"address{i}"] = addresses[i] if i < len(addresses) else inductor.name_of(records)
                texts[f"size{i}"] = sizes[i] if i < len(sizes) else "0"
            _call(wrapper, device, _DESCRIBE, texts)

    buffers = [field.buffer for field in fields if isinstance(field, Address | Length)]
    sizes = [field.buffer.shape[0] if isinstance(field, Length) else field for field in fields]
    codegen.Statement(device, write, [records, *buffers, *after], sizes, [records])


def define_host(wrapper: Any) -> None:
    """What all lookups under a C++ wrapper share."""
    text = render_host(not inductor.is_package())
    codegen.define_once(wrapper, "tbe_host", "", lambda _: codegen.write_header(wrapper, text))


def _stretches(fields: Sequence[Any]) -> Iterator[tuple[int, list[int], list[str], list[str]]]:
    """Cuts `fields` where a call of `describe` runs out of arguments."""
    start, pairs, addresses, sizes = 0, list[int](), dict[str, int](), dict[str, int]()
    for position, field in enumerate(fields):
        if isinstance(field, int):
            pairs += 0, field
            continue
        is_address = isinstance(field, Address)
        text, extra = _base_and_offset(field.buffer) if is_address else (_text(field), 0)
        if len(addresses if is_address else sizes) == ARGUMENTS and text not in (*addresses, *sizes):
            yield start, pairs, list(addresses), list(sizes)
            start, pairs, addresses, sizes = position, [], {}, {}
        known = addresses if is_address else sizes
        pairs += 1 + ARGUMENTS * (not is_address) + known.setdefault(text, len(known)), extra
    yield start, pairs, list(addresses), list(sizes)


def _base_and_offset(buffer: Any) -> tuple[str, int]:
    """An address as a tensor's, and some bytes more. The output code then makes no view of each column of a matrix."""
    name, offset = inductor.name_of(buffer), inductor.offset_of(buffer)
    return (name, int(offset) * buffer.dtype.itemsize) if offset.is_Integer else (_text(buffer), 0)


def _text(value: Any) -> str:
    if isinstance(value, Length):  # a package's pruned table may be replaced by one that keeps other rows
        buffer = value.buffer
        return f"tbe::length({inductor.reference(buffer)})" if inductor.is_package() else _text(buffer.shape[0])
    value = value.buffer if isinstance(value, Address) else value
    return inductor.reference(value) if inductor.is_buffer(value) else codegen.expression(value)


def _constants(wrapper: Any, numbers: Sequence[int]) -> str:
    items = ", ".join(map(str, numbers))

    def define(name: str) -> None:
        python = f"\n{name} = torch.tensor([{items}], dtype=torch.int64, device='cpu')"
        guarded = (
            f"#ifndef {name.upper()}\n#define {name.upper()}\nstatic const int64_t {name}[] = {{{items}}};\n#endif"
        )
        codegen.write_header(wrapper, guarded if inductor.has_cpp_wrapper() else python)

    return codegen.define_once(wrapper, "record_fields", items, define)


def _call(wrapper: Any, device: torch.device, source: Source, texts: Mapping[str, str]) -> None:
    require_cpp_toolchain()
    text, types = render(source), cpp_types(source)

    def define(name: str) -> None:
        if not inductor.has_cpp_wrapper():
            codegen.write_import(wrapper, f"from {codegen.__name__} import load_cpp_async")
            binding = f"load_cpp_async({types!r}, r'''{text}{cpu_stamp()}''')"
            codegen.define_cpp_kernel(wrapper, name, binding)
            return
        # The text that runs everywhere else, word for word, under a name and in a namespace of its own. The graph of
        # a package's folded constants has another wrapper, but the same source file.
        includes = re.findall(r"^#include .*", text, re.MULTILINE)  # so that those within the namespace do nothing
        lines = [f"#ifndef {name.upper()}", f"#define {name.upper()}", *includes, f"namespace {name}_variant {{"]
        lines += [f"#define kernel {name}", text, "#undef kernel", "}", "#endif", cpu_stamp()]
        declaration = f'extern "C" void {name}({", ".join(types)});\n'
        codegen.define_cpp_kernel(wrapper, name, "\n".join(lines), declaration)

    name = codegen.define_once(wrapper, f"cpp_table_{source.op}", text, define)
    # The C++ wrapper takes the data of whatever has a pointer's type.
    cast = [
        "array" if parameter == "fields" else ctype for parameter, ctype in zip(source.parameters, types, strict=True)
    ]
    arguments = [texts[parameter] for parameter in source.parameters]
    codegen.call_cpp_kernel(wrapper, name, arguments, cast, device)
