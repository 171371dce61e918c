"""The relatives of Weights Reset. Each is a pure function named `apply_*`, and all but FIRE are transformations too."""

from wr_jax.methods._calibrated_partial_reset import apply_calibrated_partial_reset, calibrated_partial_reset
from wr_jax.methods._continual_backprop import (
    AdaptableUsage,
    Usage,
    apply_continual_backprop,
    continual_backprop,
    initial_usage,
)
from wr_jax.methods._fire import apply_fire
from wr_jax.methods._knowledge_evolution import apply_knowledge_evolution, knowledge_evolution
from wr_jax.methods._recycling import UnitsState
from wr_jax.methods._redo import apply_redo, redo
from wr_jax.methods._regrama import apply_regrama, gradient_scores, regrama
from wr_jax.methods._selective_reinit import apply_selective_reinit, selective_reinit
from wr_jax.methods._shrink_and_perturb import apply_shrink_and_perturb, shrink_and_perturb

__all__ = [
    "AdaptableUsage",
    "UnitsState",
    "Usage",
    "apply_calibrated_partial_reset",
    "apply_continual_backprop",
    "apply_fire",
    "apply_knowledge_evolution",
    "apply_redo",
    "apply_regrama",
    "apply_selective_reinit",
    "apply_shrink_and_perturb",
    "calibrated_partial_reset",
    "continual_backprop",
    "gradient_scores",
    "initial_usage",
    "knowledge_evolution",
    "redo",
    "regrama",
    "selective_reinit",
    "shrink_and_perturb",
]
