"""The one place that validates what can be seen without reading a tensor's values.

A size is refused only if it is *known* to be wrong. While tracing that adds no guard, and the graph tests
`check_sizes`'s conditions on the real integers, so a compiled call raises the same error as an eager one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..errors import ArgumentTypeError, OffsetsError, ShapeError, UsageError
from ..memory import home
from ..spec import FLOAT_DTYPES, INDEX_DTYPES, MAX_IDS, Spec, TableSpec, dtype_name


def known(condition: bool | torch.SymBool) -> bool:
    return condition is not False and statically_known_true(condition)


class Batch(NamedTuple):
    """The input of one lookup."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    batch_sizes: Sequence[int] | None  # [T, ranks], flattened; None if every feature has B bags

    def sizes(self) -> tuple[int, int, int, Sequence[int] | None]:
        """The arguments of `check_sizes`."""
        N, weights = self.indices.shape[0], self.per_sample_weights
        return N, self.offsets.shape[0] - 1, N if weights is None else weights.shape[0], self.batch_sizes


def info_B_num_bits(T: int) -> int:
    """The low bits that hold b in the 32-bit word `t << bits | b`, which names bag b of feature t."""
    return 32 - T.bit_length()


def output_shape(spec: Spec, batch: Batch) -> tuple[int, ...]:
    T = len(spec.features)
    if not spec.pooled:
        return batch.indices.shape[0], spec.widths[0]
    if batch.batch_sizes is None:
        return (batch.offsets.shape[0] - 1) // T, spec.columns[-1]
    return (sum(B * width for B, width in zip(bags_per_feature(T, batch.batch_sizes), spec.widths, strict=True)),)


def device_of(spec: Spec, batch: Batch, weights: Sequence[Tensor]) -> torch.device:
    """Where a lookup runs. Tables in host memory are looked up wherever the ids are."""
    return batch.indices.device if spec.hosted or not weights else weights[0].device


def check_tables(
    spec: Spec, weights: Sequence[Tensor], row_maps: Sequence[Tensor] = (), device: torch.device | None = None
) -> None:
    if len(weights) != len(spec.tables):
        raise ShapeError(f"The lookup has {len(spec.tables)} tables, but got {len(weights)} tensors.")
    device = device or weights[0].device
    for table, weight in zip(spec.tables, weights, strict=True):
        check_table(table, weight, device)
    pruned = [table for table in spec.tables if table.pruning]
    if len(row_maps) != len(pruned):
        raise ShapeError(f"The lookup has {len(pruned)} pruned tables, but got {len(row_maps)} row maps.")
    for table, row_map in zip(pruned, row_maps, strict=True):
        check_row_map(table, row_map, device)


def check_table(table: TableSpec, weight: Tensor, device: torch.device) -> None:
    name = f"Table {table.name!r}"
    if table.placement != "device" and weight.device != (device := home(table.placement, device)):
        raise ShapeError(f"{name} is on {weight.device}, but placement={table.placement!r} needs it on {device}.")
    _check_tensor(name, weight, (torch.uint8,) if table.format else FLOAT_DTYPES, device)
    rows = _length(weight) if table.pruning else table.rows
    _check_shape(name, weight, (rows, table.row_bytes if table.format else table.dim))
    _check_contiguous(name, weight)


def check_row_map(table: TableSpec, row_map: Tensor, device: torch.device) -> None:
    name = f"The row map of table {table.name!r}"
    _check_tensor(name, row_map, (torch.int32,), device)
    _check_shape(name, row_map, (_length(row_map), 2) if table.pruning == "hash" else (table.rows,))
    _check_contiguous(name, row_map)


def check_batch(spec: Spec, batch: Batch, device: torch.device) -> None:
    _check_vector("indices", batch.indices, INDEX_DTYPES, device)
    _check_vector("offsets", batch.offsets, INDEX_DTYPES, device)
    if batch.per_sample_weights is not None:
        _check_vector("per_sample_weights", batch.per_sample_weights, (torch.float32,), device)
    if not spec.pooled and (batch.per_sample_weights is not None or batch.batch_sizes is not None):
        raise ArgumentTypeError("An unpooled lookup takes neither per_sample_weights nor batch_sizes.")
    check_sizes(spec, *batch.sizes())


def check_dense(spec: Spec, batch: Batch, grad: Tensor) -> None:
    """Checks the gradient of a lookup's output."""
    _check_tensor("The output's gradient", grad, (spec.output_dtype,), batch.indices.device)
    _check_shape("The output's gradient", grad, output_shape(spec, batch))


