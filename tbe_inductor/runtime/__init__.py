"""The host's side of a launch. Eager ops and Inductor's output code both call it, with the same kernel text."""

from ..meta import Batch
from ..spec import Spec
from .backward import submit
from .loader import Kernel, load_triton
from .lookups import lookup, prefetch, weight_grad
from .update import table_grads

__all__ = ["Batch", "Kernel", "Spec", "load_triton", "lookup", "prefetch", "submit", "table_grads", "weight_grad"]
