"""RecBole's models under its Trainer, with `tbe.optimize` and without. `make test-recbole` installs it."""

import random
import re
import warnings
from pathlib import Path

import pytest
import torch

import tbe_inductor as tbe

from .programs import assert_same, watch

pytest.importorskip("recbole")

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import get_model, init_seed

pytestmark = pytest.mark.filterwarnings("ignore:::recbole")

EPOCHS = 3
CLIP = {"clip_grad_norm": {"max_norm": 0.01}}
FIELDS = ["token_embedding_table.embedding", "float_embedding_table.embedding", "token_seq_embedding_table.0"]
# The tables that keep a small gradient, and those that warn.
TABLES = {
    "BPR": (["user_embedding", "item_embedding"], []),
    "DeepFM": (FIELDS + [f"first_order_linear.{name}" for name in FIELDS], []),
    "SASRec": (["position_embedding"], ["item_embedding"]),
    "SASRec-BPR": (["item_embedding", "position_embedding"], []),
    "LightGCN": ([], ["user_embedding", "item_embedding"]),
}
SEQUENCES = {"load_col": None, "MAX_ITEM_LIST_LENGTH": 6, "hidden_size": 8, "inner_size": 8, "n_layers": 1}
SETTINGS = {
    "DeepFM": {"load_col": None, "threshold": {"rating": 3}, "numerical_features": ["price"], "mlp_hidden_size": [8]},
    "SASRec": {**SEQUENCES, "train_neg_sample_args": None},
    "SASRec-BPR": {**SEQUENCES, "loss_type": "BPR"},
}


@pytest.fixture(autouse=True)
def _shop(tmp_path, monkeypatch):
    """Writes the data set, in the folder where RecBole also leaves its logs and checkpoints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["recbole"])  # Config reads it
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # and sets this
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # a checkpoint holds the pickled Config
    draw = random.Random(0)
    visits = ["user_id:token\titem_id:token\trating:float\ttimestamp:float"]
    visits += [
        f"{user}\t{item}\t{draw.randint(1, 5)}\t{time}"
        for user in range(20)
        for time, item in enumerate(draw.sample(range(60), 10))
    ]
    items = ["item_id:token\ttags:token_seq\tprice:float"]
    items += [f"{item}\t{' '.join(draw.sample('abcdefg', 1 + item % 3))}\t{draw.random()}" for item in range(60)]
    (folder := tmp_path / "dataset" / "shop").mkdir(parents=True)
    (folder / "shop.inter").write_text("\n".join(visits))
    (folder / "shop.item").write_text("\n".join(items))


def fit(case, line, resume=None, backend=None, **settings):
    name = case.partition("-")[0]
    common = {"epochs": EPOCHS, "embedding_size": 8, "train_batch_size": 48, "learning_rate": 0.01, "use_gpu": False}
    config = Config(name, "shop", config_dict={**common, **SETTINGS.get(case, {}), **settings})
    init_seed(0, True)
    train, valid, _ = data_preparation(config, create_dataset(config))
    model = get_model(name)(config, train.dataset)
    for key, parameter in model.named_parameters():  # its gradient is only rounding error, which Adagrad magnifies
        parameter.requires_grad_(not key.endswith("attention.key.bias"))
    trainer = Trainer(config, model)
    seen = watch(model, trainer.optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tbe.SlowPathWarning)
        if line:
            tbe.optimize(model, trainer.optimizer)
        if backend:
            model.calculate_loss = torch.compile(model.calculate_loss, backend=backend)
        if resume:
            trainer.resume_checkpoint(resume)
        trainer.fit(train, valid, verbose=False)
    small, dense = TABLES[case] if line else ([], [])
    assert {frozenset(names) for names in seen} == {frozenset(f"{table}.weight" for table in small)}
    slow = [str(warning.message) for warning in caught if warning.category is tbe.SlowPathWarning]
    assert sorted(re.findall(r"'(\w+)'(?=,| gets? )", " ".join(slow))) == sorted(dense), slow
    return trainer


def assert_trained_alike(ours, stock):
    assert_same((ours.model, ours.optimizer), (stock.model, stock.optimizer))
    assert ours.train_loss_dict == pytest.approx(stock.train_loss_dict, rel=1e-5)


@pytest.mark.parametrize("case", TABLES)
@pytest.mark.parametrize(
    "settings",
    [{}, CLIP, {"weight_decay": 0.01}, *({"learner": name} for name in ("adamw", "sgd", "adagrad", "rmsprop"))],
    ids=["adam", "clip", "decay", "adamw", "sgd", "adagrad", "rmsprop"],
)
def test_the_trainers_settings(case, settings):
    assert_trained_alike(*(fit(case, line, **settings) for line in (True, False)))


@pytest.mark.parametrize("case", TABLES)
@pytest.mark.parametrize(("saves", "resumes"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_resumes_with_the_line_or_without(case, saves, resumes):
    def interrupted(first, second, folder):
        """RecBole saves no random state, so the run to compare with is interrupted too."""
        path = fit(case, first, epochs=1, checkpoint_dir=folder, **CLIP).saved_model_file
        assert b"tbe_inductor" not in Path(path).read_bytes()
        return fit(case, second, path, **CLIP)

    ours = interrupted(saves, resumes, "ours")
    assert list(ours.train_loss_dict) == [1, 2]
    assert_trained_alike(ours, interrupted(False, False, "stock"))


@pytest.mark.parametrize("case", TABLES)
def test_a_compiled_calculate_loss(case):
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch._inductor.config.patch(fallback_random=True):  # dropout then draws as it does eagerly
        ours = fit(case, True, backend="tbe", **CLIP)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert_trained_alike(ours, fit(case, False, **CLIP))
