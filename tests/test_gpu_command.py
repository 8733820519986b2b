"""`python -m benchmarks.gpu`, as far as it runs on any machine."""

import json
import re
import time

import pytest
import torch

from benchmarks import gpu


@pytest.mark.slow
def test_the_dry_run_runs_every_phase_and_judges_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    pytest.importorskip("triton")
    status, output = gpu.run_until(time.time() + 300, "-m", "benchmarks.gpu", "--toy", "--json", f"{tmp_path}/r")
    assert status == 0, output
    assert re.search(r"test_triton.py +ok +1 passed.*uniform +lookup \d.*IN_FLIGHT = 2048: \d", output, re.DOTALL)
    assert output.count("NOT JUDGED") == 10
    results = json.loads((tmp_path / "r").read_text())
    assert set(results["targets"].values()) == {None}
    assert ("FBGEMM step" in results["measurements"][1]) != ("FBGEMM is left out" in output)


def test_it_refuses_to_run_on_a_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu"])
    with pytest.raises(SystemExit, match="No GPU was found"):
        gpu.main()


def test_what_is_cut_short_has_not_passed(capsys):
    assert gpu.run_tests(time.time() + 0.1, toy=True) == (False, {})
    assert "CUT SHORT" in capsys.readouterr().out
    fast = {"phase": "benchmark", "workload": "zipf", "lookup": 1, "loop lookup": 9, "step": 1, "loop step": 9}
    assert [met for _, met in gpu.timed_targets([fast], gpu.WORKLOADS)] == [None, None, None]


def test_each_tested_target_is_judged_by_cases_that_a_gpu_runs(monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    files = [str(next((gpu.ROOT / "tests").rglob(name))) for name in gpu.FIRST_FILES]
    _, listed = gpu.run_until(time.time() + 300, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", *files)
    outcomes = dict.fromkeys(re.findall(r"^tests/\S+::.+", listed, re.MULTILINE), "PASSED")
    assert {met for _, met in gpu.tested_targets(outcomes)} == {True}
    outcomes[next(name for name in outcomes if "feeds_a_cat" in name)] = "FAILED"
    assert [target for target, met in gpu.tested_targets(outcomes) if not met] == ["  with a lookup that feeds a cat"]
    assert {met for _, met in gpu.tested_targets({})} == {None}
