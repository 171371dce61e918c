"""The paper's analyses, for any model: arrays in, arrays out. `wr_jax.plots` draws the results."""

from wr_jax.analysis.histograms import Histogram, weight_histogram
from wr_jax.analysis.landscape import Landscape, Plane, loss_landscape, pca_plane, project
from wr_jax.analysis.moments import (
    MomentComparison,
    Moments,
    compare_moments,
    moments_after_reset,
    moments_of,
)
from wr_jax.analysis.periods import average_periods, split_periods

__all__ = [
    "Histogram",
    "Landscape",
    "MomentComparison",
    "Moments",
    "Plane",
    "average_periods",
    "compare_moments",
    "loss_landscape",
    "moments_after_reset",
    "moments_of",
    "pca_plane",
    "project",
    "split_periods",
    "weight_histogram",
]
