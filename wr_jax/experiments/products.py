"""The network's convolutions and its wide dense layer, in the form that each device runs fastest."""

import math
from typing import Any

import jax
import jax.numpy as jnp


def multiply(x: jax.Array, kernel: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    """On CPU, XLA first repacks the right operand. That takes longer than a small batch's product with a kernel."""

    def swapped(x: jax.Array, kernel: jax.Array) -> jax.Array:
        # Without the barrier, XLA would swap them back.
        return jax.lax.optimization_barrier(jax.lax.dot_general(kernel, x, (((0,), (1,)), ((), ())))).T

    native = lambda x, kernel: jax.lax.dot_general(x, kernel, *args, **kwargs)  # noqa: E731
    return jax.lax.platform_dependent(x, kernel, cpu=swapped, default=native)


def convolve(x: jax.Array, kernel: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    """On CPU, the gradient of XLA's convolution is several times slower than a product with patches."""
    native = lambda x, kernel: jax.lax.conv_general_dilated(x, kernel, *args, **kwargs)  # noqa: E731
    return jax.lax.platform_dependent(x, kernel, cpu=_convolve_patches, default=native)


def convolve_in_bfloat16(x: jax.Array, kernel: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    """Only the products gain: on CPU, sums and dense layers are slower in bfloat16."""
    return convolve(x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16), *args, **kwargs).astype(x.dtype)


def _convolve_patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Stride 2 with `SAME` padding. Columns go in pairs, so that each slice copies longer runs of memory."""
    (batch, rows, columns, channels), size = x.shape, len(kernel)
    height, width, reach = (rows + 1) // 2, (columns + 1) // 2, size // 2
    (top, _), (left, _) = jax.lax.padtype_to_pads((rows, columns), (size, size), (2, 2), "SAME")
    bottom, right = 2 * (height + reach) - rows - top, 2 * (width + reach) - columns - left
    x = jnp.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)]).reshape(batch, -1, 2, width + reach, 2 * channels)
    shifts = [
        x[:, i // 2 : i // 2 + height, i % 2, j : j + width, : channels if j == reach else None]
        for i in range(size)
        for j in range(reach + 1)
    ]
    # The kernel's gradient is a small product with a long sum, which XLA does faster in parts.
    count = batch * height * width
    parts = math.gcd(count, 4) if count >= 2**15 else 1
    patches = jnp.concatenate(shifts, axis=-1).reshape(parts, count // parts, -1)
    kernels = jnp.broadcast_to(kernel, (parts, *kernel.shape)).reshape(parts, patches.shape[-1], -1)
    product = patches @ kernels if parts > 1 else patches[0] @ kernels[0]
    return product.reshape(batch, height, width, -1)
