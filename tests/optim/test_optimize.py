"""`tbe.optimize`: the numbers of the same program without that line."""

import copy
import functools
import io
import random
import warnings

import pytest
import torch
from torch import nn

import tbe_inductor as tbe
from tbe_inductor.ops.held import is_small
from tbe_inductor.runtime import loader

from ..rig import our_python, slow

optim = torch.optim
OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1),
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.8, dampening=0.3),
    "Nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.01),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    "Adam": functools.partial(optim.Adam, lr=0.05, eps=1e-4),
    "AMSGrad": functools.partial(optim.Adam, lr=0.01, eps=1e-4, amsgrad=True, maximize=True, weight_decay=0.1),
    "AdamW": functools.partial(optim.AdamW, lr=0.05, eps=1e-4, fused=True),
    "RMSprop": functools.partial(optim.RMSprop, eps=1e-3, alpha=0.9),
    "centred RMSprop": functools.partial(optim.RMSprop, eps=1e-3, alpha=0.9, momentum=0.5, centered=True),
}


class Model(nn.Module):
    """`use` is what else it does with the item table."""

    def __init__(self, use="", sparse=False):
        super().__init__()
        self.item = nn.Embedding(30, 4, padding_idx=0, sparse=sparse)
        self.tags = nn.EmbeddingBag(20, 4, mode="mean", sparse=sparse)
        self.head, self.use = nn.Linear(8, 1), use

    def forward(self, ids):
        features = torch.cat([self.item(ids[:, 0]) * self.item(ids[:, 1]), self.tags(ids[:, 2:])], 1)
        extra = {
            "tied": lambda: (features[:, :4] @ self.item.weight.T).logsumexp(1).mean(),
            "indexed": lambda: self.item.weight[ids - 3].square().mean(),
            "selected": lambda: self.item.weight.index_select(0, ids[:, 0]).square().mean(),
            "functional": lambda: nn.functional.embedding(ids, self.item.weight).square().mean(),
        }.get(self.use, int)()
        return self.head(features).square().mean() + extra


def draw(step, device="cpu"):
    return torch.randint(20, (3 + step % 3, 5), generator=torch.Generator().manual_seed(step)).to(device)


