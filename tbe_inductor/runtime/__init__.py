"""The host's side of a launch. Eager ops and Inductor's output code both call it, with the same kernel text."""

from ..meta import Batch
from ..spec import Spec
from .backward import submit
from .launch import lookup, table_grads, weight_grad
from .loader import Kernel, load_triton

__all__ = ["Batch", "Kernel", "Spec", "load_triton", "lookup", "submit", "table_grads", "weight_grad"]
