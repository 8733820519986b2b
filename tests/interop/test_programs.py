"""The example and the benchmark that use TorchRec, run as their users run them."""

import json
import re

import pytest

from ..test_programs import python

pytest.importorskip("torchrec")


@pytest.mark.slow
def test_the_dlrm_learns_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    monkeypatch.setenv("PYTHONWARNINGS", "error:The plan gives")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d".split()
    files = ["--rdzv-conf", "store_type=file,join_timeout=120", "--rdzv-endpoint", tmp_path / "rendezvous"]
    example = ["examples/dlrm_torchrec.py", "--steps", 100, "--init-method", f"file://{tmp_path}/store"]
    losses = list(map(float, re.findall(r"loss (\S+)", python(*torchrun, *files, *example))))
    assert losses[-1] < 0.55 < losses[0]


@pytest.mark.slow
def test_the_sharded_benchmark_verifies_and_reports(tmp_path):
    tiny = ["--workload", "kaggle", "--max-rows", 20, "--batch-size", 4, "--rounds", 1]
    python("-m", "benchmarks.sharded", *tiny, "--json", tmp_path / "r.json")
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [(r["task"], list(r["milliseconds"])) for r in results] == [
        (f"{word} collectives", ["tbe", "FBGEMM"]) for word in ("with", "without")
    ]
