"""From a table's `fused_params` to the arguments of our adapter for FBGEMM's training module."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..._compat import distributed
from ...errors import ConfigError
from ...optim import FusedOptimizer
from ..fbgemm import OptimType
from ..fbgemm.optimizers import Recipe

# What TorchRec adds for its own use.
_TORCHREC = ("_batch_key", "use_one_tbe_per_table")
# Beside a tbe.optim class, these go to the module and all others to the class.
_MODULE = """
    output_dtype bounds_check_mode enforce_hbm prefetch_pipeline multipass_prefetch_config cache_algorithm
    cache_load_factor cache_reserved_memory cache_precision embedding_table_index_type embedding_table_offset_type
""".split()
# These come from the table's config.
_TAKEN = ("embedding_specs", "feature_table_map", "pooling_mode", "weights_precision", "device", "table_names")


def is_ours(optimizer: Any) -> bool:
    return isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)


def module_arguments(fused_params: Mapping[str, Any] | None) -> dict[str, Any]:
    given = {name: value for name, value in (fused_params or {}).items() if name not in _TORCHREC}
    if taken := [name for name in _TAKEN if name in given]:
        raise ConfigError(f"fused_params cannot hold {taken}: the table's config and the plan decide them.")
    if given.get("optimizer") == OptimType.NONE:
        raise ConfigError("optimizer=NONE would leave the tables untrained. To freeze them, use requires_grad_(False).")
    if not is_ours(given.get("optimizer")):
        return given
    options = {name: given.pop(name) for name in list(given) if name not in _MODULE}
    if "learning_rate" in options:  # TorchRec renames a table's own rate, so this one wins
        options["lr"] = options.pop("learning_rate")
    if not options.get("in_backward", True) or "exclude" in options:
        raise ConfigError("Under TorchRec every table is updated in backward: leave in_backward and exclude out.")
    return {**given, "optimizer": Recipe(options.pop("optimizer"), options)}


@contextlib.contextmanager
def classes_as_fused_params(module: nn.Module) -> Iterator[None]:
    """TorchRec refuses a class that it does not know from `apply_optimizer_in_backward`, but passes any option on."""
    with contextlib.ExitStack() as stack:
        for weight in module.parameters():
            match distributed.applied_in_backward(weight):
                case [(cls, options)] if is_ours(cls):
                    stack.enter_context(distributed.as_if_applied(weight, None, {**options, "optimizer": cls}))
        yield
