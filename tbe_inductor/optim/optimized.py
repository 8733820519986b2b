"""The methods and hooks that `tbe.optimize` gives a `torch.optim` optimizer. Its class stays as it is."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _compat, binding
from .._compat import engine
from ..ops import held, owners
from ..runtime import bounds
from . import by_id, companions, formulas, slow, stepping, traced
from .fused import FusedOptimizer
from .torch_engine import TorchEngine, with_groups

_taken: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_HOOKS = "_tbe_hooks"


def engines() -> dict[TorchEngine, torch.optim.Optimizer]:
    """An engine works only while its optimizer lives, and one that is garbage may be collected at any moment."""
    return {vars(optimizer)["_tbe"]: optimizer for optimizer in list(_taken)}


def take(optimizer: torch.optim.Optimizer) -> TorchEngine:
    if "_tbe" in vars(optimizer):
        return vars(optimizer)["_tbe"]
    # A scheduler's wrapper calls the class's step, and only notes that it has. So does ours.
    is_wrapped = "step" in vars(optimizer) and not _compat.has_schedulers_step(optimizer)
    binding.bind(optimizer)
    tables = TorchEngine(optimizer)
    methods = {"zero_grad": _zero_grad, "__reduce_ex__": _reduce} | ({} if is_wrapped else {"step": _bound_step})
    bound = {name: types.MethodType(method, tables) for name, method in methods.items()}
    hooks = [
        optimizer.register_state_dict_pre_hook(_synchronise),
        optimizer.register_state_dict_post_hook(companions.add_state),
        optimizer.register_load_state_dict_pre_hook(companions.take_state),
        optimizer.register_state_dict_post_hook(by_id.pack_state_dict),
        optimizer.register_load_state_dict_pre_hook(by_id.check_state_dict),
        optimizer.register_load_state_dict_post_hook(companions.load_state),
    ]
    binding.bind(optimizer, _tbe=tables, _tbe_hooks=hooks, **bound)
    tables.upkeep.find_tables()
    _taken.add(optimizer)
    watch_optimizers()
    return tables


def release(tables: TorchEngine) -> None:
    optimizer = tables.optimizer
    for hook in vars(optimizer)[_HOOKS]:
        hook.remove()
    companions.dismiss(tables)
    tables.release()
    binding.unbind(optimizer)
    _taken.discard(optimizer)


@stepping.with_hooks
@engine.only_inlined
def _step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    loss = None if closure is None else torch.enable_grad()(closure)()
    if not hasattr(optimizer, "_tbe"):  # `_find` has had the closure take the step
        return loss
    tables = optimizer._tbe
    if traced.is_whole_step() and tables.formula is not None and not hasattr(optimizer, "found_inf"):
        tables.trace_step()
    else:
        _step_eagerly(tables)
    return loss


@torch.compiler.disable
def _step_eagerly(tables: TorchEngine) -> None:
    tables.step()


@engine.only_inlined
def _bound_step(tables: TorchEngine, *args: Any, **kwargs: Any) -> Any:
    optimizer = tables.optimizer
    if not hasattr(optimizer, "_tbe"):  # the program has wrapped this, and released the model since
        return type(optimizer).step(optimizer, *args, **kwargs)
    return _step(optimizer, *args, **kwargs)


_compat.mark_as_wrapped(_bound_step)


@engine.only_inlined
def _zero_grad(tables: TorchEngine, *args: Any, **kwargs: Any) -> None:
    if traced.is_whole_step():
        tables.trace_zero_grad(*args, **kwargs)
    else:
        _zero_grad_eagerly(tables, *args, **kwargs)


@torch.compiler.disable
def _zero_grad_eagerly(tables: TorchEngine, *args: Any, **kwargs: Any) -> None:
    with tables.lock:
        type(tables.optimizer).zero_grad(tables.optimizer, *args, **kwargs)
        for companion in tables.companions:
            companion.zero_grad()


def _synchronise(optimizer: torch.optim.Optimizer) -> None:
    bounds.synchronise(weight for group in optimizer.param_groups for weight in group["params"] if weight.dim() == 2)


def _reduce(tables: TorchEngine, protocol: Any) -> Any:
    """A copy or a pickle is the stock optimizer, unless it has `tbe.optim` optimizers to step."""
    optimizer = tables.optimizer
    _synchronise(optimizer)
    if not tables.companions:
        return type(optimizer).__reduce_ex__(optimizer, protocol)  # type: ignore[call-arg]
    return _blank, (type(optimizer),), {**optimizer.__getstate__(), companions.KEY: companions.pickled(tables)}


def _blank(stock: Any) -> torch.optim.Optimizer:
    """Pickles name this function."""

    def set_state(state: dict[str, Any]) -> None:
        del vars(optimizer)["__setstate__"]
        followers = state.pop(companions.KEY)
        optimizer.__setstate__(state)
        companions.unpickle(take(optimizer), *followers)

    optimizer = object.__new__(stock)
    vars(optimizer)["__setstate__"] = set_state
    return optimizer


def watch_optimizers() -> None:
    stepping.teach_dynamo()
    if not stepping.global_hooks:
        stepping.global_hooks.append(register_optimizer_step_pre_hook(_find))


def _find(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """Takes an optimizer that is about to step tables of ours by its class's `step`, and has ours run instead."""
    if torch.compiler.is_compiling() or isinstance(optimizer, FusedOptimizer) or args[0] is not optimizer:
        return None
    if getattr(vars(optimizer).get("step"), "__func__", None) is _bound_step:
        return None
    if "_tbe" not in vars(optimizer):
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        suspects = [own for own in parameters if own.dim() == 2 and _gains(own, has_closure)]
        if not (found := [owner for own in suspects if (owner := owners.of(own)) and not owner.is_rule]):
            return None
        if formulas.formula_for(type(optimizer)) is None:
            for owner in found:
                owner.resign(unfused(optimizer))
            slow.warn_of_dense({owner.name: slow.Cause(owner.cause) for owner in found})
            return None
        take(optimizer).touched_only = all(owner.touched_only for owner in found)
    step = functools.partial(_compat.without_hooks(_step), optimizer, *args[1:], **kwargs)
    if vars(optimizer)["_tbe"].formula is None:
        for companion in vars(optimizer)["_tbe"].companions:
            companion.step()
        return None
    return (with_groups(optimizer, []), step), {}


def unfused(optimizer: object) -> str:
    return f"{type(optimizer).__name__} has a step of its own, which is not fused"


def _gains(weight: torch.Tensor, has_closure: bool) -> bool:
    """Whether it would, as a table. A dense gradient may yet be made small."""
    grad = weight.grad
    return has_closure if grad is None else held.is_small(grad) or not owners.is_tiny(weight)
