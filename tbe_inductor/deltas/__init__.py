"""What has changed in a model, sent from a trainer to the copy that a server holds."""

from .stream import DeltaStream
from .target import apply_delta

__all__ = ["DeltaStream", "apply_delta"]
