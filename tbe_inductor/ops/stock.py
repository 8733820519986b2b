"""From the arguments of `nn.Embedding` and `nn.EmbeddingBag` to those of `lookup`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat, launch
from ..errors import ArgumentTypeError, ShapeError
from ..meta import Batch
from ..meta.checks import check_bags, known
from ..runtime import bounds
from ..runtime.launcher import launcher_for
from ..spec import INDEX_DTYPES, MAX_IDS, FeatureSpec, Spec, TableSpec, dtype_name
from . import autograd, library, reference

_unsafe_view = torch.ops.aten._unsafe_view


class Arguments(NamedTuple):
    """Of `F.embedding_bag`. A `mode` of None is `F.embedding`."""

    input: Any
    weight: Any
    offsets: Any = None
    max_norm: Any = None
    norm_type: Any = None
    scale_grad_by_freq: Any = False
    mode: Any = "mean"
    sparse: Any = False
    per_sample_weights: Any = None
    include_last_offset: Any = False
    padding_idx: Any = None


def embedding_arguments(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, norm_type: Any = None,
    scale_grad_by_freq: Any = False, sparse: Any = False,
) -> Arguments:  # fmt: skip
    return Arguments(input, weight, None, max_norm, None, scale_grad_by_freq, None, sparse, None, False, padding_idx)


def _eager_pack(ids: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return launch.pack(launcher_for(ids[0].device), launch.Pieces(ids, *rest))


def fake_pack(ids: Sequence[Tensor], offsets: Sequence[Tensor | None], bags: Sequence[int], _: object) -> list[Tensor]:
    dtype = torch.int64 if any(own.dtype == torch.int64 for own in ids) else torch.int32
    indices = ids[0].new_empty(torch.sym_sum([own.numel() for own in ids]), dtype=dtype)
    return [indices, ids[0].new_empty(torch.sym_sum([*bags, 1]), dtype=torch.int64)]


# One kernel: for torch's own ops Inductor would generate a loop for each feature, and take long to compile them.
pack = library.define(
    "pack(Tensor[] ids, Tensor?[] offsets, SymInt[] bags, SymInt[] lengths) -> Tensor[]", _eager_pack, fake_pack
)


def _check_gather(any_outside: Tensor, ids: Sequence[Tensor], _: object, spec: str) -> None:
    if any_outside:
        bounds.refuse_ids(Spec.parse(spec), ids)


# Raises for ids that Inductor gathers by itself, and in a package for its tables. The spec has a feature and a table
# for each of `ids`. A saved program finds arguments by name, so the names stay.
check_gather = library.define(
    "check_gather(Tensor any_outside, Tensor[] ids, Tensor[] weights, str spec) -> ()", _check_gather, lambda *_: None
)
torch.fx.node.has_side_effect(check_gather)


def single_spec(table: TableSpec, pooled: bool, output_dtype: torch.dtype, sparse: bool = False) -> str:
    return Spec((table,), (FeatureSpec(table.name, 0),), pooled, output_dtype, "error", sparse, stock=True).text


def _look_up(
    input: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    spec_text: str,
    weight: Tensor,
    _: Tensor | None = None,
    owner: str = "",
    row_map: Tensor | None = None,
    direct: bool = False,
) -> Tensor:
    spec = Spec.parse(spec_text)
    _check(spec, input, offsets, per_sample_weights)
    if offsets is not None and known(offsets.shape[0] == 0):  # no bags, so torch reads no id
        input, per_sample_weights = input[:0], None if per_sample_weights is None else per_sample_weights[:0]
    ids = input.reshape(-1)
    if offsets is not None:
        last = offsets.new_full((int(not include_last_offset),), ids.shape[0])
        offsets = torch.cat([offsets, last])
    else:
        bags, length = input.shape if spec.pooled else (ids.shape[0], 1)
        offsets = torch.arange(bags + 1, device=ids.device) * length
    scales = None if per_sample_weights is None else per_sample_weights.reshape(-1).float()
    batch = Batch(ids, offsets, scales, None)
    row_maps = None if row_map is None else [row_map]
    if direct:
        output = autograd.lookup(spec, batch, [weight], owner, row_maps, direct=True)
    elif reference.is_wanted():
        output = reference.lookup(spec, batch, [weight], row_maps or ())
    else:
        output = library.lookup(*batch, spec_text, [weight], None, owner, None, row_maps)
    # No view, which could not be detached in place.
    return output if spec.pooled or input.dim() == 1 else _unsafe_view(output, (*input.shape, spec.widths[0]))


def _check(spec: Spec, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None) -> None:
    """Refuses what the stock module would."""
    table = f"Table {spec.tables[0].name!r}"
    if input.dtype not in INDEX_DTYPES or input.is_nested:
        found = "a nested tensor" if input.is_nested else dtype_name(input.dtype)
        raise ArgumentTypeError(f"{table} takes its ids as a plain int32 or int64 tensor, not {found}.")
    if spec.pooled and (input.dim(), None if offsets is None else offsets.dim()) not in ((1, 1), (2, None)):
        raise ShapeError(
            f"{table} takes 2-D ids alone, or 1-D ids with 1-D offsets, but got ids of shape {tuple(input.shape)} and "
            + ("no offsets." if offsets is None else f"offsets of shape {tuple(offsets.shape)}.")
        )
    if offsets is not None and offsets.dtype not in INDEX_DTYPES:
        raise ArgumentTypeError(f"{table} takes int32 or int64 offsets, not {dtype_name(offsets.dtype)}.")
    if known(input.numel() > MAX_IDS):  # before offsets are made for them
        raise ShapeError(f"{table} got {input.numel()} ids, and the limit is {MAX_IDS}. Split the batch.")
    if spec.pooled:
        check_bags(input.shape[0] if offsets is None else offsets.shape[0] - 1)
    if per_sample_weights is None:
        return
    if spec.tables[0].pooling != "sum" or not per_sample_weights.is_floating_point():
        raise ArgumentTypeError(f'{table} takes per_sample_weights only as floats, and only with mode="sum".')
    if per_sample_weights.dim() != input.dim() or any(
        known(a != b) for a, b in zip(per_sample_weights.shape, input.shape, strict=True)
    ):
        raise ShapeError(
            f"{table} got per_sample_weights of shape {tuple(per_sample_weights.shape)} for ids of shape "
            f"{tuple(input.shape)}. Give one per id."
        )


# One table's lookup, called as the stock module is. It is an op so that it is one node for the patterns to find.
# A saved program finds arguments by name, so they stay: `handle` is unused, and `rule` is the owner's text.
stock_lookup = library.define(
    "stock_lookup(Tensor input, Tensor? offsets, Tensor? per_sample_weights, bool include_last_offset, str spec, "
    'Tensor weight, Tensor? handle=None, str rule="", Tensor? row_map=None) -> Tensor',
    _look_up,
)


def look_up(input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, *rest: Any) -> Tensor:
    """`stock_lookup`, which an eager call that nothing observes reaches without the dispatcher."""
    for name, tensor in (("input", input), ("offsets", offsets), ("per_sample_weights", per_sample_weights)):
        if not isinstance(tensor, Tensor) and (tensor is not None or name == "input"):
            raise ArgumentTypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if torch.compiler.is_compiling() or not _compat.is_plain_call(input, offsets, per_sample_weights, rest[2]):
        if reference.is_wanted():
            return _look_up(input, offsets, per_sample_weights, *rest)
        return torch.ops.tbe_inductor.stock_lookup.default(input, offsets, per_sample_weights, *rest)
    return _look_up(input, offsets, per_sample_weights, *rest, direct=True)  # type: ignore[misc]
