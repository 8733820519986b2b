"""What a table's module does about a weight that is in host memory, or has rows in a cache."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import _compat
from ..errors import ConfigError
from ..memory import gather_pages, home
from ..runtime import cache
from ..spec import Keys

# All tables, by whether they are cached.
_tables = {is_cached: weakref.WeakValueDictionary[int, nn.Module]() for is_cached in (False, True)}


def _warning_of_no_call(register: Callable[..., RemovableHandle]) -> Any:
    """Does not raise, since profilers put a hook on every module of a model."""

    @functools.wraps(register)
    def warn_and_register(table: nn.Module, *args: Any, **kwargs: Any) -> RemovableHandle:
        # `prune` and `weight_norm` make the weight a plain attribute, and a lookup runs the hook that computes it.
        if register is not nn.Module.register_forward_pre_hook or "weight" not in vars(table):
            warnings.warn(
                "This hook will not run: a module's tables are looked up together, and none is called. Put it on the "
                "module that holds the tables, or on the table's weight for its gradient.",
                stacklevel=2,
            )
        return register(table, *args, **kwargs)

    return warn_and_register


class PlacedTable(nn.Module):
    """Keeps `weight` on the host when the module moves, and waits for the GPU before torch reads or writes it."""

    weight: Tensor
    placement = "device"
    keys: Keys | None = None

    register_forward_hook = _warning_of_no_call(nn.Module.register_forward_hook)
    register_forward_pre_hook = _warning_of_no_call(nn.Module.register_forward_pre_hook)
    register_full_backward_hook = _warning_of_no_call(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _warning_of_no_call(nn.Module.register_full_backward_pre_hook)
    register_backward_hook = _warning_of_no_call(nn.Module.register_backward_hook)

    def __init__(self, placement: str, device: torch.device | str | None) -> None:
        super().__init__()
        self.placement, self._device = placement, torch.empty(0, device=device).device
        _tables[placement == "cached"][id(self)] = self

    @property
    def device(self) -> torch.device:
        """Where the table is looked up."""
        return self.weight.device if self.placement == "device" or self._device.type == "meta" else self._device

    def write_back(self, empty: bool = False) -> None:
        """Waits for the kernels that use a host table, so that the host may read `weight`.

        With `empty` it empties the table's cache too, so that the host may write.
        """
        if self.placement != "device":
            cache.hand_to_host(self.weight, empty)

    def trust_cache(self, trusted: bool = True) -> None:
        """Promises that `weight` is not written through `.data` or NumPy, so that cached rows need not be read again.

        The promise is one about this memory: a copy of the table, or a conversion, starts without it.
        """
        if self.placement != "cached":
            raise ConfigError(f"This table has placement={self.placement!r}, and so no cache.")
        cache.trust(self.weight, trusted)

    def extra_repr(self) -> str:
        return "" if self.placement == "device" else f", placement={self.placement!r}"

    def _home(self) -> torch.device:
        return home(self.placement, self._device)

    def _gather_pages(self) -> None:
        """For a weight that torch has allocated, in converting or copying the module."""
        for tensor in (*self.parameters(recurse=False), *self.buffers(recurse=False)):
            gather_pages(tensor)

    def _claim(self, weight: Tensor) -> None:
        """A table that is not cached would not see the updates that are made to its twin's cache."""
        others = [reference() for reference in _tables[self.placement != "cached"].valuerefs()]  # threads may add more
        if any(other is not None and _compat.own_parameters(other).get("weight") is weight for other in others):
            raise ConfigError("A cached table can share its weight with cached tables only. Give both one placement.")

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self.placement == "device":
            super()._apply(convert, recurse)
            self._gather_pages()
            return self
        self.write_back()
        example = convert(torch.empty(0, dtype=self.weight.dtype, device=self.device))
        if example.device != self.device:
            cache.drop(self.weight)
        self._device, weight = example.device, self.weight

        def stay(tensor: Tensor) -> Tensor:
            if self._home() == example.device or (tensor is not weight and tensor is not weight.grad):
                return convert(tensor)
            return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor.to(example.dtype)

        return super()._apply(stay, recurse)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.write_back()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.write_back(empty=True)
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        self.write_back()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gather_pages()
        _tables[self.placement == "cached"][id(self)] = self
