"""`when`, and the masks that go with it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HE, KEY, RATES, compilations, network

import wr_jax as wr


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
def test_each_lane_follows_its_own_flag(transform):
    def lane(flag, x, key):
        carry = {"x": x, "count": 0, "key": key, "name": "kept"}
        after = wr.when(flag, lambda c: c | {"x": -c["x"], "count": c["count"] + 1, "key": KEY}, carry)
        assert after.pop("name") == "kept"
        return after

    flags, keys = jnp.array([[True, False], [False, False]]), jax.random.split(KEY, (2, 2))

    after = transform(jax.vmap(jax.vmap(lane)))(flags, jnp.ones((2, 2)), keys)

    assert after["x"].tolist() == [[-1, 1], [1, 1]] and after["count"].tolist() == [[1, 0], [0, 0]]
    np.testing.assert_array_equal(after["key"] == KEY, flags)


def test_nothing_runs_when_no_lane_needs_it():
    calls = []

    def noisy(x):
        jax.debug.callback(lambda: calls.append(1))
        return x + 1

    lanes = jax.jit(jax.vmap(lambda flag, x: wr.when(flag, noisy, x)))

    for flags, expected in (([False, False], 0), ([False, True], 1)):
        lanes(jnp.array(flags), jnp.zeros(2))
        jax.effects_barrier()
        assert len(calls) == expected


def test_outside_jit_it_copies_and_compiles_nothing():
    carry, lanes = network(), jax.vmap(lambda x: wr.when(x > 0, jnp.negative, x))
    flag, x = jnp.bool_(False), jnp.arange(2.0)
    lanes(x)

    with compilations() as seen:
        assert wr.when(flag, None, carry) is carry
        lanes(x)

    assert not seen


def test_a_lane_whose_flag_is_false_takes_no_gradient_through_fn():
    grads = jax.grad(lambda x: jax.vmap(lambda x: wr.when(x > 0, jnp.sqrt, x))(x).sum())

    np.testing.assert_array_equal(jax.jit(grads)(jnp.array([-1.0, 4.0])), [1, 0.25])


@pytest.mark.parametrize(
    "fn", [lambda x, s: (x.sum(), s), lambda x, s: (x.astype(jnp.bfloat16), s), lambda x, s: (x, "other")]
)
def test_a_change_that_a_traced_flag_cannot_select_is_refused(fn):
    with pytest.raises(TypeError, match=r"same shapes|same dtypes|cannot trace"):
        jax.jit(lambda flag: wr.when(flag, lambda carry: fn(*carry), (jnp.ones(2), "name"))[0])(True)


def test_the_returned_mask_is_that_of_reset_mask():
    params = network() | {"count": jnp.arange(3)}
    expected = wr.reset_mask(params, jax.random.fold_in(KEY, 1), RATES)

    def if_due(step):
        return wr.reset_if_due(params, KEY, RATES, HE, step=step, steps_per_epoch=3, return_mask=True)

    for after, mask in (wr.reset(params, jax.random.fold_in(KEY, 1), RATES, HE, return_mask=True), jax.jit(if_due)(3)):
        chex.assert_trees_all_equal(mask, expected)
        np.testing.assert_array_equal(after["head"]["kernel"] != params["head"]["kernel"], mask["head"]["kernel"])
    for after, mask in (if_due(4), jax.jit(if_due)(4)):
        chex.assert_trees_all_equal((after, mask), (params, jax.tree.map(jnp.zeros_like, expected)))
