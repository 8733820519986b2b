"""Translates the constructor arguments that FBGEMM's modules share, or refuses them by name."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from ...errors import ArgumentTypeError, ConfigError, SetupError
from .enums import BoundsCheckMode, SparseType, member

V = TypeVar("V")

Device = torch.device | str | int | None

FLOATS = {kind: kind.as_dtype() for kind in (SparseType.FP32, SparseType.FP16, SparseType.BF16)}
# No mode of ours reads outside a table, so NONE is IGNORE.
BOUNDS_CHECKS = {
    mode: {"FATAL": "error", "WARNING": "warn"}.get(mode.name.removeprefix("V2_"), "ignore") for mode in BoundsCheckMode
}


def translate(option: str, value: Any, supported: Mapping[Any, V]) -> V:
    """What `supported`, whose keys are members of one enum, has for `value`."""
    found: enum.Enum = member(option, type(next(iter(supported))), value)
    if found not in supported:
        raise ConfigError(
            f"{option}={found.name} is not supported. Use one of {', '.join(key.name for key in supported)}."
        )
    return supported[found]


def refuse(**given: Any) -> None:
    """Passes arguments that we do not implement only if they are None or False."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise ConfigError(f"{name}={value!r} is not supported. Leave it out.")


def refuse_unknown(given: Mapping[str, Any]) -> None:
    for name in given:
        raise ArgumentTypeError(f"There is no argument {name!r}, here or in FBGEMM 1.9.")


def columns(embedding_specs: Any, *fields: str) -> list[tuple[Any, ...]]:
    """For each of `fields`, its value in every table's spec."""
    if not isinstance(embedding_specs, Sequence) or not embedding_specs:
        raise ArgumentTypeError(f"embedding_specs must be a list with a ({', '.join(fields)}) for each table.")
    for position, spec in enumerate(embedding_specs):
        if not isinstance(spec, Sequence) or len(spec) != len(fields):
            raise ArgumentTypeError(f"embedding_specs[{position}] must be ({', '.join(fields)}), not {spec!r}.")
    return list(zip(*embedding_specs, strict=True))


def feature_tables(feature_table_map: Sequence[int] | None, tables: int) -> list[int]:
    found = list(range(tables) if feature_table_map is None else feature_table_map)
    if set(found) != set(range(tables)):
        raise ConfigError(f"feature_table_map must hold each of the tables 0 to {tables - 1} and no other: {found}.")
    return list(map(int, found))


def table_names(given: Sequence[str] | None, tables: int) -> list[str]:
    """Names for messages. FBGEMM's may be empty, hold dots, or repeat, as the column shards of one table do."""
    if given is not None and len(given) != tables:
        raise ConfigError(f"table_names has {len(given)} names for {tables} tables.")
    names = [name.replace(".", "/") for name in given or [""] * tables]
    return [name if name and names.count(name) == 1 else f"{name}[{i}]" for i, name in enumerate(names)]


def resolve_device(device: Device, otherwise: str, advice: str) -> torch.device:
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or otherwise)
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise SetupError(f"These tables are meant for a GPU, and torch finds none. For the CPU, pass {advice}.")
    return chosen
