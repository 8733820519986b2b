"""From FBGEMM's optimizer arguments to a `tbe.optim` class and its options."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import optim
from ...errors import ConfigError
from .arguments import translate
from .enums import OptimType, WeightDecayMode

DEFAULTS = {
    "learning_rate": 0.01,
    "eps": 1e-8,
    "beta1": 0.9,
    "beta2": 0.999,
    "momentum": 0.9,
    "eta": 0.001,
    "weight_decay": 0.0,
    "weight_decay_mode": WeightDecayMode.NONE,
    "gradient_clipping": False,
    "max_gradient": 1.0,
    "max_norm": 0.0,
    "stochastic_rounding": True,
}


class _Kind(NamedTuple):
    cls: type[optim.FusedOptimizer]
    terms: tuple[str, ...] = ()  # of its formula, beside the rate
    decay: str | None = None  # its weight_decay_mode, if FBGEMM applies that one whichever is asked for


_MOMENTS = ("eps", "beta1", "beta2")
_KINDS = {
    OptimType.EXACT_SGD: _Kind(optim.SGD),
    OptimType.EXACT_ADAGRAD: _Kind(optim.Adagrad, ("eps",)),
    OptimType.EXACT_ROWWISE_ADAGRAD: _Kind(optim.RowwiseAdagrad, ("eps",)),
    OptimType.ADAM: _Kind(optim.Adam, _MOMENTS, "decoupled"),
    OptimType.PARTIAL_ROWWISE_ADAM: _Kind(optim.PartialRowwiseAdam, _MOMENTS, "decoupled"),
    OptimType.LAMB: _Kind(optim.LAMB, _MOMENTS, "decoupled"),
    OptimType.PARTIAL_ROWWISE_LAMB: _Kind(optim.PartialRowwiseLAMB, _MOMENTS, "decoupled"),
    OptimType.LARS_SGD: _Kind(optim.LARS, ("momentum", "eta"), "l2"),
}
_DECAY_MODES = {WeightDecayMode.NONE: None, WeightDecayMode.L2: "l2", WeightDecayMode.DECOUPLE: "decoupled"}


class Recipe(NamedTuple):
    """An optimizer that has yet to meet its tables."""

    cls: type[optim.FusedOptimizer]
    options: Mapping[str, Any]

    def reads_step(self) -> bool:
        """Whether a checkpoint needs the number of updates. For a user's own rule it is taken to."""
        return self.cls not in (optim.SGD, optim.Adagrad, optim.RowwiseAdagrad, optim.LARS)


def recipe_for(optimizer: Any, arguments: Mapping[str, Any]) -> Recipe:
    kind, given = translate("optimizer", optimizer, _KINDS), {**DEFAULTS, **arguments}
    for name in ("momentum", "eta", *_MOMENTS):
        if name in kind.terms or given[name] in (0, DEFAULTS[name]):
            continue
        message = f"{optimizer.name} has no {name}, and FBGEMM ignores {name}={given[name]}. Leave it out."
        if name == "momentum":  # torch's SGD has one, so its author expects an effect
            raise ConfigError(message)
        warnings.warn(message, stacklevel=3)

    options = {name: given[name] for name in kind.terms if not name.startswith("beta")}
    if "beta1" in kind.terms:
        options["betas"] = given["beta1"], given["beta2"]
    options.update(
        lr=given["learning_rate"],
        weight_decay=given["weight_decay"],
        weight_decay_mode=_decay_mode(optimizer.name, kind, given),
        max_gradient=given["max_gradient"] if given["gradient_clipping"] else None,
        max_norm=given["max_norm"] or None,
        stochastic_rounding=given["stochastic_rounding"],
    )
    return Recipe(kind.cls, options)


def _decay_mode(name: str, kind: _Kind, given: Mapping[str, Any]) -> str:
    asked = translate("weight_decay_mode", given["weight_decay_mode"], _DECAY_MODES)
    if given["weight_decay"] and not (kind.decay or asked):
        raise ConfigError(
            f"FBGEMM's {name} ignores weight_decay={given['weight_decay']} under weight_decay_mode=NONE. Set it to 0 "
            "to train as before, or choose weight_decay_mode L2 or DECOUPLE to have it applied."
        )
    if given["weight_decay"] and kind.decay and asked not in (None, kind.decay):
        raise ConfigError(
            f"FBGEMM's {name} applies {kind.decay} weight decay, and ignores that weight_decay_mode asks for {asked}. "
            "Leave weight_decay_mode out."
        )
    return kind.decay or asked or "l2"
