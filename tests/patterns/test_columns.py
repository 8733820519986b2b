"""Ids that are columns of one float matrix, each cast on its own."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch._inductor.utils import run_and_get_code

import tbe_inductor as tbe
from tbe_inductor import errors

from .twins import Rewritten, assert_close, train_alike

COLUMNS = (1, 2, 5)


def written_before(matrix, i):
    matrix[:, i] = (matrix[:, i] + 1) % 9
    return matrix[:, i].long()


def written_after(matrix, i):
    ids = matrix[:, i].long()
    matrix[:, i] = 0
    return ids


# How a table gets its ids, and how many casts its lookup then shares.
SPELLINGS = {
    "slice": (lambda m, i: m[:, i : i + 1].long(), 1),
    "select": (lambda m, i: m[:, i].to(torch.int32), 1),
    "reshaped": (lambda m, i: m[:, i].long().view(-1, 1), 1),
    "unbind": (lambda m, i: m.unbind(1)[i].long(), 1),
    "transposed": (lambda m, i: m.t()[i].long(), 1),
    "slice of a slice": (lambda m, i: m[:, 1:].split(1, 1)[i - 1].type(torch.int64), 1),
    "cast first": (lambda m, i: m.long()[:, i], 1),
    "cast of a part first": (lambda m, i: m[:, 1:].long()[:, i - 1], 6),
    "far apart": (lambda m, i: m[:, 7 * i].long(), 2),
    "a row": (lambda m, i: m[i].long(), 0),
    "fewer rows": (lambda m, i: m[:-1, i].long(), 0),
    "later rows": (lambda m, i: m[1:, i].long(), 0),
    "picked": (lambda m, i: m[:, [i]].long(), 6),
    "ids written": (lambda m, i: m[:, i].long().clamp_(max=3), 0),
    "written before": (written_before, 0),
    "written after": (written_after, 0),
}


class Fields(nn.Module):
    def __init__(self, ids_of=SPELLINGS["slice"][0]):
        super().__init__()
        self.factors, self.linear = (nn.ModuleList(nn.Embedding(9, dim) for _ in COLUMNS) for dim in (16, 1))
        self.ids_of = ids_of

    def forward(self, matrix):
        factors, linear = (
            torch.cat([table(self.ids_of(matrix, i)) for i, table in zip(COLUMNS, tables, strict=True)], -1)
            for tables in (self.factors, self.linear)
        )
        return factors + linear.sum(-1, keepdim=True)


def draw(B):
    return 8.9 * torch.rand(B, 40)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_columns_are_cast_together_where_that_changes_no_id(spelling):
    ids_of, casts = SPELLINGS[spelling]
    train_alike(Fields(ids_of), [draw(40), draw(7)], backend := Rewritten(), fullgraph=True, dynamic=False)
    assert len(backend.calls(torch.ops.aten.to.dtype)) == 2 * casts


@torch.no_grad()
def test_a_graph_stores_the_ids_of_all_tables_in_one_buffer():
    model = Fields()
    compiled = torch.compile(model, backend="tbe", fullgraph=True)
    torch._dynamo.mark_dynamic(example := draw(5), 0)
    _, (code,) = run_and_get_code(compiled, example)
    assert sum("empty_strided_cpu((s" in line and "int64" in line for line in code.splitlines()) == 1
    for B in (2, 33, 3001):  # within a tile, beyond one, and on threads
        assert_close(compiled(matrix := draw(B)), model(matrix))
        matrix[B - 1, 2] = 9.5
        with pytest.raises(errors.IdError, match=rf"\[{B - 1}\] is 9, but table 'factors.1' has 9 rows"):
            compiled(matrix)


class Scores(nn.Module):
    """Export guards the product by a condition that is no equation."""

    def __init__(self):
        super().__init__()
        self.fields, self.users, self.items = tbe.quantize(Fields(), "int8"), nn.Embedding(9, 4), nn.Embedding(9, 4)

    def forward(self, matrix, user, item):
        return self.fields(matrix), (self.users(user) * self.items(item)).sum(1)


@torch.no_grad()
@pytest.mark.slow
def test_a_package_reads_ids_where_they_lie(tmp_path):
    def batch(B):
        return draw(B), torch.randint(9, (B,)), torch.randint(9, (B,))

    model, shapes = Scores(), ({0: torch.export.Dim.DYNAMIC},) * 3
    program = tbe.fuse(torch.export.export(model, batch(5), dynamic_shapes=shapes))
    package = aoti_load_package(path := aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2")))
    assert b"cpp_table_pack" not in (contents := Path(path).read_bytes())
    assert b"ids read in place" in contents
    for B in (0, 1, 70):
        assert_close(package(*(arguments := batch(B))), model(*arguments))
    arguments[0][69, 5] = -1
    with pytest.raises(RuntimeError, match=r"\[69\] is -1, but table '[\w.]*factors.2' has 9 rows"):
        package(*arguments)
    with pytest.raises(RuntimeError, match=r"Input 1 is int32, but the package was compiled for int64"):
        package(arguments[0], arguments[1].int(), arguments[2])
