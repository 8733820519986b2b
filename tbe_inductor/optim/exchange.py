"""DDP for held gradients. Its reducer is built anew without the tables, and ranks exchange ids and row gradients."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import binding
from .._compat import distributed, graphs
from ..ops import held, owners, penalty, replicated
from ..ops.parts import Call, Part
from ..runtime.end_of_pass import defer
from ..spec import TableSpec

_NONE, _DENSE = -1, -2


def watch_ddp(model: nn.Module) -> None:
    """Finds the DDP that wraps `model`, or will."""
    _watch_construction()
    graphs.spare_from_ddp_cuts(owners.of)  # a cut lets the reducer start early, and the tables leave it
    for module in model.modules():
        _meet(module)
    if distributed.is_running() and not isinstance(model, DistributedDataParallel):
        _Probe(model)


class _Probe:
    """Looks, at a model's first call, for a DDP that had wrapped it before `tbe.optimize`, as Lightning's has."""

    def __init__(self, model: nn.Module) -> None:
        self.hook = model.register_forward_pre_hook(self)

    def __call__(self, model: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            _meet_active()
        elif torch.is_grad_enabled():
            self.hook.remove()
            _meet_active()


@torch.compiler.assume_constant_result
def _meet_active() -> None:
    """Its forward has begun, but its reducer has yet to be told of the backward."""
    if (ddp := distributed.active_ddp()) is not None and "_tbe" not in vars(ddp):
        _Exchange(ddp).choose()


@functools.cache
def _watch_construction() -> None:
    def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child and any(map(_is_ours, child.parameters())):
            _meet(parent)

    register_module_module_registration_hook(on_registration)


def _meet(module: nn.Module) -> None:
    if isinstance(module, DistributedDataParallel) and "_tbe" not in vars(module):
        _Exchange(module)


def _is_ours(weight: Tensor) -> bool:
    return (
        (owner := owners.of(weight)) is not None
        and not owner.is_rule
        and (owner.touched_only or owner.is_keyed or not owners.is_tiny(weight))
    )


@dataclasses.dataclass
class _Used:
    """DDP looks into a dataclass for the tensors that a forward has used, and passes it on as it is."""

    tensor: Tensor


class _Exchange:
    """Averages the tables' gradients at the end of each backward that DDP synchronises."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp: Any = weakref.ref(ddp)
        self.candidates: list[Tensor] | None = None
        self.asked: list[bool] = []  # whether this rank would exchange each of them
        self.tables: list[Tensor] = []  # those that all ranks do
        self.is_sparse: list[bool] = []
        self.anchor: Tensor | None = None  # stands in for them in the reducer, which has to hear of every backward
        self.is_due = self.is_refused = False
        self.hooks: list[Any] = []
        methods = {name: functools.partial(self._give_back, name) for name in distributed.NEED_ALL_PARAMETERS}
        before, after = distributed.AROUND_FORWARD
        methods |= {before: functools.partial(self._before, before), after: functools.partial(self._after, after)}
        binding.bind(ddp, _tbe=self, **methods)

    @torch.compiler.disable
    def _before(self, method: str, *args: Any, **kwargs: Any) -> Any:
        ddp = self.ddp()
        self.choose()
        return getattr(type(ddp), method)(ddp, *args, **kwargs)

    @torch.compiler.disable
    def _after(self, method: str, output: Any) -> Any:
        ddp = self.ddp()
        is_synchronised = bool(self.tables) and torch.is_grad_enabled() and ddp.require_backward_grad_sync
        self.is_due |= is_synchronised
        if is_synchronised and self.anchor is not None:
            return getattr(type(ddp), method)(ddp, (output, _Used(self.anchor + 0)))[0]
        return getattr(type(ddp), method)(ddp, output)

    def _give_back(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """A communication hook has to see every gradient, and a rank that has joined shadows only DDP's own calls."""
        ddp, self.is_refused = self.ddp(), True
        self._take(ddp, [])
        return getattr(type(ddp), method)(ddp, *args, **kwargs)

    def choose(self) -> None:
        """Takes the tables that all ranks can exchange. Only a forward that trains is sure to run on each."""
        ddp = self.ddp()
        if self.is_refused or not torch.is_grad_enabled() or not ddp.require_backward_grad_sync:
            return
        if self.candidates is None:
            self.candidates = [own for own in distributed.averaged_by(ddp) if own.dim() == 2]
            self.is_refused = not distributed.is_plain(ddp)
        flags = [not self.is_refused and _is_ours(own) for own in self.candidates]
        if flags != self.asked:
            self.asked = flags
            agreed = torch.tensor(flags, dtype=torch.int32, device=ddp.device)
            dist.all_reduce(agreed, dist.ReduceOp.MIN, ddp.process_group)
            self._take(ddp, [own for own, flag in zip(self.candidates, agreed.tolist(), strict=True) if flag])

    def _take(self, ddp: Any, tables: list[Tensor]) -> None:
        replicated.leave_to_reducer(ddp, but=tables)
        if not tables and not self.tables:
            return
        for hook in self.hooks:
            hook.remove()
        parameters, self.tables = distributed.averaged_by(ddp), tables
        # Otherwise every rank gives every other Parameter a gradient.
        may_be_idle = ddp.find_unused_parameters or ddp.static_graph or len(parameters) == len(tables)
        self.anchor = tables[0].new_zeros(1).requires_grad_() if tables and may_be_idle else None
        self.is_sparse = distributed.rebuild_reducer(ddp, tables, self.anchor)
        note = functools.partial(_note_gradient, weakref.ref(self))
        self.hooks = [own.register_post_accumulate_grad_hook(note) for own in parameters if tables]

    def note_gradient(self) -> None:
        """The first of a pass tells the reducer of it, whichever Parameters this rank has used."""
        if self.is_due:
            self.is_due = False
            defer(self._finish, None)
            if self.anchor is not None:
                self.anchor.backward(torch.zeros_like(self.anchor))

    @torch.no_grad()
    def _finish(self, _: object) -> None:
        _average(self.tables, self.is_sparse, self.ddp().process_group)


@torch.compiler.disable
def _note_gradient(exchange: weakref.ref[_Exchange], _: Tensor) -> None:
    if alive := exchange():
        alive.note_gradient()


def _average(tables: Sequence[Tensor], is_sparse: Sequence[bool], group: Any) -> None:
    ranks, grads, device = group.size(), [weight.grad for weight in tables], tables[0].device
    penalties = [grad.content.penalties if isinstance(grad, held.HeldGradient) else () for grad in grads]
    for grad, found in zip(grads, penalties, strict=True):
        if found and not found[0].basis.is_current:
            held.ordinary(grad)  # type: ignore[arg-type]
    rows = [None if grad is None or held.dense_cause(grad) else held.rows_of(grad) for grad in grads]
    pairs = zip(grads, rows, strict=True)
    own = [_NONE if grad is None else _DENSE if found is None else len(found[0]) for grad, found in pairs]
    own += [sum(power.power for power in found) for found in penalties]  # 1, 2 or both
    gathered = replicated.gather(torch.tensor(own, device=device), group).T.tolist()
    counts, powers = gathered[: len(tables)], [functools.reduce(operator.or_, own) for own in gathered[len(tables) :]]
    if any(powers):
        factors = penalty.factors(penalties, device) / ranks
        dist.all_reduce(factors, group=group)
    for weight, grad, of_ranks in zip(tables, grads, counts, strict=True):
        if _DENSE in of_ranks:
            total = torch.zeros_like(weight) if grad is None else held.ordinary(grad).to_dense()
            dist.all_reduce(total.div_(ranks), group=group)
            weight.grad = total
    small = [t for t, of_ranks in enumerate(counts) if _DENSE not in of_ranks and max(of_ranks) != _NONE]
    if not small:
        return
    lengths = [[max(counts[t][rank], 0) for t in small] for rank in range(ranks)]
    dims = [tables[t].shape[1] for t in small]
    areas = [[length * dim for length, dim in zip(of_rank, dims, strict=True)] for of_rank in lengths]
    entries = [entry for t in small if (entry := rows[t]) is not None]
    ids = _exchange([ids for ids, _ in entries], lengths, tables[0].new_empty(0, dtype=torch.int64), group)
    values = _exchange([v.flatten() for _, v in entries], areas, tables[0].new_empty(0, dtype=torch.float32), group)
    for t, dim, own_ids, own_values in zip(small, dims, ids, values, strict=True):
        weight, owner = tables[t], owners.of(tables[t])
        spec = TableSpec(owner.name if owner else "", len(weight), dim)
        part = Part(Call.of_rows(spec, own_ids, own_values.view(-1, dim) / ranks), 0)
        totals = {own.power: own.total for own in penalties[t]}
        averaged = [
            penalty.Penalty(penalty.Basis.of(weight), p, factors[t, p - 1].float(), totals.get(p))
            for p in (1, 2)
            if p & powers[t]
        ]
        content = held.Content(spec, is_sparse[t] and not averaged, (part,), penalties=tuple(averaged))
        weight.grad = held.HeldGradient(content, weight.dtype, weight.device)


def _exchange(pieces: list[Tensor], sizes: list[list[int]], none: Tensor, group: Any) -> list[Tensor]:
    """For each table, the pieces of all ranks in turn. `sizes` is by rank and then by table."""
    gathered = replicated.gather(torch.cat([none, *pieces]), group, max(1, *map(sum, sizes)))
    by_rank = [flat[: sum(own)].split(own) for flat, own in zip(gathered, sizes, strict=True)]
    return [torch.cat(of_table) for of_table in zip(*by_rank, strict=True)]
