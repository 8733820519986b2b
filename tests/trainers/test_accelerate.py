"""Accelerate, with `tbe.optimize` before `prepare()`, after it, and nowhere."""

import pytest
import torch

import tbe_inductor as tbe

from .programs import FUSED, Model, assert_same, batches, held, watch

accelerate = pytest.importorskip("accelerate")
pytestmark = FUSED


class Program:
    def __init__(self, line, clip="norm", **options):
        accelerate.state.AcceleratorState._reset_state(True)  # it is one for the process
        self.accelerator = accelerate.Accelerator(cpu=True, **options)
        self.line, self.clip, self.norms = line, clip, []
        model = Model()
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
        self.seen = watch(model, optimizer)
        if line == "before":
            tbe.optimize(model, optimizer)
        prepared = self.accelerator.prepare(model, optimizer, batches(), scheduler)
        self.model, self.optimizer, self.batches, self.scheduler = prepared
        if line == "after":
            assert tbe.optimize(self.model, self.optimizer) is self.optimizer

    def train(self, epochs):
        for _ in range(epochs):
            for ids in self.batches:
                with self.accelerator.accumulate(self.model):
                    self.accelerator.backward(self.model(ids))
                    if self.accelerator.sync_gradients and self.clip == "norm":
                        self.norms.append(self.accelerator.clip_grad_norm_(self.model.parameters(), 0.1))
                    elif self.accelerator.sync_gradients and self.clip == "value":
                        self.accelerator.clip_grad_value_(self.model.parameters(), 0.01)
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
        assert self.seen == held(self.line)
        return self.model, self.optimizer


@pytest.mark.parametrize("line", ["before", "after"])
@pytest.mark.parametrize(
    "options",
    [
        {"clip": None},
        {"gradient_accumulation_steps": 2},
        {"gradient_accumulation_steps": 2, "clip": "value"},
        {"gradient_accumulation_steps": 2, "mixed_precision": "bf16"},
    ],
    ids=["plain", "norm", "value", "bf16"],
)
def test_the_accelerators_options(options, line):
    results = (ours := Program(line, **options)).train(3)
    assert_same(results, (stock := Program(None, **options)).train(3))
    torch.testing.assert_close(ours.norms, stock.norms)


@pytest.mark.parametrize(
    ("saves", "resumes"), [("before", "after"), ("after", "before"), ("before", None), (None, "after")]
)
def test_a_saved_state_resumes_with_the_line_or_without(saves, resumes, tmp_path):
    first = Program(saves, gradient_accumulation_steps=2)
    first.train(1)
    first.accelerator.save_state(tmp_path)
    assert not any(b"tbe_inductor" in path.read_bytes() for path in tmp_path.iterdir())
    second = Program(resumes, gradient_accumulation_steps=2)
    second.accelerator.load_state(tmp_path)
    assert_same(second.train(2), Program(None, gradient_accumulation_steps=2).train(3))
