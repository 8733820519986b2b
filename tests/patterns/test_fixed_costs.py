"""What `backend="tbe"` does not do: join the ids, copy a result, or store rows that are only reduced."""

import sys

import pytest
import torch
from torch import nn
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch._inductor.utils import run_and_get_code

import tbe_inductor as tbe
from tbe_inductor import errors, memory
from tbe_inductor._compat import graphs

from ..rig import slow
from .twins import Rewritten, stock_tables


class Mixed(nn.Module):
    """Ids as strided columns, with offsets of both kinds, and with weights."""

    def __init__(self):
        super().__init__()
        self.one, self.many = nn.Embedding(9, 4), nn.EmbeddingBag(9, 4, mode="mean", padding_idx=2)
        self.starts = nn.EmbeddingBag(7, 3, mode="sum")
        self.ends = nn.EmbeddingBag(7, 3, mode="sum", include_last_offset=True)

    def forward(self, matrix, pairs, ids, offsets, weights):
        rows = self.one(matrix[:, 1]), self.many(pairs), self.starts(ids, offsets[:-1])
        return torch.cat([*rows, self.ends(ids, offsets, weights)], 1)


def mixed_batch(lengths):
    offsets, B = torch.tensor([0, *lengths]).cumsum(0), len(lengths)
    ids, offsets = torch.randint(7, (2 * sum(lengths),))[::2], offsets.repeat_interleave(2)[1::2]
    return [torch.randint(9, (B, 3)), torch.randint(9, (B, 2)), ids, offsets, torch.rand(sum(lengths))]


@torch.no_grad()
def test_ids_are_read_where_they_lie_and_errors_speak_of_them():
    model = Mixed()
    compiled = torch.compile(model, backend="tbe", fullgraph=True, dynamic=True)
    _, (code,) = run_and_get_code(compiled, *mixed_batch([3, 0, 5, 1, 2]))
    assert "ids read in place" in code
    assert "cpp_table_pack" not in code
    for lengths in ([3, 0, 5, 1, 2, 9, 0], [1, 0, 0, 1, 0, 0]):  # the second is walked sample by sample
        torch.testing.assert_close(compiled(*(batch := mixed_batch(lengths))), model(*batch))
        batch[0][3, 1] = 9
        with pytest.raises(errors.IdError, match=r"^input.flatten\(\)\[3\] is 9, but table 'one' has 9 rows.*table\.$"):
            compiled(*batch)
        for place, value in ((0, 1), (2, -1), (2, 99), (-1, 99)):
            (batch := mixed_batch(lengths))[3][place] = value
            with pytest.raises(errors.OffsetsError, match=r"^The offsets of table '(starts|ends)' must start at 0"):
                compiled(*batch)


class Singles(nn.Module):
    """One id in each bag, with every option that a row's sum has."""

    def __init__(self):
        super().__init__()
        self.one, self.mean = nn.Embedding(9, 1, padding_idx=1), nn.EmbeddingBag(9, 20, mode="mean", padding_idx=2)
        self.scaled = nn.EmbeddingBag(9, 3, mode="sum")
        nn.init.normal_(self.one.weight), nn.init.normal_(self.mean.weight)

    def forward(self, ids, weights):
        return torch.cat(
            [self.one(ids[:, 0]), self.mean(ids[:, 1:2]), self.scaled(ids[:, 2:], None, weights)], 1
        ).relu()


@pytest.mark.parametrize("cpp_wrapper", [False, slow(True)])
@torch.no_grad()
def test_single_ids_are_looked_up_tile_by_tile(cpp_wrapper):
    model, ids, weights = Singles(), torch.randint(9, (1001, 3)), torch.randn(1001, 1)
    compiled = torch.compile(model, backend="tbe", fullgraph=True, options={"cpp_wrapper": cpp_wrapper})
    output, (code,) = run_and_get_code(compiled, ids, weights)
    assert "visit_tiles" in code
    torch.testing.assert_close(output, model(ids, weights))
    ids[1000, 2] = 1 << 40
    with pytest.raises(errors.IdError, match=r"\[1000\] is 1099511627776, but table 'scaled' has 9 rows"):
        compiled(ids, weights)


