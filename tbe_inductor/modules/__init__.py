"""The modules that users hold."""

from .base import check
from .lookups import EmbeddingBags, Embeddings
from .table import EmbeddingTable

__all__ = ["EmbeddingBags", "EmbeddingTable", "Embeddings", "check"]
