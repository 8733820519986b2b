"""Fused tables under DDP and FSDP, and our optimizers under torch.distributed.checkpoint."""

import copy
import functools
import gc
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import tbe_inductor as tbe
from tbe_inductor import errors
from tbe_inductor.interop import fbgemm

from ..optim.test_checkpoint import build, train
from ..rig import Rig, assert_same_bits, snapshot

CPU = torch.device("cpu")
WRAPPERS = {
    "ddp": DDP,
    "ddp finding unused": lambda model: DDP(model, find_unused_parameters=True),
    "ddp with a static graph": lambda model: DDP(model, static_graph=True),
    "fsdp": lambda model: FullyShardedDataParallel(model, device_id=CPU),
    "fsdp with its own parameters": lambda model: FullyShardedDataParallel(model, device_id=CPU, use_orig_params=True),
    "fully_shard": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.head = Rig().module, nn.Linear(27, 1)

    def forward(self, ids):
        return self.head(self.bags(ids, torch.arange(4))).sum()


def step(model, *optimizers):
    model(torch.full((3,), dist.get_rank())).backward()
    for optimizer in optimizers:
        optimizer.step()


def raises_in_the_first_step(wrapper, optimizer_first, in_backward=True):
    model = Model()
    optimizer = tbe.optim.RowwiseAdagrad(model, in_backward=in_backward) if optimizer_first else None
    before = [weight.detach().clone() for weight in model.bags.table_weights()]
    wrapped = WRAPPERS[wrapper](model)
    with pytest.raises(errors.UsageError, match=r"\['a', 'b'\].*interop\.torchrec\.EmbeddingBagCollectionSharder"):
        step(wrapped, optimizer or tbe.optim.RowwiseAdagrad(wrapped, in_backward=in_backward))
    if isinstance(wrapped, DDP):
        assert_same_bits([weight.detach() for weight in model.bags.table_weights()], before)


@pytest.mark.parametrize("optimizer_first", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_replicated_tables_raise_and_name_the_sharder(pair, wrapper, optimizer_first):
    pair.run(raises_in_the_first_step, wrapper, optimizer_first)


def test_kept_gradients_are_refused_too(pair):
    pair.run(raises_in_the_first_step, "ddp finding unused", True, in_backward=False)


def refuses_a_stock_table(wrapper):
    model = nn.Sequential(nn.Embedding(5, 12))
    optimizer, wrapped = tbe.optim.RowwiseAdagrad(model), WRAPPERS[wrapper](model)
    with pytest.raises(errors.UsageError, match=r"\['0'\].*EmbeddingBagCollectionSharder"):
        step(lambda ids: wrapped(ids).sum(), optimizer)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fully_shard"])
def test_stock_tables_are_refused_too(pair, wrapper):
    pair.run(refuses_a_stock_table, wrapper)


def refuses_the_adapter(wrapper):
    model, where = Model(), (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    model.bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(5, 9, *where)], [0, 0, 0])
    with pytest.raises(errors.UsageError, match="EmbeddingBagCollectionSharder"):
        step(WRAPPERS[wrapper](model))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp with its own parameters", "fully_shard"])
def test_fbgemms_fused_module_is_refused_though_nothing_steps_its_optimizer(pair, wrapper):
    pair.run(refuses_the_adapter, wrapper)


def raises_once_wrapped():
    model = Model()
    step(model, tbe.optim.RowwiseAdagrad(model, in_backward=True))
    wrapped = DDP(model, find_unused_parameters=True)
    with pytest.raises(errors.UsageError, match="DistributedDataParallel"):
        step(wrapped)  # backward alone, since nothing obliges a loop to call step()

    wrapped = copy.deepcopy(DDP(Model()))  # which passes no hook
    tbe.optim.RowwiseAdagrad(wrapped, in_backward=True)
    gc.freeze()
    with pytest.raises(errors.UsageError, match="DistributedDataParallel"):
        step(wrapped)
    gc.unfreeze()


def test_a_wrapper_is_found_whenever_it_was_made(pair):
    pair.run(raises_once_wrapped)


def trains(way):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if way == "unfused" else tbe.optim.RowwiseAdagrad(model)
    if way == "ignored":
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["bags.tables.a.weight", "bags.tables.b.weight"])
    if way == "outside":
        model.head = DDP(model.head)
    weight = model.bags.tables["a"].weight
    before = weight.detach().clone()
    step(model if way == "outside" else DDP(model), optimizer)
    assert (weight != before).any(1).nonzero().flatten().tolist() == ([0, 1] if way == "unfused" else [dist.get_rank()])


