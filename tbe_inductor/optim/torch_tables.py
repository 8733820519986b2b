"""The tables of a `torch.optim` optimizer, with their state in torch's form, and the kernels that step them."""

import array
import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ShapeError, SlowPathWarning
from ..launch import SweepPlan, Target
from ..memory import empty_table
from ..ops import held
from ..runtime.backward_queue import new_handle
from ..runtime.commit import Commit, at_once, committing_launcher, restoring
from ..runtime.loader import backend_setting
from ..runtime.update import Updater
from ..spec import TableSpec
from ..templates import RowType, Sweep
from . import formulas
from .formulas import Formula
from .ownership import AnyTable, ParameterBinding, until_deleted

Group = Mapping[str, Any]
_AWAKE = 0.5  # the stamp of a row that is awake before the first step
_OFTEN = 20  # steps in a row


class TorchTable(ParameterBinding):
    """In a `torch.optim` optimizer."""

    formula: Formula | None = None  # of its last fused step; None while torch steps it
    decays: Mapping[str, float] = {}  # that sleeping rows are missing
    stamps: Tensor | None = None
    identity: object = None  # of all that its targets were made from
    shown_at: float | None = None  # the step after which the program last saw its state, until it is stepped eagerly
    shown_in_a_row: int = 0

    def __init__(self, optimizer: Any, number: int, tables: list[AnyTable]) -> None:
        super().__init__(optimizer, tables)
        self.number = number
        self.hold_weakly()

    @property
    def spec(self) -> TableSpec:
        return TableSpec(self.name, self.weight.shape[0], self.weight.shape[1], "sum", None)

    @property
    def tables_of_optimizer(self) -> "TorchTables":
        return self.optimizer._tbe

    def lose(self, module: AnyTable) -> None:
        """To another optimizer. If this one still has the Parameter, torch steps it."""
        self.optimizer._tbe.drop(self)


