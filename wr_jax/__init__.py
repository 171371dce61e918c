"""Weights Reset (Plusch et al., 2023) for JAX."""

from wr_jax import methods
from wr_jax._describe import describe
from wr_jax._initializers import from_init, from_params, glorot_normal, he_normal
from wr_jax._link import WeightsResetState
from wr_jax._reset import reset, reset_if_due, reset_mask
from wr_jax._restart import with_restart
from wr_jax._transform import weights_reset

__all__ = [
    "WeightsResetState",
    "describe",
    "from_init",
    "from_params",
    "glorot_normal",
    "he_normal",
    "methods",
    "reset",
    "reset_if_due",
    "reset_mask",
    "weights_reset",
    "with_restart",
]
