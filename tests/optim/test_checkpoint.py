import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor import errors

from ..rig import assert_same_bits, on_one_back_end, snapshot

STORED = Path(__file__).parents[1] / "data" / "checkpoint-v1.pt"


def build(device="cpu", cls=tbe.optim.PartialRowwiseAdam, rows=6, name="b", **options):
    bags = tbe.EmbeddingBags(
        [tbe.Table(5, 4, name="a"), tbe.Table(rows, 4, name=name, dtype=torch.bfloat16)], device=device
    )
    return bags, cls([{"params": bags.tables["a"]}, {"params": bags.tables[name], "lr": 0.003}], lr=0.02, **options)


def train(bags, optimizer, steps=2, forward=None):
    device = bags.tables["a"].weight.device
    for step in range(steps):
        output = (bags if forward is None else forward)(
            (torch.arange(8, device=device) * 3 + step) % 5, torch.arange(0, 9, 2, device=device)
        )
        output.backward(torch.arange(-7.0, 9.0, device=device).view(2, 8) / 4)
        optimizer.step()
    return snapshot(bags, optimizer)


def load(bags, optimizer, file):
    stored = torch.load(file, weights_only=True)
    bags.load_state_dict(stored["module"])
    optimizer.load_state_dict(stored["optimizer"])
    return stored


@pytest.mark.parametrize("in_backward", [True, False])
@on_one_back_end
def test_a_checkpoint_resumes_bit_for_bit(device, compiled, in_backward):
    bags, optimizer = build(device)
    train(bags, optimizer)
    optimizer.param_groups[0]["lr"] = 0.3
    file = io.BytesIO()
    torch.save({"module": bags.state_dict(), "optimizer": optimizer.state_dict()}, file)
    expected = train(bags, optimizer)

    torch.manual_seed(99)
    bags, optimizer = build(device, in_backward=in_backward)
    forward = torch.compile(bags, fullgraph=True, dynamic=True) if compiled else bags
    train(bags, optimizer, forward=forward)
    load(bags, optimizer, io.BytesIO(file.getvalue()))
    assert_same_bits(train(bags, optimizer, forward=forward), expected)


def test_the_stored_checkpoint_of_format_1_loads_whole_and_resumes():
    bags, optimizer = build()
    stored = load(bags, optimizer, STORED)
    state = optimizer.state_dict()
    assert_same_bits(state["state"], stored["optimizer"]["state"])
    assert state["param_groups"] == stored["optimizer"]["param_groups"]
    torch.testing.assert_close(train(bags, optimizer), stored["two steps later"], rtol=1e-5, atol=1e-7)


def test_a_state_dict_taken_while_accumulating_holds_only_the_tables():
    bags, optimizer = build(in_backward=False)
    bags(torch.arange(2), torch.arange(3)).sum().backward()
    assert [group["params"] for group in optimizer.state_dict()["param_groups"]] == [[0], [1]]
    assert len(copy.deepcopy(optimizer).param_groups[0]["params"]) == 1
    optimizer.step()
    assert optimizer.state_dict()["state"][1]["step"] == 1


def edited(edit):
    state = copy.deepcopy(build()[1].state_dict())
    edit(state)
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: build(rows=7)[1].state_dict(), r"\('b', 7, 4\)"),
        (lambda: build(name="c")[1].state_dict(), r"\('c', 6, 4\)"),
        (lambda: build(cls=tbe.optim.PartialRowwiseLAMB)[1].state_dict(), "'optimizer' is 'PartialRowwiseLAMB'"),
        (lambda: tbe.optim.PartialRowwiseAdam(build()[0]).state_dict(), "groups the tables as"),
        (lambda: torch.optim.Adam(build()[0].parameters()).state_dict(), "needs the keys"),
        (lambda: edited(lambda s: s.update(format_version=2)), "'format_version' is 2"),
        (lambda: edited(lambda s: s["state"][1].pop("exp_avg_sq")), "table 'b' needs 'exp_avg_sq'"),
        (lambda: edited(lambda s: s["state"][1].update(exp_avg=torch.zeros(4))), r"shape \(6, 4\)"),
        (lambda: edited(lambda s: s["param_groups"][1].pop("eps")), "missing or wrong: 'eps'"),
    ],
)
def test_a_mismatched_optimizer_state_is_refused_whole(state, message):
    bags, optimizer = build()
    before = train(bags, optimizer)
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(errors.CheckpointError, match=message):
        optimizer.load_state_dict(state())
    assert_same_bits(snapshot(bags, optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("other", "message"), [({"rows": 7}, r"'b' has shape \(6, 4\)"), ({"name": "c"}, "tables.c.weight")]
)
def test_a_mismatched_module_state_is_refused_whole(other, message):
    bags = build()[0]
    before = snapshot(bags)
    with pytest.raises(errors.CheckpointError, match=message):
        bags.load_state_dict(build(**other)[0].state_dict())
    assert_same_bits(snapshot(bags), before)


def test_strict_false_loads_the_tables_that_are_there():
    bags, other = build()[0], build(name="c")[0]
    assert bags.load_state_dict(other.state_dict(), strict=False).missing_keys == ["tables.b.weight"]
    assert_same_bits(bags.tables["a"].weight, other.tables["a"].weight)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_trains_itself_and_never_the_original(duplicate):
    bags, optimizer = build()
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    before = train(bags, optimizer)

    alone = duplicate(bags)
    alone(torch.arange(2), torch.arange(3)).sum().backward()
    assert all(weight.grad is not None for weight in alone.parameters())
    together = train(*duplicate((bags, optimizer)))
    assert_same_bits(snapshot(bags, optimizer), before)
    assert_same_bits(train(bags, optimizer), together)
