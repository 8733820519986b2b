"""The variant that an op launches, told from its arguments alone: for lowerings and reviews, which have no plan."""

from collections.abc import Iterable, Sequence

import torch

from ..runtime.update import decode_kinds
from ..spec import Spec
from ..templates import Inputs, Kind, Variant


def reading(op: str, spec: Spec, dtypes: Iterable[torch.dtype], inputs: Inputs) -> Variant:
    """Of a lookup, a prefetch or a `weight_grad`, over tensors of `dtypes`."""
    kinds = [Kind.reading(table, dtype) for table, dtype in zip(spec.tables, dtypes, strict=True)]
    return Variant.of(op, [spec], kinds, inputs)


def updating(calls: Sequence[tuple[Spec, str]], inputs: Inputs) -> Variant:
    """Of the one launch that serves these calls of `update` or `table_grads`, each given as `(spec, kinds)`."""
    kinds = [kind for call in calls for kind in decode_kinds(*call) if kind]
    return Variant.of("update", [spec for spec, _ in calls], kinds, inputs)
