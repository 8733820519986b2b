"""What a loop does between a backward and `step()`."""

import copy

import numpy as np
import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import errors

from ..rig import Rig, assert_close, assert_same_bits, on_one_back_end, slow, snapshot


@on_one_back_end
def test_micro_batches_make_one_update_in_step(device, compiled):
    rig = Rig(device, compiled).attach("Adam")
    for _ in range(2):
        before = snapshot(rig.module, rig.optimizer)
        for B in (2, 3, 4):
            call = rig.draw(B, weighted=True)
            rig.backward(call)
            call.indices.zero_(), call.offsets.zero_(), call.weights.data.zero_()  # the caller refills its buffers
        assert_same_bits(snapshot(rig.module, rig.optimizer), before)
        rig.optimizer.step()
        rig.expect_update()


def test_micro_batches_give_the_bits_of_one_big_batch():
    whole = tbe.EmbeddingBags([tbe.Table(7, 12)])
    parts = copy.deepcopy(whole)
    optimizers = [tbe.optim.RowwiseAdagrad(whole), tbe.optim.RowwiseAdagrad(parts)]
    ids, grad = torch.randint(7, (24,)), torch.randn(12, 12)
    whole(ids, torch.arange(0, 25, 2)).backward(grad)
    for some_ids, some_grad in zip(ids.chunk(3), grad.chunk(3), strict=True):
        parts(some_ids, torch.arange(0, 9, 2)).backward(some_grad)
    for optimizer in optimizers:
        optimizer.step()
    assert_same_bits(snapshot(parts, optimizers[1]), snapshot(whole, optimizers[0]))


def test_zero_grad_drops_what_was_kept_and_an_idle_step_counts_for_nothing():
    rig = Rig().attach()
    before = snapshot(rig.module, rig.optimizer)
    rig.run(rig.draw()).sum().backward()
    rig.optimizer.zero_grad()
    rig.optimizer.step()
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    assert len(rig.optimizer.param_groups[0]["params"]) == 2


@pytest.mark.parametrize(("compiled", "unscale_first"), [(False, False), (False, True), (True, False)])
@on_one_back_end
def test_grad_scaler_unscales_and_skips_an_overflow(device, compiled, unscale_first):
    rig = Rig(device, compiled, output_dtype=torch.float16).attach(max_gradient=0.8)
    scaler = torch.amp.GradScaler(device, init_scale=256)
    scaler.scale(torch.ones((), device=device))

    def finish():
        if unscale_first:
            scaler.unscale_(rig.optimizer)
        scaler.step(rig.optimizer)
        scaler.update()

    before = snapshot(rig.module, rig.optimizer)
    for factor in (1.0, 1000.0):  # the second overflows float16
        scaler.scale(rig.run(rig.draw()).float().sum() * factor).backward()
    finish()
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
    assert scaler.get_scale() == 128

    for _ in range(2):
        rig.backward(rig.draw(), make_grad=lambda output: torch.randn_like(output) * 128, scale=128)
    finish()
    rig.expect_update()
    assert scaler.get_scale() == 128


def test_grad_scaler_is_refused_after_an_update_in_backward():
    rig, scaler = Rig().attach(in_backward=True), torch.amp.GradScaler("cpu")
    scaler.scale(rig.run(rig.draw()).sum()).backward()
    with pytest.raises(errors.UsageError, match=r"in_backward.*already changed the tables"):
        scaler.step(rig.optimizer)
    rig.optimizer.step()


@pytest.mark.parametrize("pooled", [True, slow(False)])
@pytest.mark.parametrize(("calls", "max_norm"), [(1, 2.0), (2, 2.0), (2, 1000.0)])
def test_clipping_uses_the_global_norm(device, pooled, calls, max_norm):
    rig = Rig(device) if pooled else Rig(device, tables=[tbe.Table(4, 12, padding_idx=0)], pooled=False)
    rig.attach("SGD")
    dense, scaler = torch.zeros(3, device=device, requires_grad=True), torch.amp.GradScaler(device, init_scale=4)
    scaler.scale(torch.ones((), device=device))
    dense.grad = torch.tensor([1.0, 2.0, 2.0], device=device)
    for _ in range(calls):
        rig.backward(rig.draw(shortest=1, weighted=pooled), make_grad=lambda out: 4 * torch.randn_like(out), scale=4)
    norm = np.sqrt(9 + sum((g**2).sum() for name in rig.tables for g in rig.row_grads(name).values()))
    factor = min(1, max_norm / norm)

    scaler.unscale_(rig.optimizer)
    assert_close(torch.nn.utils.clip_grad_norm_([dense, *rig.module.parameters()], max_norm), norm)
    assert_close(dense.grad, [factor, 2 * factor, 2 * factor])
    scaler.step(rig.optimizer)
    rig.expect_update(factor)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_an_overflow_that_is_clipped_is_skipped(bad):
    rig, scaler = Rig().attach("Adam"), torch.amp.GradScaler("cpu")
    before = snapshot(rig.module, rig.optimizer)
    scaler.scale(rig.run(rig.draw()).sum() * bad).backward()
    scaler.unscale_(rig.optimizer)
    assert not torch.nn.utils.clip_grad_norm_(rig.module.parameters(), 1.0).isfinite()
    scaler.step(rig.optimizer)
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)
