"""The Inductor lowerings. Each makes its op's kernels Inductor's own: Triton templates, or C++ that it calls."""

from . import held, map_ids, ops, training

__all__ = ["held", "map_ids", "ops", "training"]
