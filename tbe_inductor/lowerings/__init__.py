"""The Inductor lowerings. Each makes its op's kernels Inductor's own: Triton templates, or C++ that it calls."""

from . import held, ops, training

__all__ = ["held", "ops", "training"]
