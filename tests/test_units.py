"""`find_units` and `diagnose`."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from architectures import HIDDEN, Block, random_network
from flax import nnx
from support import KEY, several_devices

import wr_jax as wr

IMAGES = np.random.default_rng(0).normal(size=(3, 4, 4, 8)).astype("f4")
X = IMAGES.reshape(-1, 8)


def filled(shapes):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype("f4") if hasattr(x, "shape") else x, shapes)


def with_values(params, parts, chosen, value):
    """`params` with `value(w)` for the weights of the `chosen` units in `parts`."""
    masks = {part.path: np.append(chosen, False)[part.ids] for part in parts}
    paths = [row.path for row in wr.describe(params, 0.0, jax.nn.initializers.zeros).rows]
    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    flat, treedef = jax.tree.flatten(arrays)
    flat = [np.where(masks[path], value(w), w) if path in masks else w for path, w in zip(paths, flat, strict=True)]
    return eqx.combine(treedef.unflatten(flat), rest)


def assert_units_are_separate(apply, params, units, *inputs):
    """With some units' outgoing weights at zero, their other weights change no output. Before that, they do."""
    apply, random = eqx.filter_jit(apply), np.random.default_rng(2)
    before = apply(params, *inputs)
    for group in units.groups.values():
        chosen = random.permutation(np.prod(group.shape)) % 3 == 0

        def changed(params, group=group, chosen=chosen):
            return with_values(params, group.kernels + group.biases + group.others, chosen, lambda w: 1 - 2 * w)

        cut = with_values(params, group.outgoing, chosen, np.zeros_like)
        np.testing.assert_allclose(apply(changed(cut), *inputs), apply(cut, *inputs), atol=1e-5, err_msg=group.name)
        assert np.abs(apply(changed(params), *inputs) - before).max() > 1e-5, group.name


@pytest.mark.slow
@pytest.mark.parametrize("kind", HIDDEN)
def test_each_kind_of_block(kind):
    model = Block(kind)
    shapes = jax.eval_shape(model.init, KEY, IMAGES)

    units = wr.find_units(model.apply, shapes, IMAGES)

    assert [group.shape for group in units.groups.values()] == HIDDEN[kind]
    assert len(units.left_out) == (2 if kind == "grouped queries" else 0)  # Its keys and values.
    assert_units_are_separate(model.apply, filled(shapes), units, IMAGES)
    measures = wr.diagnose(filled(shapes), units, IMAGES[:1])
    assert [each["dormant"].shape for each in map(measures.get, units.groups)] == [x[:-1] for x in HIDDEN[kind]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_architectures(seed):
    model = random_network(seed)
    shapes = jax.eval_shape(model.init, KEY, IMAGES)

    units = wr.find_units(model.apply, shapes, IMAGES).select("**")

    found = [group.shape for group in units.groups.values()]
    assert all(shape in found for kind in model.kinds for shape in HIDDEN[kind])
    assert_units_are_separate(model.apply, filled(shapes), units, IMAGES)


def equinox():
    keys = jax.random.split(KEY, 3)
    layers = [eqx.nn.Conv2d(4, 5, 2, key=keys[0]), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Lambda(jnp.ravel)]
    model = eqx.nn.Sequential([*layers, eqx.nn.MLP(5 * 3 * 7, 2, 6, 1, key=keys[1])])
    return lambda model, x: jax.vmap(model)(x), model, IMAGES, {"layers/0": (5,), "layers/3/layers/0": (6,)}


def haiku():
    def net(x):
        x = jax.nn.relu(hk.Conv2D(8, 3, data_format="NCHW", name="wide")(x))  # As many channels as columns.
        return hk.Conv2D(2, 1, data_format="NCHW")(
            jax.nn.relu(hk.Conv2DTranspose(3, 2, data_format="NCHW", name="up")(x))
        )

    model = hk.without_apply_rng(hk.transform(net))
    return model.apply, model.init(KEY, IMAGES), IMAGES, {"wide": (8,), "up": (3,)}


def flax_nnx():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Embed(9, 4, rngs=rngs), nnx.Linear(4, 6, rngs=rngs), nnx.relu, nnx.Linear(6, 2, rngs=rngs)
    )
    graph, state = nnx.split(model)
    return lambda state, x: nnx.merge(graph, state)(x), state, np.arange(9), {"layers/0": (4,), "layers/1": (6,)}


