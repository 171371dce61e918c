"""The draws, against NumPy and SciPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import HE, KEY, ZEROS

import wr_jax as wr
from wr_jax._draw.random import counters

ALPHA = 1e-4
NAN = jnp.full((2000, 1000), jnp.nan)
SOURCES = {
    "ours": HE,
    "jax": jax.nn.initializers.he_normal(),
    "from_init": wr.from_init(lambda key: jax.nn.initializers.he_normal()(key, NAN.shape)),
}


def cut_normal(variance):
    return stats.truncnorm(-2, 2, scale=np.sqrt(variance) / stats.truncnorm(-2, 2).std())


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("rate", [1e-4, 1e-2, 0.5, 0.99, 1.0])
def test_share_replaced_and_distribution_of_new_values(rate, source):
    after = np.asarray(wr.reset(NAN, KEY, rate, SOURCES[source]))

    fresh = after[~np.isnan(after)]
    assert stats.binomtest(fresh.size, after.size, rate).pvalue > ALPHA
    assert stats.kstest(fresh[:100_000], cut_normal(2 / 2000).cdf).pvalue > ALPHA


def test_tiny_rate_is_not_rounded_up():
    count = jax.jit(lambda key: wr.reset_mask(jnp.zeros((4096, 4096)), key, 1e-8).sum())

    hits = sum(int(count(jax.random.key(seed))) for seed in range(20))

    # 3.4 are expected. `jax.random.bernoulli` would give 40.
    assert stats.binomtest(hits, 20 * 4096**2, 1e-8).pvalue > 0.01


def test_masks_and_values_are_independent_across_leaves_epochs_and_keys():
    params = {"w1": NAN[:200], "w2": NAN[:200]}
    trees = [
        wr.reset_if_due(params, jax.random.key(seed), 0.5, HE, step=epoch, steps_per_epoch=1)
        for seed in (0, 1)
        for epoch in (1, 2)
    ]
    draws = [np.asarray(leaf).ravel() for tree in trees for leaf in tree.values()]
    draws += [np.roll(draws[0], 1), np.roll(draws[0], 1000)]  # Neighbours in a row, and in a column.

    for a, b in itertools.combinations(draws, 2):
        # Kept, or the quarter of the range that the new value is in.
        cells = [np.digitize(x, [-0.05, 0, 0.05, 1]) for x in (a, b)]
        table = stats.contingency.crosstab(*cells).count
        assert table.shape == (5, 5) and stats.chi2_contingency(table).pvalue > ALPHA


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_mean_and_variance_follow_equations_2_and_4(rate):
    old = np.random.default_rng(0).gamma(2.0, 0.1, size=(50, 20_000)).astype("f4")

    new = np.asarray(wr.reset(old, KEY, rate, HE), np.float64).ravel()

    variance = (1 - rate) * old.var() + rate * (1 - rate) * old.mean() ** 2 + rate * 2 / 50
    assert new.mean() == pytest.approx((1 - rate) * old.mean(), abs=5 * stats.sem(new))
    assert new.var() == pytest.approx(variance, abs=5 * stats.sem((new - new.mean()) ** 2))


def test_quantile_matches_scipy():
    uniform = np.asarray(jax.random.bits(KEY, (2, 50_000))).view(np.int32) / 2**32 + 0.5

    np.testing.assert_allclose(HE(KEY, (2, 50_000)), cut_normal(1).ppf(uniform), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["he_normal", "glorot_normal"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 3, 40, 90), {}),
        ((90, 400), {"in_axis": -1, "out_axis": -2}),
        ((6, 50, 8, 16), {"in_axis": 1, "out_axis": (2, 3), "batch_axis": 0}),
    ],
)
def test_same_distribution_as_jax(name, shape, axes):
    ours = getattr(wr, name)(**axes)(KEY, shape)
    theirs = getattr(jax.nn.initializers, name)(**axes)(jax.random.key(1), shape)

    assert stats.ks_2samp(np.ravel(ours), np.ravel(theirs)).pvalue > ALPHA


@pytest.mark.parametrize(("init", "variance"), [(HE, 2 / 9000), (wr.glorot_normal(), 1 / 9000)])
def test_both_fans_of_a_vector_are_its_length(init, variance):
    assert stats.kstest(init(KEY, (9000,)), cut_normal(variance).cdf).pvalue > ALPHA


@pytest.mark.parametrize("source", ["ours", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes_keep_their_resolution_and_the_same_mask(dtype, source):
    mask = wr.reset_mask(NAN[:200], KEY, 0.3)
    with jax.enable_x64(dtype == "float64"):
        after = np.asarray(wr.reset(NAN[:200].astype(dtype), KEY, 0.3, SOURCES[source]))

    fresh = after.astype("f8")[np.asarray(mask)]
    assert after.dtype == dtype
    np.testing.assert_array_equal(~np.isnan(after.astype("f8")), mask)
    assert len(np.unique(fresh)) > 1000
    assert stats.kstest(fresh, cut_normal(2 / 200).cdf).pvalue > ALPHA


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_fused_key_gives_the_bits_of_jax(dtype):
    fused = wr.fused_key(KEY)
    with jax.enable_x64(dtype == "uint64"):
        ours, theirs = (jax.random.bits(jax.random.split(key)[1], (3, 1, 7), dtype) for key in (fused, KEY))
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("shape", [(2**17, 2**16 + 1), (2**33 + 5,)])
def test_counter_does_not_wrap_on_a_huge_leaf(shape):
    corner = (slice(-2, None),) * len(shape)

    high, low = jax.jit(lambda: [words[corner].ravel() for words in counters(shape)])()

    expected = np.ravel_multi_index(np.ix_(*([n - 2, n - 1] for n in shape)), shape).ravel()
    np.testing.assert_array_equal(np.asarray(high, "i8") * 2**32 + np.asarray(low), expected)
    huge = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    assert jax.eval_shape(lambda w: wr.reset(w, KEY, 0.5, ZEROS), huge).shape == shape
