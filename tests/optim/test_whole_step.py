"""Forward, backward and `step()` as one graph."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import tbe_inductor as tbe
from tbe_inductor import errors

from .. import oracle
from ..cuda.output_code import calls
from ..rig import Rig, as_numpy, assert_close, assert_same_bits, our_python, slow, snapshot


@pytest.fixture(autouse=True)
def _traced_backward():
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        yield


class Step:
    """A compiled step whose loss has a given gradient for each of several calls."""

    def __init__(self, rig, backend="inductor", steps=True, fullgraph=True, **options):
        def step(batches, grads):
            for optimizer in rig.optimizers if steps else ():
                optimizer.zero_grad()
            outputs = [rig.module(i, o, w, **({"batch_sizes": s} if s else {})) for i, o, w, s in batches]
            sum((output * grad).sum() for output, grad in zip(outputs, grads, strict=True)).backward()
            for optimizer in rig.optimizers if steps else ():
                optimizer.step()
            return [output.detach() for output in outputs]

        self.rig, self.counter = rig, CompileCounterWithBackend(backend)
        backend = backend if options else self.counter
        self.compiled = torch.compile(step, backend=backend, fullgraph=fullgraph, dynamic=True, **options)

    def run(self, *calls):
        rig, sizes = self.rig, [self.rig.terms(call)[0] for call in calls]
        shapes = [[size] if call.batch_sizes else [size // 27, 27] for size, call in zip(sizes, calls, strict=True)]
        grads = [torch.randn(shape, device=rig.device) for shape in shapes]
        outputs = self.compiled([(c.indices, c.offsets, c.weights, c.batch_sizes) for c in calls], grads)
        for call, output, grad in zip(calls, outputs, grads, strict=True):
            size, terms = rig.terms(call)
            assert_close(output, oracle.lookup(size, terms))
            rig.pending.append((terms, as_numpy(grad).ravel()))
            if call.weights is not None:
                assert_close(call.weights.grad, oracle.weight_grad(terms, as_numpy(grad).ravel(), len(call.indices)))

    def __call__(self, *calls):
        self.run(*calls)
        self.rig.expect_update()


@pytest.mark.parametrize("in_backward", [True, False])
def test_one_graph_serves_every_batch_size_and_rate_with_no_python_of_ours(device, in_backward):
    rig = Rig(device).attach(in_backward=in_backward)
    step = Step(rig)
    _, (code,) = run_and_get_code(step, rig.draw(5, shortest=1))
    assert not [name for name in calls(code) if "tbe_inductor" in name]
    assert "(23, 12), (12, 1), torch.float32)" not in code.partition("def call(")[2].partition("return")[0]
    for B in (2, 7, 4):
        rig.set_lr(0.3 / B)
        with our_python() as called:
            step.run(rig.draw(B, shortest=1))
        rig.expect_update()
        assert not called
    assert step.counter.frame_count == 1


@pytest.mark.slow
def test_repeated_calls_of_any_form_give_one_update(device):
    rig = Rig(device).attach("Adam", max_gradient=0.5)
    step = Step(rig)
    for _ in range(2):
        sizes = [[2, 3], [4, 2], [3, 5]]
        step(rig.draw(4, shortest=1), rig.draw(6, shortest=1, weighted=True), rig.draw(shortest=1, batch_sizes=sizes))


@pytest.mark.slow
def test_two_optimizers_and_an_ordinary_gradient(device):
    tables = [tbe.Table(23, 12), tbe.Table(5, 3), tbe.Table(9, 12)]
    rig = Rig(device, tables=tables).attach(only=["0"]).attach("SGD", only=["1"], in_backward=False)
    step = Step(rig)
    for B in (4, 5):
        step(rig.draw(B, shortest=1))


@pytest.mark.parametrize("backend", [slow("eager"), "aot_eager"])
@pytest.mark.parametrize("in_backward", [True, False])
def test_other_back_ends_train_too(backend, in_backward):
    rig = Rig().attach(in_backward=in_backward)
    step = Step(rig, backend)
    for _ in range(2):
        step(rig.draw(shortest=1), rig.draw(4, shortest=1))


@pytest.mark.parametrize("in_backward", [True, False])
def test_the_step_may_be_outside_the_graph(in_backward):
    rig = Rig().attach(in_backward=in_backward)
    step = Step(rig, steps=False)
    for _ in range(2):
        step.run(rig.draw(shortest=1), rig.draw(4, shortest=1, weighted=True))
        rig.optimizer.step()
        rig.expect_update()


def test_gradients_that_earlier_calls_kept_join_the_step():
    rig = Rig().attach(in_backward=False)

    @torch.compile(dynamic=True)  # a held gradient from outside breaks the graph
    def last(indices, offsets):
        rig.module(indices, offsets).sum().backward()
        rig.optimizer.step()

    for earlier in (0, 2, 0):
        for _ in range(earlier):
            rig.backward(rig.draw())
        call = rig.draw(shortest=1)
        last(call.indices, call.offsets)
        rig.pending.append((rig.terms(call)[1], as_numpy(torch.ones(3 * 27))))
        rig.expect_update()


def twice(module, optimizer, first, second):
    """The second lookup has to see the first update, and the first must not."""
    losses = []
    for batch in (first, second):
        losses.append(module(*batch).sum())
        losses[-1].backward()
    optimizer.step()
    return torch.stack(losses).detach()


def dropped(module, optimizer, first, second):
    module(*first).square().sum().backward()
    optimizer.zero_grad()
    module(*second).square().sum().backward()
    optimizer.step()
    return module(*first).detach()


def two_steps(module, optimizer, first, second):
    for batch in (first, second):
        module(*batch).square().sum().backward()
        optimizer.step()
    return module.tables["a"].weight.detach().sum()


def penalised(module, optimizer, first, second):
    (module(*first).square().sum() + module.tables["b"].weight[:2].square().sum()).backward()
    optimizer.step()
    return second[0].sum()


def refilled(module, optimizer, first, second):
    module(*first).square().sum().backward()
    first[0].zero_()
    optimizer.step()
    return first[0].sum()


@pytest.mark.parametrize("in_backward", [True, slow(False)])
@pytest.mark.parametrize("loop", [twice, dropped, two_steps, penalised, refilled])
def test_a_loop_gives_what_it_gives_eagerly(loop, in_backward):
    rig = Rig().attach(in_backward=in_backward)
    twin, calls = copy.deepcopy((rig.module, rig.optimizer)), [rig.draw(4, shortest=1) for _ in range(2)]
    batches = [(call.indices, call.offsets) for call in calls]
    expected = loop(*twin, *copy.deepcopy(batches))
    torch.testing.assert_close(torch.compile(loop, fullgraph=True)(rig.module, rig.optimizer, *batches), expected)
    torch.testing.assert_close(snapshot(rig.module, rig.optimizer), snapshot(*twin))


@pytest.mark.parametrize("in_backward", [True, False])
@pytest.mark.parametrize("placement", ["host", "cached"])
@pytest.mark.slow
def test_tables_in_host_memory(placement, in_backward):
    tables = [tbe.Table(23, 12, placement=placement), tbe.Table(5, 15)]
    rig = Rig(tables=tables).attach(in_backward=in_backward)
    step = Step(rig)
    for _ in range(3):
        step.run(rig.draw(shortest=1))
        rig.module.state_dict()
        rig.expect_update()


def test_stochastic_rounding_draws_the_bits_of_an_eager_step():
    rig = Rig(tables=[tbe.Table(9, 27, dtype=torch.bfloat16)]).attach("SGD")
    twin, call = copy.deepcopy((rig.module, rig.optimizer)), rig.draw(shortest=1)
    batch = call.indices, call.offsets
    two_steps_of = lambda module, optimizer: [(module(*batch).sum().backward(), optimizer.step()) for _ in range(2)]  # noqa: E731
    two_steps_of(*twin)
    torch.compile(two_steps_of, fullgraph=True)(rig.module, rig.optimizer)
    assert_same_bits(snapshot(rig.module, rig.optimizer), snapshot(*twin))


def test_a_scheduler_and_a_changed_option_take_effect():
    rig = Rig().attach()
    scheduler, step = torch.optim.lr_scheduler.ExponentialLR(rig.optimizer, 0.5), Step(rig)
    for number in range(1, 4):
        step(rig.draw(shortest=1))
        scheduler.step()
        rig.rules["a"][1]["lr"] = 0.1 * 0.5**number
    assert step.counter.frame_count == 1
    rig.optimizer.param_groups[0]["max_norm"] = rig.rules["a"][1]["max_norm"] = 0.5
    step(rig.draw(shortest=1))


@pytest.mark.parametrize("options", [{}, slow({"options": {"cpp_wrapper": True}})], ids=["python", "cpp_wrapper"])
def test_bad_input_is_named_and_changes_nothing(options):
    rig = Rig().attach()
    step = Step(rig, **options)
    step(rig.draw(shortest=1), rig.draw(4, shortest=1))
    before, good, bad = snapshot(rig.module, rig.optimizer), rig.draw(shortest=1), rig.draw(4, shortest=1)
    grads = [torch.ones(3, 27), torch.ones(4, 27)]

    def run(indices, offsets):
        step.compiled([(good.indices, good.offsets, None, None), (indices, offsets, None, None)], grads)

    with pytest.raises(errors.IdError, match=r"indices\[0\] is 99, but table 'a'"):
        run(bad.indices.clone().fill_(99), bad.offsets)
    with pytest.raises(errors.OffsetsError, match="must start at 0"):
        run(bad.indices, bad.offsets + 1)
    with pytest.raises(errors.OffsetsError, match=r"needs T \* B \+ 1"):
        run(bad.indices, torch.cat([bad.offsets, bad.offsets[-1:]]))
    rig.optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(Exception, match="lr must be a finite number, 0 or more"):
        run(bad.indices, bad.offsets)
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList([nn.EmbeddingBag(9 + t, 4, mode="sum") for t in range(3)])
        self.head = nn.Linear(16, 1)

    def forward(self, ids):
        pooled = [bag(ids[:, t]) for t, bag in enumerate(self.bags)]
        return self.head(torch.cat([*pooled, self.bags[0](ids[:, 1])], 1)).square().mean()


def test_a_stock_model_equals_torchs_own_step(device):
    model = Stock().to(device)
    twin, optimizer = copy.deepcopy(model), tbe.optim.Adagrad(model, lr=0.1)
    theirs = torch.optim.Adagrad(twin.bags.parameters(), lr=0.1, eps=1e-8)

    @torch.compile(backend="tbe", fullgraph=True, dynamic=True)
    def step(ids):
        model(ids).backward()
        optimizer.step()

    for number, B in enumerate((5, 7, 6)):
        ids = torch.randint(9, (B, 3, 2), device=device)
        twin.zero_grad()
        model.zero_grad()
        twin(ids).backward()
        theirs.step()
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"), our_python() as called:
            step(ids)
        assert not (number and called)
        torch.testing.assert_close(snapshot(model), snapshot(twin))
        torch.testing.assert_close(model.head.weight.grad, twin.head.weight.grad)
