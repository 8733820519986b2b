"""Lightning's Trainer, with `tbe.optimize` and without."""

import pytest
import torch

import tbe_inductor as tbe

from .programs import FUSED, Model, assert_same, batches, held, watch

lightning = pytest.importorskip("lightning")
pytestmark = [FUSED, pytest.mark.filterwarnings("ignore:::lightning")]

EPOCHS = 3
EVERYTHING = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}


class Module(lightning.LightningModule):
    def __init__(self, line, make=torch.optim.Adam):
        super().__init__()
        self.model, self.line, self.make = Model(), line, make

    def training_step(self, ids):
        return self.model(ids)

    def validation_step(self, ids):
        return self.model(ids)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5 * EPOCHS)
        if self.line:
            tbe.optimize(self, optimizer)
        self.seen = watch(self.model, optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Manual(Module):
    """It has the line on Lightning's wrapper of the optimizer."""

    def __init__(self, line):
        super().__init__(False)
        self.automatic_optimization, self.late_line = False, line

    def on_train_start(self):
        if self.late_line:
            tbe.optimize(self, self.optimizers())

    def training_step(self, ids):
        optimizer = self.optimizers()
        with optimizer.toggle_model():
            optimizer.zero_grad()
            self.manual_backward(self.model(ids))
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
        self.lr_schedulers().step()


def fit(module, line, ckpt_path=None, max_epochs=EPOCHS, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=max_epochs, enable_model_summary=False, **quiet, **options
    )
    trainer.fit(module, batches(), batches(), ckpt_path=ckpt_path)
    assert module.seen == held(line)
    return module, trainer.optimizers[0]


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"accumulate_grad_batches": 2},
        {"precision": "bf16-mixed", **EVERYTHING},
    ],
    ids=["plain", "norm", "value", "accumulate", "bf16"],
)
def test_the_trainers_options(options, make):
    assert_same(*(fit(Module(line, make), line, **options) for line in (True, False)))


@pytest.mark.parametrize(("saves", "resumes"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_resumes_with_the_line_or_without(saves, resumes, tmp_path):
    module, _ = fit(Module(saves), saves, max_epochs=1, **EVERYTHING)
    module.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert b"tbe_inductor" not in path.read_bytes()
    assert_same(fit(Module(resumes), resumes, path, **EVERYTHING), fit(Module(False), False, **EVERYTHING))


def test_the_line_without_an_optimizer_serves_a_second_fit_too():
    tbe.optimize(ours := Module(False))
    assert_same(fit(fit(ours, True)[0], True), fit(fit(Module(False), False)[0], False))


def test_manual_optimization():
    assert_same(*(fit(Manual(line), line) for line in (True, False)))


def test_a_second_fit_makes_a_new_optimizer():
    assert_same(*(fit(fit(Module(line), line)[0], line) for line in (True, False)))
