"""The private parts of `torch.distributed` that we read. None of them is imported before the user's program has."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_ddp_modules: weakref.WeakValueDictionary[int, DistributedDataParallel] = weakref.WeakValueDictionary()


def ddp_modules() -> list[DistributedDataParallel]:
    """Unlike a loop over a weak container, this lets another thread add to it."""
    return [ddp for reference in _ddp_modules.valuerefs() if (ddp := reference()) is not None]


def is_running() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def active_ddp() -> Any:
    return DistributedDataParallel._active_ddp_module


def note_active_ddp() -> None:
    """Adds the module whose forward is running to `ddp_modules`. It leaves no other mark on what it wraps."""
    if (ddp := active_ddp()) is not None:
        _note_ddp(id(ddp))  # Dynamo guards on the id


@torch.compiler.assume_constant_result
def _note_ddp(_: int) -> None:
    if (ddp := active_ddp()) is not None:
        _ddp_modules[id(ddp)] = ddp


class Construction(NamedTuple):
    ddp: DistributedDataParallel  # which has its process group by now, and little else
    module: nn.Module
    init_sync: bool


def constructing_ddp() -> Construction | None:
    """The DDP whose constructor has called our caller, if one has. It offers no hook."""
    frame = sys._getframe(2)
    if frame.f_code is not DistributedDataParallel.__init__.__code__:
        return None
    return Construction(frame.f_locals["self"], frame.f_locals["module"], frame.f_locals["init_sync"])


class AfterForward:
    """Calls `callback` when `ddp` ends a forward. A hook would miss `ddp.forward(...)`. A copy calls nothing."""

    def __init__(self, ddp: DistributedDataParallel, callback: Callable[[Any], None]) -> None:
        self.ddp, self.callback = weakref.ref(ddp), callback
        vars(ddp)["_post_forward"] = self

    @torch.compiler.disable
    def __call__(self, output: Any) -> Any:
        ddp: Any = self.ddp()
        self.callback(ddp)
        return type(ddp)._post_forward(ddp, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (DistributedDataParallel._post_forward, self.ddp())


def is_joining(ddp: DistributedDataParallel) -> bool:
    return ddp._join_config.enable


def ignored_names(model: nn.Module) -> Any:
    """Of the parameters that a DDP around `model` is to leave alone."""
    return getattr(model, "_ddp_params_and_buffers_to_ignore", [])


def set_ignored_names(model: nn.Module, names: list[str]) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = names


def replicated_by(ddp: DistributedDataParallel) -> list[Tensor]:
    """The parameters that `ddp` is to keep equal on several ranks."""
    if not hasattr(ddp, "reducer") or ddp.process_group.size() == 1:  # its constructor may have raised
        return []
    return [weight for name, weight in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]


def is_under_fsdp(module: nn.Module) -> bool:
    """Both FSDPs mark the modules whose parameters they manage."""
    return "_is_fsdp_managed_module" in vars(module)


def is_being_applied_in_backward(params: Any) -> bool:
    """Whether `params` is what `apply_optimizer_in_backward` constructs an optimizer from: one noted Parameter."""
    applier = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
    if applier is None or type(params) is not list or len(params) != 1 or not isinstance(params[0], nn.Parameter):
        return False
    return params[0] in applier.param_to_acc_grad_map


def applied_in_backward(weight: Tensor) -> list[tuple[Any, dict[str, Any]]]:
    """The class and the options of each optimizer that `apply_optimizer_in_backward` gave `weight`."""
    return list(zip(getattr(weight, "_optimizer_classes", ()), getattr(weight, "_optimizer_kwargs", ()), strict=False))


@contextlib.contextmanager
def as_if_applied(weight: Any, cls: type | None, options: dict[str, Any]) -> Iterator[None]:
    before = weight._optimizer_classes, weight._optimizer_kwargs
    weight._optimizer_classes, weight._optimizer_kwargs = [cls], [options]
    try:
        yield
    finally:
        weight._optimizer_classes, weight._optimizer_kwargs = before


def set_in_backward_optimizer(weight: Any, optimizer: torch.optim.Optimizer) -> None:
    """Tells DDP and TorchRec's filter of dense parameters that `weight` is taken care of."""
    weight._in_backward_optimizers = [optimizer]
