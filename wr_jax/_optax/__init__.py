"""Resets as optax transformations, and restarts of the optimizer."""