class Loop:
    """A training program, with the line or without."""

    def __init__(self, model, make, line, backend=None):
        self.model, self.make, self.line, self.backend = copy.deepcopy(model), make, line, backend
        self.device, self.steps, self.seen = next(model.parameters()).device, 0, []
        self.start()

    def start(self):
        self.optimizer = self.make(self.model.parameters())
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 2, 0.8)
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=64)
        if self.line:
            assert tbe.optimize(self.model, self.optimizer) is self.optimizer
        compiles = self.line and self.backend
        self.run = (
            torch.compile(self.model, backend=self.backend, fullgraph=True, dynamic=True) if compiles else self.model
        )

    def loss(self):
        self.steps += 1
        return self.run(draw(self.steps, self.device))

    def finish(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def results(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"], self.seen

    # Habits that keep the gradient small.

    def plain(self):
        self.loss().backward()
        self.finish()

    def scheduled(self):
        self.plain()
        self.scheduler.step()

    def accumulate(self):
        self.loss().backward()
        (self.loss() + self.loss()).backward()
        self.finish()

    def clip_norm(self):
        self.loss().backward()
        self.seen.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.1))
        self.finish()

    def clip_foreach(self):
        self.loss().backward()
        self.seen.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.05, "inf", foreach=None))
        torch._foreach_mul_([p.grad for p in self.model.parameters()], 3.0)
        self.finish()

    def clip_value(self):
        self.loss().backward()
        nn.utils.clip_grad_value_(self.model.parameters(), 0.02)
        self.finish()

    def scale(self, factor=1.0):
        self.scaler.scale(self.loss() * factor).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.model.zero_grad()

    def overflow(self):
        self.scale(torch.inf)

    def skip(self):
        (self.loss() * torch.nan).backward()
        self.optimizer.zero_grad()

    def look_for_nans(self):
        (self.loss() * torch.nan).backward()
        self.look()
        self.optimizer.zero_grad()
        self.loss().backward()
        self.look()
        grad = self.model.item.weight.grad
        self.seen += [grad.abs().max(), grad.abs().mean(), grad.pow(2).sum()]
        with torch.autograd.set_detect_anomaly(True):
            self.plain()

    def look(self):
        grad = self.model.tags.weight.grad
        self.seen += [grad.isnan().sum(), (grad.isnan() | grad.isinf()).any(), torch.isfinite(grad).all()]
        self.seen.append((~grad.isfinite()).sum())

    def edit_state(self):
        for state in self.optimizer.state.values():
            for name, value in state.items():
                state[name] = value.flip(0) if value.dim() else value.zero_()
        self.plain()

    def zero_in_place(self):
        self.loss().backward()
        self.optimizer.zero_grad(set_to_none=False)
        self.optimizer.step()
        self.plain()

    def never_zero(self):
        self.loss().backward()
        self.optimizer.step()
        self.plain()

    def closure(self):
        self.seen.append(self.optimizer.step(lambda: (loss := self.loss(), loss.backward())[0]).detach())
        self.model.zero_grad()

    def some_inputs(self):
        self.loss().backward(inputs=[self.model.tags.weight])
        self.finish()

    def freeze(self):
        self.model.tags.requires_grad_(False)
        self.plain()
        self.model.tags.requires_grad_(True)

    def change_decay(self):
        group = self.optimizer.param_groups[0]
        group.update({"betas": (0.8, 0.9)} if "betas" in group else {"alpha": 0.7} if "alpha" in group else {})
        self.plain()

    def resume(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        self.model = copy.deepcopy(self.model)
        self.start()
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)

    def keep_the_state(self):
        kept = self.optimizer.state_dict()["state"]
        self.plain()
        self.seen.append(copy.deepcopy(kept))

    def reload_the_state(self):
        stored = copy.deepcopy(self.optimizer.state_dict())
        self.plain()
        for own, old in zip(self.optimizer.state_dict()["state"].values(), stored["state"].values(), strict=False):
            for name, value in old.items():
                own[name].copy_(value)
        self.plain()

    def count_on_from_2_to_the_24(self):
        for state in self.optimizer.state.values():
            state.get("step", torch.zeros(())).fill_(2**24 - 1)
        self.plain(), self.plain()

    def go_by_class(self):
        for module in self.model.modules():
            if type(module) in (nn.Embedding, nn.EmbeddingBag):
                module.weight.data.mul_(0.9)
        self.loss().backward()
        type(self.optimizer).step(self.optimizer)
        self.model.zero_grad()

    def accumulate_for_long(self):
        for _ in range(40):
            (self.loss() / 40).backward()
        self.finish()

    # Habits that make it dense.

    def replace_the_memory(self):
        self.loss().backward()
        self.model.tags.weight.grad.set_(torch.full_like(self.model.tags.weight, 0.1))
        self.finish()

    def hook(self):
        handle = self.model.item.weight.register_hook(lambda grad: grad * (torch.arange(30) % 2).to(grad)[:, None])
        self.plain()
        handle.remove()

    def penalty(self):
        (self.loss() + 0.01 * sum(p.square().sum() for p in self.model.parameters())).backward()
        self.finish()

    def edit(self):
        self.loss().backward()
        self.model.tags.weight.grad[:5] = 0.5
        self.seen.append(torch.tensor(self.model.item.weight.grad.tolist()))
        self.finish()

    def functional_grad(self):
        self.seen += [grad + 0 for grad in torch.autograd.grad(self.loss(), list(self.model.parameters()))]

    def convert(self):
        self.loss().backward()
        self.model.double().float()
        self.finish()


SMALL = """plain scheduled accumulate clip_norm clip_foreach clip_value scale overflow skip zero_in_place never_zero
    look_for_nans edit_state closure some_inputs functional_grad freeze change_decay resume keep_the_state
    reload_the_state count_on_from_2_to_the_24 go_by_class accumulate_for_long""".split()
DENSE = "hook replace_the_memory edit convert".split()


def compare(model, name, habits, backend=None, tolerance=2e-4):
    """Returns the warnings of slow paths."""
    make = OPTIMIZERS.get(name, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, stock = Loop(model, make, True, backend), Loop(model, make, False)
        for habit in habits:
            getattr(ours, habit)()
            getattr(stock, habit)()
            torch.testing.assert_close(
                ours.model.state_dict(), stock.model.state_dict(), rtol=tolerance, atol=tolerance
            )
    dense = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.to_dense, stock.results())
    torch.testing.assert_close(ours.results(), dense, rtol=tolerance, atol=tolerance)
    return [str(warning.message) for warning in caught if warning.category is tbe.SlowPathWarning]


@pytest.mark.parametrize(
    "name", [name if name in ("SGD", "momentum", "Adagrad", "Adam", "AdamW") else slow(name) for name in OPTIMIZERS]
)
def test_each_optimizer_equals_torchs_and_runs_our_kernels(device, name, monkeypatch):
    loaded, load = set(), loader.load
    monkeypatch.setattr(loader, "load", lambda source: loaded.add(source.op) or load(source))
    assert not compare(Model().to(device), name, ["plain"] * 4)
    assert "update" in loaded
    assert ("sweep" in loaded) == (name not in ("SGD", "Adagrad"))


