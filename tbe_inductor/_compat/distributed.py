"""The private parts of `torch.distributed` that we read. None of them is imported before the user's program has."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def is_running() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def active_ddp() -> Any:
    return DistributedDataParallel._active_ddp_module


AROUND_FORWARD = "_pre_forward", "_post_forward"  # a hook would miss `ddp.forward(...)`
NEED_ALL_PARAMETERS = "register_comm_hook", "_register_builtin_comm_hook", "join_hook"


def averaged_by(ddp: DistributedDataParallel) -> list[Tensor]:
    return ddp._build_params_for_reducer()[0] if hasattr(ddp, "reducer") else []


def is_plain(ddp: DistributedDataParallel) -> bool:
    """Whether all that it does with a gradient is to average it, by its reducer."""
    if not hasattr(ddp, "reducer") or ddp._use_python_reducer or ddp._join_config.enable:
        return False
    has_hook = ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook")
    return not has_hook and not any(hasattr(own, "_in_backward_optimizers") for own in ddp.parameters())


def rebuild_reducer(ddp: DistributedDataParallel, without: Sequence[Tensor], extra: Tensor | None) -> list[bool]:
    """Builds it as unpickling does. Returns whether each Parameter that is left out has sparse gradients."""
    parameters, sparse = ddp._build_params_for_reducer()
    names, left_out = {id(own): name for name, own in ddp.module.named_parameters()}, set(map(id, without))
    is_sparse = dict(zip(map(id, parameters), sparse, strict=True))
    kept = [own for own in parameters if id(own) not in left_out] + ([] if extra is None else [extra])
    ddp.reducer._remove_autograd_hooks()
    static_graph, ddp.static_graph = ddp.static_graph, False
    labels = {position: names.get(id(own), "tbe") for position, own in enumerate(kept)}
    ddp._ddp_init_helper(kept, [is_sparse.get(id(own), False) for own in kept], labels, static_graph)
    if static_graph:
        ddp._set_static_graph()
    return [is_sparse[id(own)] for own in without]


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
