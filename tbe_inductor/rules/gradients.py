"""Rules that serve autograd and not an optimizer, so that the update kernel does their summing too."""

from .operations import Program
from .rule import Node, Rule, Scope, State


def _rules() -> tuple[Rule, Rule]:
    f = Program()
    grad = f.add(Node("input", (), Scope.ELEMENT, "grad"))
    squares = f("sum", f("mul", grad, grad))
    gradient = Rule("the gradient itself", (), (), tuple(f.positions), grad.position, (), False)
    table = f.add(Node("input", (), Scope.TABLE, "hyper_table"))
    state, results = (State("norm", True), State("table", True)), (squares.position, table.position)
    norm = Rule("its squared norm", ("table",), state, tuple(f.positions), None, results, False)
    return gradient.interned(), norm


GRADIENT, SQUARED_NORM = _rules()
