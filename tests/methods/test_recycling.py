"""Recycling the units that `find_units` finds."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from architectures import HIDDEN, Block
from support import HE, KEY, X, network, several_devices

import wr_jax as wr
from wr_jax import methods

ONES = jax.nn.initializers.ones
IMAGES = np.random.default_rng(0).normal(size=(16, 4, 4, 8)).astype("f4")


@pytest.mark.slow
@pytest.mark.parametrize("kind", HIDDEN)
def test_silent_units_are_recycled_and_the_output_stays(kind):
    model, random = Block(kind), np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, KEY, IMAGES)
    units = wr.find_units(model.apply, shapes, IMAGES)
    name, group = next(iter(units.groups.items()))
    silent = random.permutation(np.prod(group.shape)) % 3 == 0
    own = {part.path: np.append(silent, False)[part.ids] for part in group.kernels + group.biases + group.others}
    if kind == "grouped queries":  # A head is silent only when the values that it shares are.
        own = dict.fromkeys(["params/Dense_2/kernel", "params/Dense_2/bias"], np.arange(6) < 2)

    def draw(path, x):
        mask = own.get(jax.tree_util.keystr(path, simple=True, separator="/"), False)
        return np.where(mask, 0, random.normal(0, 0.4, x.shape)).astype("f4")

    params = jax.tree.map_with_path(draw, shapes)
    fresh = wr.from_init(lambda key: model.init(key, IMAGES))

    after, mask = methods.apply_redo(params, KEY, units.select(name), fresh, inputs=(IMAGES,), tau=0, return_mask=True)

    np.testing.assert_allclose(jax.jit(model.apply)(after, IMAGES), jax.jit(model.apply)(params, IMAGES), atol=1e-5)
    assert any(np.any(m & (w != 0)) for m, w in zip(jax.tree.leaves(mask), jax.tree.leaves(after), strict=True))
    assert wr.diagnose(params, units, IMAGES)[name]["dead"].mean() >= 0.25


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        maps = nn.relu(nn.GroupNorm(None, 1, name="norm")(nn.Conv(6, (3, 3), use_bias=False, name="conv")(x)))
        self.sow("intermediates", "maps", maps)
        flat = maps.reshape(len(x), -1)
        return jnp.hstack([nn.Dense(3, name="policy")(flat), nn.Dense(1, name="value")(flat)])


def convolutional():
    def init(key):
        return Convolutional().init(key, IMAGES)["params"]

    params = jax.tree.map(lambda w: np.array(w + 0.05), init(KEY))
    return (
        params,
        wr.find_units(lambda p, x: Convolutional().apply({"params": p}, x), params, IMAGES),
        wr.from_init(init),
    )


@pytest.mark.slow
def test_a_unit_is_recycled_with_its_norm_and_from_every_reader():
    params, units, fresh = convolutional()
    params["norm"]["bias"][[1, 4]] = -100

    after = methods.apply_redo(params, jax.random.key(1), units, fresh, inputs=(IMAGES,), tau=0)

    np.testing.assert_array_equal(after["norm"]["scale"], np.float32([1.05, 1, 1.05, 1.05, 1, 1.05]))
    for reader in ("policy", "value"):
        np.testing.assert_array_equal(after[reader]["kernel"].any(1), np.tile([1, 0, 1, 1, 0, 1], 16))
    assert wr.diagnose(after, units, IMAGES)["conv"]["dead"] == 0


def test_continual_backprop_averages_the_products_across_a_flatten():
    params, units, fresh = convolutional()
    maps = Convolutional().apply({"params": params}, IMAGES, mutable="intermediates")[1]["intermediates"]["maps"][0]

    _, usage = methods.apply_continual_backprop(
        params, KEY, units, fresh, inputs=(IMAGES,), usage=methods.initial_usage(units), decay=0
    )

    outgoing = np.abs(np.hstack([params["policy"]["kernel"], params["value"]["kernel"]])).mean(1)
    expected = (np.reshape(maps, (16, -1)).mean(0) * outgoing).reshape(-1, 6).mean(0)
    np.testing.assert_allclose(usage["conv"].utility, expected, rtol=1e-5)


@pytest.mark.slow
def test_each_member_of_an_ensemble_replaces_its_own_share():
    model = Block("ensemble")
    params = model.init(KEY, IMAGES)
    units, fresh = wr.find_units(model.apply, params, IMAGES), wr.from_init(lambda key: model.init(key, IMAGES))
    options = {"usage": methods.initial_usage(units), "replacement_rate": 0.25, "maturity": 0}

    (usage,) = methods.apply_continual_backprop(params, KEY, units, fresh, inputs=(IMAGES,), **options)[1].values()

    assert (usage.age == 0).sum(1).tolist() == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "ensemble", "stack"])
def test_a_constant_unit_leaves_its_output_in_the_next_bias_whose_history_stays(kind):
    def layer(x, p):
        return jnp.tanh(x @ p["kernel"] + p["bias"]), None

    def model(params, x):
        if kind == "stack":
            return jax.lax.scan(layer, x, params)[0]

        def two(params):
            return layer(layer(x, params["a"])[0], params["b"])[0]

        return jax.vmap(two)(params) if kind == "ensemble" else two(params)

    random, stack = np.random.default_rng(0), (2,) * (kind != "dense")
    a, b = ({"kernel": random.normal(size=(*stack, 12, 12)), "bias": np.ones((*stack, 12))} for _ in range(2))
    a["kernel"][..., 5] = 1e-7  # Unit 5 is as good as constant, and its incoming weights are not quite zero.
    a["bias"][..., 5] = 20
    params = jax.tree.map(jnp.float32, a if kind == "stack" else {"a": a, "b": b})
    options = {"utility": "adaptable_contribution", "replacement_rate": 0.1, "maturity": 0, "decay": 0, "check": False}
    reset = methods.continual_backprop(wr.find_units(model, params, X), {"**/kernel": ONES}, rng=KEY, **options)
    tx = wr.with_restart(optax.sgd(0.0, momentum=0.9), reset)

    updates, state = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params, inputs=(X,))

    after, trace = optax.apply_updates(params, updates), state.optimizer_state[0].trace
    reader, history = (jax.tree.map(lambda w: w[1], x) if kind == "stack" else x["b"] for x in (after, trace))
    np.testing.assert_allclose(model(after, X), model(params, X), atol=1e-5)
    assert not reader["kernel"][..., 5, :].any() and not history["kernel"][..., 5, :].any() and history["bias"].all()


def relu_network(params, x):
    return jax.nn.relu(x @ params["body"]["kernel"] + params["body"]["bias"]) @ params["head"]["kernel"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pmap", "shard_map"])
@pytest.mark.parametrize("name", ["redo", "continual_backprop"])
@several_devices
def test_replicas_with_their_own_batches_stay_equal_or_are_refused(name, form):
    units = wr.find_units(relu_network, network(), X)
    options = {"tau": 0.9, "steps_per_epoch": 2} if name == "redo" else {"replacement_rate": 0.2, "maturity": 0}
    options |= {"utility": "adaptable_contribution"} if (name, form) == ("continual_backprop", "pmap") else {}

    def train(x, axis_name):
        tx, params = getattr(methods, name)(units, HE, rng=KEY, axis_name=axis_name, **options), network()
        state = tx.init(params)
        for _ in range(3):
            updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params, inputs=(x,))
            params = optax.apply_updates(params, updates)
        return params["head"]["kernel"]

    def replicas(axis_name):
        if form == "pmap":
            return jax.pmap(lambda x: train(x, axis_name), "data")(X.reshape(4, 8, 12))
        mesh, specs = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")
        return jax.jit(jax.shard_map(lambda x: train(x, axis_name)[None], mesh=mesh, in_specs=specs, out_specs=specs))(
            X
        )

    whole = jax.jit(lambda x: train(x, None))(X)

    assert not whole.any(1).all()
    chex.assert_trees_all_close(np.asarray(replicas("data")), np.stack([whole] * 4), atol=1e-5)
    with pytest.raises(ValueError, match="axis_name"):
        replicas(None)


def test_continual_backprop_scores_the_activations_before_the_update_and_the_weights_after():
    params, x = {"hidden": jnp.array([[1.0, 2.0]]), "head": jnp.ones((2, 1))}, jnp.ones((4, 1))
    updates = {"hidden": jnp.full((1, 2), 10.0), "head": jnp.array([[2.0], [4.0]])}
    units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
    tx = wr.methods.continual_backprop(units, HE, rng=KEY, decay=0.5)

    _, state = tx.update(updates, tx.init(params), params, inputs=(x,))

    np.testing.assert_allclose(state.usage["hidden"].utility, [0.5 * 1 * 3, 0.5 * 2 * 5])
