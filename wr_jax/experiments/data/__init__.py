"""Images by name or from a folder, decoded once and split."""

from wr_jax.experiments.data.dataset import Dataset, Split, load

__all__ = ["Dataset", "Split", "load"]