@pytest.mark.parametrize("habit", SMALL)
def test_an_ordinary_habit_keeps_the_gradient_small(habit):
    assert not compare(Model(), "Adam", ["plain", habit, "plain"])


def test_an_optimizer_to_which_the_scaler_leaves_unscaling_does_it():
    assert not compare(Model(), "AdamW", ["scale", "overflow", "scale"])


@pytest.mark.parametrize("habit", DENSE)
def test_any_other_is_right_and_warns_once(habit):
    assert len(compare(Model(), "Adam", ["plain", habit, "plain", habit, "plain"])) == 1


@pytest.mark.parametrize("seed", [*range(5), *map(slow, range(5, 40))])
def test_a_drawn_program_equals_the_stock_one(seed):
    choose = random.Random(seed)
    model = Model(choose.choice(["", "", "tied", "indexed"]))
    compare(model, choose.choice(list(OPTIMIZERS)), choose.choices([*SMALL, *DENSE, "penalty"], k=10))


@pytest.mark.parametrize("backend", [slow("inductor"), "tbe"])
def test_habits_under_compilation(backend):
    assert not compare(Model(), "Adam", [habit for habit in SMALL if habit not in ("freeze", "resume")], backend)
    assert compare(Model(), "Adam", DENSE[:-1], backend)


def test_a_compiled_step_in_the_other_back_end(triton_device):
    assert not compare(Model().to(triton_device), "Adam", ["plain", "clip_norm"], "tbe")


@pytest.mark.parametrize("use", ["indexed", slow("selected"), slow("functional"), slow("tied")])
def test_the_patterns_take_other_forms_of_lookup(use):
    assert len(compare(Model(use), "Adam", ["plain"] * 2, "tbe")) == (use == "tied")


