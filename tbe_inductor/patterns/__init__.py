"""Finds the lookups of stock PyTorch in a graph, and batches them into our ops."""

from .batching import batch_lookups
from .doors import backend, explain, fuse

__all__ = ["backend", "batch_lookups", "explain", "fuse"]