def flat_autoencoder():
    params = {"W_enc": np.ones((8, 20)), "b_enc": np.ones(20), "W_dec": np.ones((20, 8)), "b_dec": np.ones(8)}

    def apply(p, x):
        return jax.nn.relu((x - p["b_dec"]) @ p["W_enc"] + p["b_enc"]) @ p["W_dec"] + p["b_dec"]

    return apply, params, X, {"W_enc": (20,)}


@pytest.mark.slow
@pytest.mark.parametrize("make", [equinox, haiku, flax_nnx, flat_autoencoder])
def test_any_framework_and_any_names(make):
    apply, params, x, expected = make()

    units = wr.find_units(apply, params := filled(params), x)

    assert {name: group.shape for name, group in units.groups.items()} == expected
    assert_units_are_separate(apply, params, units, x)


def test_a_residual_stream_is_left_alone_unless_asked_for():
    def apply(p, x):
        x = jax.nn.relu(x @ p["stem"])
        return (x + jax.nn.relu(x @ p["up"]) @ p["down"]) @ p["head"]

    params = filled({"stem": np.ones((8, 6)), "up": np.ones((6, 9)), "down": np.ones((9, 6)), "head": np.ones((6, 2))})
    units = wr.find_units(apply, params, X)

    assert list(units.groups) == ["up"] and list(units.select("stem").groups) == ["stem"]
    assert "stem   6     residual  no        head, up" in repr(units)
    assert_units_are_separate(apply, params, units.select("stem"), X)


def test_a_group_norm_that_straddles_a_concatenation():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            joined = jnp.concatenate([nn.Dense(8)(x), nn.Dense(4)(x)], -1)
            return nn.Dense(2)(nn.GroupNorm(4)(nn.Dense(8)(nn.relu(nn.GroupNorm(4)(joined)))))

    units = wr.find_units(Model().apply, jax.eval_shape(Model().init, KEY, IMAGES), IMAGES)

    assert [group.shape for group in units.groups.values()] == [(8,), (4,), (8,)]


def chain(h, stack, **options):
    return jax.lax.scan(lambda h, w: (jax.nn.relu(h @ w), None), h, stack, **options)[0]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scanned_stack_with_no_skip_connection_has_a_group_for_each_layer(reverse):
    def apply(p, x):
        return chain(jax.nn.relu(x @ p["stem"]), p["stack"], reverse=reverse) @ p["head"]

    params = jax.tree.map(
        np.abs, filled({"stem": np.ones((8, 8)), "stack": np.ones((3, 8, 8)), "head": np.ones((8, 2))})
    )
    units = wr.find_units(apply, params, x := np.abs(X))
    assert_units_are_separate(lambda p, x: apply(p, x) / 100, params, units, x)
    dead = np.arange(8) // 2 == np.arange(3)[:, None]  # Another quarter in each layer.
    params["stack"] *= np.where(dead, -1, 1)[:, None]

    measures = wr.diagnose(params, units, x)
    after = wr.methods.apply_redo(
        params, KEY, units, {"**": jax.nn.initializers.ones, "stack": jax.nn.initializers.ones}, inputs=(x,), tau=0
    )

    assert {name: x["dormant"] for name, x in measures.items()} == {"stem": 0} | {f"stack/{n}": 0.25 for n in range(3)}
    np.testing.assert_array_equal((after["stack"] == 1).any(1), dead)
    np.testing.assert_allclose(apply(after, x), apply(params, x), rtol=1e-6)


def test_a_stack_under_the_scan_of_linen():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.tanh(nn.Dense(8)(nn.tanh(nn.Dense(5)(x)))), None

    model = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    params = filled(jax.eval_shape(model.init, KEY, X, None))

    units = wr.find_units(apply := lambda p, x: model.apply(p, x, None)[0], params, X)

    assert [group.shape for group in units.groups.values()] == [(5,), (8,), (5,), (8,), (5,)] and not units.left_out
    assert_units_are_separate(apply, params, units, X)


