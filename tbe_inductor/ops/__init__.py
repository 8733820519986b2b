"""The `torch.ops.tbe_inductor` operators: schemas, fake and eager kernels, and autograd."""

from . import autograd, library, sparse

__all__ = ["autograd", "library", "sparse"]
