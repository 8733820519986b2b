"""The example's package, whose weights are supplied when it is loaded, from Python and from C++."""

import os
import subprocess
import weakref
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._inductor import aoti_load_package

from benchmarks import package as benchmark
from benchmarks.contenders import Contender
from benchmarks.workloads import Workload
from examples import package as example

from .. import oracle
from ..rig import as_numpy, assert_close

ITEM = "bags.tables.item.weight"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    model, directory = example.Ranker(), tmp_path_factory.mktemp("ranker")
    return SimpleNamespace(path=example.build(model, directory), weights=model.state_dict())


def draw(B):
    lengths = torch.randint(6, (2, B))
    ids = [torch.randint(rows, (int(count),)) for rows, count in zip((1000, 50), lengths.sum(1), strict=True)]
    return torch.cat(ids), torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))


def scores(weights, indices, offsets):
    item, city, matrix, bias = map(as_numpy, weights.values())
    tables = [oracle.Table(item), oracle.Table(city, "mean")]
    pooled = oracle.lookup(*oracle.terms(tables, indices.tolist(), offsets.tolist(), None, None, True))
    return pooled.reshape(-1, 40) @ matrix[0] + bias


def load(built, weights):
    package = aoti_load_package(str(built.path))
    package.load_constants(weights, check_full_update=True, user_managed=True)
    return package


def test_no_table_is_in_the_package_and_a_call_without_one_says_so(built):
    with zipfile.ZipFile(built.path) as archive:
        assert not any(built.weights[ITEM][500].numpy().tobytes() in archive.read(n) for n in archive.namelist())
    with pytest.raises(RuntimeError, match="Table 'item' was left out of the package, and has not been supplied"):
        aoti_load_package(str(built.path))(*draw(2))
    package = aoti_load_package(str(built.path))
    all_but_one = {name: weight for name, weight in built.weights.items() if "city" not in name}
    package.load_constants(all_but_one, check_full_update=False, user_managed=True)
    with pytest.raises(RuntimeError, match="Table 'city' was left out"):
        package(*draw(2))


def test_a_table_is_read_in_place_and_can_be_swapped(built):
    weights, batch = {name: weight.clone() for name, weight in built.weights.items()}, draw(9)
    package = load(built, weights)
    assert_close(package(*batch), scores(weights, *batch))
    old = weights[ITEM].normal_()
    assert_close(package(*batch), scores(weights, *batch))
    weights[ITEM] = torch.randn(1001, 32)[1:]
    package.load_constants({ITEM: weights[ITEM]}, check_full_update=False, user_managed=True)
    memory = weakref.ref(old.untyped_storage())
    old.set_()
    assert memory() is None
    assert_close(package(*batch), scores(weights, *batch))
    weights[ITEM].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="Table 'item' has no memory"):
        package(*batch)


@pytest.mark.parametrize(("name", "rows", "dim"), [("item", 1000, 32), ("city", 50, 8)])
def test_a_table_that_does_not_fit_is_refused(built, name, rows, dim):
    package, key, batch = load(built, built.weights), f"bags.tables.{name}.weight", draw(4)
    for table, message in [
        (torch.ones(rows - 1, dim), rf"has shape \({rows - 1}, {dim}\), but must have shape \({rows}, {dim}\)"),
        (torch.ones(rows * dim), "has shape"),
        (torch.ones(rows, dim).half(), "is float16, but the package was compiled for float32"),
        (torch.ones(dim, rows).T, rf"has strides \(1, {rows}\)"),
        (torch.ones(dim).expand(rows, dim), r"has strides \(0, 1\)"),
    ]:
        package.load_constants({key: table}, check_full_update=False, user_managed=True)
        with pytest.raises(RuntimeError, match=f"Table '{name}' {message}"):
            package(*batch)
    package.load_constants(built.weights, check_full_update=True, user_managed=True)
    assert_close(package(*batch), scores(built.weights, *batch))


def test_a_table_that_is_to_be_copied_has_to_fit_its_buffer(built):
    package, batch = aoti_load_package(str(built.path)), draw(4)
    package.load_constants(built.weights, check_full_update=True)
    for table, message in [
        (torch.ones(9000, 32), r"has shape \(9000, 32\), but is copied into one of shape \(1000, 32\)"),
        (torch.ones(32, 1000), "has shape"),
        (torch.ones(9000, 32)[:1000], "has a storage of 1152000 bytes"),
        (torch.ones(1000, 32).half(), "is float16"),
    ]:
        with pytest.raises(RuntimeError, match=f"{ITEM} {message}"):
            package.load_constants({ITEM: table}, check_full_update=False)
    assert_close(package(*batch), scores(built.weights, *batch))


@pytest.mark.slow
def test_a_cpp_program_serves_good_and_bad_batches_from_several_threads(built, tmp_path):
    root, source = Path(torch.__file__).parent, Path(example.__file__).with_name("serve.cpp")
    flags = f"-std=c++20 -pthread -I{root}/include -L{root}/lib -Wl,-rpath,{root}/lib".split()
    flags += "-Wl,--no-as-needed -ltorch -ltorch_cpu -lc10".split()
    subprocess.run([os.environ.get("CXX", "c++"), source, "-o", tmp_path / "serve", *flags], check=True)

    batches = [draw(B) for B in (1, 600, 2, 0, 900)]
    lines = [" ; ".join(" ".join(map(str, tensor.tolist())) for tensor in batch) for batch in batches]
    lines += ["; 0 0 0", "3 50 ; 0 1 2"]
    expected = [*(scores(built.weights, *batch) for batch in batches), as_numpy(built.weights["score.bias"])]
    command, text = [tmp_path / "serve", built.path.parent], "\n".join(lines * 60)
    answers = subprocess.run(command, input=text, env={}, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert len(answers.splitlines()) == len(lines) * 60
    for number, answer in enumerate(answers.splitlines()):
        if number % len(lines) < len(expected):
            np.testing.assert_allclose(list(map(float, answer.split())), expected[number % len(lines)], atol=1e-5)
        else:
            assert answer.startswith("error: indices[1] is 50, but table 'city' has 50 rows")


def test_the_benchmark_times_no_wrong_result():
    workload, generator = Workload([50, 9], [12, 3], [3, 1], 4), torch.Generator()
    module = benchmark.make_module(workload)
    right = Contender("right", True, "", module.table_weights(), module)
    assert list(benchmark.race([right], workload, 1, generator)) == ["right"]
    wrong = Contender("wrong", True, "", [], lambda *batch: module(*batch) * 1.001)
    with pytest.raises(SystemExit, match="wrong gives a wrong lookup"):
        benchmark.race([right, wrong], workload, 1, generator)
