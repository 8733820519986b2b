"""Moves the pointwise work that follows a lookup into its kernel, where Inductor's own fusion does not.

It fuses nothing into a C++ kernel that is not its own, and nothing that writes into a `cat` into a Triton template.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._compat import codegen, graphs, inductor
from ..rules.operations import DERIVED, PRIMITIVES, Program, Value
from ..rules.rule import Node, Scope
from ..spec import FLOAT_DTYPES, INDEX_DTYPES, Spec
from ..templates import Epilogue, Operand
from .launcher import GraphLauncher

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_VIEWS = (aten.view.default, aten.reshape.default)
_CONSTANTS = (aten.scalar_tensor.default, aten.full.default)
_MOST_STEPS = 64
_EXACT = (torch.float32, torch.bool)


class Fusion(NamedTuple):
    """Nodes that follow a lookup, of which only the last is needed by any other."""

    nodes: list[fx.Node]
    epilogue: Epilogue
    operands: list[tuple[fx.Node, int]]  # each with the number of dimensions that it is broadcast to

    @property
    def is_reshaped(self) -> bool:
        """Whether it indexes the output by feature. Inductor fuses that into a template on a GPU only."""
        return any(dims == 3 for _, dims in self.operands)

    @property
    def is_beyond_interpreter(self) -> bool:
        """Whether Triton's interpreter could not run the code that Inductor would write for it."""
        functions = {"sqrt", "exp", "log", "floor", "sin", "cos", "erf"}
        return _example(self.nodes[-1]).dtype == torch.bfloat16 or any(
            op in functions for op, *_ in self.epilogue.steps
        )


def find(lookup: fx.Node, spec: Spec) -> Fusion | None:
    """The most such work that a kernel can do."""
    chain, fusion = _Chain(lookup, spec), None
    pending = set(lookup.users)
    while pending and len(chain.f.positions) < _MOST_STEPS:
        node = min(pending)
        if graphs.written_between(lookup, node) or (value := chain.translate(node)) is None:
            break
        if any(step.op == "pow" for step in chain.f.positions):
            break
        chain.values[node] = value
        pending.remove(node)
        if not pending and _example(node).dtype in FLOAT_DTYPES and any(n.target not in _VIEWS for n in chain.nodes):
            steps = tuple((op, args, value) for op, args, _, value in chain.f.positions)
            operands = tuple(_operand(_example(operand), dims) for operand, dims in chain.operands)
            fusion = Fusion(chain.nodes, Epilogue(steps, value.position, operands), list(chain.operands))
        pending.update(node.users)
    return fusion


def defer(fusion: Fusion, launcher: GraphLauncher, look_up: Callable[[dict[str, Any]], Any]) -> None:
    """Has the last of the nodes become the lookup, as their operands may be lowered after it. The rest do nothing."""
    lowered: dict[fx.Node, Any] = {}

    def lower(*_: object, **__: object) -> Any:
        node = inductor.current_node()
        lowered.update({operand: inductor.lowered(operand) for operand in node.all_input_nodes})
        if node is not fusion.nodes[-1]:
            return None
        arguments: dict[str, Any] = {}
        for number, (operand, dims) in enumerate(fusion.operands):
            buffer, strides = _broadcast(launcher, lowered[operand], dims)
            arguments[f"operand{number}"] = buffer
            arguments[f"operand{number}_row_stride"] = strides[0]
            arguments[f"operand{number}_feature_stride"] = strides[1] if dims == 3 else 0
        output, shape = look_up(arguments), list(map(codegen.size_of, _example(node).shape))
        return output if len(shape) == len(output.shape) else launcher.call(aten.reshape.default, output, shape)

    for node in fusion.nodes:
        codegen.replace_lowering(node, lower)


class _Chain:
    def __init__(self, lookup: fx.Node, spec: Spec) -> None:
        self.f, self.output = Program(), _example(lookup)
        self.values = {lookup: self.f.add(Node("input", (), Scope.ELEMENT, "values"))}
        self.operands: list[tuple[fx.Node, int]] = []
        self.shapes = [tuple(self.output.shape)]
        if spec.pooled and self.output.dim() == 2 and len(set(spec.widths)) == 1:
            self.shapes.append((self.output.shape[0], len(spec.widths), spec.widths[0]))

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.values)[1:]

    def translate(self, node: fx.Node) -> Value | None:
        """None unless the node is a pointwise function of the values so far, which a kernel can compute."""
        target: Any = node.target
        result, known = node.meta.get("val"), [_example(n) for n in node.all_input_nodes if n in self.values]
        if not isinstance(result, Tensor) or not any(_same(result.shape, shape) for shape in self.shapes):
            return None
        if target in _VIEWS:
            return self.values[node.all_input_nodes[0]]
        # A value that has been rounded is an end, as the kernel computes in float32.
        if not all(value.dtype in _EXACT and _same(value.shape, result.shape) for value in known):
            return None
        if target is _CAST:
            return self.values[node.all_input_nodes[0]] if result.dtype in FLOAT_DTYPES else None
        if result.dtype not in _EXACT or torch.Tag.pointwise not in getattr(target, "tags", ()):
            return None
        op, others = target.overloadpacket.__name__, [n for n in node.all_input_nodes if n not in self.values]
        if (op == "add" and result.dtype == torch.bool) or op not in (*DERIVED, *PRIMITIVES):
            return None
        if set(node.kwargs) - {"alpha"} or not all(map(self._is_operand, others)):
            return None
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: self._value(n, result.dim()))
        try:
            return self.f.value(DERIVED[op](self.f, *args, **kwargs)) if op in DERIVED else self.f(op, *args)
        except TypeError:  # another overload
            return None

    def _is_operand(self, node: fx.Node) -> bool:
        example = node.meta.get("val")
        if not isinstance(example, Tensor) or example.device != self.output.device or self.output.dim() != 2:
            return False
        return example.dtype in (*FLOAT_DTYPES, *INDEX_DTYPES, torch.bool)

    def _value(self, node: fx.Node, dims: int) -> Value:
        if node in self.values:
            return self.values[node]
        is_constant = node.target in _CONSTANTS and _example(node).dtype == torch.float32
        if is_constant and isinstance(fill := node.args[-1], int | float):
            return self.f.value(fill)
        if (node, dims) not in self.operands:
            self.operands.append((node, dims))
        return self.f.add(Node("input", (), Scope.ELEMENT, f"operand{self.operands.index((node, dims))}"))


def _example(node: fx.Node) -> Tensor:
    return node.meta["val"]


def _same(shape: Any, other: Any) -> bool:
    return len(shape) == len(other) and statically_known_true(sym_eq(tuple(shape), tuple(other)))


def _operand(example: Tensor, dims: int) -> Operand:
    is_flat = example.dim() == 0 or statically_known_true(example.shape[-1] == 1)
    return Operand(example.dtype, "nothing" if is_flat else "column" if dims == 3 else "output column")


def _broadcast(launcher: GraphLauncher, operand: Any, dims: int) -> tuple[Any, list[Any]]:
    """An operand whose columns are adjacent, and its strides over `dims` dimensions."""
    operand, strides = launcher.strided(operand)
    if strides and strides[-1] != 1 and operand.shape[-1] != 1:
        operand, strides = launcher.strided(launcher.contiguous(operand))
    own = [0 if size == 1 else stride for size, stride in zip(operand.shape, strides, strict=True)]
    return operand, [0] * (dims - len(own)) + own
