"""Finds the lookups of stock PyTorch in a graph, and batches them into our ops."""

from .backend import backend, fuse
from .batching import batch_lookups
from .indexing import find_fused

__all__ = ["backend", "batch_lookups", "find_fused", "fuse"]
