"""Table-batched embeddings for torch.compile, as generated and fused kernels."""

from . import errors, lowerings, optim, serving, testing  # noqa: F401 (importing lowerings registers them)
from .errors import Error
from .modules import EmbeddingBags, Embeddings, check
from .optim.ownership import dense_parameters
from .patterns import explain, fuse
from .review import kernels
from .serving import quantize
from .spec import Table

__all__ = [
    "EmbeddingBags",
    "Embeddings",
    "Error",
    "Table",
    "check",
    "dense_parameters",
    "errors",
    "explain",
    "fuse",
    "kernels",
    "optim",
    "quantize",
    "serving",
    "testing",
]
