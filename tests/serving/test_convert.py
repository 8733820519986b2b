import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tbe_inductor as tbe
from tbe_inductor.errors import ArgumentTypeError, CheckpointError, ConfigError, IdError, QuantizationError, ShapeError

from ..rig import Rig, assert_same_bits
from .rig import DTYPES, FEATURES, KEEP, TABLES, Served
from .test_lookups import check

STORED = Path(__file__).parents[1] / "data" / "served-v1.pt"


def skeleton():
    return tbe.quantize(tbe.EmbeddingBags(TABLES, features=FEATURES, device="meta"), DTYPES)


class Sizes(TorchDispatchMode):
    """Notes the elements of every float tensor that is made, and every tensor that is read."""

    def __init__(self):
        super().__init__()
        self.made, self.read = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.read |= {arg.data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
            self.made += [result.numel()] if isinstance(result, torch.Tensor) and result.is_floating_point() else []
        return result


def test_a_model_is_copied_without_its_float_tables_and_ties_hold():
    model = nn.ModuleDict({name: tbe.EmbeddingBags([tbe.Table(40_000, 64, name=name)]) for name in "ab"})
    model["head"], model["b"].tables["b"].weight = nn.Linear(2, 2), model["a"].tables["a"].weight
    keep = torch.rand(40_000) < 0.9
    with Sizes() as sizes:
        served = tbe.quantize(model, {"a.tables.a": "int8"}, keep={"b": keep})
    assert max(sizes.made) <= 2**20
    assert served["a"].tables["a"].weight is served["b"].tables["b"].weight
    assert not served.training
    assert served["head"].weight is not model["head"].weight
    assert_same_bits(list(served.parameters()), list(model["head"].parameters()))

    exact = model["a"].table_weights()[0].detach() * keep[:, None]
    error, loss = served["b"].table_weights()[0] - exact, tbe.serving.report(served)["b.tables.b"]
    assert loss[:3] == (40_000 * 256, keep.sum() * 68 + 40_000 * 4, keep.sum())
    assert loss[3:] == pytest.approx([error.abs().max().item(), (error.norm() / exact.norm()).item()], rel=1e-2)
    assert "10,240,000" in str(tbe.serving.report(served))
    with pytest.raises(ConfigError, match="'a' and 'b' have one weight"):
        tbe.quantize(model, {"a": "int8", "b": "int4"})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "int3"}, ConfigError, "Table 'a': dtype must be one of 'fp32'"),
        ({"dtype": {"a": "int8"}}, ConfigError, "no entry for table 'b'"),
        ({"keep": {"c": torch.ones(5).bool()}}, ConfigError, r"'c', but must name some of \['a', 'b'\]"),
        ({"keep": {"b": torch.ones(5)}}, ArgumentTypeError, "must be a boolean tensor"),
        ({"keep": {"a": torch.ones(5).bool()}}, ShapeError, "each of 23 rows"),
        ({"output_dtype": torch.int8}, ConfigError, "torch.uint8, not torch.int8"),
        ({"module": nn.Linear(1, 1)}, ConfigError, "holds no float table"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        tbe.quantize(**{"module": Rig().module, "dtype": "int8", **options})


def test_what_a_user_added_to_a_lookup_is_kept_or_refused():
    rig = Served()
    rig.source.register_forward_hook(lambda *_: "hooked")
    call = rig.draw()
    assert tbe.quantize(rig.source, DTYPES, keep=KEEP)(call.indices, call.offsets) == "hooked"
    with pytest.raises(ConfigError, match="Scaled has a forward of its own"):
        tbe.quantize(type("Scaled", (tbe.EmbeddingBags,), {"forward": print})(TABLES), "int8")


def test_a_table_can_lose_all_its_rows():
    rig = Served(keep={**KEEP, "hashed": torch.zeros(40, dtype=torch.bool)})
    check(rig, rig.draw())


def test_masks_go_by_norm_or_by_adagrad():
    rig = Rig().attach()
    rig.module.tables["b"].weight.data = torch.tensor([1.0, -5, 2, 4, 3])[:, None].repeat(1, 3)
    assert tbe.serving.keep_masks(rig.module, 0.3)["b"].tolist() == [False, True, False, True, False]
    rig.module.tables["b"].weight.data[0, 0] = torch.nan  # which would sort first
    assert tbe.serving.keep_masks(rig.module, 0.3)["b"].tolist() == [False, True, False, True, False]
    rig.optimizer.state[rig.module.tables["b"].weight]["sum"].copy_(torch.tensor([9, 0, 8, 1, 7]))
    assert tbe.serving.keep_masks(rig.module, 0.6, rig.optimizer)["b"].tolist() == [True, False, True, False, True]
    with pytest.raises(ConfigError, match="SGD has no Adagrad state for table 'a'"):
        tbe.serving.keep_masks(rig.module, 0.5, rig.attach("SGD").optimizer)


def test_rows_are_overwritten_while_serving(compiled):
    rig = Served(compiled=compiled)
    call = rig.call([6, 11, 16, 6], [1, 2] + [0] * 10 + [1, 0, 0, 0])
    before = rig.run(call)
    rig.module.update_rows("hashed", torch.tensor([6, 11, 6]), torch.tensor([[1.0], [2], [3]]).expand(3, 41))
    rig.tables["hashed"].weight[[6, 11]] = [[3], [2]]
    check(rig, call)
    assert not rig.run(call).equal(before)
    for ids, value, error, message in [
        ([6, 7], 0.0, IdError, r"ids\[1\] is 7, but that row of table 'hashed' was pruned"),
        ([6, 40], 0.0, IdError, "has 40 rows"),
        ([6, 11], 1e5, QuantizationError, "Row 11"),
    ]:
        with pytest.raises(error, match=message):
            rig.module.update_rows("hashed", torch.tensor(ids), torch.tensor([[0], [value]]).expand(2, 41))
    check(rig, call)


def test_a_state_dict_opens_memory_mapped_and_brings_its_pruning(tmp_path, compiled):
    rig, opened = Served(), skeleton()
    torch.save(rig.module.state_dict(), tmp_path / "served.pt")
    state = torch.load(tmp_path / "served.pt", mmap=True)
    assert state["format_version"] == 1
    with pytest.raises(CheckpointError, match="Pass assign=True"):
        opened.load_state_dict(state)
    with Sizes() as sizes:
        opened.load_state_dict(state, assign=True)
    addresses = {state[f"tables.{name}.weight"].data_ptr() for name in DTYPES}
    assert {table.weight.data_ptr() for table in opened.tables.values()} == addresses
    assert not sizes.read & addresses
    rig.forward = torch.compile(opened, fullgraph=True, dynamic=True) if compiled else opened
    check(rig, rig.draw())


def test_a_state_dict_of_version_1_loads():
    stored, served = torch.load(STORED), Served(keep={}).module
    nn.Sequential(served).load_state_dict({f"0.{key}": value for key, value in stored["state"].items()})
    torch.testing.assert_close(served(stored["indices"], stored["offsets"]), stored["output"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_has_tables_of_its_own(duplicate):
    rig, other = Served(), Served(keep={})
    other.forward = duplicate(rig.module)
    other.forward.load_state_dict(other.module.state_dict())
    check(rig, rig.draw())
    check(other, other.draw())


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("format_version", lambda x: x + 1, "format_version is 2"),
        ("tables.hashed.format_version", lambda x: x + 1, "format_version is 2"),
        ("tables.hashed.layout", lambda x: x - torch.tensor([1, 0, 0]), "'hashed' is int2 of 40 x 41"),
        ("tables.hashed.weight", lambda x: x[:, 1:], r"must have shape \(8, 15\)"),
        ("tables.hashed.weight", lambda x: x[:5], "row map of table 'hashed' names row"),
        ("tables.hashed.row_map", lambda x: x.long(), "must be int32"),
        ("tables.int4.row_map", lambda x: x - 1, "names row -2"),
        ("tables.int4.row_map", lambda x: x[1:], r"must have shape \(11,\)"),
        ("tables.int4.weight", lambda x: None, "no tensor with data"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(key, spoil, message):
    rig, state = Served(), Served().module.state_dict()
    with pytest.raises(CheckpointError, match=message):
        rig.module.load_state_dict({**state, key: spoil(state[key])})
    check(rig, rig.draw(shortest=1))


def test_a_table_that_was_made_in_inference_mode_is_written_outside_it():
    rig = Served(placement="cached")
    state, call = copy.deepcopy(rig.module.state_dict()), rig.call([6], [1] + [0] * 7)
    with torch.inference_mode():
        served = copy.deepcopy(rig.module)
    table, before = served.tables["hashed"], served(call.indices, call.offsets)
    for restore in (lambda: served.load_state_dict(state), lambda: table.load_rows(state["tables.hashed.weight"])):
        served.update_rows("hashed", torch.tensor([6]), torch.ones(1, 41))
        assert served(call.indices, call.offsets)[0, :41].eq(1).all()
        restore()
        assert_same_bits(served(call.indices, call.offsets), before)


def test_values_too_small_for_fp8_are_warned_of_and_its_bytes_do_not_load_as_floats():
    bags = tbe.EmbeddingBags([tbe.Table(9, 4)])
    bags.tables["0"].weight.data.fill_(1e-4)
    with pytest.warns(UserWarning, match="relative error of 1.00 as fp8"):
        served = tbe.quantize(bags, "fp8")
    with pytest.raises(tbe.errors.CheckpointError, match="is quantised"):
        bags.load_state_dict(served.state_dict(), strict=False)
