"""Row updates: traced from ordinary torch code into a small program, which is printed as C++ or Triton."""

from .gradients import ADDED_SQUARES, GRADIENT, NAN_IF_NOT_FINITE, SQUARES
from .rule import Rule, State
from .trace import trace

__all__ = ["ADDED_SQUARES", "GRADIENT", "NAN_IF_NOT_FINITE", "SQUARES", "Rule", "State", "trace"]
