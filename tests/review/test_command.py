import os
import re
import subprocess
import sys

import pytest
import torch

import tbe_inductor as tbe
from tbe_inductor.__main__ import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["tbe_inductor", *line.split()])
        try:
            main()
        except SystemExit as error:
            return f"failed: {error.code} {capsys.readouterr().err}"
        return capsys.readouterr().out

    return run


def test_kernels_prints_those_of_the_model_that_it_describes(command):
    tables = [tbe.Table(100, 24), tbe.Table(5, 16, pooling="mean", padding_idx=3, dtype=torch.float16)]
    bags = tbe.EmbeddingBags(tables, bounds_check="warn")
    tbe.optim.Adam(bags)
    batch = torch.arange(2).int(), torch.arange(3).int(), torch.ones(2, requires_grad=True)
    printed = command(
        "kernels --tables 4000000000x24 5x16:float16:mean:padding --optimizer Adam --weighted --index-dtype int32 "
        "--bounds-check warn --target cpu"
    )
    assert re.findall("// ==== (.*) ====", printed) == ["lookup", "weight_grad", "update"]
    assert all(text in printed for text in tbe.kernels(bags, *batch, target="cpu").values())
    assert re.findall("# ==== (.*) ====", command("kernels --optimizer none --unpooled")) == ["lookup"]
    assert re.search("(?s)int4 rows of width 128.*pruned rows", command("kernels --quantize int4 --pruned"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tables 128", "is not like 5000x16:mean"),
        ("--tables 9x8:max", "The options are float32"),
        ("--tables 9x5000", "dim must be from 1 to 4096"),
        ("--tables 9x8 9x4 --unpooled", "An unpooled output has one width"),
        ("--unpooled --weighted", "takes no per-sample weights"),
        ("--quantize int4 --optimizer SGD", "cannot be trained"),
        ("--pruned", "Add --quantize"),
        ("--arch sm_90 --target cpu", "cannot go with --target cpu"),
        ("--arch hopper", "named like sm_90 or gfx942"),
    ],
)
def test_kernels_refuses_what_it_cannot_do(command, line, message):
    assert re.match(f"(?s)failed: .*{message}", command(f"kernels {line}"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is not interpreted in this process")
@pytest.mark.slow
def test_kernels_compiles_for_a_named_gpu_unless_triton_interprets(command):
    pytest.importorskip("triton")
    assert "Unset TRITON_INTERPRET" in command("kernels --arch sm_90")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    line = [sys.executable, *"-m tbe_inductor kernels --tables 9x3 --optimizer none --arch sm_90".split()]
    printed = subprocess.check_output(line, env=environment, text=True)
    assert re.search(r"spilled bytes +widest load +warps +KB in flight\n# lookup_kernel +\d\d+ +0 +4 bytes ", printed)


def test_env_names_the_versions_and_settings(command, monkeypatch):
    monkeypatch.setenv("TBE_BACKEND", "nonsense")
    facts = dict(re.split(r"  +", line, maxsplit=1) for line in command("env").splitlines())
    assert facts["torch"].startswith(torch.__version__.partition("+")[0])
    assert re.search(r"\d+\.\d+", facts["C++ compiler"])
    assert facts["TBE_BACKEND"] == "nonsense"
