"""A parameter group's options, split into numbers that a launch passes and constants that a rule is traced for."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import ArgumentTypeError, ConfigError
from ..spec import check_choice

_NOT_NEGATIVE = (lambda x: x >= 0, "a finite number, 0 or more")
_POSITIVE = (lambda x: x > 0, "a finite number above 0, or None")
_LIMITS: dict[str, tuple[Callable[[float], bool], str]] = {
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum", "eta"), _NOT_NEGATIVE),
    **dict.fromkeys(("max_gradient", "max_norm"), _POSITIVE),
    "betas": (lambda x: 0 <= x < 1, "a pair of numbers from 0 up to, but not, 1"),
}


class Shape(NamedTuple):
    """All of a group that a rule depends on."""

    numbers: tuple[tuple[str, int | None], ...]  # each numeric option, and its length if it is a tuple
    constants: tuple[tuple[str, Any], ...]

    def names(self) -> list[str]:
        """One for each of `Settings.values`."""
        return [name for option, length in self.numbers for name in _names(option, length)]

    def assemble(self, values: Mapping[str, Tensor]) -> dict[str, Any]:
        """The group's options, with these values in place of its numbers."""
        options = dict(self.constants)
        for option, length in self.numbers:
            options[option] = values[option] if length is None else tuple(values[n] for n in _names(option, length))
        return options


class Settings(NamedTuple):
    shape: Shape
    values: tuple[float, ...]


def read(group: Mapping[str, Any], options: tuple[str, ...]) -> Settings:
    """Checks and splits a group. This runs at every update, as schedulers and users write to groups freely."""
    given = list(map(group.__getitem__, options))
    immutable = set(map(type, given)) <= {float, int, bool, str, type(None)}
    return (_cached_read if immutable else _read)(options, *given)


def _read(options: tuple[str, ...], *given: Any) -> Settings:
    group = dict(zip(options, given, strict=True))
    numeric, constants, values = [], [], []
    for option, value in group.items():
        is_tuple = isinstance(value, tuple | list)
        items = value if is_tuple else (value,)
        fits = option not in _LIMITS or (len(items) >= 2 if option == "betas" else not is_tuple)
        if fits and all(map(_is_number, items)):
            numeric.append((option, len(items) if is_tuple else None))
            values += [_checked(option, float(item)) for item in items]
        elif option in _LIMITS and (value is not None or _LIMITS[option] is not _POSITIVE):
            raise ArgumentTypeError(f"{option} must be {_LIMITS[option][1]}, not {value!r}.")
        elif value is None or isinstance(value, bool | str):
            constants.append((option, value))
        else:
            raise ArgumentTypeError(
                f"{option} must be a number, a tuple of numbers, a bool, a string or None, not {value!r}."
            )
    check_choice("weight_decay_mode", group["weight_decay_mode"], ("l2", "decoupled"))
    check_choice("stochastic_rounding", group["stochastic_rounding"], (False, True))
    return Settings(Shape(tuple(numeric), tuple(constants)), tuple(values))


_cached_read = functools.lru_cache(maxsize=256, typed=True)(_read)


def _names(option: str, length: int | None) -> list[str]:
    return [option] if length is None else [f"{option}_{i}" for i in range(length)]


def _is_number(value: object) -> bool:
    if type(value) is float:
        return True
    return (
        value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real) and type(value) is not bool
    )


def is_valid(option: str, value: float) -> bool:
    return option not in _LIMITS or (_LIMITS[option][0](value) and value < 1e308)


def _checked(option: str, value: float) -> float:
    if not is_valid(option, value):
        raise ConfigError(f"{option} must be {_LIMITS[option][1]}, not {value}.")
    return value
