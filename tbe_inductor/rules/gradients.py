"""Rules that serve autograd and not an optimizer, so that the update kernel does their summing too."""

from .operations import Program
from .rule import Node, Rule, Scope, State


def _rules() -> tuple[Rule, Rule]:
    f = Program()
    grad = f.add(Node("input", (), Scope.ELEMENT, "grad"))
    squared_norm = f("sum", f("mul", grad, grad))
    nodes = tuple(f.positions)
    return (
        Rule("the gradient itself", (), (), nodes, grad.position, (), False).interned(),
        Rule(
            "its squared norm", ("max_gradient",), (State("norm", True),), nodes, None, (squared_norm.position,), False
        ),
    )


GRADIENT, SQUARED_NORM = _rules()
