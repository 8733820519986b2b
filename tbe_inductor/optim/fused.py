"""The base class of every fused optimizer."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import distributed, engine
from ..errors import ArgumentTypeError, ConfigError, UsageError
from ..rules import State
from ..runtime import bounds
from ..runtime.commit import Commit, without_grad
from ..spec import check_choice
from . import accumulation, checkpoint, settings, traced
from .ownership import TableBinding, as_list, by_weight, excluded_tables, find_tables
from .replicas import refuse_fsdp, refuse_replicas
from .tables import OptimizerTables
from .tracing import check_declarations


class FusedOptimizer(torch.optim.Optimizer):
    """Takes over the tables in `params`, and updates each touched row once per `backward()`.

    The built-in optimizers take `params` and the keywords below. Their `lr`, `eps`, `betas` and `momentum` mean what
    they do in `torch.optim`.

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
        in_backward: Whether `backward()` updates, or leaves held gradients in `.grad` for `step()`.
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
    _norms: tuple[Tensor, ...] = ()  # that clipping has found since the last step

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
        in_backward: bool = True,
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
        self._tables = OptimizerTables(self)
        self._constructed = False
        if distributed.is_being_applied_in_backward(params):
            self._awaits_sharder = True
            settings.read(options, self._options)
        groups = as_list(params)
        super().__init__(
            groups if groups and all(isinstance(g, dict) for g in groups) else [{"params": groups}], options
        )
        self._tables.take(self._tables.bindings)
        self._constructed = True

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
        refuse_fsdp(tables)
        bindings = [TableBinding(self, len(self.param_groups), tied) for tied in by_weight(tables)]
        if not bindings:
            raise ConfigError(f"{type(self).__name__} found no table to train, of a tbe module or a stock one.")
        taken = {id(binding.weight) for binding in self._tables.bindings}
        if twice := [binding.name for binding in bindings if id(binding.weight) in taken]:
            raise ConfigError(f"The tables {twice} are in two parameter groups. List each table in one.")
        group = {**self.defaults, **param_group, "params": [binding.weight for binding in bindings]}
        shape = settings.read(group, self._options).shape
        for number, binding in enumerate(bindings, len(self._tables.bindings)):
            binding.number = number
            self._tables.rule(shape, binding.weight)
        super().add_param_group(group)
        self._tables.bindings += bindings
        if self._constructed:
            self._tables.take(bindings)

    profile_hook_step = staticmethod(traced.with_hooks)  # type: ignore[assignment]

    @engine.only_inlined
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the tables' `.grad`s, and drops them. With `in_backward=True` only a dense use leaves any."""
        if not traced.is_whole_step() or not traced.can_trace(self):
            return self._step(closure)
        loss = None if closure is None else torch.enable_grad()(closure)()
        traced.step(self)
        return loss

    @engine.only_inlined
    def zero_grad(self, set_to_none: bool = True) -> None:
        (traced.zero_grad if traced.is_whole_step() else FusedOptimizer._zero_grad)(self)

    @torch.compiler.disable
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        # Popped, since GradScaler would leave them behind if this raised, and put back for it to delete if not.
        scaler: dict[str, Any] = {
            name: vars(self).pop(name) for name in ("grad_scale", "found_inf") if name in vars(self)
        }
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._check_step()
        _compat.note_step(self)
        if scaler and self._in_backward:
            raise UsageError(
                "GradScaler needs an optimizer constructed with in_backward=False. With in_backward=True, "
                "backward() has already changed the tables, using the scaled gradients."
            )
        tables, (norms, self._norms) = self._tables, (self._norms, ())
        if scaler and (scaler["found_inf"] or not all(norm.isfinite() for norm in norms)):
            self._zero_grad()
        elif tables.with_gradients():
            without_grad(self._apply_gradients, scaler.get("grad_scale"))
        if tables.updates > 1 and self._in_backward:
            tables.warn_once(
                "The tables were updated by several backward passes before one step(), and not by their sum."
            )
        tables.updates = 0
        vars(self).update(scaler)
        return loss

    def _apply_gradients(self, scale: Tensor | None) -> None:
        for binding in () if scale is None else self._tables.with_gradients():
            binding.tables[0].weight.grad.div_(scale)  # type: ignore[union-attr, arg-type]
        with self._tables.lock:
            commit = Commit()
            self._tables.receive((), commit)
            commit.apply()

    def _has_plain_step(self) -> bool:
        """Whether `step()` does nothing of the program's before it applies the gradients."""
        is_inherited = inspect.unwrap(type(self).step) is inspect.unwrap(FusedOptimizer.step)
        return is_inherited and "step" not in vars(self) and not _compat.has_step_pre_hooks(self)

    @torch.compiler.disable
    def _zero_grad(self) -> None:
        self._norms = ()
        with self._tables.lock:
            self._tables.drop_gradients()

    @torch.compiler.disable
    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, dense_parameters: Tensor | Iterable[Tensor] = ()) -> Tensor:
        """Clips the tables' gradients and those of `dense_parameters` by their joint L2 norm, and returns that norm.

        Unlike torch's function, this takes the norm after `max_gradient`'s clamp.
        """
        if self._in_backward:
            raise UsageError("clip_grad_norm_ needs in_backward=False, as backward() has changed the tables by now.")
        if not max_norm >= 0:
            raise ConfigError(f"max_norm must be 0 or more, not {max_norm}.")
        tables, due = self._tables, self._tables.with_gradients()
        limits = {b.number: (b.tables[0].weight, self.param_groups[b.group]["max_gradient"]) for b in tables.bindings}
        gradients = tables.pending([b.number for b in due], [b.tables[0].weight.grad for b in due])
        norm = accumulation.clip(gradients, limits, max_norm, as_list(dense_parameters))
        self._norms = (*self._norms, norm)
        return norm

    def release(self) -> None:
        """Gives the tables back to autograd, so that they get gradients again. This optimizer is then of no use."""
        self._tables.release()

    def state_dict(self) -> dict[str, Any]:
        bounds.synchronise(self._tables.weights())
        return {**checkpoint.header(self), **super().state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores what `state_dict()` returned. If any of it does not fit, it raises and changes nothing."""
        # It copies into the existing state, since torch would cast state to the table's dtype.
        state_dict = checkpoint.by_number(self, state_dict)
        copies, state = self._check_state_dict(state_dict), self.state
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        self.state, self._tables.seed = state, state_dict["seed"]
        with torch.no_grad():
            for own, stored in copies:
                own.copy_(stored)

    def __getstate__(self) -> dict[str, Any]:
        # `step` may be a wrapper around this instance. Rules and plans are good for one process only.
        own = {k: v for k, v in vars(self).items() if k not in ("step", "_tables") and not k.startswith("_optimizer_")}
        return {"_roster": (self._tables.bindings, self._tables.seed), **own}  # first, as it waits for the GPU

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_accumulator" in state:  # the other form in which a pickle may have the option
            self._in_backward = vars(self).pop("_accumulator") is None
        if "_roster" in state:  # load_state_dict comes here too
            self._tables = OptimizerTables(self, *vars(self).pop("_roster"))
            self._tables.take(self._tables.bindings)

    def _check_state_dict(self, state_dict: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        return checkpoint.check(self, state_dict)

    def _check_step(self) -> None:
        if self._awaits_sharder:
            raise UsageError(
                f"apply_optimizer_in_backward({type(self).__name__}, ...) takes effect only in a sharder of "
                "tbe_inductor.interop.torchrec. For a model that is not sharded, construct the optimizer on its module."
            )
        refuse_replicas(self._tables.bindings)
        if lost := self._tables.lost:
            raise UsageError(
                f"The tables {lost} were released, or a newer optimizer has taken over. Step that one, or use exclude=."
            )

    def _refuse_unknown(self, given: Iterable[str], known: Sequence[str]) -> None:
        if unknown := [name for name in given if name not in known]:
            raise ArgumentTypeError(
                f"{type(self).__name__} has no option {unknown[0]!r} here. It takes {', '.join(known)}."
            )
