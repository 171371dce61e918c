"""Keeps work on the devices that hold the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

# A decorator that lets a function send its own scalars, such as rates and counts, to the device under a user's guard.
allow_transfers = jax.transfer_guard("allow")


def with_auto_axes(fn: Callable[[Any], Any], arrays: Any, *, like: Any = None) -> Any:
    """Runs `fn` with the explicit mesh axes of `arrays` left to the compiler.

    The results take the shardings of the arrays in `like`; without it they are replicated. `fn` receives
    `arrays` as it may use them.
    """
    mesh = mesh_of(arrays)
    if not mesh.explicit_axes:
        return fn(arrays)
    specs = jax.P() if like is None else jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(arrays)


def mesh_of(arrays: Any) -> Any:
    """The abstract mesh in force, or else the one that `arrays` lie on. Empty on one device."""
    meshes = [jax.sharding.get_abstract_mesh(), *[jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)]]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def refuse_shards(arrays: Mapping[str, Any]) -> None:
    """Inside `shard_map`, each shard would draw the same block, at the scale of the shard's shape."""
    for path, array in arrays.items():
        if axes := jax.typeof(array).manual_axis_type.varying:
            raise ValueError(
                f"{path!r} is one shard, along {sorted(axes)}, inside `jax.shard_map`: every shard would get the "
                "same values, at the wrong scale. Reset outside `shard_map`, which needs no communication."
            )
