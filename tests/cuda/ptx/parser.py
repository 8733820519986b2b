"""Reads PTX text into functions, variables and instructions."""

import re
from collections import ChainMap
from dataclasses import dataclass, field


@dataclass(eq=False)
class Variable:
    space: str
    size: int
    data: bytes = b""


@dataclass(eq=False)
class Register:
    """A register, or a numbered family of them."""


@dataclass(eq=False)
class Label:
    targets: list[str] = field(default_factory=list)  # if it names the table of a switch


@dataclass
class Instruction:
    name: str
    modifiers: list[str]
    operands: list[str]
    guard: str | None
    scope: ChainMap  # inline assembly declares the same names again in each of its blocks
    line: int


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    body: list[Instruction | Label] = field(default_factory=list)


_IGNORED = re.compile(r"//.*|^[ \t]*\.(?:version|target|address_size|file|loc|pragma)\b.*", re.MULTILINE)
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | (?P<label>[$\w]+):(?!:)
      | (?:\.(?:visible|extern|weak)\s+)*\.(?P<kind>entry|func)\s*
            (?:\((?P<results>[^)]*)\))?\s*(?P<name>[$\w]+)\s*(?:\((?P<parameters>[^)]*)\))?[^{;]*(?P<end>[{;])
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\b.*?\.[bsuf](?P<bits>\d+)\b[^=]*?(?P<name>[$\w]+)\s*"
    r"(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{?(?P<values>[^}]*)\}?)?\s*$",
    re.DOTALL,
)
_INSTRUCTION = re.compile(r"(?:@(!?%?\w+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s]+")


def parse(ptx):
    """Returns the functions that have a body."""
    text = _IGNORED.sub("", ptx).partition(".section")[0]
    functions, scope, line = [], ChainMap(), 1
    for token in _TOKEN.finditer(text):
        line += token[0].count("\n")
        if token["brace"]:
            scope = scope.new_child() if token["brace"] == "{" else scope.parents
        elif token["label"]:
            scope[token["label"]] = Label()
            functions[-1].body.append(scope[token["label"]])
        elif token["end"] == "{":
            outer, scope = scope, scope.new_child()
            results, parameters = (_declare_all(token[part], scope) for part in ("results", "parameters"))
            functions.append(Function(token["name"], token["kind"] == "entry", results, parameters))
            outer[token["name"]] = functions[-1]
        elif statement := token["statement"]:
            if statement.startswith(".reg"):
                names = re.sub(r"\.\w+|<\d+>", "", statement).replace(",", " ").split()
                scope.update({name: Register() for name in names})
            elif statement.startswith(".branchtargets"):
                functions[-1].body[-1].targets = _OPERAND.findall(statement)[1:]
            elif statement.startswith("."):
                _declare(statement, scope)
            else:
                guard, opcode, operands = _INSTRUCTION.fullmatch(statement).groups()
                name, *modifiers = opcode.split(".")
                functions[-1].body.append(Instruction(name, modifiers, _OPERAND.findall(operands), guard, scope, line))
    return functions


def _declare_all(declarations, scope):
    return [_declare(text, scope) for text in (declarations or "").split(",") if text.strip()]


def _declare(text, scope):
    match = _VARIABLE.search(text)
    if not match:
        raise NotImplementedError(f"The simulator does not know this PTX declaration: {text}")
    width = int(match["bits"]) // 8
    values = [int(value, 0) % 256**width for value in match["values"].split(",")] if match["values"] else []
    data = b"".join(value.to_bytes(width, "little") for value in values)
    scope[match["name"]] = variable = Variable(match["space"], width * int(match["count"] or 1), data)
    return variable
