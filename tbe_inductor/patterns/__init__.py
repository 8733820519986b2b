"""Finds the lookups of stock PyTorch in a graph, and batches them into our ops."""

from .backend import backend, explain, fuse
from .batching import batch_lookups

__all__ = ["backend", "batch_lookups", "explain", "fuse"]
