"""From FBGEMM's optimizer arguments to a `tbe.optim` class and its options."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import optim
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


class OptimizerArgs(NamedTuple):
    """FBGEMM's record of the hyperparameters. Those after `total_hash_size` belong to rules that are not supported."""

    stochastic_rounding: bool
    gradient_clipping: bool
    max_gradient: float
    max_norm: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    weight_decay_mode: int
    eta: float
    momentum: float
    regularization_mode: int
    total_hash_size: int
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: int = -1
    grad_sum_decay: int = -1
    tail_id_threshold: float = 0
    is_tail_id_thresh_ratio: int = 0
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0
    use_rowwise_bias_correction: bool = False
    ar_alpha: float = 0.0
    ema_beta: float = 0.99
    min_shrinkage: float = 0.1


class _Counterpart(NamedTuple):
    cls: type[optim.FusedOptimizer]
    terms: tuple[str, ...] = ()  # of its formula, beside the rate
    decay: str | None = None  # its weight_decay_mode, if FBGEMM applies that one whichever is asked for


_MOMENTS = ("eps", "beta1", "beta2")
_KINDS = {
    OptimType.EXACT_SGD: _Counterpart(optim.SGD),
    OptimType.EXACT_ADAGRAD: _Counterpart(optim.Adagrad, ("eps",)),
    OptimType.EXACT_ROWWISE_ADAGRAD: _Counterpart(optim.RowwiseAdagrad, ("eps",)),
    OptimType.ADAM: _Counterpart(optim.Adam, _MOMENTS, "decoupled"),
    OptimType.PARTIAL_ROWWISE_ADAM: _Counterpart(optim.PartialRowwiseAdam, _MOMENTS, "decoupled"),
    OptimType.LAMB: _Counterpart(optim.LAMB, _MOMENTS, "decoupled"),
    OptimType.PARTIAL_ROWWISE_LAMB: _Counterpart(optim.PartialRowwiseLAMB, _MOMENTS, "decoupled"),
    OptimType.LARS_SGD: _Counterpart(optim.LARS, ("momentum", "eta"), "l2"),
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
        warnings.warn(
            f"{optimizer.name} has no {name}, so {name}={given[name]} is ignored, as in FBGEMM.", stacklevel=3
        )

    options = {name: given[name] for name in kind.terms if not name.startswith("beta")}
    if "beta1" in kind.terms:
        options["betas"] = given["beta1"], given["beta2"]
    options.update(
        lr=given["learning_rate"],
        **_decay(optimizer.name, kind, given),
        max_gradient=given["max_gradient"] if given["gradient_clipping"] else None,
        max_norm=given["max_norm"] or None,
        stochastic_rounding=given["stochastic_rounding"],
    )
    return Recipe(kind.cls, options)


def _decay(name: str, kind: _Counterpart, given: Mapping[str, Any]) -> dict[str, Any]:
    decay, asked = given["weight_decay"], translate("weight_decay_mode", given["weight_decay_mode"], _DECAY_MODES)
    if decay and not (kind.decay or asked):
        warnings.warn(
            f"{name} ignores weight_decay={decay} under weight_decay_mode=NONE, as in FBGEMM. To have it applied, "
            "choose weight_decay_mode L2 or DECOUPLE.",
            stacklevel=4,
        )
        decay = 0.0
    if decay and kind.decay and asked not in (None, kind.decay):
        warnings.warn(
            f"{name} applies {kind.decay} weight decay, as in FBGEMM, though weight_decay_mode asks for {asked}.",
            stacklevel=4,
        )
    return {"weight_decay": decay, "weight_decay_mode": kind.decay or asked or "l2"}
