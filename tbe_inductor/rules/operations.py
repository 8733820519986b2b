"""The operations that a row update may use, in terms of the few primitives that a back end prints."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .rule import REDUCTIONS, Node, Scope

PRIMITIVES = (
    "add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log", "pow", "floor", "sin", "cos", "erf",
    "maximum", "minimum", "lt", "le", "gt", "ge", "eq", "ne", "where",
)  # fmt: skip
_COPIES = ("alias", "clone", "detach", "lift_fresh_copy", "squeeze", "unsqueeze", "view", "expand", "_to_copy")


class Value(NamedTuple):
    position: int
    scope: Scope


class Program:
    """The nodes so far, each only once."""

    def __init__(self) -> None:
        self.positions: dict[Node, int] = {}

    def add(self, node: Node) -> Value:
        return Value(self.positions.setdefault(node, len(self.positions)), node.scope)

    def value(self, x: Value | float) -> Value:
        return x if isinstance(x, Value) else self.add(Node("constant", (), Scope.CONSTANT, repr(float(x))))

    def __call__(self, op: str, *args: Value | float) -> Value:
        values = [self.value(arg) for arg in args]
        scope = max(Scope.TABLE, *(value.scope for value in values))
        if op in REDUCTIONS:
            if scope != Scope.ELEMENT:
                return values[0]
            scope = Scope.ROW
        elif op == "broadcast":
            scope = Scope.ELEMENT
        return self.add(Node(op, tuple(value.position for value in values), scope))


def _scaled(f: Program, x: Any, alpha: float) -> Any:
    return x if alpha == 1 else f("mul", x, alpha)


def _pow(f: Program, x: Any, y: Any) -> Any:
    if y == 0.5:
        return f("sqrt", x)
    if y in (1, 2, 3, 4):
        return x if y == 1 else f("mul", _pow(f, x, y - 1), x)
    return f("pow", x, y)


def _clamp(f: Program, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else f("maximum", x, min)
    return x if max is None else f("minimum", x, max)


def _expm1(f: Program, x: Any) -> Any:
    # Near 0, exp(x) - 1 cancels; three terms of the series are exact in float32 there.
    series = f("mul", x, f("add", 1, f("mul", x, f("add", 0.5, f("div", x, 6)))))
    return f("where", f("lt", f("abs", x), 0.01), series, f("sub", f("exp", x), 1))


def _log1p(f: Program, x: Any) -> Any:
    rounded = f("add", 1, x)
    return f("where", f("eq", rounded, 1), x, f("mul", f("log", rounded), f("div", x, f("sub", rounded, 1))))


def _tanh(f: Program, x: Any) -> Any:
    e = _expm1(f, f("mul", 2, f("minimum", x, 20)))
    return f("div", e, f("add", e, 2))


def _sign(f: Program, x: Any) -> Any:
    return f("sub", f("gt", x, 0), f("lt", x, 0))


def _round(f: Program, x: Any) -> Any:
    below = f("floor", x)
    excess, odd = f("sub", x, below), f("ne", f("div", below, 2), f("floor", f("div", below, 2)))
    return f("add", below, f("where", f("eq", excess, 0.5), odd, f("gt", excess, 0.5)))


def _mean(f: Program, x: Any, *_: Any, **__: Any) -> Any:
    return f("div", f("sum", x), f.add(Node("width", (), Scope.ROW))) if x.scope == Scope.ELEMENT else x


def _variance(f: Program, x: Any, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    count = f("sum", f("broadcast", 1)) if x.scope == Scope.ELEMENT else 1
    squares = f("sum", _pow(f, f("sub", x, _mean(f, x)), 2))
    return f("div", squares, f("sub", count, 1 if correction is None else correction))


def _smallest(f: Program, x: Any, *_: Any, **__: Any) -> Any:
    return f("neg", f("max", f("neg", x)))


# By the name of the ATen operation; each takes the program, then that operation's arguments.
DERIVED: dict[str, Callable[..., Any]] = {
    "add": lambda f, x, y, alpha=1: f("add", x, _scaled(f, y, alpha)),
    "sub": lambda f, x, y, alpha=1: f("sub", x, _scaled(f, y, alpha)),
    "rsub": lambda f, x, y, alpha=1: f("sub", y, _scaled(f, x, alpha)),
    "reciprocal": lambda f, x: f("div", 1, x),
    "rsqrt": lambda f, x: f("div", 1, f("sqrt", x)),
    "pow": _pow,
    "exp2": lambda f, x: f("exp", f("mul", x, math.log(2))),
    "expm1": _expm1,
    "log2": lambda f, x: f("div", f("log", x), math.log(2)),
    "log10": lambda f, x: f("div", f("log", x), math.log(10)),
    "log1p": _log1p,
    "sigmoid": lambda f, x: f("div", 1, f("add", 1, f("exp", f("neg", x)))),
    "tanh": _tanh,
    "ceil": lambda f, x: f("neg", f("floor", f("neg", x))),
    "trunc": lambda f, x: f("mul", _sign(f, x), f("floor", f("abs", x))),
    "round": _round,
    **dict.fromkeys(("sign", "sgn"), _sign),
    "relu": lambda f, x: f("maximum", x, 0),
    "clamp": _clamp,
    "isnan": lambda f, x: f("ne", x, x),
    "isposinf": lambda f, x: f("eq", x, math.inf),
    "isneginf": lambda f, x: f("eq", x, -math.inf),
    "isinf": lambda f, x: f("eq", f("abs", x), math.inf),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda f, x, y: f("mul", f("ne", x, 0), f("ne", y, 0))),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda f, x, y: f("maximum", f("ne", x, 0), f("ne", y, 0))),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda f, x: f("eq", x, 0)),
    "sum": lambda f, x, *_, **__: f("sum", x),
    "mean": _mean,
    "var": _variance,
    "std": lambda f, *args, **kwargs: f("sqrt", _variance(f, *args, **kwargs)),
    "dot": lambda f, x, y: f("sum", f("mul", x, y)),
    **dict.fromkeys(("amax", "max"), lambda f, x, *_, **__: f("max", x)),
    **dict.fromkeys(("amin", "min"), _smallest),
    "any": lambda f, x, *_, **__: f("max", f("ne", x, 0)),
    "all": lambda f, x, *_, **__: _smallest(f, f("ne", x, 0)),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda f, *_, **__: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda f, *_, **__: 1),
    **dict.fromkeys(("full", "full_like", "fill", "copy"), lambda f, _, value, *__, **___: value),
    "new_full": lambda f, x, size, value, **_: value,
    "scalar_tensor": lambda f, value, **_: value,
    **dict.fromkeys(_COPIES, lambda f, x, *_, **__: x),
}
