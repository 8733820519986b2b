"""What the parts of a fused optimizer know of it. `FusedOptimizer` imports them, so they cannot import it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol

from torch import Tensor

from ..rules import State


class Fused(Protocol):
    elementwise_state: ClassVar[Sequence[str]]
    rowwise_state: ClassVar[Sequence[str]]
    _declared_state: tuple[State, ...]
    _decays_itself: bool
    _options: tuple[str, ...]

    @property
    def _tables(self) -> Any: ...

    def update(self, weight: Tensor, grad: Tensor, state: SimpleNamespace, hyper: SimpleNamespace) -> Tensor: ...

    def state_dict(self) -> dict[str, Any]: ...
