"""Functions as cache keys."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np


class ByValue:
    """A function that equals another when both must behave alike.

    `jax.nn.initializers.he_normal()` and optax's schedules return a new closure on each call. Compared by
    identity, one written inside a loop would compile again on every turn.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._key = _key(fn)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _key(value: Any) -> Hashable:
    kind = type(value)
    # Users' functions go by identity: they may read globals that have changed since.
    if kind is types.FunctionType and str(value.__module__).startswith(("jax.", "flax.", "optax.")):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _key(cells), _key(value.__defaults__), _key(value.__kwdefaults__)
    if kind is functools.partial:
        return kind, _key(value.func), _key(value.args), _key(value.keywords)
    if kind is tuple or kind is list:
        return kind, *map(_key, value)
    if kind is np.ndarray:  # It may change in place.
        return kind, value.shape, value.dtype, value.tobytes()
    if kind is dict:
        return kind, *map(_key, value.items())
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)
