"""Optimizers that are fused into the lookup's backward, and update only the rows that it touched."""

from .builtin import LAMB, LARS, SGD, Adagrad, Adam, PartialRowwiseAdam, PartialRowwiseLAMB, RowwiseAdagrad
from .fused import FusedOptimizer

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "FusedOptimizer",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
]
