"""Checks of a user's integers and flags. An error names the argument."""

import numbers
from typing import Any

import numpy as np


def checked_integer(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    if type(value) is not int:  # asking `numbers` is slow for a grid that changes every replay
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {value!r:.60}")
        value = int(value)
    if value < least or (most is not None and value > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return int(value)


def checked_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)
