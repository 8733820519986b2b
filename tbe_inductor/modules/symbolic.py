"""`torch.fx.symbolic_trace` records a call of one of our modules as one node, as it does one of torch's own."""

from typing import Any

from torch import fx, nn

from .. import _compat
from ..errors import UsageError


def tracer_of(module: Any, *arguments: Any) -> Any:
    """The tracer that follows this call, if one does. With constant ids, only a table's Parameter tells of it."""
    weights = (table.weight for table in _compat.submodules(module.tables).values())
    return next((x.tracer for xs in (arguments, weights) for x in xs if isinstance(x, fx.Proxy)), None)


def record(tracer: Any, method: str, module: nn.Module, *args: Any) -> Any:
    """Not as a call of the module, which would repeat the hooks and any subclass's code that have been traced."""
    if module is getattr(tracer, "root", None):
        raise UsageError(
            "torch.fx.symbolic_trace cannot trace into a lookup, and keeps it as one call. Trace a module that holds "
            "it, or use torch.export."
        )
    return tracer.create_proxy("call_method", method, (module, *args), {})
