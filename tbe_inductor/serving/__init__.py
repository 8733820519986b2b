"""Inference on quantised and pruned tables."""

from .convert import quantize, report
from .lookups import QuantizedEmbeddingBags, QuantizedEmbeddings
from .masks import keep_masks
from .table import QuantizedTable

__all__ = ["QuantizedEmbeddingBags", "QuantizedEmbeddings", "QuantizedTable", "keep_masks", "quantize", "report"]
