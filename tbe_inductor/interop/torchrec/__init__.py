"""Sharders that give TorchRec our kernel. TorchRec plans, shards and communicates as it always does."""

try:
    import torchrec  # noqa: F401
except (ImportError, OSError) as error:
    raise ImportError(
        f"tbe_inductor.interop.torchrec needs TorchRec 1.9, which cannot be imported ({error}). "
        "docs/torchrec.md says how to install it."
    ) from error

from .sharders import EmbeddingBagCollectionSharder, EmbeddingCollectionSharder

__all__ = ["EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder"]
