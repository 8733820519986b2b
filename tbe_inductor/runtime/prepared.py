"""The one check of whether what was worked out for some tensors still holds."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _compat

_data_ptr = Tensor.data_ptr


class Prepared:
    """Notes what a plan depends on: plain values, and its tensors' types, devices, shapes, strides and addresses.

    Nothing tells a plan of a change. Each call asks instead, in C++: a model empties the CPU's caches between two
    calls, and a Python loop then takes a microsecond for each object.
    """

    def __init__(self, values: object, tensors: Sequence[Tensor]) -> None:
        self._settings, self._addresses = values, list(map(_data_ptr, tensors))
        self._are_alike = _compat.tensor_guard(tensors)

    def fits(self, values: object, tensors: Sequence[Any]) -> bool:
        is_alike = values == self._settings and len(tensors) == len(self._addresses) and self._are_alike(*tensors)
        return is_alike and list(map(_data_ptr, tensors)) == self._addresses