@pytest.mark.parametrize(
    ("apply", "reason"),
    [
        (lambda p, h: jnp.sort(h) @ p["b"], "no rule for `sort`"),
        (lambda p, h: jnp.cumsum(h, -1) @ p["b"], "`cumsum` mixes"),
        (lambda p, h: h @ p["b"] + h.sum(-1, keepdims=True), "summed or pooled"),
        (lambda p, h: h @ p["b"] + h @ np.ones((6, 6)), "no weights of `params`"),
        (lambda p, h: (h @ h.T) @ (h @ p["b"]), "no weights of `params`"),
        (lambda p, h: h @ (p["b"] + 1), "changed before use"),
        (lambda p, h: h @ (p["b"] - p["b"].mean(0)), "changed before use"),
        (lambda p, h: h @ p["a"].T, "same weights produce and read"),
        (lambda p, h: jnp.tanh(h @ p["b"]) @ p["b"] @ p["c"], "same weights produce and read"),
        (lambda p, h: jax.lax.cond(h[0, 0] > 0, jnp.sin, jnp.cos, h) @ p["b"], "no rule for `cond`"),
        (lambda p, h: chain(h, 2 * p["stack"]) @ p["b"], "one layer of a"),
        (lambda p, h: chain(h, p["stack"]) @ p["stack"][0], "one layer of a"),
    ],
)
def test_what_cannot_be_followed_is_left_out_with_the_reason(apply, reason):
    params = {"a": jnp.ones((8, 6)), "b": jnp.ones((6, 6)), "stack": jnp.ones((3, 6, 6)), "c": jnp.ones((6, 2))}

    units = wr.find_units(lambda p, x: apply(p, jnp.tanh(x @ p["a"])).sum(), params, X)

    assert "a" not in units.groups
    assert reason in units.left_out["a"] and reason in repr(units)


def test_diagnose_matches_numpy():
    params = filled({"hidden": {"w": np.ones((8, 12)), "b": np.ones(12)}, "head": {"w": np.ones((12, 2))}})
    params["hidden"]["b"][:3] = -100
    params["hidden"]["w"][:, 3:5] *= 1e-3
    params["hidden"]["b"][3:5] = 1e-3

    def apply(p, x):
        return jax.nn.relu(x @ p["hidden"]["w"] + p["hidden"]["b"]) @ p["head"]["w"]

    measures = wr.diagnose(params, wr.find_units(apply, params, X[:1]), X)["hidden"]

    hidden = np.maximum(X @ params["hidden"]["w"] + params["hidden"]["b"], 0).astype("f8")
    shares = (s := np.linalg.svd(hidden, compute_uv=False)[:9]) / s.sum()
    expected = {
        "dead": 3 / 12,
        "dormant": 5 / 12,
        "srank": 1 + np.argmax(np.cumsum(shares) >= 0.99),
        "effective_rank": np.exp(-np.sum(shares * np.log(shares))),
        "feature_norm": np.linalg.norm(hidden, axis=1).mean(),
        "weight_norm": np.linalg.norm(params["hidden"]["w"]),
    }
    assert jax.tree.map(float, measures) == pytest.approx(expected, rel=1e-4)


def test_each_layer_of_a_scan_and_each_lane_of_a_vmap_is_measured_alone():
    def apply(p, x):
        return jax.lax.scan(lambda x, w: (x + jax.nn.relu(x**2 @ w["up"]) @ w["down"], None), x, p)[0]

    signs = np.where(np.arange(8) // 2 == np.arange(3)[:, None], -1, 1)  # Another quarter is dead in each layer.
    params = {"up": np.ones((3, 8, 8), "f4") * signs[:, None].astype("f4"), "down": np.full((3, 8, 8), 1e-3, "f4")}
    units = wr.find_units(apply, params, X)

    lanes = jax.jit(jax.vmap(wr.diagnose, (0, None, None)))(jax.tree.map(lambda w: np.stack([w, -w]), params), units, X)

    np.testing.assert_array_equal(lanes["up"]["dormant"], [[0.25] * 3, [0.75] * 3])


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@several_devices
def test_a_sharded_batch_is_measured_whole(axis_type):
    apply, params, x, _ = flat_autoencoder()
    units = wr.find_units(apply, params := filled(params), x)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
        sharded = wr.diagnose(params, units, jax.device_put(x, jax.P("x")))

    assert jax.tree.map(float, sharded["W_enc"]) == pytest.approx(
        jax.tree.map(float, wr.diagnose(params, units, x)["W_enc"]), rel=1e-4
    )


def test_bad_calls():
    apply, params, x, _ = flat_autoencoder()
    units = wr.find_units(apply, params, x)

    with pytest.raises(TypeError, match=r"order is \(apply_fn"):
        wr.find_units(params, apply, x)
    with pytest.raises(TypeError, match="find_units"):
        wr.diagnose(params, {"W_enc": "W_dec"}, x)
    with pytest.raises(ValueError, match=r"'enc' matches no group.*'W_enc'"):
        units.select("enc")
    with pytest.raises(ValueError, match="other units"):
        wr.diagnose(params | {"W_enc": np.ones((8, 5)), "b_enc": np.ones(5), "W_dec": np.ones((5, 8))}, units, x)