def check_sizes(
    spec: Spec, N: int, bags: int, weights: int, batch_sizes: Sequence[int] | None, known: Callable[[Any], bool] = known
) -> None:
    """Raises at the first condition of a bad batch that is `known` to hold."""
    T = len(spec.features)
    check_ids(N, known)
    if known(weights != N):
        raise ShapeError(f"There are {weights} per_sample_weights for {N} ids. Give one per id.")
    if batch_sizes is None:
        if known(bags < 0) or known(bags % T != 0):
            raise OffsetsError(
                f"offsets has {bags + 1} entries, but needs T * B + 1 for T = {T} features of B bags each: "
                "the start of every bag, feature by feature, and last the number of ids."
            )
        _check_bags_fit(T, bags // T, known)
        check_bags(bags, known)
        return
    if not batch_sizes or len(batch_sizes) % T:
        raise ShapeError(f"batch_sizes has {len(batch_sizes)} sizes, but needs one per rank for {T} features.")
    for position, size in enumerate(batch_sizes):
        if known(size < 0):
            feature, rank = divmod(position, len(batch_sizes) // T)
            raise ShapeError(
                f"batch_sizes[{feature}][{rank}] is {size} for {spec.label(feature)}, but must be 0 or more."
            )
    for size in bags_per_feature(T, batch_sizes):
        _check_bags_fit(T, size, known)
    check_bags(bags, known)
    if known(sum(batch_sizes) != bags):
        raise OffsetsError(
            f"batch_sizes adds up to {sum(batch_sizes)} bags, so offsets needs one entry more than that, "
            f"but it has {bags + 1}."
        )


def check_ids(N: int, known: Callable[[Any], bool] = known) -> None:
    if known(N > MAX_IDS):
        raise ShapeError(f"The batch has {N} ids, and the limit is {MAX_IDS}. Split the batch.")


def check_bags(bags: int, known: Callable[[Any], bool] = known) -> None:
    """Of all features together."""
    if known(bags >= MAX_IDS):
        raise ShapeError(f"The batch has {bags + 1} offsets, and the limit is {MAX_IDS}. Split the batch.")


def refuse_tangents() -> NoReturn:
    raise UsageError(
        "A compiled graph would drop the tangents of its inputs. Use forward-mode AD on the uncompiled module, "
        "or compile a function that has the torch.func.jvp call inside it."
    )


def bags_per_feature(T: int, batch_sizes: Sequence[int]) -> list[int]:
    ranks = len(batch_sizes) // T
    return [sum(batch_sizes[t * ranks : (t + 1) * ranks]) for t in range(T)]


def _check_bags_fit(T: int, B: int, known: Callable[[Any], bool]) -> None:
    bits = info_B_num_bits(T)
    if known(1 << bits <= B):
        raise ShapeError(
            f"Batch size {B} does not fit: {T} features leave info_B_num_bits = {bits} bits for the bag's number, "
            f"so the limit is {(1 << bits) - 1}. Split the batch, or spread the features over several modules."
        )


def _check_tensor(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(dtype_name, dtypes))
        raise ArgumentTypeError(f"{name} is {dtype_name(tensor.dtype)}, but must be {allowed}. Convert it with .to().")
    if tensor.device != device:
        raise ShapeError(f"{name} is on {tensor.device}, but the lookup is on {device}. Move it with .to().")
    if tensor.layout != torch.strided:
        raise ArgumentTypeError(f"{name} has layout {tensor.layout}, but must be a dense tensor.")


def _check_vector(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    _check_tensor(name, tensor, dtypes, device)
    if tensor.dim() != 1:
        raise ShapeError(f"{name} has shape {tuple(tensor.shape)}, but must be 1-D, feature by feature. See pack().")


def _length(tensor: Tensor) -> int:
    """The length to expect of a tensor that may have any but 0."""
    return 1 if tensor.dim() == 0 or known(tensor.shape[0] == 0) else tensor.shape[0]


def _check_contiguous(name: str, tensor: Tensor) -> None:
    strides = (*tensor.shape[1:], 1)
    if any(known(n > 1) and known(a != b) for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        raise ShapeError(f"{name} has strides {tensor.stride()}, but must be contiguous. Call .contiguous() on it.")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.dim() != len(shape) or any(known(a != b) for a, b in zip(tensor.shape, shape, strict=True)):
        raise ShapeError(f"{name} has shape {tuple(tensor.shape)}, but must have shape {shape}.")
