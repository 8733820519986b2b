"""Table-batched embeddings for torch.compile, as generated and fused kernels."""

from . import errors, lowerings, optim, serving, testing  # noqa: F401 (importing lowerings registers them)
from .deltas import DeltaStream, apply_delta
from .errors import Error, SlowPathWarning
from .modules import EmbeddingBags, Embeddings, check
from .optim.discovery import dense_parameters
from .optim.entry import optimize, release
from .patterns import fuse
from .review import explain, kernels
from .serving import quantize
from .spec import Keys, Table

__version__ = "0.2.0"  # pyproject.toml reads it from here

__all__ = [
    "DeltaStream",
    "EmbeddingBags",
    "Embeddings",
    "Error",
    "Keys",
    "SlowPathWarning",
    "Table",
    "apply_delta",
    "check",
    "dense_parameters",
    "errors",
    "explain",
    "fuse",
    "kernels",
    "optim",
    "optimize",
    "quantize",
    "release",
    "serving",
    "testing",
]
