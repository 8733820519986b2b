"""Row updates: traced from ordinary torch code into a small program, which is printed as C++ or Triton."""

from .gradients import GRADIENT, SQUARED_NORM
from .rule import Rule, State
from .trace import trace

__all__ = ["GRADIENT", "SQUARED_NORM", "Rule", "State", "trace"]