def test_an_error_in_a_joined_batch_counts_through_the_tables_own_ids(device):
    model, batch = Mixed().to(device), [tensor.to(device) for tensor in mixed_batch([3, 0, 5, 1, 2])]
    batch[1][2, 1] = -4
    with pytest.raises(errors.IdError, match=r"^input.flatten\(\)\[5\] is -4, but table 'many'"):
        tbe.fuse(torch.export.export(model, tuple(batch))).module()(*batch), tbe.check(model)


def test_an_error_says_how_ids_were_permuted():
    table, ids = nn.Embedding(9, 4), torch.tensor([[0, 77, 0], [0, 0, 0]])
    with pytest.raises(errors.IdError, match=r"^input.permute\(1, 0\).flatten\(\)\[2\] is 77, but table '[^']*' has"):
        torch.compile(lambda ids: table(ids).sum(0), backend=Rewritten())(ids)


@pytest.mark.parametrize("size_asserts", [True, False])
@torch.no_grad()
def test_views_of_one_tensor_are_not_guarded_by_its_size(size_asserts):
    model = Mixed()
    options = {"size_asserts": size_asserts}
    compiled = torch.compile(model, backend="tbe", fullgraph=True, dynamic=True, options=options)

    def batch(spare):
        matrix, pairs, _, offsets, _ = mixed_batch([3, 0, 5, 1, 2, 0])
        offsets = torch.cat([torch.zeros(20, dtype=torch.int64), offsets, offsets[: spare[0]]])[20:27]
        return matrix, pairs, torch.randint(7, (30 + spare[1],))[4:15], offsets, torch.rand(11)

    torch.testing.assert_close(compiled(*(first := batch([3, 0]))), model(*first))  # both bases have 30 elements
    with torch.compiler.set_stance("fail_on_recompile" if size_asserts else "default"):
        torch.testing.assert_close(compiled(*(second := batch([1, 5]))), model(*second))


