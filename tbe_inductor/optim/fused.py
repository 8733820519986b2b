"""The base class of every fused optimizer."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _compat, stored
from .._compat import distributed, engine
from ..errors import ArgumentTypeError, ConfigError, UsageError
from ..modules.keyed_table import check_before_loading
from ..rules import State
from ..runtime import bounds, cache
from ..spec import check_choice
from . import by_id, checkpoint, settings, stepping, traced
from .discovery import as_list, by_weight, excluded_tables, find_tables, module_of
from .replicas import refuse_fsdp
from .rule_engine import Member, RuleEngine, check_tables
from .tracing import check_declarations

_PICKLE_VERSION = 2


class FusedOptimizer(torch.optim.Optimizer):
    """Takes over the tables in `params`, and updates each touched row once in each `step()`.

    The built-in optimizers have its methods, and take `params` and the keywords below. Their `lr`, `eps`, `betas`
    and `momentum` mean what they do in `torch.optim`.

    A subclass names its state in `elementwise_state` and `rowwise_state`, passes its hyperparameters as `defaults`,
    and writes `update`. These three hooks are provisional.

    Args:
        params: A module, a list of modules, or parameter groups whose "params" are modules.
        defaults: The subclass's hyperparameters, "lr" among them. A subclass that lists "weight_decay" here applies
            it itself; for any other it is applied around `update`.
        weight_decay: How fast a row decays. Only the rows that were looked up do.
        weight_decay_mode: "l2" adds `weight_decay * row` to the gradient. "decoupled" subtracts
            `lr * weight_decay * row` from the row.
        max_gradient: Clamps each element of the output's gradient, before it is summed into rows.
        max_norm: Scales an updated row down to this L2 norm, if it is longer.
        stochastic_rounding: Whether float16 and bfloat16 rows are rounded without bias, or to nearest.
        in_backward: Whether the step runs by itself at the end of each `backward()`.
        exclude: Modules whose tables are left alone.
        **unknown: Refused, with a list of the options that there are.
    """

    elementwise_state: ClassVar[Sequence[str]] = ()
    rowwise_state: ClassVar[Sequence[str]] = ()

    # GradScaler then always calls step(), and leaves its scale and its verdict on the optimizer.
    _step_supports_amp_scaling = True
    # `apply_optimizer_in_backward` constructs one for a bare Parameter. It trains nothing: a sharder takes its place.
    _awaits_sharder = False
    _zero_grad_is_noop: ClassVar[bool] = False  # whether a gradient of zero leaves a row and its state as they are

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        defaults: Mapping[str, Any],
        *,
        weight_decay: float = 0.0,
        weight_decay_mode: str = "l2",
        max_gradient: float | None = None,
        max_norm: float | None = None,
        stochastic_rounding: bool = True,
        in_backward: bool = False,
        exclude: nn.Module | Iterable[nn.Module] = (),
        **unknown: Any,
    ) -> None:
        options = {
            "weight_decay": weight_decay,
            "weight_decay_mode": weight_decay_mode,
            "max_gradient": max_gradient,
            "max_norm": max_norm,
            "stochastic_rounding": stochastic_rounding,
            **defaults,
        }
        self._refuse_unknown(unknown, [*options, "in_backward", "exclude"])
        check_choice("in_backward", in_backward, (False, True))
        check_declarations(self, defaults, weight_decay, weight_decay_mode)
        self._declared_state = (
            *(State(name, False) for name in self.elementwise_state),
            *(State(name, True) for name in self.rowwise_state),
        )
        self._decays_itself = "weight_decay" in defaults
        self._options = tuple(options)
        self._excluded = excluded_tables(exclude)
        self._in_backward = in_backward
        self._tbe = RuleEngine(self)
        self._new: list[tuple[Member, list[Any]]] = []  # until all groups have been found good
        if distributed.is_being_applied_in_backward(params):
            self._awaits_sharder = True
            settings.read(options, self._options)
        groups = as_list(params)
        super().__init__(
            groups if groups and all(isinstance(g, dict) for g in groups) else [{"params": groups}], options
        )
        self._take(vars(self).pop("_new"))

    def update(self, weight: Tensor, grad: Tensor, state: SimpleNamespace, hyper: SimpleNamespace) -> Tensor:
        """Returns one row's new value, and assigns to `state`. It is traced into the kernel, not run for each row.

        Args:
            weight: The row, float32 of shape `[D]`.
            grad: The sum of its gradients, `[D]`.
            state: An attribute for each declared state, zero at first: `[D]` if elementwise, `[]` if rowwise.
            hyper: The group's options, each number as a 0-d tensor, and `step`, which is 1 at the first update.
        """
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._awaits_sharder:
            super().add_param_group(param_group)
            return
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise ArgumentTypeError('A parameter group must be a dict whose "params" are modules.')
        self._refuse_unknown(param_group, ["params", "name", "initial_lr", *self._options])
        tables = [table for table in find_tables(param_group["params"]) if table not in self._excluded]
        refuse_fsdp((table.name, module_of(table)) for table in tables)
        all_tied, new = by_weight(tables), []
        if not all_tied:
            raise ConfigError(f"{type(self).__name__} found no table to train, of a tbe module or a stock one.")
        for module in as_list(param_group["params"]):
            check_before_loading(module)
        for tied in all_tied:
            check_tables(tied)
            new.append((Member.of(tied[0].name, len(self.param_groups), tied[0].weight, tied), tied))
        taken = {id(weight) for group in self.param_groups for weight in group["params"]}
        if twice := [member.owner.name for member, _ in new if id(member.weight) in taken]:
            raise ConfigError(f"The tables {twice} are in two parameter groups. List each table in one.")
        group = {**self.defaults, **param_group, "params": [member.weight for member, _ in new]}
        shape = settings.read(group, self._options).shape
        for weight in group["params"]:
            self._tbe.rule(shape, weight)
        super().add_param_group(group)
        self._new.extend(new) if "_new" in vars(self) else self._take(new)

    def _take(self, new: Sequence[tuple[Member, Sequence[Any]]]) -> None:
        stepping.teach_dynamo()
        self._tbe.take(new)

    profile_hook_step = staticmethod(stepping.with_hooks)  # type: ignore[assignment]

    @engine.only_inlined
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the tables' `.grad`s, and drops them."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        if traced.is_whole_step() and not hasattr(self, "found_inf"):
            traced.step(self._tbe)
        else:
            self._step()
        return loss

    @engine.only_inlined
    def zero_grad(self, set_to_none: bool = True) -> None:
        if traced.is_whole_step():
            for weight in self._tbe.parameters():
                weight.grad = None
        else:
            self._zero_grad()

    @torch.compiler.disable
    def _step(self) -> None:
        # Popped, since GradScaler would leave them behind if this raised, and put back for it to delete if not.
        scaler = {name: vars(self).pop(name) for name in ("grad_scale", "found_inf") if name in vars(self)}
        if self._awaits_sharder:
            raise UsageError(
                f"apply_optimizer_in_backward({type(self).__name__}, ...) takes effect only in a sharder of "
                "tbe_inductor.interop.torchrec. For a model that is not sharded, construct the optimizer on its module."
            )
        if scaler and self._in_backward:
            raise UsageError(
                "GradScaler needs an optimizer constructed with in_backward=False. With in_backward=True, "
                "backward() has already changed the tables, using the scaled gradients."
            )
        _compat.note_step(self)
        if scaler and not stepping.unscale(self._tbe.grads(), **scaler):
            self._tbe.drop_gradients()
        self._tbe.step()
        vars(self).update(scaler)  # type: ignore[arg-type]

    @torch.compiler.disable
    def _zero_grad(self) -> None:
        self._tbe.drop_gradients()

    def _has_plain_step(self) -> bool:
        """Whether `step()` does nothing but apply the gradients."""
        is_inherited = inspect.unwrap(type(self).step) is inspect.unwrap(FusedOptimizer.step)
        return is_inherited and "step" not in vars(self) and not stepping.is_observed(self, cache.count_hooks())

    def release(self) -> None:
        """Gives the tables back to autograd, so that they get gradients again. This optimizer is then of no use."""
        self._tbe.release()

    def state_dict(self) -> dict[str, Any]:
        bounds.synchronise(self._tbe.parameters())
        state_dict = {**checkpoint.header(self._tbe), **super().state_dict()}
        by_id.pack_state_dict(self, state_dict)
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict()` returned. If any of it does not fit, it raises and changes nothing."""
        # It copies into the existing state, since torch would cast state to the table's dtype.
        state_dict = checkpoint.by_number(self._tbe, state_dict)
        copies, state = checkpoint.check(self._tbe, state_dict), self.state
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        self.state, self._tbe.seed = state, state_dict["seed"]
        with torch.no_grad():
            for own, saved in copies:
                own.copy_(saved)
        self._tbe.upkeep.load(state_dict["state"])

    def __getstate__(self) -> dict[str, Any]:
        # `step` may be a wrapper around this instance. Rules and plans are good for one process only.
        own = {k: v for k, v in vars(self).items() if k not in ("step", "_tbe") and not k.startswith("_optimizer_")}
        members = [(m.owner.name, m.group, m.weight, m.tables) for m in self._tbe.members]
        bounds.synchronise(self._tbe.parameters())
        return {"_members": (_PICKLE_VERSION, members, self._tbe.seed), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state := stored.optimizer_state(state))
        if "_members" in state:  # load_state_dict comes here too
            _version, members, seed = vars(self).pop("_members")
            self._tbe = RuleEngine(self, seed)
            self._take([(Member.of(*member), member[-1]) for member in members])

    def _refuse_unknown(self, given: Iterable[str], known: Sequence[str]) -> None:
        if unknown := [name for name in given if name not in known]:
            raise ArgumentTypeError(
                f"{type(self).__name__} has no option {unknown[0]!r} here. It takes {', '.join(known)}."
            )
