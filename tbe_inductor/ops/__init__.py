"""The `torch.ops.tbe_inductor` operators: schemas, fake and eager kernels, and autograd."""

from . import autograd, held_ops, library, powers, vmap

__all__ = ["autograd", "held_ops", "library", "powers", "vmap"]
