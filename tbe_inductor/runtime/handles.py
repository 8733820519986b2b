"""The tensors by which a graph names an object of the host's."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_numbers = itertools.count(1)
_named: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(named: object) -> Tensor:
    """It is read by value, as Inductor may copy it, and is 1-D, as Inductor moves a 0-d input to the GPU."""
    number = next(_numbers)
    _named[number] = named
    return torch.inference_mode(False)(torch.tensor)([number], device="cpu")


def named_by(handle: Tensor) -> Any:
    return _named[int(handle)]