@pytest.mark.parametrize("training", [False, True])
def test_tables_go_onto_huge_pages_and_other_inputs_do_not(monkeypatch, training):
    model, moved, backend = Towers(), [], sys.modules["tbe_inductor.patterns.backend"]
    monkeypatch.setattr(backend, "gather_pages", moved.append)
    monkeypatch.setattr(graphs, "inductor", lambda module, *_: module.forward)
    with torch.set_grad_enabled(training):
        torch.compile(model, backend="tbe", fullgraph=True)(torch.tensor([1, 2]), torch.tensor([3, 4]))
    assert set(moved) == {table.weight for table in stock_tables(model)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_table_of_a_few_megabytes_is_moved_with_its_ends(monkeypatch):
    table, advised = torch.ones(50_000, 16), []
    monkeypatch.setattr(memory, "_advise", lambda start, length, _: advised.append(range(start, start + length)))
    memory.gather_pages(table)
    assert all(any(row.data_ptr() in pages for pages in advised) for row in table[:: 49_999 // 7])
    assert all(pages.start % (2 << 20) == len(pages) % (2 << 20) == 0 for pages in advised)


@pytest.mark.parametrize("skips", [True, False])
@torch.no_grad()
def test_held_tables_are_guarded_against_new_hooks_as_stock_ones_are(monkeypatch, skips):
    model, batch = Towers(), (torch.tensor([1, 2]), torch.tensor([3, 4]))
    tbe.optimize(model, torch.optim.SGD(model.parameters()))
    monkeypatch.setattr(graphs, "inductor", lambda module, *_: module.forward)
    hook = model.city.register_forward_hook(lambda _, __, rows: rows + 1)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=skips):
        compiled = torch.compile(model, backend="tbe", fullgraph=True)
        before = compiled(*batch)
        model.user.register_forward_hook(lambda _, __, rows: rows + 1)
        assert torch.equal(compiled(*batch), before) == skips
        hook.remove()  # one that was there has its guards
        torch.testing.assert_close(compiled(*batch), model(*batch))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item, self.bias = nn.Embedding(9, 4), nn.Embedding(7, 4), nn.Embedding(7, 1)
        self.side, self.city, self.top = nn.Embedding(9, 4), nn.Embedding(5, 2), nn.Linear(4, 1)

    def forward(self, user, item):
        side, city = self.side(user), self.city(user % 5)
        score = (self.user(user) * self.item(item)).sum(1) + self.bias(item).sum(1)
        return score[:, None] + self.top(side) + side.sin().amax(1, keepdim=True) + city.amax(1, keepdim=True)


@pytest.mark.parametrize("cpp_wrapper", [False, slow(True)])
def test_rows_that_are_only_reduced_are_left_to_inductor_and_still_checked(cpp_wrapper):
    model, user, item = Towers(), torch.randint(9, (5000,)), torch.randint(7, (5000,))
    assert tbe.explain(model, user, item).skipped == {}  # a backward needs the rows
    with torch.no_grad():
        report = tbe.explain(model, user, item)
        assert report.fused == [["side", "city"]]
        assert list(report.skipped) == ["user", "item", "bias"]
        assert "only reduced" in report.skipped["user"]

        options = {"cpp_wrapper": cpp_wrapper}
        compiled = torch.compile(model, backend="tbe", fullgraph=True, dynamic=True, options=options)
        output, (code,) = run_and_get_code(compiled, user, item)
        torch.testing.assert_close(output, model(user, item))
        assert cpp_wrapper or "clone" not in code  # of `side`, which is a piece of the lookup's output
        for bad in (-1, 7):
            item[4321] = bad
            with pytest.raises(errors.IdError, match=rf"\[4321\] is {bad}, but table 'item' has 7 rows"):
                compiled(user, item)


@torch.no_grad()
def test_a_package_leaves_them_to_inductor_too_and_checks_their_ids_and_tables(tmp_path):
    def draw(B):
        return torch.randint(9, (B,), dtype=torch.int32), torch.randint(7, (B,))

    model, shapes = Towers(), [{0: torch.export.Dim.DYNAMIC}] * 2
    program = tbe.fuse(torch.export.export(model, draw(5000), dynamic_shapes=shapes))
    assert len(program.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default)) == 3
    options = {"aot_inductor.package_constants_in_so": False, "always_keep_tensor_constants": True}
    path = aoti_compile_and_package(program, package_path=str(tmp_path / "towers.pt2"), inductor_configs=options)
    package, state = aoti_load_package(path), model.state_dict()
    with pytest.raises(RuntimeError, match="was left out of the package"):
        package(*draw(5))
    package.load_constants(state, check_full_update=True, user_managed=True)
    for bad in (-1, 7, 1 << 32):
        user, item = draw(5000)
        item[4321] = bad
        for run in (package, program.module()):
            with pytest.raises((RuntimeError, errors.IdError), match=rf"\[4321\] is {bad}, but table 'item' has 7"):
                run(user, item)
    for B in (0, 1, 77):
        torch.testing.assert_close(package(*(batch := draw(B))), model(*batch))
    package.load_constants({"item.weight": torch.ones(2, 4)}, check_full_update=False, user_managed=True)
    with pytest.raises(RuntimeError, match=r"Table 'item' has shape \(2, 4\), but must have shape \(7, 4\)"):
        package(*draw(5))


@torch.no_grad()
def test_so_is_a_sequence_that_is_only_combined_with_other_tensors():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.past, self.stored, self.joined = (nn.Embedding(9, 4) for _ in range(4))
            self.top = nn.Linear(4, 1)

        def forward(self, item, history):
            query, past, stored = self.query(item)[:, None], self.past(history), self.stored(history)
            return self.top(torch.cat([past, query * past, stored * 2, self.joined(history)], 1)), self.top(stored)

    model, batch = Attention(), (torch.randint(9, (6,)), torch.randint(9, (6, 3)))
    assert list(tbe.explain(model, *batch).skipped) == ["past"]
    compiled = torch.compile(model, backend=Rewritten(), fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*batch), model(*batch))
