"""The demo, the examples and the benchmark, run as their users run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import contenders, figures, run, workloads
from examples import custom_optimizers

ROOT = Path(__file__).parents[1]
MOVIELENS = ROOT.parent / "shared" / "data" / "ml-latest-small" / "ratings.csv"


def python(*arguments):
    command, environment = [sys.executable, *map(str, arguments)], {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def ratings_file():
    return pytest.importorskip("examples.ratings_file")  # `pytest -m gpu` collects this file without the extras


@pytest.mark.slow
def test_the_demo_learns():
    pytest.importorskip("tqdm")
    output = python("-m", "tbe_inductor", "demo", "--steps", 100)
    stock, ours = map(float, re.findall(r"held-out AUC ([\d.]+)", output))
    assert ours > 0.75
    assert abs(ours - stock) < 0.002


@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs the MovieLens data")
@pytest.mark.slow
def test_movielens_reaches_the_auc_of_stock_pytorch():
    *_, stock, ours = python("examples/movielens.py", "--data", MOVIELENS).splitlines()
    assert re.fullmatch(r"test AUC 0\.\d{4}", ours)
    assert float(ours.split()[-1]) >= 0.76
    assert abs(float(ours.split()[-1]) - float(stock.split()[-1])) <= 0.005


def test_no_history_holds_a_held_out_rating_or_the_movie_being_rated(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    movielens = pytest.importorskip("movielens")
    data = movielens.Data([(user, movie, 5.0) for user in range(5) for movie in range(20)], torch.Generator())
    ids, lengths = data.features(torch.arange(100))["history"]
    held_out = set(zip(data.user[data.test].tolist(), data.movie[data.test].tolist(), strict=True))
    for user, movie, history in zip(data.user.tolist(), data.movie.tolist(), ids.split(lengths.tolist()), strict=True):
        assert set(history.tolist()) == {m for m in range(20) if m != movie and (user, m) not in held_out}


@pytest.mark.parametrize(
    "content",
    [
        b"userId,movieId,rating,timestamp\n1,1029,2.5,9\n2,7,4.0,9\n",
        b"\xef\xbb\xbfUSERID;MOVIEID;RATING\r\n1;1029;2,5\r\n2;7;4\r\n",
        b"Ratings, 2016;;;\n;;;\n;rating;Movie ID;user_id;\n;2,5;1.029;1;\n;;;;\n\n;4;7;2;\n",
        b'sep=,\r"userId","movieId","rating"\r"1","1,029","2,5"\r"2.0", "7", "4"',
        "Notes d'été\nuserId\tmovieId\trating\n1\t1029\t2.5\n2\t7\t4\n".encode("utf-16"),
        "Notes d'été\nuserId,movieId,rating\n1,1029,2.5\n2,7,4\n".encode("cp1252"),
        "userId|movieId|rating\n1|1029|2.5\n2|7|4\n".encode("utf-16-le"),
        b"Ratings, by user, 2016\nuserId;movieId;rating;seen, or not\n1;1029;2,5;yes\n2;7;4,0;no\n",
    ],
)
def test_ratings_are_read_however_a_spreadsheet_saves_them(ratings_file, tmp_path, content):
    (tmp_path / "r.csv").write_bytes(content)
    assert ratings_file.read_ratings(tmp_path / "r.csv") == [(1, 1029, 2.5), (2, 7, 4.0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("movieId,title\n1,Heat\n", "columns userId, movieId, rating, but has no column userId, rating"),
        ("", "has no column userId, movieId, rating"),
        ("userId,movieId,rating\n1,2,good\n", "line 2: rating is 'good'"),
        ("title\nuserId,movieId,rating\n1,,3\n", "line 3: movieId is ''"),
        ("userId,movieId,rating\n1,2,3,5\n", "line 2: it has 4 fields"),
    ],
)
def test_a_file_that_is_not_ratings_is_refused_with_the_reason(ratings_file, tmp_path, content, message):
    (tmp_path / "r.csv").write_text(content)
    with pytest.raises(ratings_file.RatingsError, match=message):
        ratings_file.read_ratings(tmp_path / "r.csv")


@pytest.mark.slow
def test_the_custom_optimizers_learn(capsys):
    custom_optimizers.main()
    losses = re.findall(r"loss (\d+) -> (\d+)", capsys.readouterr().out)
    assert len(losses) == 3
    assert all(int(last) < int(first) / 10 for first, last in losses)


@pytest.mark.slow
def test_the_benchmark_runs_a_users_shapes(tmp_path):
    shapes = "--rows 50 9 --dims 12 --lengths 3 --batch-size 8 --rounds 1 --jagged --zipf 1.1".split()
    assert "Against the fastest peer" in python("-m", "benchmarks", *shapes, "--json", tmp_path / "out.json")
    assert len(json.loads((tmp_path / "out.json").read_text())["results"]) == 7


def test_the_docs_show_the_stored_results_of_one_machine():
    for path, text in figures.files().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python -m benchmarks.figures --runs`."
    assert len({figures.stored(run)["hardware"].rpartition(",")[0] for run in figures.RUNS}) == 1


def test_the_edge_shapes_are_what_they_say():
    ids, offsets = workloads.EDGES["same-ids"].draw(torch.Generator())
    assert len(ids.unique()) == 1
    ids, offsets = workloads.EDGES["long-bag"].draw(torch.Generator())
    assert offsets.diff().unique(return_counts=True)[1].tolist() == [len(offsets) - 2, 1]
    assert offsets.diff().max() > 0.9 * len(ids)


@pytest.mark.parametrize("fault", ["lookup", "step"])
def test_the_benchmark_times_no_wrong_result(fault):
    benchmark = run.Run(workloads.Workload([50], [12], [3], 8), contenders.Scenario(), torch.device("cpu"))
    eager = benchmark.contenders[0]
    if fault == "lookup":
        eager.forward.register_forward_hook(lambda module, inputs, output: output * 1.01)
    else:
        eager.optimizer.param_groups[0]["lr"] *= 1.1
    with pytest.raises(SystemExit, match=f"tbe eager gives a wrong {fault}"):
        benchmark.verify()
