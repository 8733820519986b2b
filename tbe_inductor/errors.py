"""Every error that the package raises. Each derives from `Error` and from the built-in that fits."""


class Error(Exception):
    """Base class of all tbe-inductor errors."""


class ConfigError(Error, ValueError):
    """A table, module or optimizer was given an option that it cannot honour."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or dtype, or is not one that the callee takes."""


class ShapeError(Error, ValueError):
    """A tensor has the wrong shape, layout or device, or a size is beyond a limit."""


class IdError(Error, IndexError):
    """An id is outside its table."""


class OffsetsError(Error, ValueError):
    """Offsets do not start at 0, decrease, or do not end at the number of ids."""


class QuantizationError(Error, ValueError):
    """A row holds a value that its format cannot."""


class RuleError(Error, TypeError):
    """An optimizer's row update cannot be turned into a kernel."""


class CheckpointError(Error, ValueError, RuntimeError):
    """A state dict does not fit, and nothing was overwritten. torch's optimizers and modules differ in the built-in."""


class UsageError(Error, RuntimeError):
    """The training loop does something that would give a wrong result."""


class SetupError(Error, RuntimeError):
    """The machine lacks something that the kernels need."""


class SlowPathWarning(UserWarning):
    """A table gets a gradient as large as itself. The numbers are right, and the step is slower than it could be."""


class IdWarning(UserWarning):
    """Ids outside their tables were read as zero rows, under `bounds_check="warn"`."""


class FullTableWarning(UserWarning):
    """A table with keys had no row for a new id, which read as zeros."""
