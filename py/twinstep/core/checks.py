"""Checks of single settings. Each returns the value in its plain Python type."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def real(
    name: str, value: Any, interval: str = "[)", low: float = 0, high: float = math.inf
) -> float:
    """A number between `low` and `high`, which `interval`'s two brackets include or leave out."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    above = value >= low if interval[0] == "[" else value > low
    below = value <= high if interval[1] == "]" else value < high
    if not (above and below):
        raise ValueError(
            f"{name} must be in {interval[0]}{low:g}, {high:g}{interval[1]}, got {value}"
        )
    return value


def whole_number(name: str, value: Any, low: int = 0, high: int = 2**53) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    number: Any = value
    if not (low <= number <= high and number == int(number)):
        raise ValueError(f"{name} must be an integer from {low} to {high}, got {value}")
    return int(number)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[T]) -> T:
    for candidate in choices:
        if value == candidate:
            return candidate
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def norm_order(value: Any) -> float:
    return real("norm_type", math.inf if value == "inf" else value, "(]")


def format_version(what: str, found: Any, newest: int) -> int:
    version = whole_number(f"the format version of {what}", found, 1)
    if version > newest:
        raise ValueError(
            f"{what} has format version {version}; upgrade twinstep, which reads up to {newest}"
        )
    return version
