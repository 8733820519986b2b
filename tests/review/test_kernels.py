import dataclasses
import functools
import os
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import tbe_inductor as tbe
from tbe_inductor.runtime import loader
from tbe_inductor.templates import Variant, render

from ..rig import Rig, assert_same_bits, snapshot
from ..serving.rig import Served


class Wrapper(nn.Module):
    def __init__(self, forward, **children):
        super().__init__()
        self.function = forward
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args):
        return self.function(self, *args)


@dataclasses.dataclass
class Output:
    value: torch.Tensor


def fused():
    rig = Rig().attach()
    return rig, lambda self, *batch: Output(self.bags(*batch)), ["lookup", "update"]


def unfused():
    return Rig(), lambda self, *batch: self.bags(*batch), ["lookup", "table_grads"]


def frozen_with_learnt_weights():
    rig = Rig()
    rig.module.requires_grad_(False)
    return rig, lambda self, i, o: self.bags(i, o, self.scale * torch.ones(len(i))), ["lookup", "weight_grad"]


def called_twice_across_a_graph_break():
    def forward(self, indices, offsets):
        first = self.bags(indices, offsets)
        return first @ self.bags(indices.int(), offsets).T if offsets[-1].item() > 0 else first

    return Rig().attach("Adam"), forward, ["lookup", "lookup_2", "update"]


def accumulated_in_float16():
    rig = Rig(output_dtype=torch.float16).attach("SGD", in_backward=False)
    return rig, lambda self, *batch: self.bags(*batch), ["lookup", "update"]


def two_optimizers():
    rig = Rig().attach("SGD", only=["a"]).attach("Adam", only=["b"])
    return rig, lambda self, *batch: self.bags(*batch), ["lookup", "update", "update_2"]


def quantised():
    return Served(), lambda self, i, o: self.bags(i, o, self.scale * torch.ones(len(i))), ["lookup", "weight_grad"]


def cached():
    def forward(self, *batch):
        self.bags.prefetch(*batch)
        return self.bags(*batch)

    return Rig(tables=[tbe.Table(9, 4, placement="cached")]).attach(), forward, ["prefetch", "lookup", "update"]


