"""Recycling dead ReLU units must leave a network's output as it was."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY

import wr_jax as wr
from wr_jax import methods

IMAGES = np.random.default_rng(0).normal(size=(16, 5, 4, 3)).astype("f4")
WIRING = {"conv": ["norm", "conv_1"], "conv_1": "dense", "dense": ["policy", "value"]}
DEAD = {"conv": [1, 4], "conv_1": [0, 3], "dense": [2, 5, 6]}


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        seen = {}
        x = nn.GroupNorm(None, 1, name="norm")(nn.Conv(6, (3, 3), use_bias=False, name="conv")(x))
        x = seen["conv"] = nn.relu(x)
        x = seen["conv_1"] = nn.relu(nn.Conv(5, (2, 2), 2, name="conv_1")(x))
        x = seen["dense"] = nn.relu(nn.Dense(8, name="dense")(x.reshape(len(x), -1)))
        return jnp.hstack([nn.Dense(3, name="policy")(x), nn.Dense(1, name="value")(x)]), seen


@pytest.mark.parametrize("name", ["redo", "continual_backprop"])
def test_across_a_norm_a_flatten_and_two_readers(name):
    init, apply = jax.jit(lambda key: Model().init(key, IMAGES)["params"]), jax.jit(Model().apply)
    params = jax.tree.map(lambda w: np.array(w + 0.05), init(KEY))
    for layer, units in DEAD.items():
        params["norm" if layer == "conv" else layer]["bias"][units] = -100
    before, seen = apply({"params": params}, IMAGES)
    arguments = params, jax.random.key(1), WIRING, wr.from_init(init)

    if name == "redo":
        after = methods.apply_redo(*arguments, activations=seen, tau=0)
    else:
        usage = methods.initial_usage(params, WIRING)
        options = {"replacement_rate": 0.4, "maturity": 0}
        after, _ = methods.apply_continual_backprop(*arguments, activations=seen, usage=usage, **options)

    outputs, revived = apply({"params": after}, IMAGES)
    np.testing.assert_allclose(outputs, before, atol=1e-5)
    for layer, units in DEAD.items():
        assert np.all(seen[layer][..., units] == 0) and np.any(revived[layer][..., units] > 0)
    np.testing.assert_array_equal(after["norm"]["scale"], np.float32([1.05, 1, 1.05, 1.05, 1, 1.05]))
    assert not np.any(after["value"]["kernel"][np.array(DEAD["dense"])])


def test_across_an_equinox_flatten_where_channels_come_first():
    def init(key):
        keys = jax.random.split(key, 3)
        convolutions = eqx.nn.Conv2d(3, 4, 2, key=keys[0]), eqx.nn.Conv2d(4, 6, 2, key=keys[1])
        return [*convolutions, eqx.nn.Linear(6 * 3 * 2, 2, key=keys[2])]

    @eqx.filter_jit
    def apply(model):
        first = jax.nn.relu(jax.vmap(model[0])(IMAGES.transpose(0, 3, 1, 2)))
        second = jax.nn.relu(jax.vmap(model[1])(first))
        return jax.vmap(model[2])(second.reshape(len(second), -1)), {"0": first, "1": second}

    model = eqx.tree_at(lambda m: (m[0].bias, m[1].bias), init(KEY), replace_fn=lambda b: (b + 0.5).at[1].set(-100))
    before, seen = apply(model)

    after = methods.apply_redo(model, KEY, {"0": "1", "1": "2"}, wr.from_init(init), activations=seen, tau=0)

    outputs, revived = apply(after)
    np.testing.assert_allclose(outputs, before, atol=1e-6)
    assert all(np.all(seen[layer][:, 1] == 0) and np.any(revived[layer][:, 1] > 0) for layer in "01")


@pytest.mark.parametrize("channels", [3, 5], ids=["square", "oblong"])
def test_through_haikus_transposed_convolutions(channels):
    @hk.without_apply_rng
    @hk.transform
    def model():
        first = jax.nn.relu(hk.Conv2DTranspose(channels, 2)(IMAGES))
        return hk.Conv2DTranspose(3, 2)(first), {"conv2_d_transpose": first}

    params, apply = jax.tree.map(np.array, model.init(KEY)), jax.jit(model.apply)
    params["conv2_d_transpose"]["b"][1] = -100
    before, seen = apply(params)

    wiring = {"conv2_d_transpose": "conv2_d_transpose_1"}
    after = methods.apply_redo(params, KEY, wiring, wr.from_init(model.init), activations=seen, tau=0)

    outputs, revived = apply(after)
    np.testing.assert_allclose(outputs, before, atol=1e-6)
    assert np.any(revived["conv2_d_transpose"][..., 1] > 0)
