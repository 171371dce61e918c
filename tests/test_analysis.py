import io
import tracemalloc

import jax
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.decomposition import PCA
from support import HE, KEY, loss, run, transformation

import wr_jax as wr
from wr_jax import analysis, plots


def flat(trees):
    return np.stack([np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in trees]).astype("f8")


@pytest.fixture(scope="module")
def trajectory():
    return run(optax.chain(optax.adam(0.05), transformation(check=False)), 12)[0]


def test_plane_and_projection_match_scikit_learn(trajectory, monkeypatch):
    monkeypatch.setattr(analysis.landscape, "_BLOCK", 13 * 50)
    pca, other = PCA(2, svd_solver="full").fit(flat(trajectory)), [jax.tree.map(np.sin, each) for each in trajectory]

    plane = analysis.pca_plane(trajectory)

    origin, *directions = flat(plane[:3])
    signs = np.sign(np.sum(directions * pca.components_, axis=1))
    np.testing.assert_allclose(origin, pca.mean_, atol=1e-6)
    np.testing.assert_allclose(directions * signs[:, None], pca.components_, atol=1e-6)
    np.testing.assert_allclose(plane.explained, pca.explained_variance_ratio_)
    np.testing.assert_allclose(analysis.project(plane, other) * signs, pca.transform(flat(other)), atol=1e-5)


def test_leaves_that_are_not_weights_take_no_part(trajectory):
    mixed = [{"params": params, "step": np.int32(1000 * at), "fn": jax.nn.relu} for at, params in enumerate(trajectory)]

    landscape = analysis.loss_landscape({"flat": lambda tree: tree["fn"](tree["step"])}, {"run": mixed}, points=2)

    np.testing.assert_allclose(landscape.explained, analysis.pca_plane(trajectory).explained)
    plots.plot_landscapes({"title": landscape}).savefig(io.BytesIO())


def test_projection_is_least_squares_on_a_skew_plane():
    origin, first, second, point = np.random.default_rng(0).normal(size=(4, 9))

    found = analysis.project(analysis.Plane(origin, first, second, None), [point])

    np.testing.assert_allclose(found[0], np.linalg.lstsq(np.c_[first, second], point - origin)[0])


def test_grid_holds_the_loss_at_its_points(trajectory):
    landscape = analysis.loss_landscape({"$train^$": jax.jit(loss)}, {"run": trajectory}, points=4)

    point = analysis.pca_plane(trajectory).at(landscape.xs[3], landscape.ys[1])
    assert landscape.losses["$train^$"][1, 3] == pytest.approx(float(loss(point)), rel=1e-5)
    path = landscape.trajectories["run"]
    assert landscape.xs[0] < path[:, 0].min() and path[:, 1].max() < landscape.ys[-1]
    plots.plot_landscapes({"title": landscape}).savefig(io.BytesIO())


def test_memory_does_not_grow_with_the_trajectory(tmp_path):
    snapshots = np.lib.format.open_memmap(tmp_path / "weights.npy", "w+", "f4", (80, 500_000))
    snapshots[:, :9] = np.random.default_rng(0).normal(size=(80, 9))

    tracemalloc.start()
    analysis.project(analysis.pca_plane(list(snapshots)), list(snapshots))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < snapshots.nbytes / 3


@pytest.mark.parametrize(
    ("snapshots", "message"),
    [
        (np.eye(2), "at least 3"),
        (np.ones((4, 3)), "one line"),
        (np.eye(3) * np.nan, "finite"),
        ([np.ones(2), np.ones(2), np.ones(3)], "shapes"),
    ],
)
def test_no_plane(snapshots, message):
    with pytest.raises(ValueError, match=message):
        analysis.pca_plane(list(snapshots))


def test_planted_periods_are_recovered():
    lengths, shape = [40, 55, 48, 61, 50], 1 + 0.02 * np.arange(61)
    curve = np.concatenate([[5, 3], *(shape[:length] for length in lengths)])

    periods = analysis.split_periods(curve + np.random.default_rng(0).normal(0, 0.01, len(curve)))

    assert [len(period) for period in periods] == lengths
    np.testing.assert_allclose(analysis.average_periods(periods), shape, atol=0.04)


@pytest.mark.parametrize("curve", [np.random.default_rng(0).normal(size=350), np.exp(-np.arange(350) / 30)])
def test_noise_and_smooth_descent_have_no_periods(curve):
    periods = analysis.split_periods(curve)

    assert periods == [] and analysis.average_periods(periods).size == 0


def test_predicted_moments_match_the_equations_and_the_measurement():
    old = np.random.default_rng(0).normal(0.3, 0.1, (50, 4000)).astype("f4")

    (row,) = analysis.compare_moments({"w": old, "kept": -old}, KEY, {"w": 0.25}, HE)

    assert row.predicted.mean == pytest.approx(0.75 * old.mean(), abs=1e-3)
    assert row.predicted.second == pytest.approx(0.75 * np.mean(old**2) + 0.25 * 2 / 50, abs=1e-3)
    assert row.measured == pytest.approx(row.predicted, abs=2e-3)
    heights = [bar.get_height() for bar in plots.plot_moments([row]).axes[1].patches]
    assert heights == [row.before.var, row.predicted.var, row.measured.var]


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(TypeError, match="mappings from names"):
        analysis.loss_landscape(np.sum, list(np.eye(3)))
    with pytest.raises(TypeError, match=r"must take \(key, shape, dtype\)"):
        analysis.weight_histogram(np.ones(3), KEY, wr.from_params(np.ones(3)))


def test_histogram_has_both_densities():
    weights = np.random.default_rng(0).uniform(-3, 3, (2, 100_000))

    histogram = analysis.weight_histogram(weights, KEY, HE, bins=20)

    expected = stats.truncnorm(-2, 2, scale=1 / stats.truncnorm(-2, 2).std())
    np.testing.assert_allclose(histogram.density, 1 / 6, atol=0.01)
    np.testing.assert_allclose(histogram.init_density, np.diff(expected.cdf(histogram.edges)) / 0.3, atol=0.005)


@pytest.mark.parametrize("stacked", [False, True])
def test_diagnostics_are_drawn_by_step_with_the_mean_of_a_stack(stacked):
    history = [{"a": {"dead": np.array([n, n + 2.0]), "srank": 9.0}, "b": {"dead": 0.0, "srank": n}} for n in range(3)]
    history = jax.tree.map(lambda *each: np.stack(each), *history) if stacked else history

    dead, srank = plots.plot_diagnostics(history, every=10).axes

    assert dead.lines[0].get_xydata().tolist() == [[10, 1], [20, 2], [30, 3]]
    assert srank.get_ylabel() == "srank" and srank.lines[1].get_ydata().tolist() == [0, 1, 2]
