"""The `torch.ops.tbe_inductor` operators: schemas, fake and eager kernels, and autograd."""

from . import autograd, library

__all__ = ["autograd", "library"]
