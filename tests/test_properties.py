"""Random modules and batches against the oracle. A seed picks the module, which costs a compilation; Hypothesis
then searches the batches, which cost none."""

import random

import pytest
import torch

import tbe_inductor as tbe

from .rig import Rig, slow

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

OPTIMIZERS = [name for name in tbe.optim.__all__ if name != "FusedOptimizer"]
FLOATS = [torch.float32, torch.float32, torch.float16, torch.bfloat16]


def random_rig(seed, device, compiled):
    choose = random.Random(seed)
    pooled, ragged, weighted = seed % 4 != 3, seed % 4 == 2, seed % 8 in (0, 2, 5)
    dims = choose.sample([1, 2, 7, 8, 16, 21, 64, 130], 2 if pooled else 1)
    tables = []
    for name in "abc"[: choose.randint(2, 3)]:
        rows = choose.choice([1, 3, 40, 3000])
        tables.append(
            tbe.Table(
                rows,
                choose.choice(dims),
                name=name,
                pooling=choose.choice(["sum", "mean"]) if pooled else "sum",
                padding_idx=choose.choice([None, None, 0, -1]),
                dtype=choose.choice(FLOATS),
            )
        )
    names = [table.name for table in tables] + [choose.choice(tables).name]
    choose.shuffle(names)
    bounds_check = choose.choice(["error", "ignore"])
    features = {f"f{t}": name for t, name in enumerate(names)}
    rig = Rig(device, compiled, tables, features, pooled, output_dtype=choose.choice(FLOATS), bounds_check=bounds_check)
    rig.attach(
        OPTIMIZERS[seed % 8],
        weight_decay=choose.choice([0.0, 0.1]),
        weight_decay_mode=choose.choice(["l2", "decoupled"]),
        max_norm=choose.choice([None, 1.5]),
        max_gradient=choose.choice([None, 2.0]),
        stochastic_rounding=choose.choice([False, True]),
        in_backward=choose.random() < 0.7,
        # With the default, gradients that cancel would have their rounding error blown up to a whole step.
        **({} if OPTIMIZERS[seed % 8] in ("SGD", "LARS") else {"eps": 1e-2}),
    )
    dtypes = [choose.choice([torch.int32, torch.int64]) for _ in range(2)]

    @st.composite
    def calls(draw):
        B, stray = draw(st.integers(2 if compiled else 0, 5)), int(bounds_check == "ignore")
        sizes = [[draw(st.integers(0, 3)), B] for _ in names] if ragged else None
        bags = [
            # A compiled graph is specialised on sizes 0 and 1, and each such case would cost a compilation.
            draw(st.lists(st.integers(-stray, len(table.weight) - 1 + stray), min_size=compiled and b == 0, max_size=5))
            for t, table in enumerate(rig.features)
            for b in range(sum(sizes[t]) if ragged else B)
        ]
        return [i for bag in bags for i in bag], list(map(len, bags)), weighted, sizes, dtypes

    return rig, calls()


@pytest.mark.parametrize(
    ("seed", "compiled"),
    [
        *((seed, False) for seed in range(2)),
        (2, True),
        *(slow(seed, False) for seed in (2, 3, 4)),
        *(slow(seed, True) for seed in (0, 1, 3, 4)),
    ],
)
def test_training_matches_the_oracle(seed, device, compiled, request):
    rig, calls = random_rig(seed + 8 * compiled, device, compiled)

    @hypothesis.settings(
        max_examples=4 if "interpreter" in request.node.name else 25,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # the tables change with each example, so a failure cannot be replayed
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(calls)
    def check(arguments):
        rig.train(rig.call(*arguments))

    check()
