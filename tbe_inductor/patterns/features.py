"""Recognises one lookup."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ops.stock import Arguments, embedding_arguments
from ..runtime.loader import unsupported_device
from ..spec import FLOAT_DTYPES, INDEX_DTYPES, MAX_DIM, MAX_ROWS, Spec, TableSpec
from . import nodes

UNUSED = "its result is not used"


class Table(NamedTuple):
    weight: fx.Node
    spec: TableSpec
    sparse: bool = False
    owner: str = ""  # its owner's text, if an optimizer of ours trains it
    row_map: fx.Node | None = None
    bounds_check: str = "error"


class Factor(NamedTuple):
    """One step from ones to the weight of each id."""

    op: str  # "mul", "div", "drop" where the operand is true, or "keep" only there
    operand: Any  # a node or a number
    fit: str  # how it comes to the ids' shape: "broadcast", "reshape", or "column" to broadcast its first column
    shape: tuple[Any, ...]  # of the ids at this step


@dataclasses.dataclass(eq=False)
class Feature:
    """The nodes in `chain` compute one row for each bag of `ids`."""

    table: Table
    ids: fx.Node
    chain: list[fx.Node]
    shape: tuple[Any, ...]  # of the ids where they are pooled
    pooled_dims: tuple[int, ...] = ()  # of `shape`, along which a bag lies, if there are no offsets
    offsets: fx.Node | None = None
    has_last_offset: bool = False
    factors: tuple[Factor, ...] = ()
    trains: bool = True  # False if no gradient can come back to it
    notes: tuple[str, ...] = ()  # for the report

    @property
    def result(self) -> fx.Node:
        return self.chain[-1]

    @property
    def inputs(self) -> list[fx.Node]:
        operands = (self.table.weight, self.ids, self.offsets, *(factor.operand for factor in self.factors))
        return [operand for operand in operands if isinstance(operand, fx.Node)]

    @property
    def is_pooled(self) -> bool:
        return self.offsets is not None or bool(self.pooled_dims)

    @property
    def bags(self) -> Any:
        if self.offsets is not None:
            return nodes.example(self.offsets).shape[0] - int(self.has_last_offset)
        return math.prod(size for dim, size in enumerate(self.shape) if dim not in self.pooled_dims)


class Skipped(NamedTuple):
    weight: fx.Node
    reason: str


def _aten_embedding(
    weight: Any, indices: Any, padding_idx: Any = -1, scale_grad_by_freq: Any = False, sparse: Any = False
) -> Arguments:
    padding_idx = None if isinstance(padding_idx, int) and padding_idx < 0 else padding_idx
    return embedding_arguments(indices, weight, padding_idx, None, None, scale_grad_by_freq, sparse)


def _aten_embedding_bag(
    weight: Any, indices: Any, offsets: Any, scale_grad_by_freq: Any = False, mode: Any = 0, sparse: Any = False,
    per_sample_weights: Any = None, include_last_offset: Any = False, padding_idx: Any = None,
) -> Arguments:  # fmt: skip
    mode = {0: "sum", 1: "mean"}.get(mode, "max")
    rest = sparse, per_sample_weights, include_last_offset, padding_idx
    return Arguments(indices, weight, offsets, None, None, scale_grad_by_freq, mode, *rest)


def recognise(node: fx.Node, name_of: Callable[[fx.Node], str]) -> Feature | Skipped | None:
    """None if the node is no lookup."""
    op = nodes.name(node)
    if op == "tbe_inductor::stock_lookup":
        return _ours(node, *node.args)  # type: ignore[arg-type]
    if op not in ("embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"):
        return None
    if node.target is torch.nn.functional.embedding or node.target is torch.nn.functional.embedding_bag:
        call, chain = nodes.bind(node, embedding_arguments if op == "embedding" else Arguments), [node]
    elif op == "embedding":
        call, chain = nodes.bind(node, _aten_embedding), [node]
    else:  # it returns a tuple, whose other items serve its backward
        call, chain = nodes.bind(node, _aten_embedding_bag), [node, *(user for user in node.users if user.users)]
        if call and op != "embedding_bag" and call.padding_idx == -1:
            call = call._replace(padding_idx=None)
    if call is None:
        return None
    if reason := _unsupported(call, chain):
        return Skipped(call.weight, reason)
    rows, dim = map(int, nodes.example(call.weight).shape)
    padding_idx = None if call.padding_idx is None else call.padding_idx % rows
    spec = TableSpec(name_of(call.weight), rows, dim, call.mode or "sum", padding_idx)
    return _feature(Table(call.weight, spec, bool(call.sparse)), call, chain)


def _ours(node: fx.Node, ids: Any, offsets: Any, scales: Any, last: bool, text: str, *table: Any) -> Feature | Skipped:
    spec, weight = Spec.parse(text), table[0]
    mode = spec.tables[0].pooling if spec.pooled else None
    call = Arguments(ids, weight, offsets, mode=mode, per_sample_weights=scales, include_last_offset=last)
    if reason := _unsupported_arguments(call, [node]):
        return Skipped(weight, reason)
    return _feature(
        Table(weight, spec.tables[0], spec.sparse, *table[2:])._replace(bounds_check=spec.bounds_check), call, [node]
    )


def _feature(table: Table, call: Arguments, chain: list[fx.Node]) -> Feature:
    if call.mode is None and table.spec.padding_idx is not None:
        table = table._replace(spec=table.spec._replace(reads_padding=True))
    shape, pooled_dims = tuple(nodes.example(call.input).shape), (1,) if call.mode and call.offsets is None else ()
    factors = () if call.per_sample_weights is None else (Factor("mul", call.per_sample_weights, "reshape", shape),)
    return Feature(table, call.input, chain, shape, pooled_dims, call.offsets, bool(call.include_last_offset), factors)


def _unsupported(call: Arguments, chain: list[fx.Node]) -> str | None:
    if call.mode == "max":
        return 'mode="max" is not supported'
    if call.max_norm is not None or call.scale_grad_by_freq:
        return f"{'scale_grad_by_freq' if call.scale_grad_by_freq else 'max_norm'} is not supported"
    if reason := _unsupported_arguments(call, chain):
        return reason
    weight = nodes.example(call.weight)
    if call.weight.op not in ("placeholder", "get_attr"):
        return "its rows are computed in the graph"
    if weight.dtype not in FLOAT_DTYPES or weight.is_meta:
        return f"there is no kernel for {weight.dtype} rows on {weight.device.type}"
    if reason := unsupported_device(weight.device):
        return reason
    if not all(isinstance(n, int) for n in (*weight.shape, *weight.stride(), call.padding_idx or 0)):
        return "its shape is dynamic; torch._dynamo.mark_static() fixes it"
    if weight.dim() != 2 or not (0 < weight.shape[0] <= MAX_ROWS and 0 < weight.shape[1] <= MAX_DIM):
        return f"its shape {tuple(weight.shape)} is outside the limits"
    return None if weight.is_contiguous() else "its rows are not contiguous"


def _unsupported_arguments(call: Arguments, chain: list[fx.Node]) -> str | None:
    if not nodes.readers(chain[-1]):
        return UNUSED
    if len(chain) > 1 and [user.args[1:] for user in chain[1:]] != [(0,)]:
        return "the other results of the ATen op are used"
    arguments = [x for x in (call.input, call.weight, call.offsets, call.per_sample_weights) if x is not None]
    if any(nodes.tensor(x) is None for x in (*arguments, chain[-1])):
        return "it works on a tensor that is a subclass, nested, under a torch.func transform, or resized in place"
    if nodes.example(chain[-1]).dtype == torch.uint8:
        return "its result is 8-bit codes"
    if len({nodes.example(x).device for x in (*arguments, chain[-1]) if x is not call.weight}) > 1:
        return "its arguments are on several devices"
    if any(nodes.example(x).dtype not in INDEX_DTYPES for x in (call.input, call.offsets) if x is not None):
        return "its ids or offsets are not int32 or int64"
    return None
