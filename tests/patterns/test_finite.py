"""A rewrite leaves finite whatever is finite in eager PyTorch."""

import copy

import pytest
import torch
from torch import nn

import tbe_inductor as tbe

from .twins import Rewritten

FORMS = {
    "mask, then divide": lambda e, keep, w: e.masked_fill(~keep, 0) / w,
    "mask, then multiply": lambda e, keep, w: torch.where(keep, e, 0.0) * w,
    "multiply, then mask": lambda e, keep, w: (e * w).masked_fill(~keep, 0),
    "on both sides": lambda e, keep, w: (e * w).masked_fill(~keep, 0) / w,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_factor_that_is_not_finite_spoils_no_masked_row(form):
    def pool(table, ids, weights):
        return FORMS[form](table(ids), (ids != 0)[..., None], weights[..., None]).sum(1).nan_to_num()

    ours, ids = nn.Embedding(10, 4), torch.tensor([[1, 2, 3], [0, 0, 0]])
    stock, compiled = copy.deepcopy(ours), torch.compile(pool, backend="tbe", fullgraph=True)
    assert "not pooled" not in str(tbe.explain(pool, ours, ids, torch.ones(2, 3)))
    for odd in (0.0, torch.inf, torch.nan):
        results = []
        for function, table in ((compiled, ours), (pool, stock)):
            weights = torch.tensor([[1.0, 2.0, 3.0], [odd] * 3], requires_grad=True)
            output = function(table, ids, weights)
            results.append([output, *torch.autograd.grad(output.sum(), [table.weight, weights])])
        for actual, expected in zip(*results, strict=True):
            torch.testing.assert_close(actual[expected.isfinite()], expected[expected.isfinite()])


def test_a_gradient_that_is_not_finite_spoils_no_masked_row(device):
    def pool(table, ids):
        return table(ids).masked_fill((ids == 0)[..., None], 0).sum(1)

    table, ids = nn.Embedding(10, 4, device=device), torch.tensor([[1, 2, 0], [0, 0, 0]], device=device)
    assert "not pooled" not in str(tbe.explain(pool, table, ids))
    output = torch.compile(pool, backend=Rewritten(), fullgraph=True)(table, ids)
    output.backward(torch.tensor([[1.0] * 4, [torch.inf] * 4], device=device))
    assert table.weight.grad.sum(1).tolist() == [0, 4, 4, 0, 0, 0, 0, 0, 0, 0]
