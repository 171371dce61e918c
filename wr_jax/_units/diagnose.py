"""Measures of a network's ability to go on learning."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from wr_jax._select.paths import by_path
from wr_jax._sharding import allow_transfers, with_auto_axes
from wr_jax._units.activations import by_unit
from wr_jax._units.find import Units
from wr_jax._units.groups import Group


@allow_transfers
def diagnose(params: Any, units: Units, *inputs: Any, tau: float = 0.1) -> dict[str, dict[str, jax.Array]]:
    """Runs the model on a batch, and measures each group of units. It works under `jit` and `vmap`.

    The activations form a matrix with a column for each unit, and a row for each example and each place in its image
    or sequence. `s` is its singular values, without centring.

    Args:
        params: The model's parameters.
        units: From `find_units`.
        *inputs: A batch of the model's inputs.
        tau: The threshold of `dormant`.

    Returns:
        For each group, a dict of scalars, or of arrays with a value for each layer of a `vmap` or `scan`:

        - `dormant`: the share of units whose mean absolute activation is at most `tau` times the layer's.
        - `dead`: the share that are zero in every row.
        - `srank`: the fewest values of `s` that hold 99% of their sum.
        - `effective_rank`: `exp` of the entropy of `s / sum(s)`.
        - `feature_norm`: the mean L2 norm of a row.
        - `weight_norm`: the L2 norm of the kernels that produce the units.

    Examples:
        >>> from wr_jax import find_units
        >>> params, x = {"hidden": jnp.array([[1.0, -1.0]]), "head": jnp.ones((2, 1))}, jnp.ones((4, 1))
        >>> units = find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> print(diagnose(params, units, x)["hidden"]["dead"])
        0.5

    References:
        Kumar et al., "Implicit Under-Parameterization Inhibits Data-Efficient Deep Reinforcement Learning", 2021.
    """
    measures, weights = check_units(units).measure(_of_activations, params, inputs), by_path(params)
    for name, group in units.groups.items():
        kernels = [weights[part.path] for part in group.kernels]
        measures[name]["weight_norm"] = with_auto_axes(functools.partial(_norm, group), kernels)
        measures[name]["dormant"] = is_dormant(measures[name].pop("means"), tau).astype("f4").mean(-1)
    return measures


def check_units(units: Any) -> Units:
    """Raises unless `units` came from `find_units`."""
    if not isinstance(units, Units):
        raise TypeError(
            f"`units` is a {type(units).__name__}. Make it with `wr.find_units(apply_fn, params, *inputs)`."
        )
    return units


def is_dormant(scores: jax.Array, tau: Any) -> jax.Array:
    """Which units score at most `tau` times their layer's mean. All do if it is silent; none if it overflowed."""
    mean = scores.mean(-1, keepdims=True)
    return (scores <= tau * mean) & jnp.isfinite(mean)


def _norm(group: Group, kernels: list[jax.Array]) -> jax.Array:
    matrices = [by_unit(group, w, part.ids) for w, part in zip(kernels, group.kernels, strict=True)]
    return jnp.linalg.norm(jnp.concatenate(matrices, -2), axis=(-2, -1))


def _of_activations(group: Group, matrix: jax.Array) -> dict[str, jax.Array]:
    s = jnp.linalg.svdvals(matrix)
    total = s.sum(-1, keepdims=True)
    entropy = jax.scipy.special.entr(s / total).sum(-1)
    return {
        "means": jnp.abs(matrix).mean(-2),
        "dead": (matrix == 0).all(-2).astype("f4").mean(-1),
        "srank": jnp.sum(jnp.cumsum(s, -1) - s < 0.99 * total, -1, dtype=jnp.int32),
        "effective_rank": jnp.where(total[..., 0] == 0, 0, jnp.exp(entropy)),
        "feature_norm": jnp.linalg.norm(matrix, axis=-1).mean(-1),
    }
