"""Checks of the arguments that several methods take."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from wr_jax._optax.transformation import needed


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


def gradient_of(extra: Mapping[str, Any], method: str) -> Any:
    """The `grad=` of an update."""
    return needed(extra, "grad", "the loss's gradient, which `wr.with_restart` supplies", method)
