"""Chooses the rows that pruning keeps."""

import math

import torch
from torch import Tensor, nn

from ..errors import ConfigError
from ..modules.keyed_table import Keyed
from .sources import Source, find_sources


@torch.no_grad()
def keep_masks(model: nn.Module, fraction: float, optimizer: torch.optim.Optimizer | None = None) -> dict[str, Tensor]:
    """A mask for each table without keys, for `quantize(keep=...)`, that keeps `fraction` of its rows, rounded up.

    They are the rows with the largest L2 norm or, given an Adagrad `optimizer`, the largest sum of squared gradients.
    """
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise ConfigError(f"fraction must be a number from 0 to 1, not {fraction!r}.")
    masks = {}
    for source in (own for own in find_sources(model) if not isinstance(own.module, Keyed)):
        scores = _norms(source.weight) if optimizer is None else _squared_gradients(source, optimizer)
        count = math.ceil(round(fraction * len(scores), 6))
        best = scores.nan_to_num(-1).argsort(descending=True, stable=True)[:count]
        masks[source.name] = torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, best, True)
    return masks


def _norms(weight: Tensor) -> Tensor:
    return torch.cat([rows.float().norm(dim=1) for rows in weight.split(1 << 14)])


def _squared_gradients(source: Source, optimizer: torch.optim.Optimizer) -> Tensor:
    sums = getattr(optimizer, "state", {}).get(source.weight, {}).get("sum")
    if sums is None:
        raise ConfigError(
            f"{type(optimizer).__name__} has no Adagrad state for table {source.name!r}. Give the Adagrad or "
            "RowwiseAdagrad that trains it, or no optimizer, to go by the rows' norms."
        )
    return sums if sums.dim() == 1 else sums.sum(1)
