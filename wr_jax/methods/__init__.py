"""The relatives of Weights Reset. Each is an optax transformation, and a pure function named `apply_*`."""

from wr_jax.methods._continual_backprop import Usage, apply_continual_backprop, continual_backprop, initial_usage
from wr_jax.methods._knowledge_evolution import apply_knowledge_evolution, knowledge_evolution
from wr_jax.methods._recycling import UnitsState
from wr_jax.methods._redo import apply_redo, redo
from wr_jax.methods._selective_reinit import apply_selective_reinit, selective_reinit
from wr_jax.methods._shrink_and_perturb import apply_shrink_and_perturb, shrink_and_perturb

__all__ = [
    "UnitsState",
    "Usage",
    "apply_continual_backprop",
    "apply_knowledge_evolution",
    "apply_redo",
    "apply_selective_reinit",
    "apply_shrink_and_perturb",
    "continual_backprop",
    "initial_usage",
    "knowledge_evolution",
    "redo",
    "selective_reinit",
    "shrink_and_perturb",
]
