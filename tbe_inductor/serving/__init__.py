"""Inference on quantised and pruned tables."""

from .convert import quantize
from .lookups import QuantizedEmbeddingBags, QuantizedEmbeddings
from .losses import report
from .masks import keep_masks
from .table import QuantizedTable

__all__ = ["QuantizedEmbeddingBags", "QuantizedEmbeddings", "QuantizedTable", "keep_masks", "quantize", "report"]
