"""Finds the layers, rates and timing of Weights Reset for your own model. Needs the extra `search`."""

from wr_jax.search._find import PATIENCE, find_setting
from wr_jax.search._journal import SearchFileError, load_result
from wr_jax.search._result import Result, Setting, Trial

__all__ = ["PATIENCE", "Result", "SearchFileError", "Setting", "Trial", "find_setting", "load_result"]
