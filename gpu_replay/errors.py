"""The exceptions, and the wording that error messages share."""

import operator
from typing import Any

import numpy as np

type Key = tuple[str, ...]

LIMIT = 2**31 - 1
"""The largest ring, window length or shift: row counts are stored in 31 bits."""

_REAL = (float, int, np.floating, np.integer)


class NotEnoughData(RuntimeError):
    """The buffer holds nothing that the requested sample could return."""


class CheckpointError(ValueError):
    """A checkpoint is damaged or incomplete, or does not suit the call. It names the file."""


def quote(key: Key) -> str:
    """A key as the caller would write it."""
    return repr(key[0] if len(key) == 1 else key)


def human(nbytes: float) -> str:
    """A byte count in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def integer(name: str, value: Any, low: int = 1, high: int = LIMIT) -> int:
    """`value` as an int, or a ValueError unless it is a whole number in [low, high]."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise ValueError(f"{name}: expected a whole number from {low} to {high}, got {value!r}")
    return number


def real(name: str, value: Any, low: float, high: float) -> float:
    """`value` as a float, or a ValueError unless it is a number in [low, high]."""
    if not (isinstance(value, _REAL) and low <= value <= high):
        raise ValueError(f"{name}: expected a number from {low:g} to {high:g}, got {value!r}")
    return float(value)
