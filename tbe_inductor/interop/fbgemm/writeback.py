"""FBGEMM's writeback mode of SGD: of the places where a feature has one id, only the first trains its row."""

import dataclasses

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class UserEnabledConfigDefinition:
    """An `extra_optimizer_config`, for machines that lack FBGEMM's."""

    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


def trained_rows(indices: Tensor, offsets: Tensor, features: int, pooled: bool, first_feature_only: bool) -> Tensor:
    """A column of flags, one for each row of the output. A pooled row goes by the first id in its first bag."""
    B = (offsets.shape[0] - 1) // features
    ends = offsets[torch.arange(1, features + 1, device=offsets.device) * B].long()
    feature = torch.searchsorted(ends, torch.arange(indices.shape[0], device=indices.device), right=True)
    keys, order = (indices.long() * features + feature).sort(stable=True)
    is_first = torch.empty_like(keys, dtype=torch.bool).scatter(0, order, keys.diff(prepend=keys[:1] - 1) != 0)
    if pooled:
        starts = offsets[:B].long().clamp(0, indices.shape[0])
        return (torch.nn.functional.pad(is_first, (0, 1))[starts] & (offsets[1 : B + 1] > starts))[:, None]
    return (is_first & (feature == 0) if first_feature_only else is_first)[:, None]
