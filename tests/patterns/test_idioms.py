import random

import pytest
import torch

from tbe_inductor.ops import library
from tbe_inductor.patterns import nodes

from ..rig import slow
from .idioms import IDIOMS, JOINS, Model, draw
from .twins import Rewritten, train_alike

FUSED = [name for name, idiom in IDIOMS.items() if idiom.fuses]
POOLED = [name for name in FUSED if not IDIOMS[name].per_id]


def tables_of(names, dim):
    return [f"tables.{name} {dim}" for name in names]


@pytest.mark.parametrize("dim", [slow(1), 3])
def test_every_idiom_is_batched_and_every_near_miss_keeps_its_result(triton_device, dim):
    model, backend = Model([(name, dim) for name in IDIOMS]).to(triton_device), Rewritten()
    train_alike(model, [draw(3, device=triton_device)], backend, fullgraph=True)
    assert set(backend.report.skipped) == set(tables_of(IDIOMS.keys() - FUSED, dim))
    assert sorted(name for tables in backend.report.fused for name in tables) == sorted(tables_of(FUSED, dim))
    if dim > 1:
        assert backend.report.fused == [tables_of(POOLED, dim), tables_of([n for n in FUSED if n not in POOLED], dim)]


@pytest.mark.parametrize("fused", [False, True], ids=["torch.optim", "tbe.optim"])
@pytest.mark.slow
def test_one_graph_of_inductors_serves_every_batch_size_and_length(fast_device, fused):
    names = [name for name in POOLED if not (fused and IDIOMS[name].functional)]
    model = Model([(name, 3) for name in names] + [("sum", 1), ("sequence", 3)]).to(fast_device)
    batches = [draw(B, L, seed=B, device=fast_device) for B, L in ((7, 5), (9, 6), (40, 9))]
    with torch._dynamo.config.patch(error_on_recompile=True):
        train_alike(model, batches, "tbe", fused=fused, fullgraph=True, dynamic=True)


def test_the_rows_of_a_pooled_sequence_are_never_made():
    backend = Rewritten()
    torch.compile(
        Model([(name, 3) for name in POOLED if name not in ("expanded mask", "mask used twice")]), backend=backend
    )(draw(5))
    assert len(backend.calls(library.lookup)) == 1
    assert not [node for node in backend.graphs[0].nodes if "embedding" in nodes.name(node)]


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 20))])
def test_generated_models_train_as_in_eager_pytorch(triton_device, seed):
    choose = random.Random(seed)
    join, gradients = choose.choice(list(JOINS)), choose.choice(["dense", "sparse", "fused"])
    names = [name for name, idiom in IDIOMS.items() if gradients == "dense" or (idiom.fuses and not idiom.functional)]
    features = [(choose.choice(names), choose.choice([2, 5])) for _ in range(choose.randint(2, 5))]
    model, backend = Model(features, join, sparse=gradients == "sparse").to(triton_device), Rewritten()
    batches = [draw(B, 3, seed=B, device=triton_device) for B in (4, 4, 4)]
    train_alike(model, batches, backend, fused=gradients == "fused", fullgraph=True, dynamic=True)

    idioms = [IDIOMS[name] for name, _ in features]
    batched = {f"tables.{name} {dim}" for name, dim in features if IDIOMS[name].fuses}
    assert {name for tables in backend.report.fused for name in tables} == batched
    # Rows for each id make more bags than pooled ones, so they cannot share a cat's [B, widths].
    most = len({idiom.per_id for idiom in idioms if idiom.fuses})
    stages = 1 + sum(name == "max_norm" for name, _ in features)  # no lookup is moved past one that writes
    assert min(most, 1) <= len(backend.calls(library.lookup)) / len(backend.graphs) <= most * stages
