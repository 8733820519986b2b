"""One update of each row from a backward, whatever shape the pass has."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tbe_inductor as tbe
from tbe_inductor import errors
from tbe_inductor.runtime import end_of_pass

from .. import oracle
from ..rig import Rig, as_numpy, assert_same_bits, on_one_back_end, slow, snapshot


def test_several_calls_make_one_update(device, compiled):
    rig = Rig(device, compiled).attach()
    rig.train(rig.draw(B=2, weighted=True), rig.draw(B=4, weighted=True))
    rig.train(rig.draw(weighted=True))


def test_calls_of_different_forms_merge(device):
    rig = Rig(device).attach()
    ragged = rig.draw(batch_sizes=[[1, 2], [0, 1], [3, 0]], dtypes=(torch.int32, torch.int32))
    rig.train(rig.draw(), rig.draw(weighted=True), rig.draw(B=0), ragged)


@pytest.mark.parametrize("graph_break", [False, True])
def test_calls_in_one_compiled_function_make_one_update(device, graph_break):
    rig = Rig(device).attach()

    @torch.compile(fullgraph=not graph_break, dynamic=True)
    def towers(first, second):
        left = rig.module(first.indices, first.offsets)
        if graph_break:
            torch._dynamo.graph_break()
        return left, rig.module(second.indices, second.offsets)

    rig.train(rig.draw(), rig.draw(B=5), run=towers)


def test_two_equal_calls_in_one_graph_both_count():
    rig = Rig().attach("SGD")
    call = rig.draw()
    twice = torch.compile(lambda i, o: rig.module(i, o) + rig.module(i, o), fullgraph=True)
    twice(call.indices, call.offsets).sum().backward()
    rig.optimizer.step()
    rig.pending = [(rig.terms(call)[1], torch.full((3 * 27,), 2.0).double().numpy())]
    rig.expect_update()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["eager", "compiled inside", slow("compiled outside")])
@on_one_back_end
def test_checkpointed_calls_make_one_update_and_recompute_the_old_rows(device, reentrant, where):
    rig = Rig(device, compiled=where == "compiled inside").attach(in_backward=True)
    factor = torch.ones((), device=device, requires_grad=True)

    def run(*calls):
        def scaled(factor, indices, offsets):
            return rig.forward(indices, offsets) * factor

        return [checkpoint(scaled, factor, c.indices, c.offsets, use_reentrant=reentrant) for c in calls]

    calls = rig.draw(), rig.draw(B=4)
    with torch.no_grad():
        expected = sum(rig.module(call.indices, call.offsets).sum() for call in calls)
    run = torch.compile(run, fullgraph=True, dynamic=True) if where == "compiled outside" else run
    rig.train(*calls, run=run, make_grad=torch.ones_like)
    torch.testing.assert_close(factor.grad, expected)


def test_two_forwards_then_two_backwards_make_two_updates(compiled):
    rig = Rig(compiled=compiled).attach(in_backward=True)
    calls = rig.draw(), rig.draw()
    for call, output in zip(calls, [rig.run(call) for call in calls], strict=True):
        output.sum().backward()
        rig.pending = [(rig.terms(call)[1], torch.ones(output.numel()).double().numpy())]
        rig.expect_update()


def test_a_backward_that_saved_rows_since_updated_is_refused(compiled):
    rig = Rig(compiled=compiled).attach(in_backward=True)
    first, second = rig.run(rig.draw(weighted=True)), rig.run(rig.draw(weighted=True))
    first.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_a_retained_graph_updates_at_each_backward(compiled):
    rig = Rig(compiled=compiled).attach(in_backward=True)
    call = rig.draw()
    output = rig.run(call)
    for _ in range(2):
        output.sum().backward(retain_graph=True)
        rig.pending = [(rig.terms(call)[1], torch.ones(output.numel()).double().numpy())]
        rig.expect_update()


def test_an_abandoned_forward_has_no_effect(compiled):
    rig = Rig(compiled=compiled).attach()
    kept = rig.run(rig.draw())
    rig.train(rig.draw())
    assert kept.requires_grad


@pytest.mark.parametrize("in_backward", [True, False])
def test_autograd_grad_updates_nothing(compiled, in_backward):
    rig = Rig(compiled=compiled).attach(in_backward=in_backward)
    before, call, weight = snapshot(rig.module), rig.draw(weighted=True), rig.module.tables["a"].weight
    _, grad = torch.autograd.grad(rig.run(call).sum(), [call.weights, weight])
    rig.optimizer.step()
    assert_same_bits(snapshot(rig.module), before)
    assert grad.any()


def test_a_backward_that_raises_changes_nothing_and_leaves_nothing_behind(compiled):
    rig = Rig(compiled=compiled).attach(in_backward=True)
    before, call = snapshot(rig.module, rig.optimizer), rig.draw(weighted=True)
    call.weights.register_hook(lambda grad: 1 / 0)  # runs after the lookup's backward
    with pytest.raises(ZeroDivisionError) as caught:
        rig.run(call).sum().backward()
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    rig.train(rig.draw(weighted=True))
    assert caught.traceback  # the failed pass's frames were alive all along


@pytest.mark.parametrize("in_backward", [True, False])
def test_a_gradient_that_a_hook_overwrites_has_been_kept(in_backward):
    rig = Rig().attach(in_backward=in_backward)
    call = rig.draw(weighted=True)
    output = rig.run(call)
    grad = torch.ones_like(output)
    call.weights.register_hook(lambda _: grad.zero_().sum() * _)
    output.backward(grad)
    rig.optimizer.step()
    rig.pending = [(rig.terms(call)[1], as_numpy(torch.ones(output.numel())))]
    rig.expect_update()


GRADIENTS = {
    "expanded": lambda out: out.new_ones(()).expand_as(out),
    "one row": lambda out: torch.randn_like(out[0]).expand_as(out),
    "one column": lambda out: torch.randn_like(out[:, :1]).expand_as(out),
    "transposed": lambda out: torch.randn_like(out).T.contiguous().T,
    "misaligned": lambda out: torch.randn(out.numel() + 1, device=out.device)[1:].view_as(out),
    "slice": lambda out: torch.randn(len(out), out.shape[1] + 5, device=out.device)[:, 2:-3],
}


def test_any_layout_of_gradient_ids_and_weights_works(device, compiled):
    rig = Rig(device, compiled).attach()
    for make_grad in GRADIENTS.values():
        call = rig.draw(B=2, shortest=1, weighted=True)
        call.indices, call.offsets = (x.repeat_interleave(2)[1::2] for x in (call.indices, call.offsets))
        call.weights = call.weights.detach().repeat_interleave(2)[1::2].requires_grad_()
        rig.train(call, make_grad=make_grad)


LOSSES = {
    "expanded": lambda out, x: out.sum() * x[0, 0],
    "one row": lambda out, x: out.sum(0) @ x[0, :27],
    "one column": lambda out, x: out.sum(1) @ x[:4, 0],
    "transposed": lambda out, x: (x[:, :27] @ out.T).square().sum(),
    "slice": lambda out, x: (torch.cat([x[:4, :2], out, x[:4, :3]], 1) @ x).square().sum(),
}


@pytest.mark.slow
def test_any_layout_of_a_gradient_that_a_graph_makes_works(device):
    """A compiled backward is handed contiguous gradients, so other layouts arise only within it."""
    rigs, x = [Rig(device).attach("SGD", lr=1e-3) for _ in LOSSES], torch.randn(32, 32, device=device)
    calls = [rig.draw(B=4, shortest=1) for rig in rigs]
    for rig, call, loss in zip(rigs, calls, LOSSES.values(), strict=True):
        size, terms = rig.terms(call)
        output = torch.tensor(oracle.lookup(size, terms), device=device).view(4, 27).requires_grad_()
        rig.pending = [(terms, as_numpy(torch.autograd.grad(loss(output, x.double()), output)[0]).ravel())]

    @torch.compile(fullgraph=True)
    def total():
        each = zip(rigs, calls, LOSSES.values(), strict=True)
        return sum(loss(rig.module(call.indices, call.offsets), x) for rig, call, loss in each)

    total().backward()
    for rig in rigs:
        rig.optimizer.step()
        rig.expect_update()


@pytest.mark.parametrize("pooled", [True, False])
@on_one_back_end
def test_modules_that_share_a_table_update_it_once(device, pooled):
    first = Rig(device, tables=[tbe.Table(6, 12), tbe.Table(4, 12)])
    second = Rig(device, tables=[tbe.Table(6, 12)], pooled=pooled)
    second.module.tables["0"].weight = first.module.tables["0"].weight
    second.features = first.features[:1]
    first.optimizers = [tbe.optim.Adagrad([first.module, second.module], lr=0.1)]
    first.rules = dict.fromkeys("01", ("Adagrad", {"lr": 0.1}))

    calls = [(first, first.draw()), (second, second.draw()), (second, second.draw(B=2))]
    outputs = [rig.run(call) for rig, call in calls]
    grads = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, grads)
    first.optimizers[0].step()
    first.pending = [(r.terms(c)[1], g.double().cpu().numpy().ravel()) for (r, c), g in zip(calls, grads, strict=True)]
    first.expect_update()


@pytest.mark.parametrize("in_backward", [True, False])
def test_a_dense_use_of_a_fused_table_joins_its_one_update(compiled, in_backward):
    rig = Rig().attach("Adam", in_backward=in_backward)
    call, weight = rig.draw(), rig.module.tables["a"].weight

    def loss(indices, offsets):
        return rig.module(indices, offsets).sum() + 3 * weight[2:4].sum()

    with pytest.warns(tbe.SlowPathWarning, match="Table 'a'"):  # noqa: PT031
        (torch.compile(loss, fullgraph=True) if compiled else loss)(call.indices, call.offsets).backward()
        rig.optimizer.step()
    penalty = rig.terms(rig.call([2, 3], [2, 0, 0]))[1]
    rig.pending = [(rig.terms(call)[1], as_numpy(torch.ones(81))), (penalty, as_numpy(torch.full((27,), 3)))]
    rig.expect_update()


def test_a_dense_use_with_no_lookup_is_applied_by_step():
    rig = Rig().attach("SGD")
    before = snapshot(rig.module)
    rig.module.tables["a"].weight.sum().backward()
    with pytest.warns(tbe.SlowPathWarning):
        rig.optimizer.step()
    torch.testing.assert_close(snapshot(rig.module), [before[0] - 0.1, before[1]])


@pytest.mark.parametrize("in_backward", [True, False])
@pytest.mark.parametrize("listed", [["a"], ["b"], []])
def test_backward_updates_exactly_the_tables_among_its_inputs(compiled, in_backward, listed):
    rig = Rig(compiled=compiled).attach(in_backward=in_backward)
    before, call = snapshot(rig.module), rig.draw(shortest=1, weighted=True)
    rig.run(call).sum().backward(inputs=[call.weights, *(rig.module.tables[name].weight for name in listed)])
    rig.optimizer.step()
    pairs = zip("ab", snapshot(rig.module), before, strict=True)
    assert [name for name, now, then in pairs if not torch.equal(now, then)] == listed


@pytest.mark.parametrize("steps", [False, True])
def test_a_program_that_never_steps_is_told_once(steps, recwarn):
    rig = Rig().attach()
    for turn in range(60):
        rig.run(rig.draw()).sum().backward()
        rig.optimizer.step() if steps and turn == 15 else rig.module.zero_grad()
    told = [(own.filename, "in_backward=True" in str(own.message)) for own in recwarn]
    assert told == ([] if steps else [(__file__, True)])


@pytest.mark.parametrize(("backend", "in_backward"), [("eager", True), ("inductor", False)])
def test_compiled_autograd_makes_one_update(compiled, backend, in_backward):
    rig = Rig(compiled=compiled).attach(only=["a"], in_backward=in_backward)
    for B in (3, 5):
        calls = rig.draw(B, shortest=1, weighted=True), rig.draw(4, shortest=1)
        outputs = [rig.run(call) for call in calls]
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=not in_backward)):
            rig.train(*calls, run=lambda *_, outputs=outputs: outputs)


def test_a_pass_of_compiled_autograd_that_raises_changes_nothing():
    rig = Rig().attach(in_backward=True)
    before, call = snapshot(rig.module, rig.optimizer), rig.draw(weighted=True)
    call.weights.register_hook(torch.compiler.disable(lambda grad: 1 / 0))
    loss = rig.run(call).sum()
    with pytest.raises(ZeroDivisionError), torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    rig.train(rig.draw())


def test_an_update_can_be_queued_ahead_of_a_dense_layers_callback():
    rig, scale, seen = Rig().attach(in_backward=True), torch.ones((), requires_grad=True), []
    end_of_pass.queue_ahead_of(scale)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    scale.register_post_accumulate_grad_hook(lambda _: queue(lambda: seen.extend(snapshot(rig.module))))
    rig.train(rig.draw(shortest=1), run=lambda call: [rig.run(call) * scale])
    assert_same_bits(seen, snapshot(rig.module))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_dense_grad_that_shares_the_outputs_gradient_does_not_spoil_the_update(compiled, reentrant):
    rig, shift = Rig().attach(), torch.zeros(3 * 27, requires_grad=True)
    shift.register_post_accumulate_grad_hook(lambda p: p.grad.zero_().sum().item() or None)

    def shifted(one, call):
        return (shift.view(3, 27) + rig.module(call.indices, call.offsets)) * one

    shifted = torch.compile(shifted, fullgraph=True) if compiled else shifted
    one = torch.ones((), requires_grad=True)
    run = (lambda call: checkpoint(shifted, one, call, use_reentrant=True)) if reentrant else lambda c: shifted(one, c)
    rig.train(rig.draw(), run=lambda call: [run(call)])


def test_passes_that_share_a_thread_stay_apart():
    """As on a GPU, where every caller's backward runs on the device's one thread."""
    first, second = Rig().attach(in_backward=True), Rig().attach(in_backward=True)
    before, call, other = snapshot(first.module), first.draw(weighted=True), second.draw()
    output = second.run(other)

    def train_the_other_then_fail(grad):
        second.train(other, run=lambda _: [output])
        raise ZeroDivisionError

    call.weights.register_hook(train_the_other_then_fail)
    with pytest.raises(ZeroDivisionError):
        first.run(call).sum().backward()
    assert_same_bits(snapshot(first.module), before)


def test_weights_that_functional_call_swaps_in_get_gradients(compiled):
    rig = Rig().attach()
    twin, before, call = copy.deepcopy(rig.module), snapshot(rig.module), rig.draw()

    def swapped(weights):
        return torch.func.functional_call(rig.module, weights, (call.indices, call.offsets))

    (torch.compile(swapped, fullgraph=True) if compiled else swapped)(dict(twin.named_parameters())).sum().backward()
    assert all(weight.grad is not None for weight in twin.parameters())
    assert_same_bits(snapshot(rig.module), before)
    rig.train(call)


@pytest.mark.parametrize("tied_first", [False, True])
def test_tying_or_untying_under_an_optimizer_is_refused(tied_first):
    rig = Rig(tables=[tbe.Table(6, 12), tbe.Table(6, 12)])
    choices = [rig.module.tables["1"].weight, rig.module.tables["0"].weight]
    rig.module.tables["1"].weight = choices[tied_first]
    rig.attach(in_backward=True).run(rig.draw()).sum().backward()
    rig.module.tables["1"].weight = choices[not tied_first]
    with pytest.raises(errors.UsageError, match="tied or untied"):
        rig.run(rig.draw()).sum().backward()


@pytest.mark.parametrize("lazy", ["zero", "negated"])
def test_a_gradient_whose_memory_does_not_hold_its_values(lazy):
    """The backward of sgn gives a zero tensor that has no memory at all."""
    rig = Rig().attach(weight_decay=0.1)
    call = rig.draw(B=3000, longest=1, weighted=True)
    output = rig.run(call)
    grad = torch.zeros_like(output) if lazy == "zero" else torch.randn_like(output) / 10
    output.sgn().sum().backward() if lazy == "zero" else output.backward(torch._neg_view(-grad))
    rig.optimizer.step()
    rig.pending = [(rig.terms(call)[1], grad.double().numpy().ravel())]
    rig.expect_update()
