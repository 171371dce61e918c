"""A loss curve that rises slowly and drops sharply, over and over (Figure 7 of the paper)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def split_periods(losses: ArrayLike, *, min_drop: float | None = None) -> list[np.ndarray]:
    """Cuts a curve at its sharp drops. Each period begins at the foot of one.

    What comes before the first foot is the start of training, not a period, and is left out. A curve with no
    sharp drop has no periods.

    Args:
        losses: One value per epoch.
        min_drop: The least fall, from one epoch to the next, that is sharp. By default 8 times the median
            change, overall or in the 21 epochs around it, whichever is more: over 5 standard deviations of noise.

    Examples:
        >>> split_periods([9, 1, 2, 3, 1, 2], min_drop=1.5)
        [array([1., 2., 3.]), array([1., 2.])]
    """
    curve = np.asarray(losses, np.float64)
    if curve.ndim != 1 or not np.isfinite(curve).all():
        raise ValueError("`losses` must be one finite number per epoch.")
    if len(curve) < 2:
        return []
    changes = np.diff(curve)
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(np.abs(changes), 10, "reflect"), 21)
    usual = np.maximum(np.median(nearby, axis=1), np.median(np.abs(changes)))
    sharp = -changes > (8 * usual if min_drop is None else min_drop)
    feet = np.flatnonzero(sharp & ~np.append(sharp[1:], False)) + 1
    return np.split(curve, feet)[1:]


def average_periods(periods: Sequence[ArrayLike]) -> np.ndarray:
    """The mean period. It is as long as the longest, and each epoch averages the periods that reach it.

    Examples:
        >>> average_periods([[1, 2, 3], [3, 4]])
        array([2., 3., 3.])
    """
    table = np.full((len(periods), max(map(np.size, periods), default=0)), np.nan)
    for row, period in zip(table, periods, strict=True):
        row[: np.size(period)] = period
    return np.nanmean(table, axis=0)
