"""What a node of a graph does, read alike from Dynamo's calls of torch functions and from export's ATen ops."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._compat import graphs, pytree

_KNOWN_MODULES = (
    "torch torch.functional torch.nn.functional torch._C._nn torch._C._special torch._C._linalg "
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
_SWITCHES = re.compile("^_?(set|enter|exit|push|pop)_|nesting|autocast|stream|event|saved_tensors")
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
    full = _full_name(node).strip("_") if _full_name(node).endswith("_") else _full_name(node)
    full = (match[1] or full) if (match := _AUGMENTED.fullmatch(full)) else full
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
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in pytree.tree_leaves(found))


def mark_resized(graph: fx.Graph) -> None:
    """An op such as `squeeze_` or `detach_` changes the example of the node that made the tensor too."""
    resized = [example(n.args[0]) for n in graph.nodes if name(n) in _RESIZES and _full_name(n).endswith("_")]
    for node in graph.nodes if resized else ():
        node.meta["tbe_resized"] = any(example(node) is other for other in resized)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are known to be equal. It adds no guard."""
    a, b = (tuple(x) if isinstance(x, Sequence) else x for x in (a, b))
    return statically_known_true(sym_eq(a, b))


def product(sizes: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, sizes, 1)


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
    return (
        reshapes
        and (before.dtype, before.device) == (after.dtype, after.device)
        and same(before.numel(), after.numel())
    )


def readers(node: fx.Node) -> list[fx.Node]:
    """The users of the node's values, and not just of its shape."""

    def reads(user: fx.Node) -> bool:
        if name(user) in ("expand_as", "view_as", "reshape_as", "type_as"):
            return user.args[0] is node
        if name(user) == "getattr":
            return user.args[1] not in ("shape", "dtype", "device", "ndim")
        return not (_READS_SHAPE.fullmatch(name(user)) and user.args[:1] == (node,))

    return list(filter(reads, node.users))


def memory(nodes: Any) -> set[int | None]:
    """The storages behind a node, or a structure of them."""
    examples = pytree.tree_leaves([example(node) for node in pytree.tree_leaves(nodes)])
    return {graphs.storage_of(found) for found in examples if isinstance(found, Tensor)}


def written(node: fx.Node) -> set[int | None]:
    """The storages that the node may write to."""
    if not node.op.startswith("call"):
        return set()
    full, schemas = _full_name(node), graphs.schemas(node.target)
    first = memory(node.args[:1])
    if not full or re.search("batch_norm|instance_norm", full) or (not schemas and _renorms(node)):
        return memory(node.all_input_nodes)
    if (full.endswith("_") and not full.endswith("__")) or _AUGMENTED.fullmatch(full.strip("_")):
        return first or memory(node.all_input_nodes)
    if schemas and all(schema.is_mutable for schema in schemas):
        return memory(node.all_input_nodes)
    if getattr(node.target, "__module__", None) == "torch.nn.functional":  # `inplace` may be positional
        return memory(node.all_input_nodes) & memory(node)
    return memory(node.kwargs.get("out"))


def _renorms(node: fx.Node) -> bool:
    if node.target not in (torch.nn.functional.embedding, torch.nn.functional.embedding_bag):
        return False
    return inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("max_norm") is not None


def is_movable(node: fx.Node) -> bool:
    """Whether the node gives the same result wherever its inputs are the same, and does nothing else."""
    if not node.op.startswith("call"):
        return True
    op = getattr(torch.ops.aten, name(node), None) if name(node).isidentifier() else None
    overloads = [getattr(op, overload) for overload in op.overloads()] if graphs.schemas(op) else []  # type: ignore[union-attr]
    draws = "dropout" in name(node) or any(torch.Tag.nondeterministic_seeded in o.tags for o in overloads)
    return bool(name(node)) and not draws and name(node) != "gumbel_softmax" and not written(node)


def switches_mode(node: fx.Node) -> bool:
    """Whether the node may turn something such as autograd or autocast on or off for the nodes that follow."""
    called = name(node) or getattr(node.target, "__name__", "")
    return node.op == "call_function" and bool(_SWITCHES.search(called))
