"""A model under our back end, beside its copy in eager PyTorch."""

import copy

import torch
from torch import nn

import tbe_inductor as tbe
from tbe_inductor import patterns
from tbe_inductor.ops.held import is_small
from tbe_inductor.patterns.report import Report


class Rewritten:
    """A back end that runs the batched graph as it is. It takes a tenth of Inductor's time."""

    def __init__(self):
        self.report, self.graphs = Report(), []

    def __call__(self, module, inputs):
        patterns.batch_lookups(module, report=self.report)
        module.graph.lint()
        self.graphs.append(module.graph)
        return module.forward

    def calls(self, target):
        return [node for graph in self.graphs for node in graph.nodes if node.target is target]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def stock_tables(model):
    return [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]


def train_alike(model, batches, backend, optimizers=None, fused=False, **options):
    """Compares outputs, gradients and parameters over one step for each batch.

    With `fused`, `tbe.optim.Adagrad` meets torch's, which likewise leaves a row with no gradient as it is.
    """
    twin = copy.deepcopy(model)
    optimizers = optimizers or (lambda m: [torch.optim.SGD(m.parameters(), lr=0.01)])
    if fused:
        ours = [tbe.optim.Adagrad(model, lr=0.1, eps=1.0)]
        owned = [table.weight for table in stock_tables(twin)]
        theirs = [torch.optim.Adagrad(dict.fromkeys(owned), lr=0.1, eps=1.0)]
        if dense := list(tbe.dense_parameters(model)):
            ours.append(torch.optim.SGD(dense, lr=0.01))
            theirs.append(torch.optim.SGD([p for p in twin.parameters() if p not in set(owned)], lr=0.01))
    else:
        ours, theirs = optimizers(model), optimizers(twin)
    compiled = torch.compile(model, backend=backend, **options) if backend else model
    for batch in batches:
        arguments = batch if isinstance(batch, tuple) else (batch,)
        output, expected = compiled(*copy.deepcopy(arguments)), twin(*copy.deepcopy(arguments))
        assert_close(output, expected)
        assert output.stride() == expected.stride()
        grad = torch.randn_like(output)
        output.backward(grad)
        expected.backward(grad)
        owned = {table.weight for table in stock_tables(model)} if fused else ()
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            if other.grad is None:
                assert own.grad is None
            elif own in owned:  # reading it would make it dense
                assert is_small(own.grad)
            else:
                assert own.grad.layout == other.grad.layout
                assert_close(own.grad.to_dense(), other.grad.to_dense())
        for optimizer in (*ours, *theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert_close(model.state_dict(), twin.state_dict())
    return compiled
