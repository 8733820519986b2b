import functools

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops import auto_functionalize
from torch.utils._python_dispatch import TorchDispatchMode

import tbe_inductor as tbe
from tbe_inductor import patterns
from tbe_inductor.ops import library
from tbe_inductor.ops.stock import single_spec
from tbe_inductor.spec import TableSpec

from ..rig import TABLES, Rig


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = {}

    def around(self, function):
        def run(*args):
            with self:
                return function(*args)

        return run

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is auto_functionalize.auto_functionalized_v2:
            return self.around(functools.partial(auto_functionalize.auto_functionalized_v2_dense, **kwargs))(*args)
        if op.namespace == "tbe_inductor":
            self.calls[op] = args
        return op(*args, **kwargs or {})


def record_every_op():
    """One call of each op that reaches the dispatcher, from eager programs and from graphs that run as they are."""
    rig, recorder, ids = Rig().attach(only=["a"]), Recorder(), torch.tensor([[1, 2], [2, 0]])
    model = nn.ModuleList([nn.EmbeddingBag(5, 12, mode="sum"), nn.Embedding(5, 12), nn.Embedding(5, 12, sparse=True)])
    optimizer = tbe.optimize(model, torch.optim.SGD(model[:2].parameters()), exclude=[model[2]])
    cached = tbe.EmbeddingBags([tbe.Table(5, 12, placement="cached")])

    def step():
        pooled = sum(table(ids).sum() + table(ids + 1).sin().sum() for table in model[:2])
        (pooled + model[1].weight.square().sum()).backward()
        optimizer.step()

    def look_up():
        cached.prefetch(ids[0], torch.arange(3))
        return cached(ids[0], torch.arange(3)), nn.functional.embedding(ids, model[0].weight).sum(-1)

    def sparse():
        return model[2](ids).sum() + model[0](ids + 1).sum() + model[2](model[2](ids).argmax(2) % 5).sum()

    def backend(module, inputs):
        patterns.batch_lookups(module)
        return aot_autograd(fw_compiler=recorded)(module, inputs)

    def recorded(module, _):
        return make_boxed_func(recorder.around(module))

    with recorder:
        rig.run(rig.draw(B=2, longest=2, weighted=True)).square().sum().backward()
        keyed = tbe.Embeddings([tbe.Table(50, 12, keys=tbe.Keys())])
        with torch.no_grad():
            keyed(ids), keyed.eval()(ids)
    step()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        torch.compile(step, backend=backend, fullgraph=True)()
    with torch.no_grad():
        torch.compile(look_up, backend=backend, fullgraph=True)()
    torch.compile(sparse, backend=backend, fullgraph=True)().backward()

    # These are traced through, or made by a lowering.
    ops, weight = torch.ops.tbe_inductor, torch.randn(5, 12, requires_grad=True)
    spec = single_spec(TableSpec("t", 5, 12, "sum", None), True, torch.float32)
    hosted = tbe.EmbeddingBags([tbe.Table(5, 12, placement="host")])  # a cache's record has addresses, which differ
    by_hand = {
        ops.stock_lookup.default: (ids, None, None, False, spec, weight),
        ops.penalty.default: (weight, 2, True),
        ops.check_gather.default: (torch.tensor(False), [ids], [weight], spec),
        ops.add_held.default: (weight.detach(), weight.detach() + 1),
        ops.admit_ids_of_ranks.default: recorder.calls[ops.admit_ids.default],
        ops.open_caches.default: (hosted._spec_text, hosted.table_weights(), torch.device("cpu"), True),
    }
    return recorder.calls | by_hand, optimizer


def test_every_op_passes_opcheck():
    calls, _optimizer = record_every_op()  # which `update` names
    assert {op.name() for op in calls} == library.library._op_defs
    for op, args in calls.items():
        results = torch.library.opcheck(op, args, raise_exception=False)
        if op.name().startswith("tbe_inductor::admit_ids"):  # see the comment at its schema
            assert "not defined as mutable" in str(results.pop("test_schema"))
        assert set(results.values()) == {"SUCCESS"}, op


@pytest.mark.parametrize("batch_sizes", [None, [[2, 1], [0, 3], [2, 2]]], ids=["fixed", "ragged"])
def test_the_ops_with_kernels_pass_opcheck_in_both_back_ends(device, batch_sizes):
    rig = Rig(device)
    with Recorder() as recorder:
        rig.run(rig.draw(B=2, longest=2, weighted=True, batch_sizes=batch_sizes)).square().sum().backward()
    assert {op.name().split("::")[1] for op in recorder.calls} == {"lookup", "weight_grad", "table_grads"}
    rig.module.zero_grad()
    for op, args in recorder.calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_the_unpooled_lookup_passes_opcheck(device):
    rig = Rig(device, tables=[tbe.Table(5, 12)], pooled=False)
    with Recorder() as recorder:
        rig.run(rig.draw(shortest=1))
    ((op, args),) = recorder.calls.items()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_a_spec_of_a_later_format_is_refused():
    rig = Rig()
    call, text = rig.draw(), rig.module._spec_text.replace('"version":3', '"version":4')
    with pytest.raises(tbe.errors.ConfigError, match="format 4"):
        torch.ops.tbe_inductor.lookup(call.indices, call.offsets, None, None, text, rig.module.table_weights())


def test_an_exported_lookup_has_no_tie_to_the_optimizer():
    rig = Rig(tables=TABLES).attach()
    first, second = rig.draw(), rig.draw(B=5)
    sizes = ({0: torch.export.Dim.DYNAMIC},) * 2
    rig.run(first)
    program = torch.export.export(rig.module, (first.indices, first.offsets), dynamic_shapes=sizes)
    assert not program.constants
    torch.testing.assert_close(program.module()(second.indices, second.offsets), rig.run(second))
