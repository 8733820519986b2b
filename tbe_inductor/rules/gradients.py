"""Rules that serve autograd and not an optimizer, so that the update kernel does their summing too."""

from .operations import Program
from .rule import Node, Rule, Scope, State


def _rules() -> tuple[Rule, Rule]:
    f = Program()
    grad = f.add(Node("input", (), Scope.ELEMENT, "grad"))
    squares = f("sum", f("mul", grad, grad))
    nodes = tuple(f.positions)
    gradient = Rule("the gradient itself", (), (), nodes, grad.position, (), False)
    norm = Rule("its squared norm", ("max_gradient",), (State("norm", True),), nodes, None, (squares.position,), False)
    return gradient.interned(), norm


GRADIENT, SQUARED_NORM = _rules()
