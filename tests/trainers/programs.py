"""What the trainers' tests share."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tbe_inductor.ops.held import is_small

FUSED = pytest.mark.filterwarnings("error::tbe_inductor.SlowPathWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.item = nn.Embedding(30, 4, padding_idx=0)
        self.tags = nn.EmbeddingBag(20, 4, mode="mean")
        self.head = nn.Linear(8, 1)

    def forward(self, ids):
        features = torch.cat([self.item(ids[:, 0]) * self.item(ids[:, 1]), self.tags(ids[:, 2:])], 1)
        return (self.head(features).float() - 1).square().mean()


def batches():
    """Five, so that accumulating two leaves one over."""
    return DataLoader(torch.randint(20, (18, 5), generator=torch.Generator().manual_seed(0)), batch_size=4)


def watch(model, optimizer):
    """Returns a set that gets, after each step, the names of the Parameters whose gradient is held."""
    seen = set()

    def note(*_):
        seen.add(tuple(name for name, parameter in model.named_parameters() if is_small(parameter.grad)))

    optimizer.register_step_post_hook(note)
    return seen


def held(line):
    """What `watch` has to see of `Model`."""
    return {("item.weight", "tags.weight") if line else ()}


def assert_same(ours, stock, tolerance=1e-5):
    """Of two pairs of a model and its optimizer."""
    results = [(model.state_dict(), optimizer.state_dict()) for model, optimizer in (ours, stock)]
    assert results[0][1].keys() == results[1][1].keys()
    assert results[0][1]["param_groups"] == results[1][1]["param_groups"]
    tensors = [(weights, state["state"]) for weights, state in results]
    torch.testing.assert_close(*tensors, rtol=tolerance, atol=tolerance)
