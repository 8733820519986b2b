"""Shows the kernels that a model runs: their text, and what a GPU's compiler makes of it."""

from .capture import kernels
from .explain import explain

__all__ = ["explain", "kernels"]
