"""A module, its optimizers and the oracle, driven side by side."""

import contextlib
import dataclasses
import sys

import numpy as np
import pytest
import torch

import tbe_inductor as tbe

from . import oracle

# Most tests use these tables, so that they share compiled kernels. "a" is read by two features.
TABLES = (tbe.Table(23, 12, name="a"), tbe.Table(5, 3, name="b", pooling="mean"))
FEATURES = {"x": "a", "y": "b", "z": "a"}
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def slow(*values):
    """Parameters of a test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


# For a test of host code, which Triton's interpreter would only repeat.
on_one_back_end = pytest.mark.parametrize("device", ["cpp", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def as_numpy(tensor):
    return tensor.detach().double().cpu().numpy().copy()


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    np.testing.assert_allclose(as_numpy(actual).ravel(), np.ravel(expected), tolerance, tolerance, equal_nan=False)


def snapshot(module, *optimizers):
    """Copies of the tables and of all optimizer state."""
    state = [tensor for optimizer in optimizers for entry in optimizer.state.values() for tensor in entry.values()]
    return [tensor.detach().clone() for tensor in (*module.parameters(), *state)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def our_python():
    """Collects the names of the package's functions that are called."""
    called, package = [], tbe.__path__[0]

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            called.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)


@dataclasses.dataclass
class Call:
    indices: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None = None
    batch_sizes: list | None = None


class Rig:
    def __init__(self, device="cpu", compiled=False, tables=TABLES, features=None, pooled=True, **options):
        features = FEATURES if tables is TABLES else features
        self.device, self.pooled = device, pooled
        self.module = (tbe.EmbeddingBags if pooled else tbe.Embeddings)(
            tables, features=features, device=device, **options
        )
        self.forward = torch.compile(self.module, fullgraph=True, dynamic=True) if compiled else self.module
        self.tables, self.optimizers, self.rules = {}, [], {}
        for (name, module), table in zip(self.module.tables.items(), tables, strict=True):
            module.weight.data.normal_()
            self.tables[name] = oracle.Table(as_numpy(module.weight), table.pooling, table.padding_idx)
        self.features = [self.tables[name] for name in (features.values() if features else self.tables)]
        self.pending = []

    def attach(self, optimizer="RowwiseAdagrad", only=None, **options):
        """Attaches an optimizer, given as a class or a built-in's name, to all tables or to those named in `only`."""
        cls = getattr(tbe.optim, optimizer) if isinstance(optimizer, str) else optimizer
        options = {"lr": 0.1, **options}
        self.optimizer = cls([self.module.tables[name] for name in only] if only else self.module, **options)
        self.optimizers.append(self.optimizer)
        self.rules.update(dict.fromkeys(only or self.tables, (cls.__name__, options)))
        return self

    def set_lr(self, lr):
        self.optimizer.param_groups[0]["lr"] = lr
        for _, options in self.rules.values():
            options["lr"] = lr

    def draw(self, B=3, longest=4, weighted=False, batch_sizes=None, dtypes=(torch.int64, torch.int64), shortest=0):
        counts = [sum(ranks) for ranks in batch_sizes] if batch_sizes else [B] * len(self.features)
        lengths = [torch.randint(shortest, longest + 1, (count,)) for count in counts]
        ids = [torch.randint(len(t.weight), (int(n.sum()),)) for t, n in zip(self.features, lengths, strict=True)]
        return self.call(torch.cat(ids), torch.cat(lengths), weighted, batch_sizes, dtypes)

    def call(self, ids, lengths, weighted=False, batch_sizes=None, dtypes=(torch.int64, torch.int64)):
        offsets = torch.nn.functional.pad(torch.as_tensor(lengths, dtype=torch.int64).cumsum(0), (1, 0))
        weights = torch.randn(len(ids)).to(self.device).requires_grad_() if weighted else None
        indices = torch.as_tensor(ids, dtype=torch.int64).to(self.device, dtypes[0])
        return Call(indices, offsets.to(self.device, dtypes[1]), weights, batch_sizes)

    def run(self, call):
        keywords = {"batch_sizes": call.batch_sizes} if call.batch_sizes else {}
        return self.forward(call.indices, call.offsets, call.weights, **keywords)

    def terms(self, call):
        weights = None if call.weights is None else as_numpy(call.weights)
        lists = call.indices.tolist(), call.offsets.tolist()
        return oracle.terms(self.features, *lists, weights, call.batch_sizes, self.pooled)

    def backward(self, *calls, run=None, make_grad=torch.randn_like, scale=1):
        """Checks the outputs of `calls`, runs one backward through them all, and checks the weights' gradients."""
        outputs = run(*calls) if run else [self.run(call) for call in calls]
        grads, expected = [make_grad(output) for output in outputs], []
        for call, output, grad in zip(calls, outputs, grads, strict=True):
            size, found = self.terms(call)
            assert_close(output, oracle.lookup(size, found))
            self.pending.append((found, as_numpy(grad).ravel() / scale))
            expected.append(oracle.weight_grad(found, as_numpy(grad).ravel(), len(call.indices)))
        torch.autograd.backward(outputs, grads)
        for call, weight_grad in zip(calls, expected, strict=True):
            if call.weights is not None and call.weights.requires_grad:
                assert_close(call.weights.grad, weight_grad)
                call.weights.grad = None

    def row_grads(self, name):
        max_gradient = self.rules[name][1].get("max_gradient") if name in self.rules else None
        return oracle.row_grads(self.tables[name], self.pending, max_gradient)

    def expect_update(self, factor=1):
        """Applies the pending gradients to the oracle, and checks tables, state and ordinary gradients against it."""
        for name, table in self.tables.items():
            weight, before = self.module.tables[name].weight, table.weight.copy()
            grads = {row: factor * g for row, g in self.row_grads(name).items()} if weight.requires_grad else {}
            if name in self.rules and weight.requires_grad:
                oracle.update(table, grads, self.rules[name][0], **self.rules[name][1])
            if name in self.rules or not weight.requires_grad:
                assert weight.grad is None
            else:
                assert_close(weight.grad.to_dense(), [grads.get(row, 0 * before[0]) for row in range(len(before))])
                weight.grad = None
            assert_close(weight, table.weight)
            untouched = [row for row in range(len(before)) if row not in grads]
            assert (as_numpy(weight)[untouched] == before[untouched]).all()
            table.weight = as_numpy(weight)  # so that rounding does not build up
            for state in [optimizer.state[weight] for optimizer in self.optimizers if weight in optimizer.state]:
                assert state["step"] == table.steps
                for key in state.keys() - {"step"}:
                    rows = [table.state[row][key] + np.zeros(state[key].shape[1:]) for row in range(len(before))]
                    assert_close(state[key], rows)
        self.pending = []

    def train(self, *calls, **options):
        self.backward(*calls, **options)
        for optimizer in self.optimizers:
            optimizer.step()
        self.expect_update()
