"""Rules that serve autograd and not an optimizer, so that the update kernel does their summing too."""

from collections.abc import Callable

from .operations import DERIVED, Program, Value
from .rule import Node, Rule, Scope, State


def _gradient() -> Rule:
    f = Program()
    grad = f.add(Node("input", (), Scope.ELEMENT, "grad"))
    return Rule("the gradient itself", (), (), tuple(f.positions), grad.position, (), False).interned()


def _measure(name: str, hyperparameters: tuple[str, ...], of_element: Callable[..., Value]) -> Rule:
    """It stores a sum over the row, and beside it the number of the row's table."""
    f = Program()
    grad, weight = (f.add(Node("input", (), Scope.ELEMENT, own)) for own in ("grad", "weight"))
    table, *hypers = (f.add(Node("input", (), Scope.TABLE, f"hyper_{own}")) for own in ("table", *hyperparameters))
    results = f("sum", of_element(f, grad, weight, *hypers)).position, table.position
    state = State("total", True), State("table", True)
    return Rule(name, ("table", *hyperparameters), state, tuple(f.positions), None, results, False)


def _beyond_penalty(f: Program, grad: Value, weight: Value, l1: Value, l2: Value) -> Value:
    penalty = f("add", f("mul", l1, DERIVED["sign"](f, weight)), f("mul", l2, weight))
    return f("mul", grad, f("add", grad, f("mul", 2, penalty)))


GRADIENT = _gradient()
SQUARES = _measure("its squared norm", (), lambda f, grad, _: f("mul", grad, grad))
ADDED_SQUARES = _measure("what it adds to the squared norm of a penalty", ("l1", "l2"), _beyond_penalty)
NAN_IF_NOT_FINITE = _measure("whether it is finite", (), lambda f, grad, _: f("mul", grad, 0))
