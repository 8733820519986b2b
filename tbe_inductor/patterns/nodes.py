"""What a node of a graph does, read alike from Dynamo's calls of torch functions and from export's ATen ops."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._compat import BUILTIN_MODULES, graphs, leaves

_KNOWN_MODULES = (
    f"torch torch.functional torch.nn.functional {BUILTIN_MODULES} "
    "torch.fx.experimental.symbolic_shapes _operator builtins math"
).split()
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "concat": "cat",
    "concatenate": "cat",
}
_AUGMENTED = re.compile(r"i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift|matmul)|setitem|setattr")
_RESIZES = (
    "squeeze unsqueeze t transpose swapaxes swapdims resize resize_as as_strided set detach requires_grad".split()
)
_RESHAPES = (
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze contiguous clone alias _unsafe_view".split()
)
CASTS = "to type type_as float half bfloat16 _to_copy".split()
_READS_SHAPE = re.compile(
    r"size|sym_size|numel|sym_numel|dim|_assert_tensor_metadata|new_(zeros|ones|full|empty)|.*_like"
)


def _full_name(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if schemas := graphs.schemas(node.target):
        return schemas[0].name.removeprefix("aten::")
    if getattr(node.target, "__module__", None) not in _KNOWN_MODULES:
        return ""
    name = getattr(node.target, "__name__", "")
    return name.removesuffix("_") if name in ("and_", "or_", "not_", "is_") else name


def name(node: fx.Node) -> str:
    """The operation, such as "mul" for `a * b`, `a.mul_(b)` and `aten.mul.Tensor`; "" for an unknown call."""
    full = _full_name(node)
    if full.endswith("_"):
        full = full.strip("_")
    if match := _AUGMENTED.fullmatch(full):
        full = match[1] or full
    return _SYNONYMS.get(full, full)


def bind(node: fx.Node, signature: Callable[..., Any]) -> Any:
    """`signature` called with the node's arguments; None if they do not fit it."""
    kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(key, key): value for key, value in node.kwargs.items()}
    try:
        inspect.signature(signature).bind(*node.args, **kwargs)
    except TypeError:
        return None
    return signature(*node.args, **kwargs)


def example(node: Any) -> Any:
    """What the node held while it was traced."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else node


def tensor(node: Any) -> Any:
    """The node's example, if it is an ordinary tensor of which the example tells the truth; else None."""
    found = example(node)
    return found if graphs.is_plain(found) and not node.meta.get("tbe_resized") else None


def may_require_grad(node: fx.Node) -> bool:
    """Export's examples do not say, as a program may be run in either mode."""
    found = node.meta.get("example_value")
    if found is None or node.meta.get("tbe_resized"):
        return True
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(found))


def is_in_place(node: fx.Node) -> bool:
    """Whether the operation's name says that it writes to its first argument."""
    full = _full_name(node)
    return (full.endswith("_") and not full.endswith("__")) or bool(_AUGMENTED.fullmatch(full.strip("_")))


def is_idle_dropout(node: fx.Node) -> bool:
    """As in eval mode. It returns its input."""

    def is_idle(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
        return training is False or p == 0

    return name(node) == "dropout" and bool(bind(node, is_idle))


def follow_writes(graph: fx.Graph) -> None:
    """After `a.mul_(b)`, has the graph use that node for `a`, as export does. Also marks the examples that lie.

    An op such as `squeeze_` or `detach_` changes the example of the node that made the tensor too.
    """
    resized = []
    for node in filter(is_in_place, graph.nodes):
        target = node.args[0] if node.args else None
        if name(node) in _RESIZES:
            resized.append(example(target))
        elif (
            isinstance(target, fx.Node)
            and name(node) in ("mul", "div", "masked_fill")
            and example(node) is example(target)
        ):
            target.replace_all_uses_with(node, node.__lt__)
    for node in graph.nodes if resized else ():
        node.meta["tbe_resized"] = any(example(node) is other for other in resized)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are known to be equal. It adds no guard."""
    a, b = (tuple(x) if isinstance(x, Sequence) else x for x in (a, b))
    return statically_known_true(sym_eq(a, b))


def known_positive(size: Any) -> bool:
    return statically_known_true(size > 0)


def is_reshape(node: fx.Node, source: fx.Node) -> bool:
    """Whether `node` has the elements of `source`, in their order and their dtype."""
    before, after, op = tensor(source), tensor(node), name(node)
    if before is None or after is None or node.args[:1] != (source,):
        return False
    if op == "getitem":  # an index made of tensors or lists may permute
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        reshapes = all(part is None or part is ... or isinstance(part, int | slice) for part in index)
    else:
        reshapes = op in (*_RESHAPES, *CASTS, "select", "slice") and "memory_format" not in node.kwargs
        reshapes |= is_idle_dropout(node)
    return (
        reshapes
        and (before.dtype, before.device) == (after.dtype, after.device)
        and same(before.numel(), after.numel())
    )


def readers(node: fx.Node) -> list[fx.Node]:
    """The users of the node's values, and not just of its shape."""

    def reads(user: fx.Node) -> bool:
        if name(user) in ("expand_as", "view_as", "reshape_as", "type_as", "to"):
            return user.args[0] is node
        if name(user) == "getattr":
            return user.args[1] not in ("shape", "dtype", "device", "ndim")
        return not (_READS_SHAPE.fullmatch(name(user)) and user.args[:1] == (node,))

    return list(filter(reads, node.users))


def call_before(before: fx.Node, target: Any, *args: Any) -> fx.Node:
    """Adds a call to a graph of Dynamo's, with its example."""
    with before.graph.inserting_before(before), example(before).fake_mode, torch.enable_grad():
        node = before.graph.call_function(target, args)
        node.meta["example_value"] = target(*fx.node.map_arg(args, example))
    return node
