"""Short outputs, pinned inline. Accept changes with EXPECTTEST_ACCEPT=1."""

import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import tbe_inductor as tbe
from tbe_inductor.patterns import batch_lookups
from tbe_inductor.rules.printers import CppPrinter, TritonPrinter

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.history, self.top = nn.Embedding(9, 4), nn.Embedding(7, 4), nn.EmbeddingBag(5, 4, mode="max")

    def forward(self, user, history):
        return torch.cat([self.user(user), self.history(history).mean(1), self.top(history % 5)], 1)


BATCH = torch.tensor([1, 8]), torch.tensor([[0, 6, 2], [3, 3, 1]])


def test_the_batched_graph():
    calls = []

    def backend(module, _):
        batch_lookups(module)
        calls.extend(node.target.__name__ for node in module.graph.nodes if node.op == "call_function")
        return module.forward

    torch.compile(Model(), backend=backend, fullgraph=True)(*BATCH)
    assert_expected_inline(
        "\n".join(calls),
        """\
reshape.default
pack.default
getitem
getitem
lookup.default
reshape.default
mod
embedding_bag
cat.default""",
    )


def test_explain():
    tbe.optim.RowwiseAdagrad(model := Model(), exclude=[model.top])
    assert_expected_inline(
        str(tbe.explain(model, *BATCH)),
        """\
Lookup 1, of 2 tables:
  user: a row for each id, written into its cat, fused update
  history: mean, written into its cat, fused update
Not batched:
  top: mode="max" is not supported
Updated:
  user: tbe.optim.RowwiseAdagrad, on the touched rows, in step()
  history: tbe.optim.RowwiseAdagrad, on the touched rows, in step()
  top: by torch, as no tbe.optimize() or tbe.optim has it""",
    )


def test_error_messages():
    bags, messages = tbe.EmbeddingBags([tbe.Table(9, 4, name="item")]), []
    for ids, offsets in ([[1, 9], [0, 2]], [[1, 2], [0, 3]], [[1, 2], [0, 2, 1, 2]], [[1.0], [0, 1]], [[[1]], [0, 1]]):
        with pytest.raises(tbe.Error) as caught:
            bags(torch.tensor(ids), torch.tensor(offsets))
        messages += [f"{caught.type.__name__}:", *(f"  {part}" for part in re.split(r"(?<=[.;]) ", str(caught.value)))]
    assert_expected_inline(
        "\n".join(messages).replace(", but", ",\n  but"),
        """\
IdError:
  indices[1] is 9,
  but table 'item' has 9 rows, so its ids go from 0 to 8 (1 out of range in all).
  Fix the ids or enlarge the table;
  bounds_check="warn" or "ignore" reads such ids as zero rows.
OffsetsError:
  offsets[1] is 3, in the bags of table 'item',
  but offsets must end at the number of ids, which is 2.
  They are the running sum of the bags' lengths;
  pack() builds them.
  -1 marks a feature whose own lengths or offsets do not span its ids.
OffsetsError:
  offsets[2] is 1, in the bags of table 'item',
  but offsets must not decrease, and the one before is 2.
  They are the running sum of the bags' lengths;
  pack() builds them.
  -1 marks a feature whose own lengths or offsets do not span its ids.
ArgumentTypeError:
  indices is float32,
  but must be int32 or int64.
  Convert it with .to().
ShapeError:
  indices has shape (1, 1),
  but must be 1-D, feature by feature.
  See pack().""",
    )


def test_a_printed_rule():
    optimizer = tbe.optim.RowwiseAdagrad(tbe.EmbeddingBags([tbe.Table(9, 4)]))
    (row_type,) = optimizer._tbe.kernels("triton")[0].values()
    assert_expected_inline(
        "\n".join(TritonPrinter(row_type.rule).per_row()),
        """\
weight = old_rows.to(REAL)
grad = gradient
state_sum = tl.load(sum_state, owned, 0.0)
t7 = hyper_weight_decay * weight
t8 = grad + t7
t9 = t8 * t8
t10 = tl.sum(tl.where(mask, t9, 0.0), 1, keep_dims=True)
t11 = tl.full((1, 1), D, REAL)
t12 = t10 / t11
t13 = state_sum + t12
t14 = tl.sqrt(t13)
t17 = t14 + t16
t18 = hyper_lr / t17
t19 = t18 * t8
t20 = weight - t19""",
    )
    assert_expected_inline(
        "\n".join(CppPrinter(row_type.rule).per_row()),
        """\
const Vec state_sum = Vec(*sum_state);
const Vec t10 = row_sum<D>([&](int column, int lanes) {
  const Vec weight = load(weights + column, lanes);
  const Vec grad = gradient[column];
  const Vec t7 = hyper_weight_decay * weight;
  const Vec t8 = grad + t7;
  const Vec t9 = t8 * t8;
  return t9;
});
const Vec t11 = Vec(D);
const Vec t12 = t10 / t11;
const Vec t13 = state_sum + t12;
const Vec t14 = t13.sqrt();
const Vec t17 = t14 + t16;
const Vec t18 = hyper_lr / t17;""",
    )


def test_the_calls_of_a_whole_steps_output_code():
    bags = tbe.EmbeddingBags([tbe.Table(9, 4, name="item")])
    optimizer = tbe.optim.RowwiseAdagrad(bags)

    def step(*batch):
        output = bags(*batch)
        output.backward(output.detach())
        optimizer.step()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        _, (code,) = run_and_get_code(torch.compile(step, fullgraph=True), torch.tensor([1, 8]), torch.tensor([0, 2]))
    calls = re.findall(r"(cpp_table_[a-z]+|tbe_bounds\.\w+|torch\.ops\.tbe\S+)\w*\(", code[code.index("def call") :])
    assert_expected_inline(
        "\n".join(calls),
        """\
cpp_table_describe
cpp_table_lookup
tbe_bounds.report
cpp_table_describe
cpp_table_describe
cpp_table_update
tbe_bounds.report_backward""",
    )
