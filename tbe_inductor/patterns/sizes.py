"""Symbolic sizes as nodes of a graph."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch import fx

from .._compat.graphs import FloorDiv
from . import nodes

_ARITHMETIC = {sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Pow: operator.pow, FloorDiv: operator.floordiv}


class Sizes:
    """Computes a size from the shapes of nodes, at the graph's point of insertion."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.found: dict[sympy.Expr, tuple[fx.Node, int]] = {}
        self.made: dict[sympy.Expr, Any] = {}

    def including(self, sources: Iterable[fx.Node]) -> "Sizes":
        """A fresh one, which also reads the shapes of these nodes."""
        sizes = Sizes(self.graph)
        sizes.found.update(self.found)
        for source in sources:
            for dim, size in enumerate(() if nodes.tensor(source) is None else nodes.example(source).shape):
                sizes.found.setdefault(_expression(size), (source, dim))
        return sizes

    def has(self, size: Any) -> bool:
        expression = _expression(size)
        if expression.is_Integer or self._source_of(expression):
            return True
        return type(expression) in _ARITHMETIC and all(map(self.has, expression.args))

    def __call__(self, size: Any) -> Any:
        expression = _expression(size)
        if expression.is_Integer:
            return int(expression)
        if expression not in self.made:
            if source := self._source_of(expression):
                made = self.graph.call_function(torch.ops.aten.sym_size.int, source)
                self.made[expression] = made if expression in self.found else self._combine(operator.sub, made, 1)
            else:
                combine = functools.partial(self._combine, _ARITHMETIC[type(expression)])
                self.made[expression] = functools.reduce(combine, map(self, expression.args))
        return self.made[expression]

    def _source_of(self, expression: sympy.Expr) -> tuple[fx.Node, int] | None:
        """A dimension of that size, or of one more, as offsets have."""
        return self.found.get(expression) or self.found.get(expression + 1)

    def _combine(self, op: Any, a: Any, b: Any) -> fx.Node:
        return self.graph.call_function(op, (a, b))


def constant(size: Any) -> int | None:
    """None unless the size is the same in every call. It adds no guard."""
    expression = _expression(size)
    return int(expression) if expression.is_Integer else None


def _expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)