@pytest.mark.parametrize("way", ["unfused", "ignored", "outside"])
def test_tables_that_cannot_drift_unasked_still_train(pair, way):
    pair.run(trains, way)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["state_dict", "get_state_dict", "flattened", "frozen"])
def test_an_optimizer_resumes_through_distributed_checkpoint(tmp_path, way):
    options = StateDictOptions(flatten_optimizer_state_dict=way == "flattened")

    def state(bags, optimizer):
        bags.tables["a"].requires_grad_(way != "frozen")
        both = (bags.state_dict(), optimizer.state_dict())
        both = both if way == "state_dict" else get_state_dict(bags, optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))

    saved, resumed = build(), build()
    train(*saved)
    saved[1].param_groups[0]["lr"] = 0.3
    dcp.save(state(*saved), checkpoint_id=tmp_path)
    stored = state(*resumed)
    if way != "frozen":  # whose state arrives only by being loaded in place
        stored = copy.deepcopy(stored)
    dcp.load(stored, checkpoint_id=tmp_path)
    set_state_dict(*resumed, **stored, options=options)
    assert_same_bits(train(*resumed), train(*saved))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_keeps_the_state_of_a_rule_that_torchs_optimizer_steps(tmp_path):
    def start():
        tbe.optim.RowwiseAdagrad(model := Model(), lr=0.5)
        return model, tbe.optimize(model, torch.optim.Adam(tbe.dense_parameters(model)))

    def take_a_step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1, 2, 1])).square().backward()
        optimizer.step()
        return model.state_dict()

    def state(*pair):
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair), strict=True))

    take_a_step(*(saved := start()))
    dcp.save(state(*saved), checkpoint_id=tmp_path)
    dcp.load(stored := copy.deepcopy(state(*(resumed := start()))), checkpoint_id=tmp_path)
    set_state_dict(*resumed, **stored)
    assert_same_bits(take_a_step(*resumed), take_a_step(*saved))


def test_another_optimizers_distributed_state_is_refused_whole():
    bags, optimizer = build()
    before, (weights, state) = train(bags, optimizer), get_state_dict(*build(cls=tbe.optim.Adam))
    with pytest.raises(errors.CheckpointError, match="needs 'exp_avg_sq'"):
        set_state_dict(bags, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_same_bits(snapshot(bags, optimizer), before)


def trains_as_without_ddp():
    alone, _ = dist.new_subgroups(1)
    for sparse, in_backward in itertools.product([False, True], repeat=2):
        results = []
        for wrap in (functools.partial(DDP, process_group=alone), lambda model: model):
            torch.manual_seed(0)
            model = nn.Sequential(nn.EmbeddingBag(20, 8, sparse=sparse), nn.Linear(8, 1))
            optimizer, wrapped = tbe.optim.Adam(model, lr=0.1, in_backward=in_backward), wrap(model)
            for _ in range(3):
                wrapped(torch.tensor([[1, 2], [3, 4]])).square().sum().backward()
                optimizer.step()
            results.append((model.state_dict(), optimizer.state_dict()["state"]))
        torch.testing.assert_close(*results)


def test_ddp_on_one_rank_changes_no_number(pair):
    pair.run(trains_as_without_ddp)