def checkpointed():
    def forward(self, *batch):
        return checkpoint(lambda scale: self.bags(*batch).flip(0) * scale, self.scale, use_reentrant=False)

    return Rig().attach(), forward, ["lookup", "update"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "case",
    [
        fused,
        unfused,
        frozen_with_learnt_weights,
        called_twice_across_a_graph_break,
        accumulated_in_float16,
        two_optimizers,
        quantised,
        cached,
        checkpointed,
    ],
)
def test_the_text_is_what_a_real_step_hands_to_the_compiler(case, target, monkeypatch):
    rig, forward, names = case()
    model, call = Wrapper(forward, bags=rig.module, scale=nn.Parameter(torch.ones(()))), rig.draw(shortest=1)
    loaded = []
    monkeypatch.setattr(loader, "load", lambda source: loaded.append(source) or mock.MagicMock())
    found = tbe.kernels(model, call.indices, call.offsets, target=target)
    assert list(found) == names
    assert not loaded

    monkeypatch.setenv("TBE_BACKEND", "cpp" if target == "cpu" else "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    output = model(call.indices, call.offsets)
    getattr(output, "value", output).sum().backward()
    for optimizer in rig.optimizers:
        optimizer.step()
    assert list(found.values()) == [render(source) for source in dict.fromkeys(loaded) if isinstance(source, Variant)]


def whole_step_code(model, optimizer, *batch):
    def step():
        output = model(*batch)
        output.backward(output.detach().flip(0))
        optimizer.step()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        return run_and_get_code(torch.compile(step, backend="tbe", fullgraph=True))[1][0]


def test_the_text_is_in_the_code_that_inductor_writes():
    rig = Rig(compiled=True).attach()
    call = rig.draw(shortest=1)
    found = tbe.kernels(rig.forward, call.indices, call.offsets, target="cpu")
    code = whole_step_code(rig.module, rig.optimizer, call.indices, call.offsets)
    assert list(found) == ["lookup", "update"]
    assert all(text in code for text in found.values())


@pytest.mark.parametrize("into_cat", [False, True])
def test_a_lookup_is_shown_with_its_epilogue(device, into_cat):
    def forward(self, *batch):
        pooled = (self.bags(*batch) + self.bias).relu()
        return torch.cat([pooled, self.bias.expand_as(pooled)], 1) if into_cat else pooled

    rig, target = Rig(device), "cuda" if device == "cuda" or os.environ.get("TBE_BACKEND") else "cpu"
    model, call = Wrapper(forward, bags=rig.module, bias=nn.Parameter(torch.ones(27, device=device))), rig.draw()
    with torch.no_grad():
        text = tbe.kernels(model, call.indices, call.offsets, target=target)["lookup"]
        _, (code,) = run_and_get_code(torch.compile(model), call.indices, call.offsets)
        on_meta = [model.to("meta"), call.indices.to("meta"), call.offsets.to("meta")]
        assert tbe.kernels(*on_meta, target=target)["lookup"] == text
    maths = [line.strip() for line in text.splitlines() if re.match(r"\s*(const Vec )?t(mp)?\d+ = ", line)]
    assert any("maximum(" in line for line in maths)
    assert all(line in code for line in maths)


def test_a_stock_model_gives_the_kernels_of_the_backend():
    def forward(self, ids):
        return torch.cat([table(ids) for table in self.tables], dim=1)

    model = Wrapper(forward, tables=nn.ModuleList([nn.EmbeddingBag(23, dim, mode="sum") for dim in (12, 3)]))
    ids, before = torch.randint(23, (4, 2)), snapshot(model)
    for _ in range(10):  # more than Dynamo would recompile one function
        assert list(tbe.kernels(model, ids)) == ["lookup", "table_grads"]
    optimizer = tbe.optim.SGD(model)
    found = tbe.kernels(model, ids, target="cpu")
    assert_same_bits(snapshot(model), before)
    assert list(found) == ["lookup", "update"]
    code = whole_step_code(model, optimizer, ids)
    assert all(text in code for text in found.values())


@pytest.mark.parametrize("in_backward", [True, False])
def test_nothing_is_changed(in_backward):
    def forward(self, indices, offsets, dense):
        self.calls = self.calls + 1
        pooled = self.norm(self.bags(indices, offsets)) + self.clipped(indices % 2).sum()
        return nn.functional.dropout(pooled) * dense.mul_(2).sum()

    rig = Rig().attach("Adam", in_backward=in_backward)
    clipped = nn.Embedding(2, 9, max_norm=0.1)
    model = Wrapper(
        forward, bags=rig.module, norm=nn.BatchNorm1d(27), clipped=clipped, calls=nn.Buffer(torch.zeros(()))
    )
    model.norm.weight.grad, dense, call = torch.ones(27), torch.ones(3), rig.draw(shortest=1)

    def state():
        tensors = [*snapshot(model, rig.optimizer), *model.buffers(), dense, torch.get_rng_state()]
        versions = [tensor._version for tensor in (*model.parameters(), *model.buffers())]
        grads = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        return [tensor.clone() for tensor in tensors], versions, grads

    def look_then_run(call):
        output, before = rig.run(call), state()
        assert "update" in tbe.kernels(model, call.indices, call.offsets, dense)
        assert_same_bits(state(), before)
        return [output]

    rig.train(call, run=look_then_run)  # the outstanding backward updates by its own gradient alone


def test_a_part_that_was_compiled_on_its_own_is_not_run():
    rig = Rig(compiled=True).attach()
    call, before = rig.draw(shortest=1), snapshot(rig.module, rig.optimizer)
    model = Wrapper(torch.compiler.disable(lambda self, *batch: self.bags(*batch)), bags=rig.forward)
    assert list(tbe.kernels(model, call.indices, call.offsets)) == ["lookup", "update"]
    assert_same_bits(snapshot(rig.module, rig.optimizer), before)


def test_the_update_follows_a_change_of_options_or_dtype():
    late, early = Rig().attach(), Rig()
    late.module.half()
    late.optimizer.param_groups[0]["max_norm"] = 1.0
    early.module.half()
    early.attach(max_norm=1.0)
    call = late.draw()
    assert tbe.kernels(late.module, call.indices, call.offsets) == tbe.kernels(early.module, call.indices, call.offsets)


def test_there_is_no_backward_under_no_grad():
    rig = Rig().attach()
    with torch.no_grad():
        assert list(tbe.kernels(rig.module, *dataclasses.astuple(rig.draw())[:2])) == ["lookup"]


def test_tables_need_no_memory():
    def kernels(rows, device):
        bags = tbe.EmbeddingBags([tbe.Table(rows, 128)], device=device)
        tbe.optim.Adam(bags)
        return tbe.kernels(bags, torch.tensor([1, 2], device=device), torch.tensor([0, 1, 2], device=device))

    assert kernels(4_000_000_000, "meta") == kernels(3, "cpu")


def test_bad_arguments_are_refused_by_name():
    rig = Rig()
    call = rig.draw()
    with pytest.raises(tbe.errors.ConfigError, match="target must be one of 'cuda', 'cpu'"):
        tbe.kernels(rig.module, call.indices, call.offsets, target="gpu")
    with pytest.raises(tbe.errors.ArgumentTypeError, match=r"takes an nn\.Module"):
        tbe.kernels(rig.run, call)
    with pytest.raises(Exception, match="indices is float32, but must be int32 or int64"):
        tbe.kernels(rig.module, call.indices.float(), call.offsets)


def test_a_snapshot_is_written_only_when_accepted_and_a_change_shows_as_a_diff(tmp_path, monkeypatch):
    rig, path = Rig().attach("SGD"), tmp_path / "snapshots" / "model.expect"
    call = rig.draw()
    check = functools.partial(tbe.testing.assert_expected_kernels, rig.module, call.indices, call.offsets, path=path)
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)
    with pytest.raises(AssertionError, match=r"no snapshot at .* EXPECTTEST_ACCEPT=1"):
        check()
    assert not path.exists()
    with monkeypatch.context() as patch:
        patch.setenv("EXPECTTEST_ACCEPT", "1")
        check()
    check()

    rig.attach("Adagrad")
    accepted = path.read_text()
    with pytest.raises(AssertionError, match=r"(?s)EXPECTTEST_ACCEPT=1.*\n-.*updated by SGD.*\n\+.*updated by Adagrad"):
        check()
    assert path.read_text() == accepted


def test_a_model_without_kernels_cannot_be_pinned(tmp_path):
    with pytest.raises(tbe.errors.UsageError, match="nothing to pin"):
        tbe.testing.assert_expected_kernels(nn.Linear(2, 2), torch.ones(2), path=tmp_path / "empty.expect")


def test_another_models_optimizer_may_be_collected_during_the_call():
    other = torch.nn.Embedding(9, 4)
    optimizers = [tbe.optimize(other, torch.optim.Adam(other.parameters()))]
    bags = tbe.EmbeddingBags([tbe.Table(9, 4)]).requires_grad_(False)
    bags.register_forward_hook(lambda *_: optimizers.clear())
    assert list(tbe.kernels(bags, torch.tensor([1]), torch.tensor([0, 1]))) == ["lookup"]
