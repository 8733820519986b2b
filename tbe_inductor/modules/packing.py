"""From named features to the flat layout that the ops take."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..errors import ArgumentTypeError, OffsetsError, ShapeError, UsageError
from ..meta import check_bags, check_ids
from ..spec import INDEX_DTYPES


def pack(names: Sequence[str], features: Any, bag_counts: Sequence[int] | None) -> Any:
    """`(indices, offsets)`, and after them the per-sample weights if `features` is a KeyedJaggedTensor with some."""
    if isinstance(features, fx.Proxy):
        _refuse_proxy()
    if isinstance(features, Mapping):
        return _pack_pairs(names, features, bag_counts)
    if not hasattr(features, "length_per_key"):  # by which it is known without importing TorchRec
        raise ArgumentTypeError(
            f"pack() takes a dict from feature name to (ids, lengths), or a KeyedJaggedTensor, not {type(features)}."
        )
    if bag_counts is None and features.inverse_indices_or_none() is not None:
        raise ShapeError(
            "This KeyedJaggedTensor has inverse indices, so its bags are not its samples. Pass batch_sizes to pack() "
            "and to the module, and apply the indices to the output."
        )
    keys = list(features.keys())
    if odd := [name for name in names if keys.count(name) != 1]:
        raise ShapeError(f"pack() needs each of the features {odd} once, but the KeyedJaggedTensor's keys are {keys}.")
    by_key = features.to_dict()  # further keys are for other modules
    batch = _pack_pairs(names, {name: (by_key[name].values(), by_key[name].lengths()) for name in names}, bag_counts)
    if features.weights_or_none() is None:
        return batch
    return *batch, torch.cat([by_key[name].weights() for name in names])


def _pack_pairs(
    names: Sequence[str], features: Mapping[str, tuple[Tensor, Tensor]], bag_counts: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    if set(features) != set(names):
        raise ShapeError(f"pack() got the features {list(features)}, but the module's are {list(names)}.")

    pairs = [_check_feature(name, features[name]) for name in names]
    if not torch.compiler.is_compiling():  # before anything is read or allocated. A graph leaves it to its lookup.
        check_ids(sum(ids.shape[0] for ids, _ in pairs), bool)
        check_bags(sum(lengths.shape[0] for _, lengths in pairs), bool)

    all_ids, ends, start = [], [], 0
    for t, (name, (ids, lengths)) in enumerate(zip(names, pairs, strict=True)):
        bags, expected = lengths.shape[0], features[names[0]][1].shape[0]
        if bag_counts is None and bags != expected:
            raise ShapeError(
                f"Feature {name!r} has {bags} bags, but {names[0]!r} has {expected}. "
                "If that is meant, pass batch_sizes to pack() and to the module."
            )
        if bag_counts is not None and statically_known_true(bags != bag_counts[t]):
            raise ShapeError(f"Feature {name!r} has {bags} bags, but batch_sizes gives it {bag_counts[t]}.")
        if ids.is_cpu and not torch.compiler.is_compiling() and lengths.sum() != ids.shape[0]:
            raise OffsetsError(f"Feature {name!r} has {ids.shape[0]} ids, but its lengths add up to {lengths.sum()}.")
        # Where values cannot be read, two features' errors could cancel out. Spoilt offsets make the lookup raise.
        ends.append(torch.where(lengths.sum() == ids.shape[0], lengths.cumsum(0) + start, -1))
        all_ids.append(ids)
        start += ids.shape[0]
    return torch.cat(all_ids), torch.cat([ends[0].new_zeros(1), *ends])


def _refuse_proxy() -> NoReturn:
    raise UsageError("torch.fx.symbolic_trace cannot follow pack(). Pack the batch outside the traced module.")


def _check_feature(name: str, value: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    if any(isinstance(x, fx.Proxy) for x in (value if isinstance(value, tuple | list) else [value])):
        _refuse_proxy()
    if not isinstance(value, tuple | list) or len(value) != 2 or not all(isinstance(x, Tensor) for x in value):
        raise ArgumentTypeError(f"Feature {name!r} must be a pair of tensors, (ids, lengths).")
    for part, tensor in zip(("ids", "lengths"), value, strict=True):
        if tensor.dtype not in INDEX_DTYPES:
            raise ArgumentTypeError(f"The {part} of feature {name!r} are {tensor.dtype}, but must be int32 or int64.")
        if tensor.dim() != 1:
            raise ShapeError(f"The {part} of feature {name!r} have shape {tuple(tensor.shape)}, but must be 1-D.")
    return value
