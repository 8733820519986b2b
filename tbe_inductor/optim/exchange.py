"""DDP for held gradients. It is told to leave the tables alone, and ranks exchange ids and row gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import distributed, engine
from ..errors import UsageError
from ..ops import held
from ..ops.parts import Call, Part
from ..runtime import backward_queue
from .torch_tables import TorchTable

_NONE, _DENSE = -1, -2


class IgnoredByDDP(list[str]):
    """The names that DDP skips in a model. The tables are among them only for a DDP that is being constructed."""

    def __init__(self, names: Sequence[str], tables: Sequence[TorchTable]) -> None:
        super().__init__(names)
        self.tables = list(tables)

    def __iter__(self) -> Iterator[str]:
        given, found = self.copy(), distributed.constructing_ddp()
        if found is None:
            return iter(given)
        named = list(found.module.named_parameters(remove_duplicate=False))
        trained = {id(parameter) for name, parameter in named if parameter.requires_grad and name not in given}
        tables = [table for table in self.tables if id(table.weight) in trained and table.tables[0].owner is table]
        if len(tables) == len(trained):  # DDP refuses a module in which it has nothing to average
            tables = sorted(tables, key=lambda table: table.weight.numel())[1:]
        ours = {id(table.weight) for table in tables}
        if tables:
            dense = next(parameter for _, parameter in reversed(named) if id(parameter) in trained - ours)
            _Exchange(found.ddp, tables, dense)
            for table in tables if found.init_sync else ():
                dist.broadcast(table.weight.detach(), group=found.ddp.process_group, group_src=0)
        return iter([*given, *(_TableName(name) for name, parameter in named if id(parameter) in ours)])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (self.copy(),)


class _TableName(str):
    """In a copy of the DDP, whose tables are stock ones, it names nothing."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, ()


class _Exchange:
    """Averages the tables' gradients at the end of each backward that DDP synchronises."""

    def __init__(self, ddp: Any, tables: Sequence[TorchTable], dense: Tensor) -> None:
        self.group = ddp.process_group
        self.tables, self.is_due = tables, False
        distributed.AfterForward(ddp, self._note_forward)
        # The dense one is for a rank that has looked nothing up.
        for weight in (dense, *(table.weight for table in tables)):
            weight.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_forward(self, ddp: Any) -> None:
        if distributed.is_joining(ddp):
            raise UsageError("DDP's join() cannot exchange rows. Put tbe.optimize() after the wrapping.")
        self.is_due |= torch.is_grad_enabled() and ddp.require_backward_grad_sync

    @torch.compiler.disable
    def _note_gradient(self, _: object = None) -> None:
        if self.is_due:
            backward_queue.defer(self._finish, ())

    @torch.no_grad()
    def _finish(self, _: object) -> None:
        if engine.is_nested():
            engine.in_outer_pass(self._note_gradient)
            return
        self.is_due, ranks = False, self.group.size()
        grads, device = [table.weight.grad for table in self.tables], self.tables[0].weight.device
        rows = [None if grad is None or held.dense_cause(grad) else held.rows_of(grad) for grad in grads]
        pairs = zip(grads, rows, strict=True)
        own = [_NONE if grad is None else _DENSE if found is None else len(found[0]) for grad, found in pairs]
        gathered = self._gather(torch.tensor(own, device=device), len(own))
        counts = torch.stack(gathered, dim=1).tolist()
        small = [t for t, of_ranks in enumerate(counts) if _DENSE not in of_ranks and max(of_ranks) != _NONE]
        for table, grad, of_ranks in zip(self.tables, grads, counts, strict=True):
            if _DENSE in of_ranks:
                total = torch.zeros_like(table.weight) if grad is None else held.ordinary(grad).to_dense()
                dist.all_reduce(total.div_(ranks), group=self.group)
                table.weight.grad = total
        if not small:
            return
        lengths = [[max(counts[t][rank], 0) for t in small] for rank in range(ranks)]
        dims = [self.tables[t].weight.shape[1] for t in small]
        areas = [[length * dim for length, dim in zip(of_rank, dims, strict=True)] for of_rank in lengths]
        found = [entry for t in small if (entry := rows[t]) is not None]
        ids = self._exchange([ids for ids, _ in found], lengths, torch.int64)
        values = self._exchange([values.flatten() for _, values in found], areas, torch.float32)
        for t, dim, own_ids, own_values in zip(small, dims, ids, values, strict=True):
            table = self.tables[t]
            part = Part(Call.of_rows(table.spec, own_ids, own_values.view(-1, dim) / ranks), 0)
            content = held.Content(table.spec, table.tables[0].is_sparse, (part,))
            table.weight.grad = held.HeldGradient(content, table.weight.dtype, table.weight.device)

    def _exchange(self, pieces: list[Tensor], sizes: list[list[int]], dtype: torch.dtype) -> list[Tensor]:
        """For each table, the pieces of all ranks in turn. `sizes` is by rank and then by table."""
        none = torch.empty(0, dtype=dtype, device=self.tables[0].weight.device)
        gathered = self._gather(torch.cat([none, *pieces]), max(1, *map(sum, sizes)))
        by_rank = [flat[: sum(own)].split(own) for flat, own in zip(gathered, sizes, strict=True)]
        return [torch.cat(of_table) for of_table in zip(*by_rank, strict=True)]

    def _gather(self, own: Tensor, length: int) -> list[Tensor]:
        padded = nn.functional.pad(own, (0, length - len(own)))
        gathered = [torch.empty_like(padded) for _ in range(self.group.size())]
        dist.all_gather(gathered, padded, group=self.group)
        return gathered