@pytest.mark.parametrize("name", ["Adam", "momentum", "centred RMSprop"])
def test_rows_sleep_and_wake_unnoticed(name):
    """Row 1 starts at 0, where no move is too small to show."""
    table = nn.Embedding(6, 4)
    table.weight.data[1] = 0
    twin = copy.deepcopy(table)
    ours, stock = tbe.optimize(table, OPTIMIZERS[name](table.parameters())), OPTIMIZERS[name](twin.parameters())
    for step in range(420):
        ids, grad = torch.tensor([0, 1, 2] if step in (0, 400) else [3]), torch.randn(4) * (step % 100 == 0)
        for module, optimizer in ((table, ours), (twin, stock)):
            (module(ids) @ grad).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if step in (399, 419):
            assert (ours._tbe.clocks[0].stamps[:3] > 0).all() == (step == 419)
            torch.testing.assert_close(table.weight, twin.weight, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("backend", [None, slow("tbe")])
@pytest.mark.parametrize("make", [optim.SparseAdam, OPTIMIZERS["momentum"], slow(optim.Adagrad)])
def test_sparse_tables(make, backend):
    model = Model(sparse=True)
    model.head.requires_grad_(False)
    habits = ["plain", "accumulate", "scale", "resume", "plain"]
    assert not compare(model, lambda parameters: make([p for p in parameters if p.requires_grad]), habits, backend)


def test_touched_rows_are_those_of_sparse_adam():
    table, twin = nn.Embedding(9, 4), nn.Embedding(9, 4, sparse=True)
    twin.load_state_dict(table.state_dict())
    optimizers = (
        tbe.optimize(table, optim.Adam(table.parameters()), rows="touched"),
        optim.SparseAdam(twin.parameters()),
    )
    for ids in ([1, 2], [3], [1, 1]):
        for module, optimizer in zip((table, twin), optimizers, strict=True):
            module(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(table.weight, twin.weight)


def test_our_own_module(device, compiled):
    bags = tbe.EmbeddingBags([tbe.Table(30, 4), tbe.Table(20, 4, pooling="mean")], device=device)

    class Ours(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = bags

        def forward(self, ids):
            return self.bags(ids[:, :4].flatten(), torch.arange(0, 4 * len(ids) + 1, 2, device=device)).square().sum()

    assert not compare(Ours(), "Adam", ["plain", "clip_norm", "scale"], "inductor" if compiled else None)


@pytest.mark.parametrize(
    ("make", "change", "cause"),
    [
        (optim.Adadelta, {}, "Adadelta has a step of its own"),
        (optim.Adam, {"mode": "max"}, 'mode="max"'),
        (optim.Adam, {"scale_grad_by_freq": True}, "scale_grad_by_freq"),
    ],
)
def test_what_cannot_be_fused_is_left_to_torch_with_a_warning(make, change, cause):
    model = Model()
    vars(model.tags).update(change)
    assert cause in compare(model, make, ["plain", "clip_norm"])[-1]


def test_a_gradient_penalty():
    def penalise(self):
        table = self.model.item
        (grad,) = torch.autograd.grad(table(draw(1)).pow(3).sum(), table.weight, create_graph=True)
        grad.square().sum().backward()
        self.finish()

    Loop.penalise = penalise
    compare(Model(), "SGD", ["penalise"])


@pytest.mark.parametrize("backend", [None, "tbe"])
@pytest.mark.slow
def test_jagged_ids(backend):
    model = nn.ModuleList([nn.Embedding(9, 4), nn.EmbeddingBag(9, 4, mode="sum")])
    twin, ids = (
        copy.deepcopy(model),
        torch.nested.nested_tensor_from_jagged(torch.tensor([1, 2, 2]), torch.tensor([0, 1, 3])),
    )
    tbe.optimize(model, optim.Adam(model.parameters()))

    def loss(model, ids):
        return model[0](ids).values().square().sum() + model[1](ids).square().sum()

    (torch.compile(loss, backend=backend, fullgraph=True) if backend else loss)(model, ids).backward()
    loss(twin, ids).backward()
    assert all(is_small(p.grad) for p in model.parameters())
    torch.testing.assert_close([p.grad + 0 for p in model.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize(
    ("name", "use"), [("Adam", ""), slow("momentum", "indexed"), slow("AdamW", "tied"), slow("SGD", "clip")]
)
def test_a_whole_step_is_one_graph(fast_device, name, use):
    model = Model(use).to(fast_device)
    ours, stock = Loop(model, OPTIMIZERS[name], True), Loop(model, OPTIMIZERS[name], False)

    def step(loop, ids):
        loop.optimizer.zero_grad()
        loop.model(ids).backward()
        if use == "clip":
            nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
        loop.optimizer.step()

    compiled = torch.compile(step, backend="tbe", fullgraph=True, dynamic=True)
    for number in range(6):
        ids = draw(number + 3, fast_device).repeat(2, 1)
        stance = torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default")
        with torch._dynamo.config.patch(trace_autograd_ops=True), stance, our_python() as called:
            compiled(ours, ids)
        assert number < 2 or bool(called) == (use in ("tied", "clip"))
        step(stock, ids)
        ours.scheduler.step(), stock.scheduler.step()
    torch.testing.assert_close(ours.results(), stock.results(), rtol=2e-4, atol=2e-4)


def test_the_objects_stay_what_they_were_and_release_undoes_it():
    model = Model()
    optimizer = optim.Adam(model.parameters())
    scheduler, steps = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    for _ in range(2):
        tbe.optimize(model, optimizer)
    model(draw(0)).backward()
    assert is_small(model.item.weight.grad)
    optimizer.step(), scheduler.step()
    assert (isinstance(optimizer, optim.Adam), steps) == (True, [1])
    assert "Adam, fused" in tbe.explain(model, draw(0)).updates["item"]
    assert list(tbe.kernels(model, draw(0))) == ["lookup", "update", "sweep"]

    torch.save([model, optimizer], file := io.BytesIO())
    assert b"tbe_inductor" not in file.getvalue()
    tbe.release(model)
    assert (type(model.item), type(optimizer), type(model.item.weight.grad)) == (nn.Embedding, optim.Adam, torch.Tensor)


@pytest.mark.parametrize("in_backward", [True, False])
def test_one_optimizer_steps_schedules_and_saves_a_rowwise_one_too(in_backward):
    def build(model):
        tbe.optim.RowwiseAdagrad(model.item, lr=0.2, in_backward=in_backward)
        optimizer = tbe.optimize(model, optim.Adam(model.parameters(), lr=0.1))
        return optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model = Model()
    twin, (optimizer, scheduler) = copy.deepcopy(model), build(model)
    pair = tbe.optim.RowwiseAdagrad(twin.item, lr=0.2), optim.Adam(tbe.dense_parameters(twin), lr=0.1)
    for step in range(4):
        if step == 2:
            state, model = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(model)
            optimizer, scheduler = build(model)
            optimizer.load_state_dict(state)
        for each, optimizers in ((model, [optimizer]), (twin, pair)):
            each(draw(step)).backward()
            for own in optimizers:
                own.step(), own.zero_grad()
        scheduler.step()
        for own in pair:
            own.param_groups[0]["lr"] /= 2
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)


def test_bad_arguments_are_refused_by_name():
    model = Model()
    with pytest.raises(tbe.errors.ArgumentTypeError, match="and its optimizer"):
        tbe.optimize(optim.Adam(model.parameters()), model)
    with pytest.raises(tbe.errors.ConfigError, match="rows must be one of"):
        tbe.optimize(model, optim.Adam(model.parameters()), rows="some")
