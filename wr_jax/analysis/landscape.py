"""The loss on the plane of a trajectory's first two principal components (Figure 2 of the paper).

A snapshot is a tree of arrays, which may be memory-mapped. They are read in blocks, so only a few models' worth
of arrays is ever resident, however long the trajectory. Leaves that are not floating-point arrays take no
part, and keep their last values.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from wr_jax._select.paths import is_weight

_BLOCK = 2**21  # Values read at a time, over all the snapshots.


class Plane(NamedTuple):
    """The points `origin + x * first + y * second` in weight space. Each of the three is a tree like a snapshot.

    Attributes:
        explained: The share of the trajectory's variance along `first` and along `second`.
    """

    origin: Any
    first: Any
    second: Any
    explained: np.ndarray

    def at(self, x: float, y: float) -> Any:
        """The weights at a point of the plane."""

        def move(origin: Any, first: Any, second: Any) -> Any:
            return origin + float(x) * first + float(y) * second if is_weight(origin) else origin

        return jax.tree.map(move, self.origin, self.first, self.second)


class Landscape(NamedTuple):
    """Losses on a grid, each of shape (len(ys), len(xs)), and trajectories, each of shape (snapshots, 2)."""

    xs: np.ndarray
    ys: np.ndarray
    losses: dict[str, np.ndarray]
    trajectories: dict[str, np.ndarray]
    explained: np.ndarray


def pca_plane(snapshots: Sequence[Any]) -> Plane:
    """The plane through the snapshots' mean along their two principal directions, each of length 1.

    The snapshots' Gram matrix has the nonzero eigenvalues of their covariance, and is tiny beside it.
    """
    if len(snapshots) < 3:
        raise ValueError(f"A plane needs at least 3 snapshots, and `snapshots` has {len(snapshots)}.")
    gram = np.zeros((len(snapshots),) * 2)
    for _, _, block in _blocks(snapshots):
        block -= block.mean(0)
        gram += block @ block.T
    if not np.isfinite(gram).all():
        raise ValueError("`snapshots` hold values that are not finite.")
    variances, vectors = np.linalg.eigh(gram)
    variances, vectors = variances[:-3:-1], vectors[:, :-3:-1]
    if variances[1] <= 1e-12 * variances[0]:
        raise ValueError("`snapshots` lie on one line, so they span no plane.")
    vectors = vectors * np.where(vectors[-1] < vectors[0], -1, 1)  # Training runs up and to the right.

    mixtures = np.vstack(
        [np.full(len(snapshots), 1 / len(snapshots)), ((vectors - vectors.mean(0)) / variances**0.5).T]
    )
    leaves, treedef = jax.tree.flatten(snapshots[-1])
    axes = {
        at: np.empty((3, w.size), np.promote_types(w.dtype, np.float32)) for at, w in enumerate(leaves) if is_weight(w)
    }
    for at, columns, block in _blocks(snapshots):
        axes[at][:, columns] = mixtures @ block
    origin, first, second = (
        treedef.unflatten(axes[at][row].reshape(leaf.shape) if at in axes else leaf for at, leaf in enumerate(leaves))
        for row in range(3)
    )
    return Plane(origin, first, second, variances / np.trace(gram))


def project(plane: Plane, snapshots: Sequence[Any]) -> np.ndarray:
    """The least-squares coordinates (x, y) of each snapshot in `plane`."""
    products = np.zeros((len(snapshots) + 2, 2))
    for _, _, block in _blocks([plane.origin, plane.first, plane.second, *snapshots]):
        block[3:] -= block[0]
        products += block[1:] @ block[1:3].T
    return np.linalg.solve(products[:2], products[2:].T).T


def loss_landscape(
    losses: Mapping[str, Callable[[Any], Any]], trajectories: Mapping[str, Sequence[Any]], *, points: int = 15
) -> Landscape:
    """Evaluates losses on a grid around trajectories, in the plane that fits them all best.

    Args:
        losses: Named functions from weights to a number, such as the train and the test loss.
        trajectories: Named sequences of snapshots.
        points: The grid's points along each side.
    """
    if not isinstance(losses, Mapping) or not isinstance(trajectories, Mapping):
        raise TypeError('`losses` and `trajectories` are mappings from names: ({"loss": fn}, {"run": snapshots}).')
    plane = pca_plane([snapshot for trajectory in trajectories.values() for snapshot in trajectory])
    projected = {name: project(plane, trajectory) for name, trajectory in trajectories.items()}
    visited = np.concatenate(list(projected.values()))
    margin = 0.25 * np.ptp(visited, axis=0)
    xs, ys = np.linspace(visited.min(0) - margin, visited.max(0) + margin, points).T
    grids = {name: np.empty((points, points)) for name in losses}
    for row, column in np.ndindex(points, points):
        weights = plane.at(xs[column], ys[row])
        for name, loss in losses.items():
            grids[name][row, column] = loss(weights)
    return Landscape(xs, ys, grids, projected, plane.explained)


def _blocks(snapshots: Sequence[Any]) -> Iterator[tuple[int, slice, np.ndarray]]:
    """For each leaf and each range of its values: the leaf's place, the range, and all snapshots' values there."""
    layout = jax.tree.map(np.shape, snapshots[0])
    if any(jax.tree.map(np.shape, snapshot) != layout for snapshot in snapshots):
        raise ValueError("All `snapshots` must have the same structure and shapes.")
    width = max(1, _BLOCK // len(snapshots))
    for at, leaves in enumerate(zip(*map(jax.tree.leaves, snapshots), strict=True)):
        flat = [np.asarray(leaf).reshape(-1) for leaf in leaves]
        for start in range(0, flat[0].size if is_weight(leaves[0]) else 0, width):
            columns = slice(start, start + width)
            yield at, columns, np.array([values[columns] for values in flat], np.float64)
