"""A table whose weight the program also uses by itself, in a penalty or as `weight[ids]`.

Only a subclass sees those calls. So a Parameter gets one after a step in which it had a dense gradient, and keeps it
as long as that does any good.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _compat
from .._compat import engine
from ..ops import owners, selection
from ..spec import INDEX_DTYPES
from . import terms
from .stock import LookUp, Options, embed, lookup_for, redirect

_PLAIN_LOOKUP = Options(None, None, None, False, False)
_DATA: Any = Tensor.data
_PATIENCE = 20  # dense steps between two tries, as a program may change what it does


class WatchedParameter(nn.Parameter):
    """A copy or a pickle of it is a plain Parameter."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        with _compat.without_subclasses():
            return repr(nn.Parameter(self.detach(), self.requires_grad))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if others := terms.other_subclasses(types):
            return terms.leave_to(others, function, args, kwargs or {})
        with _compat.without_subclasses():
            if torch.compiler.is_compiling():
                return function(*args, **kwargs or {})
            return _call(function, args, kwargs or {})


_compat.count_as_plain(WatchedParameter)


def watch(weight: Tensor, owner: owners.Owner) -> None:
    engine.trace_as_plain(WatchedParameter, terms.Flat)  # `find_fused` does their work for a graph
    weight.__class__ = WatchedParameter
    owner.until_watch, owner.other_use = _PATIENCE, ""


def unwatch(weight: Tensor) -> None:
    if type(weight) is WatchedParameter:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__") and type(args[0]) is WatchedParameter and function.__self__ is not _DATA:
        if getattr(result := function(*args), "grad_fn", None):
            terms.note_use(args[0], function.__self__)
        return result
    output = _look_up(function, name.strip("_"), args, kwargs) if terms.is_recorded() else None
    return terms.call(function, args, kwargs) if output is None else output


def _lookup_for(weight: Tensor, options: Options, input: Any) -> LookUp | None:
    owner = owners.of(weight) if type(weight) is WatchedParameter else None
    return lookup_for(owner, owner.name, weight, options, input) if owner else None


def _look_up(function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    if found := selection.of(name, args, kwargs):
        weight, output = found.weight, _select(*found)
    else:
        weight, output = args[1:] and args[1], redirect(_lookup_for, function, args, kwargs)
    if output is not None:
        terms.note_gain(weight)
    return output


def _select(weight: Tensor, ids: Any, is_subscript: bool, columns: slice | None) -> Tensor | None:
    ids = _as_ids(ids) if is_subscript else ids
    if type(ids) is not Tensor or ids.dtype not in INDEX_DTYPES or not (ids.dim() if is_subscript else ids.dim() == 1):
        return None
    is_reachable = ids.device == weight.device or (is_subscript and ids.is_cpu)
    if not is_reachable or not (look_up := _lookup_for(weight, _PLAIN_LOOKUP, ids)):
        return None
    ids = ids.to(weight.device)
    rows = embed(look_up, torch.where(ids < 0, ids + len(weight), ids) if is_subscript else ids)
    return rows if columns is None else rows[..., columns].contiguous()


def _as_ids(index: Any) -> Any:
    """Torch takes a list of lists for a tuple."""
    is_list = type(index) is list and all(type(own) is int for own in index)
    return torch.as_tensor(index) if is_list or (type(index) is np.ndarray and index.dtype.kind == "i") else index
