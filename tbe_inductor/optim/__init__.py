"""Optimizers for tables, which update only the rows that were looked up, in one fused kernel."""

from ._builtin import LAMB, LARS, SGD, Adagrad, Adam, PartialRowwiseAdam, PartialRowwiseLAMB, RowwiseAdagrad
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
