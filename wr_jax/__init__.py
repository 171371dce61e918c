"""Weights Reset (Plusch et al., 2023) for JAX."""

from . import methods
from ._describe import Description, describe
from ._draw.initializers import (
    FromInit,
    FromParams,
    ScaledNormal,
    TorchLayout,
    from_init,
    from_params,
    glorot_normal,
    he_normal,
    torch_layout,
)
from ._draw.random import fused_key
from ._optax.restart import restart
from ._optax.restartable import restartable, with_restart
from ._optax.state import RestartState, WeightsResetState
from ._optax.transformation import weights_reset
from ._optax.upgrade import upgrade_state
from ._reset import reset, reset_if_due, reset_mask
from ._settings import Initializers, Rates
from ._timing import FadingRate, fading_rate, when
from ._units.diagnose import diagnose
from ._units.find import Units, find_units

__all__ = [
    "Description",
    "FadingRate",
    "FromInit",
    "FromParams",
    "Initializers",
    "Rates",
    "RestartState",
    "ScaledNormal",
    "TorchLayout",
    "Units",
    "WeightsResetState",
    "describe",
    "diagnose",
    "fading_rate",
    "find_units",
    "from_init",
    "from_params",
    "fused_key",
    "glorot_normal",
    "he_normal",
    "methods",
    "reset",
    "reset_if_due",
    "reset_mask",
    "restart",
    "restartable",
    "torch_layout",
    "upgrade_state",
    "weights_reset",
    "when",
    "with_restart",
]
