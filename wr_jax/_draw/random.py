"""JAX's random stream, written so that XLA fuses it into the pass that uses it.

On CPU, JAX lowers Threefry to a loop, which XLA cannot fuse. Unrolled here, it gives the same bits
with no temporary arrays.

Threefry yields two words per counter. JAX's 32 random bits are their XOR, which is independent of
either word alone. So a mask takes the second word, an initializer takes the XOR under the same key,
and XLA computes the cipher once for both.

References:
    Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", 2011.
"""

import functools
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@jax.jit
def threefry(words: jax.Array, high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds: two key words and a 64-bit counter give two random words."""
    keys = (words[0], words[1], words[0] ^ words[1] ^ _PARITY)
    x, y = high + keys[0], low + keys[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = x ^ ((y << rotation) | (y >> (32 - rotation)))
        x, y = x + keys[block % 3], y + (keys[(block + 1) % 3] + block)
    return x, y


def counters(shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The high and low words of each element's row-major index. Any shard can compute its own."""

    def index(dtype: type[np.unsignedinteger]) -> jax.Array:
        strides = {axis: dtype(math.prod(shape[axis + 1 :])) for axis, length in enumerate(shape) if length > 1}
        parts = (jax.lax.broadcasted_iota(dtype, shape, axis) * stride for axis, stride in strides.items())
        return sum(parts, jnp.zeros(shape, dtype))

    if math.prod(shape) <= 2**32:
        return jnp.zeros(shape, jnp.uint32), index(np.uint32)
    with jax.enable_x64(True):
        wide = index(np.uint64)
        return (wide >> 32).astype(jnp.uint32), wide.astype(jnp.uint32)


def _random_bits(words: jax.Array, width: int, shape: Any) -> jax.Array:
    x, y = threefry(words, *counters(tuple(shape)))
    if width == 64:
        return (x.astype(jnp.uint64) << 32) | y.astype(jnp.uint64)
    return (x ^ y).astype(f"uint{width}")


# Flax folds in a name for each parameter. As a call that stays whole, this compiles to one small kernel for all.
@functools.partial(jax.jit, inline=jax.Inline.XLA_LATE)
def _fold_in(words: jax.Array, data: jax.Array) -> jax.Array:
    return jnp.where(np.array([True, False]), *threefry(words, jnp.uint32(0), data.astype(jnp.uint32)))


_FUSED: Any = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=threefry_prng_impl.split,
    fold_in=_fold_in,
    random_bits=_random_bits,
    name="wr_jax_threefry",
    tag="wr",
)


def fused_key(rng: jax.Array) -> jax.Array:
    """A key for `jax.random` whose draws fuse into the pass that uses them, as those of a reset do.

    On a CPU that makes initialisation and dropout faster, with no temporary arrays. `jax.random.poisson` refuses it.

    Args:
        rng: One key.

    Returns:
        A key that draws the values that `rng` would, if `rng` is of JAX's default kind.

    Examples:
        >>> key = jax.random.key(0)
        >>> print(jax.random.uniform(fused_key(key)) == jax.random.uniform(key))
        True
    """
    return wrap_words(key_words(rng))


def wrap_words(words: jax.Array) -> jax.Array:
    """`fused_key`, from a key's two words."""
    return jax.random.wrap_key_data(words, impl=_FUSED)


def bernoulli(words: jax.Array, rate: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """True with probability `rate`, to within 2**-33."""
    rate = lined_up(rate, shape)
    threshold = jnp.round(jnp.where((rate > 0) & (rate < 1), rate, 0) * 2.0**32).astype(jnp.uint32)
    return (threefry(words, *counters(shape))[1] < threshold) | (rate >= 1)


def lined_up(rate: Any, shape: tuple[int, ...]) -> jax.Array:
    """`rate` in float32, shaped to line up with the leading axes of `shape`."""
    rate = jnp.asarray(rate, jnp.float32)
    return rate.reshape(rate.shape + (1,) * (len(shape) - rate.ndim))


def key_words(key: jax.Array) -> jax.Array:
    """Two words from a key of any kind. An `rbg` key's own stream would ignore its lane under `vmap`."""
    data = jax.random.key_data(key)
    data = jnp.pad(data, (0, data.size % 2))
    words = data[:2]
    for start in range(2, data.size, 2):
        words = jnp.stack(threefry(words, data[start], data[start + 1]))
    return words


def named(words: jax.Array, name: str | list[str]) -> jax.Array:
    """The key of the stream called `name`, or a row for each name.

    It depends on no other name, so adding a layer moves no draw. Threefry is a block cipher, made to give
    independent streams under keys that differ in any bit.
    """
    return words ^ _hashed(name) if isinstance(name, str) else words[None] ^ np.stack([*map(_hashed, name)])


def _hashed(name: str) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")
