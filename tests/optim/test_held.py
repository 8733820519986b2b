"""A held gradient acts as the tensor that it stands for, is bounded, and cannot crash."""

import pytest
import torch
from torch import nn

import tbe_inductor as tbe
from tbe_inductor.ops.held import is_small

from .test_optimize_programs import IDS, same_with_the_line, train

pytestmark = pytest.mark.filterwarnings("ignore::tbe_inductor.SlowPathWarning")


def start(line, **options):
    table = nn.Embedding(9, 4, **options)
    return table, line(table, torch.optim.SGD(table.parameters(), lr=0.1))


def test_one_that_is_never_zeroed_stays_small():
    (table, _), expected = start(tbe.optimize), torch.zeros(9, 4)
    for step in range(300):
        table(ids := torch.tensor([step % 7, 8])).sum().backward()
        expected[ids] += 1
        assert len(table.weight.grad.content.parts) <= 65
    assert is_small(table.weight.grad)
    torch.testing.assert_close(table.weight.grad + 0, expected)


@pytest.mark.parametrize(
    "take",
    [
        lambda grad: grad.untyped_storage().data_ptr(),
        lambda grad: grad.untyped_storage().clone(),
        lambda grad: torch.empty(0).set_(grad.untyped_storage()).sum(),
    ],
)
def test_taking_its_storage_raises(take):
    table, _ = start(tbe.optimize)
    table(IDS).sum().backward()
    with pytest.raises(RuntimeError, match="no memory of the table's size"):
        take(table.weight.grad)


@same_with_the_line
def test_its_memory_can_be_read_and_replaced(line):
    table, optimizer = start(line)
    table(IDS).sum().backward()
    seen = torch.from_dlpack(table.weight.grad).clone()
    table.weight.grad.set_(torch.ones(9, 4))
    optimizer.step()
    return seen, train(table, optimizer)


@same_with_the_line
def test_a_sparse_one_takes_hooks_and_sparse_functions(line):
    table, optimizer = start(line, sparse=True)
    table(IDS).sum().backward()
    seen = torch.sparse.sum(table.weight.grad, 0), torch.sparse.softmax(table.weight.grad, 1)
    table.weight.register_hook(lambda grad: grad.coalesce() * 2)
    return [own.to_dense() for own in seen], train(table, optimizer)


@same_with_the_line
def test_batched_gradients(line):
    table, _ = start(line)
    return torch.autograd.grad(table(IDS).sin().sum(1), table.weight, torch.eye(3), is_grads_batched=True)
