"""Prints a rule's nodes as statements. The templates supply the inputs and store the results."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

from .rule import REDUCTIONS, Node, Rule, Scope

_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"}
_FUNCTIONS = ("abs", "sqrt", "exp", "log", "floor", "sin", "cos", "erf")
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Printer:
    operations: ClassVar[dict[str, str]]
    assignment: ClassVar[str]

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    @classmethod
    def of_epilogue(cls, steps: Sequence[tuple[str, tuple[int, ...], str]]) -> list[str]:
        """Computes the last of `steps` from those that are inputs."""
        nodes = tuple(Node(op, args, Scope.ELEMENT, value) for op, args, value in steps)
        computed = [position for position, node in enumerate(nodes) if node.op != "input"]
        return cls(Rule("epilogue", (), (), nodes, None, (), False)).statements(computed)

    def name(self, position: int) -> str:
        node = self.rule.nodes[position]
        return node.value if node.op == "input" else f"t{position}"

    def per_table(self) -> list[str]:
        """Computes the values that a table's rows share, in float64."""
        return self.statements(self.rule.needed_for(self.rule.per_table, Scope.TABLE))

    def statements(self, positions: Iterable[int]) -> list[str]:
        return [self.assignment.format(self.name(position), self._expression(position)) for position in positions]

    def _expression(self, position: int) -> str:
        node = self.rule.nodes[position]
        if node.op == "constant":
            return self._constant(float(node.value))
        if node.op != "input":
            return self.operations[node.op].format(*map(self.name, node.args))
        source, _, key = node.value.partition("_")
        if source == "hyper":
            return self.operations["hyper"].format(self.rule.hyperparameters.index(key))
        if source == "state":
            return self.operations["rowwise" if node.scope == Scope.ROW else "elementwise"].format(key)
        return self.operations[source]

    def _constant(self, value: float) -> str:
        raise NotImplementedError


class CppPrinter(Printer):
    """Every value is an `at::vec::Vectorized`, with one number in all lanes unless it varies by element."""

    assignment = "const Vec {0} = {1};"
    operations: ClassVar[dict[str, str]] = {
        **_ARITHMETIC,
        **{op: f"{{0}}.{op}()" for op in (*_FUNCTIONS, "neg")},
        **{op: f"{{0}}.{op}({{1}})" for op in (*_COMPARISONS, "pow")},
        **{op: f"at::vec::{op}({{0}}, {{1}})" for op in ("maximum", "minimum")},
        "where": "Vec::blendv({1}, {2}, {0} == Vec(0))",
        "broadcast": "{0}",
        "width": "Vec(D)",
        "weight": "load(weights + column, lanes)",
        "grad": "gradient[column]",
        "elementwise": "load({0}_state + column, lanes)",
        "rowwise": "Vec(*{0}_state)",
        "hyper": "Vec(hyper[{0}])",
        "step": "Vec(steps)",
        "counted": "Vec(*table.torch_step)",
        "watched": "Vec(table.step[1])",
    }

    def per_row(self) -> list[str]:
        """Computes all that is one number per row.

        A row may not fit the registers, so each reduction is a loop that computes its operand vector by vector.
        """
        constants = self.rule.needed_for([*self.rule.per_row, *self.rule.outputs])
        lines = self.statements(constants)
        for position in self.rule.per_row:
            node = self.rule.nodes[position]
            if node.op in REDUCTIONS:
                lines.append(f"const Vec {self.name(position)} = row_{node.op}<D>([&](int column, int lanes) {{")
                lines += [f"  {line}" for line in (*self.per_element(node.args), f"return {self.name(node.args[0])};")]
                lines.append("});")
            elif node.scope == Scope.ROW:
                lines += self.statements([position])
        return lines

    def per_element(self, results: Iterable[int]) -> list[str]:
        needed = self.rule.needed_for(results, Scope.ELEMENT)
        return self.statements(position for position in needed if self.rule.nodes[position].scope == Scope.ELEMENT)

    def _constant(self, value: float) -> str:
        return f"Vec({value if math.isfinite(value) else str(value).upper().replace('INF', 'INFINITY')})"


class TritonPrinter(Printer):
    """Values are tiles of [rows, columns], [rows, 1] or [1, 1], of the dtype `REAL`."""

    assignment = "{0} = {1}"
    operations: ClassVar[dict[str, str]] = {
        **_ARITHMETIC,
        **{op: f"tl.{op}({{0}})" for op in _FUNCTIONS},
        **{op: f"({{0}} {sign} {{1}}).to(REAL)" for op, sign in _COMPARISONS.items()},
        **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
        "neg": "-{0}",
        "pow": "power({0}, {1})",
        "where": "tl.where({0} != 0, {1}, {2})",
        "sum": "tl.sum(tl.where(mask, {0}, 0.0), 1, keep_dims=True)",
        "max": 'tl.max(tl.where(mask, {0}, float("-inf")), 1, keep_dims=True)',
        "broadcast": "{0}",
        "width": "tl.full((1, 1), D, REAL)",
        "weight": "old_rows.to(REAL)",
        "grad": "gradient",
        "elementwise": "tl.load({0}_state, mask, 0.0)",
        "rowwise": "tl.load({0}_state, owned, 0.0)",
        "hyper": "tl.load(hyper + {0})",
        "step": "steps.to(REAL)",
        "counted": "tl.load(tl.load(table + TORCH_STEP).to(tl.pointer_type(tl.float32))).to(REAL)",
        "watched": "tl.load(tl.load(table + STEP).to(tl.pointer_type(tl.int64)) + 1).to(REAL)",
    }

    def per_row(self) -> list[str]:
        return self.statements(self.rule.per_row)

    def _constant(self, value: float) -> str:
        return f"tl.full((1, 1), {value if math.isfinite(value) else f'float({str(value)!r})'}, REAL)"
