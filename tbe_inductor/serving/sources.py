"""The float tables of a model, and the names by which a caller refers to them."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import ArgumentTypeError, ConfigError
from ..modules.base import Lookup
from ..modules.stock import Stock, table_spec, unsupported
from ..spec import Spec, TableSpec
from .lookups import QuantizedLookup
from .stock import QuantizedStock


class Source(NamedTuple):
    name: str  # the table's own in a bare lookup, and else its module's path
    module: Any  # the one that holds `weight`
    spec: TableSpec
    weight: Tensor
    device: torch.device  # where it is looked up


def float_lookups(model: nn.Module) -> Iterator[tuple[str, Lookup]]:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"Give a module that holds tables, not {type(model).__name__}.")
    for path, module in model.named_modules():
        if isinstance(module, Lookup) and not isinstance(module, QuantizedLookup):
            yield path, module


def table_name(path: str, name: str) -> str:
    return f"{path}.tables.{name}" if path else name


def find_sources(model: nn.Module) -> list[Source]:
    _refuse_sharded(model)
    sources = []
    for path, lookup in float_lookups(model):
        modules, specs = _compat.submodules(lookup.tables).values(), Spec.parse(lookup._spec_text).tables
        for module, spec in zip(modules, specs, strict=True):
            module.write_back()
            weight = module.current_weight()  # under `prune`, `weight` is as it was before the last step
            sources.append(Source(table_name(path, spec.name), module, spec, weight, module.device))
    for path, module in model.named_modules():
        if isinstance(module, Stock) and not isinstance(module, QuantizedStock):
            name, weight = path or "0", module.weight
            if reason := unsupported(module, for_training=False):
                warnings.warn(f"Table {name!r} has {reason}, which is not supported. It stays as it is.", stacklevel=4)
            elif "weight" not in _compat.own_parameters(module):
                raise ConfigError(f"Table {name!r} has a computed weight. Remove its parametrization first.")
            else:
                sources.append(Source(name, module, table_spec(module, name), weight, weight.device))
    if not sources:
        raise ConfigError(f"This {type(model).__name__} holds no float table. Give the model that was trained.")
    return sources


def _refuse_sharded(model: nn.Module) -> None:
    sharded = getattr(sys.modules.get("torchrec.distributed.types"), "ShardedModule", ())
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, sharded):
            raise ConfigError(
                f"TorchRec has sharded {path or type(module).__name__!r}, so no rank has its whole tables. Save the "
                "model with torch.distributed.checkpoint, load that into the unsharded model, and quantise that one."
            )


def by_weight(option: str, values: Mapping[str, Any], sources: list[Source]) -> dict[int, Any]:
    """A dict by table name as one by the `id` of the table's weight, so that it covers the tables tied to it."""
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(f"{option} must be a dict by table name, not {type(values).__name__}.")
    exact = {source.name: source for source in sources}
    found: dict[int, tuple[str, Any]] = {}
    for name, value in values.items():
        named = [exact[name]] if name in exact else [source for source in sources if source.spec.name == name]
        if len(named) != 1:
            raise ConfigError(f"{option} names the table {name!r}, but must name some of {list(exact)}.")
        other, earlier = found.setdefault(id(named[0].weight), (name, value))
        tensors = isinstance(value, Tensor) and isinstance(earlier, Tensor)
        if not (value.cpu().equal(earlier.cpu()) if tensors else value == earlier):
            raise ConfigError(f"Tables {other!r} and {name!r} have one weight, so they need the same {option}.")
    return {key: value for key, (_, value) in found.items()}
