"""Turns a row update, written in ordinary torch operations, into a `Rule`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .. import _compat
from ..errors import RuleError
from .operations import DERIVED, PRIMITIVES, Program, Value
from .rule import Node, Rule, Scope, State

aten = torch.ops.aten

# (weight, grad, state, hyperparameters and counters) -> (new weight, new state)
RowUpdate = Callable[[Tensor, Tensor, dict[str, Tensor], dict[str, Tensor]], tuple[Tensor, list[Tensor]]]

_READS_VALUE = (
    "the update reads a tensor's value in Python, through `if`, bool(), float() or .item(), which cannot be traced. "
    "Rows, state and numeric hyperparameters are all tensors: choose with torch.where."
)
_EXACT_DTYPES = (torch.bool, torch.float32, torch.float64)
_TORCH_DECOMPOSITIONS = (
    aten.addcdiv, aten.addcmul, aten.clamp_max, aten.clamp_min, aten.lerp, aten.linalg_vector_norm,
    aten.masked_fill, aten.nan_to_num, aten.norm,
)  # fmt: skip


def trace(
    name: str,
    update: RowUpdate,
    dim: int,
    state: Sequence[State] = (),
    hyperparameters: Sequence[str] = (),
    stochastic_rounding: bool = False,
    counters: Sequence[str] = ("step",),
) -> Rule:
    """Traces `update` for rows of width `dim`. Widths that give the same program give the same object.

    `counters` are read from the table's record, and come with the hyperparameters: "step" is one more than its count
    of updates, "counted" is torch's own count, and "watched" is 1 while the program can see the state.
    """
    inputs = {
        "weight": Scope.ELEMENT,
        "grad": Scope.ELEMENT,
        **{f"state_{s.name}": Scope.ROW if s.rowwise else Scope.ELEMENT for s in state},
        **{f"hyper_{h}": Scope.TABLE for h in hyperparameters},
        **dict.fromkeys(counters, Scope.TABLE),
    }

    def flat_update(*tensors: Tensor) -> list[Tensor]:
        weight, grad, *rest = (tensor.clone() for tensor in tensors)  # an update may work in place
        state_values = dict(zip((s.name for s in state), rest, strict=False))
        hyper_values = dict(zip((*hyperparameters, *counters), rest[len(state) :], strict=True))
        new_weight, new_state = update(weight, grad, state_values, hyper_values)
        return [new_weight, *new_state]

    shapes = [(dim,) if scope == Scope.ELEMENT else () for scope in inputs.values()]
    graph = _capture(name, flat_update, [torch.empty(s, dtype=torch.float32, device="cpu") for s in shapes])

    f = Program()
    arguments = iter([f.add(Node("input", (), scope, key)) for key, scope in inputs.items()])
    values: dict[fx.Node, Any] = {}
    *nodes, output = graph.graph.nodes
    for node in nodes:
        values[node] = next(arguments) if node.op == "placeholder" else _translate(name, f, node, values, dim)
    new_weight, *new_state = (values[node] for node in output.args[0])

    for position, (key, rowwise) in enumerate(state):
        if rowwise and dim > 1 and new_state[position].scope == Scope.ELEMENT:
            raise RuleError(f"{name}: state {key!r} is rowwise, but was given a value per element. Reduce it first.")
        new_state[position] = f("sum", new_state[position]) if rowwise else new_state[position]
    return Rule(
        re.sub(r"[^\w ]", "_", name, flags=re.ASCII),  # kernels have it in a comment
        tuple(hyperparameters),
        tuple(state),
        tuple(f.positions),
        new_weight.position,
        tuple(value.position for value in new_state),
        stochastic_rounding,
    ).interned()


def _capture(name: str, function: Callable[..., Any], examples: list[Tensor]) -> fx.GraphModule:
    decompositions: Any = _compat.get_decompositions(_TORCH_DECOMPOSITIONS)
    functional = torch.func.functionalize(function)
    try:
        # FX patches nn.Module while it traces, so threads take turns, also with those that compile.
        with _compat.compile_lock(), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return make_fx(functional, decompositions, tracing_mode="fake")(*examples)
    except (GuardOnDataDependentSymNode, _compat.DataDependentOutputException) as error:
        raise RuleError(f"{name}: {_READS_VALUE}") from error
    except RuleError:
        raise
    except Exception as error:
        raise RuleError(f"{name}: the update cannot be traced: {error}") from error


def _translate(name: str, f: Program, node: fx.Node, values: dict[fx.Node, Any], dim: int) -> Value:
    if node.op == "get_attr":
        constant = getattr(node.graph.owning_module, str(node.target))
        if constant.numel() != 1:
            raise RuleError(f"{name}: the update uses a constant tensor of several values. Only scalars can be traced.")
        return f.value(constant.item())

    target: Any = node.target
    op = getattr(target, "overloadpacket", target).__name__
    args: Any = fx.node.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
    result = node.meta.get("val")
    unsupported = RuleError(
        f"{name}: the update uses {op} ({node.target}) in a way that cannot be traced into a kernel. Use elementwise "
        "operations on floats and booleans, and reductions over the whole row; docs/optimizers.md lists them."
    )
    if op == "_local_scalar_dense":
        raise RuleError(f"{name}: {_READS_VALUE}")
    if not isinstance(result, Tensor) or kwargs.get("rounding_mode") or "decimals" in kwargs:
        raise unsupported
    if op == "select" and (dim == 1 or args[0].scope != Scope.ELEMENT):  # of a single number
        return args[0]
    try:
        value = f(op, *args) if op in PRIMITIVES and op not in DERIVED else f.value(DERIVED[op](f, *args, **kwargs))
    except (KeyError, TypeError):  # an operation, or an overload of one, that is not in the tables
        raise unsupported from None

    # A value is one number or one row, and it never passes through a dtype that would round it.
    counts = not result.dtype.is_floating_point and op != "_to_copy"
    if tuple(result.shape) not in ((), (1,), (dim,)) or not (counts or result.dtype in _EXACT_DTYPES):
        raise unsupported
    if result.dtype == torch.bool and op in ("_to_copy", "add"):
        value = f("ne", value, 0)
    return f("broadcast", value) if result.numel() > 1 and value.scope != Scope.ELEMENT else value
