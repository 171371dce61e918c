"""Checks of the arguments that are one number or one key."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

INT32_MAX = 2**31 - 1
ORDER = "The order is (params, rng, rates, initializers)."


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Checks a static count."""
    if type(value) is int and least <= value <= INT32_MAX:
        return value
    if isinstance(value, Tracer):
        raise TypeError(
            f"`{name}` must be a plain whole number, but it is traced. Name it in `static_argnames` of "
            "`jax.jit`, or in `static_args` of `optax.inject_hyperparams`."
        )
    number = value.item() if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not float(number).is_integer():
        hint = " Count the batches: `math.ceil(examples / batch_size)` if the last, short one is used."
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.{hint * (name == 'steps_per_epoch')}")
    if not least <= float(number) <= INT32_MAX:
        raise ValueError(f"`{name}` must be from {least} to {INT32_MAX}, not {value!r}.")
    return int(float(number))


def check_counter(name: str, value: Any) -> None:
    """Checks a count that may be traced."""
    if jnp.shape(value) != () or not jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.integer):
        raise TypeError(f"`{name}` must be one integer, traced or not, but it is {value!r}.")


def as_key(rng: Any) -> jax.Array:
    """Checks that `rng` is one key, typed or raw, and returns it typed."""
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", ())
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if shape == ():
            return rng
    elif dtype == np.uint32 and len(shape) == 1:
        return jax.random.wrap_key_data(rng)
    found = type(rng).__name__ if dtype is None else f"an array of {dtype} with shape {shape}"
    raise TypeError(
        f"`rng` must be one key, such as `jax.random.key(0)`, not {found}. {ORDER} For several keys use `jax.vmap`."
    )
