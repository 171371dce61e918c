"""The check of a method's numeric options."""

import math
import numbers
from typing import Any

import jax
import numpy as np
from jax.core import Tracer


def number(name: str, value: Any, *, under: float = math.inf, most: float = math.inf) -> Any:
    """One number, traced or not, that is at least 0."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real | jax.Array | np.ndarray)
        or getattr(value, "ndim", 0)
    ):
        raise TypeError(f"`{name}` must be one number, not {value!r}.")
    if isinstance(value, Tracer):
        return value
    plain = float(value)
    if not (0 <= plain <= most and plain < under):
        limit = f"at most {most}" if most < under else f"under {under}" if under < math.inf else "finite"
        raise ValueError(f"`{name}` is {plain}, but it must be at least 0 and {limit}.")
    return plain