class TorchTables:
    """What the handle of an optimizer that `tbe.optimize` has seen names."""

    def __init__(self, optimizer: Any, formula: Any, touched_only: bool) -> None:
        self._optimizer, self.formula, self.touched_only = until_deleted(optimizer, "_tbe"), formula, touched_only
        self.state = vars(optimizer)["state"]  # as it is stored, without the decay that sleeping rows have missed
        self.attributes = vars(optimizer)
        self.handle = new_handle(self)
        self.tables: list[TorchTable] = []
        self.by_weight: dict[int, TorchTable] = {}
        self.companions: list[Any] = []  # the `tbe.optim` optimizers that it steps too
        self.added: list[Tensor] = []  # their tables that the last group has been given
        self.retakes: dict[int, Callable[[Any], None]] = {}  # each repeats the line for one model
        self.is_private = False  # whether torch or we are the ones to read `optimizer.state`
        self.counts: dict[Tensor, Tensor] = {}  # the steps of each Parameter, where torch does not count them
        self.version = 0  # changes with anything that a traced step has taken for granted
        self.formulas: list[Formula] = []  # of each group, in a traced step
        self.sweeps: dict[int, tuple[Target, bool]] = {}
        self.updater = Updater()
        self.lock = threading.RLock()  # threads that share the optimizer step in turn
        self._sweep_plans: dict[object, SweepPlan] = {}

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def privately(self, work: Callable[[], None]) -> None:
        steps: list[Callable[[], None]] = [functools.partial(setattr, self, "is_private", True), work]
        restoring(functools.partial(at_once, steps), functools.partial(setattr, self, "is_private", self.is_private))

    @torch.compiler.disable
    def show_state(self) -> None:
        """Makes the state what torch's would be, and wakes all rows, as the program may go on to change it."""
        for table in () if self.is_private else self.by_weight.values():
            if table.stamps is None or (count := self._count(table)) is None or count == table.shown_at:
                continue
            self.catch_up(table)
            table.stamps.fill_(max(count, _AWAKE))
            table.shown_at, table.shown_in_a_row = count, table.shown_in_a_row + 1

    def add(self, modules: list[AnyTable]) -> TorchTable:
        table = TorchTable(self.optimizer, len(self.tables), modules)
        self.tables.append(table)
        self.by_weight[id(table.weight)] = table
        self.version += 1
        return table

    def drop(self, table: TorchTable) -> None:
        self.hand_back(table)
        self.by_weight.pop(id(table.weight), None)
        self.version += 1

    def formula_of(self, group: Group) -> Formula:
        return formulas.interned(self.formula, formulas.Flags.of(group), self.touched_only)

    def current_row_types(self, for_sweep: bool = False) -> dict[int, RowType]:
        """For a review."""
        return {
            table.number: RowType(weight.shape[1], weight.dtype, formula.rule(weight.shape[1], for_sweep))
            for table, weight, formula in self._with_formulas()
            if formula.sweeps or not for_sweep
        }

    def current_sweeps(self, backend: str) -> list[Sweep]:
        row_types = self.current_row_types(for_sweep=True)
        found = [(table.number, formula) for table, _, formula in self._with_formulas() if formula.sweeps]
        return [Sweep(backend, row_types[number], formula.flags.weight_decay) for number, formula in found]

    def obstacle(self, table: TorchTable, group: Group) -> str:
        """What keeps the kernels from stepping this table, whatever its gradient."""
        weight = table.weight
        if weight.dtype != torch.float32:
            return f"it is {weight.dtype}, in which torch also keeps its state"
        if weight.device.type not in ("cpu", "cuda") or not weight.is_contiguous():
            return f"it is on {weight.device}, or is not contiguous"
        if group.get("differentiable") or any(isinstance(beta, Tensor) for beta in group.get("betas", ())):
            return "its group is differentiable, or has tensors for betas"
        return ""

    def count_of(self, weight: Tensor) -> Tensor:
        """A 0-d tensor of the steps that it has had. Dynamo traces this."""
        return self.state[weight]["step"] if self.formula.counts_steps else self.counts[weight]

    def tensors(self, numbers: Sequence[int]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """These tables' weights, state and seeds, as the op `update` takes them. Dynamo traces this."""
        tables = [self.tables[number] for number in numbers]
        return [table.weight for table in tables], [tensor for table in tables for tensor in self._state(table)], []

    @torch.inference_mode(False)
    def init_state(self, weight: Tensor, group: Group, formula: Formula) -> bool:
        """Makes what torch would at a Parameter's first step. Returns whether it has had none."""
        names = formula.state()
        state = self.state[weight] if names else {}
        is_new = all(state.get(name) is None for name in names)
        if not formula.counts_steps:
            count = self.counts.setdefault(weight, torch.tensor(float(not is_new), device="cpu"))
            if is_new and names:
                count.zero_()
        elif not isinstance(state.get("step"), Tensor):  # SparseAdam has an int
            device = weight.device if group.get("fused") or group.get("capturable") else "cpu"
            state["step"] = torch.tensor(float(state.get("step", 0)), dtype=torch.float32, device=device)
        for name in names:
            if state.get(name) is None:
                initial = group.get("initial_accumulator_value", 0)
                state[name] = empty_table(tuple(weight.shape), weight.dtype, weight.device).fill_(initial)
            elif state[name].is_sparse or not state[name].is_contiguous() or state[name].device != weight.device:
                state[name] = state[name].to_dense().contiguous().to(weight.device)
        return is_new

    def make_ready(self, table: TorchTable, group: Group, formula: Formula, decays: Mapping[str, float]) -> None:
        """Sees to the table's state and targets."""
        weight = table.weight
        if table.shown_at is None:
            table.shown_in_a_row = 0
        elif table.stamps is not None:
            table.stamps.fill_(self._count(table) or _AWAKE)  # which may have been reset
        if table.shown_in_a_row == _OFTEN:
            message = f"optimizer.state is read after every step, which costs a pass over table {table.spec.name!r}."
            warnings.warn(message, SlowPathWarning, stacklevel=2)
        table.shown_at = None
        if table.formula is formula and table.decays == decays and table.identity == self._identity(table):
            return
        table.identity = None  # until all that follows is done
        self.version += 1
        self.catch_up(table)
        is_new = self.init_state(weight, group, formula)
        if not formula.has_stamps:
            table.stamps = None
        elif is_new or table.stamps is None or table.formula is not formula:
            table.stamps = _new_stamps(weight, self.count_of(weight), 0 if is_new else _AWAKE)
        else:
            table.stamps = table.stamps.to(weight.device)
        table.formula, table.decays = formula, decays
        state, dim = self._state(table), weight.shape[1]
        if wrong := [name for name, own in zip(formula.state(), state, strict=False) if not _is_like(own, weight)]:
            table.formula = None
            raise ShapeError(
                f"The optimizer's state {wrong} of table {table.spec.name!r} is not of its shape and dtype."
            )
        target = Target(weight, formula.rule(dim), None, state, None, table.number * (len(formula.options) + 1))
        self.updater.retarget({table.number: target})
        self.sweeps.pop(table.number, None)
        if formula.sweeps:
            self.sweeps[table.number] = target._replace(rule=formula.rule(dim, True)), formula.flags.weight_decay
        self._sweep_plans.clear()
        table.identity = self._identity(table)

    def hypers(self, numbers: Mapping[int, Sequence[Any]]) -> Tensor:
        """For each table that is due: its group's numbers, and then the step that it is about to take."""
        width, counts = len(self.formula.options), [self.count_of(self.tables[n].weight) for n in numbers]
        values = array.array("d")  # torch.tensor() is slow on lists
        for number in range(len(self.tables)):
            values.extend([*numbers.get(number, [0] * width), 1])
        device = counts[0].device
        hypers = torch.frombuffer(values, dtype=torch.float64).to(device, non_blocking=True)
        due = slice(None) if len(numbers) == len(self.tables) else list(numbers)
        hypers.view(-1, width + 1)[due, -1] += torch.stack([c if c.device == device else c.to(device) for c in counts])
        return hypers

    def prepare(self, numbers: Sequence[int], grads: Sequence[Tensor], hypers: Tensor, commit: Commit) -> None:
        """Does all that can fail, and leaves the launches to `commit`."""
        tables = [self.tables[number] for number in numbers]
        gradients = held.gradients_of(
            (t.number, t.spec, t.weight.device, g) for t, g in zip(tables, grads, strict=True)
        )
        on_device = {device: hypers.to(device, non_blocking=True) for device in {t.weight.device for t in tables}}
        self.updater.prepare(gradients, on_device.__getitem__, commit)
        for device, own in on_device.items():
            swept = tuple(t.number for t in tables if t.number in self.sweeps and t.weight.device == device)
            if swept and (key := (swept, backend_setting())) not in self._sweep_plans:
                self._sweep_plans = {
                    **dict(list(self._sweep_plans.items())[-64:]),
                    key: self._sweep_plan(swept, device),
                }
            if swept:
                commit.launch(self._sweep_plans[key].launcher, functools.partial(self._sweep_plans[key].run, own))

    def apply(self, numbers: Sequence[int], grads: Sequence[Tensor], hypers: Tensor) -> None:
        """The host's part of a traced step."""
        for number, grad in zip(numbers, grads, strict=True):
            held.warn_if_dense(self.tables[number].spec, grad, self.touched_only)
        commit = Commit()
        self.prepare(numbers, grads, hypers, commit)
        commit.apply()

    def catch_up(self, table: TorchTable) -> None:
        """Gives sleeping rows the decay that they have missed, so that the state is what torch's would be."""
        state = self.state.get(table.weight, {})
        if table.stamps is None or not table.decays or not isinstance(state.get("step"), Tensor):
            return
        count = state["step"].to(table.stamps.device)
        missed = (count - table.stamps.abs()).clamp_(min=0)
        factors = [(state[name], decay ** missed.double()) for name, decay in table.decays.items() if name in state]
        calls = [functools.partial(own.detach().mul_, f.float().to(own.device)[:, None]) for own, f in factors]
        stamps = torch.where(table.stamps > 0, count.clamp(min=_AWAKE), -count)
        at_once([*calls, functools.partial(table.stamps.copy_, stamps)])

    def hand_back(self, table: TorchTable, is_replaced: bool = False) -> None:
        """Lets torch step or load the table."""
        if table.formula is not None:
            self.version += 1
            if not is_replaced:
                self.catch_up(table)
            if self.formula is formulas.SparseAdam and "step" in (state := self.state.get(table.weight, {})):
                state["step"] = int(state["step"])
            table.formula = table.stamps = table.identity = None
            self.updater.targets.pop(table.number, None)
            self.updater.retarget({})
            self.sweeps.pop(table.number, None)

    def _count(self, table: TorchTable) -> float | None:
        count = self.state.get(table.weight, {}).get("step", self.counts.get(table.weight))
        return None if count is None else float(count)

    def _with_formulas(self) -> list[tuple[TorchTable, Tensor, Formula]]:
        pairs = [(weight, group) for group in self.optimizer.param_groups for weight in group["params"]]
        return [(self.by_weight[id(w)], w, self.formula_of(group)) for w, group in pairs if id(w) in self.by_weight]

    def _sweep_plan(self, numbers: Sequence[int], device: torch.device) -> SweepPlan:
        return SweepPlan(committing_launcher(device), [self.sweeps[number] for number in numbers])

    def _state(self, table: TorchTable) -> list[Tensor]:
        state = [self.state[table.weight][name] for name in table.formula.state()]  # type: ignore[union-attr]
        return state if table.stamps is None else [*state, table.stamps]

    def _identity(self, table: TorchTable) -> object:
        # The targets keep these tensors alive, so another cannot take the id of one.
        tensors = [table.weight, *self.state.get(table.weight, {}).values()]
        return table.weight.shape, [(id(t), t.data_ptr()) for t in tensors if isinstance(t, Tensor) and not t.is_sparse]


@torch.inference_mode(False)
def _new_stamps(weight: Tensor, count: Tensor, least: float) -> Tensor:
    return empty_table((len(weight),), torch.float32, weight.device).copy_(count).clamp_(min=least)


def _is_like(state: Tensor, weight: Tensor) -> bool:
    return (state.shape, state.dtype) == (weight.shape, weight.dtype)
