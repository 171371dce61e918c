"""Each rule against plain NumPy, and bad arguments."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HE, KEY, ZEROS, X, loss, network, predict, several_devices

import wr_jax as wr
from wr_jax import methods

PARAMS = jax.tree.map(lambda w: w + 0.1, network())
FRESH = wr.reset(PARAMS, KEY, 1.0, HE)
UNITS = wr.find_units(predict, PARAMS, X)


def test_shrink_and_perturb_blends_the_masked_weights():
    rates = {"body": 1.0, "head": 0.5}

    after = methods.apply_shrink_and_perturb(PARAMS, KEY, rates, HE, shrink=0.4, perturb=0.1)

    def blend(mask, w, xi):
        return np.where(mask, 0.4 * np.array(w) + 0.1 * np.array(xi), w)

    chex.assert_trees_all_close(after, jax.tree.map(blend, wr.reset_mask(PARAMS, KEY, rates), PARAMS, FRESH), atol=1e-7)


def test_knowledge_evolution_keeps_its_mask_and_changes_its_values():
    mask_key = jax.random.key(7)
    mask = wr.reset_mask(PARAMS, mask_key, 0.5)

    for key in (KEY, jax.random.key(1)):
        after = methods.apply_knowledge_evolution(PARAMS, key, 0.5, HE, mask_rng=mask_key)

        expected = jax.tree.map(np.where, mask, wr.reset(PARAMS, key, 1.0, HE), PARAMS)
        chex.assert_trees_all_close(after, expected, atol=1e-7)


@pytest.mark.parametrize("criterion", ["threshold", "fraction"])
@pytest.mark.parametrize("utility", ["gradient", "magnitude"])
def test_selective_reinit_redraws_the_least_useful(utility, criterion):
    grad = jax.grad(loss)(PARAMS) if utility == "gradient" else None

    after = methods.apply_selective_reinit(
        PARAMS, KEY, {"*/kernel": 0.25}, HE, grad=grad, utility=utility, criterion=criterion
    )

    for name, layer in PARAMS.items():
        w = np.array(layer["kernel"])
        worth = np.abs(w * np.array(grad[name]["kernel"]) if grad else w)
        limit = 0.25 * worth.mean() if criterion == "threshold" else np.sort(worth.ravel())[w.size // 4 - 1]
        assert 0 < np.sum(worth <= limit) < w.size
        np.testing.assert_allclose(after[name]["kernel"], np.where(worth <= limit, FRESH[name]["kernel"], w), atol=1e-7)
        np.testing.assert_array_equal(after[name]["bias"], layer["bias"])


def test_a_fraction_under_one_weight_is_met_on_average_and_ties_are_fair():
    def taken(key):
        return (
            methods.apply_selective_reinit(jnp.ones(4), key, 0.1, ZEROS, utility="magnitude", criterion="fraction") == 0
        )

    shares = jax.vmap(taken)(jax.random.split(KEY, 4000)).mean(0)

    np.testing.assert_allclose(shares, 0.1, atol=5 * np.sqrt(0.09 / 4000))


@pytest.mark.parametrize("criterion", ["threshold", "fraction"])
def test_each_layer_of_a_stack_with_its_own_rate_is_judged_alone(criterion):
    stack = jnp.arange(1.0, 11) * jnp.array([[1], [100], [1e4]])

    after = methods.apply_selective_reinit(stack, KEY, [0, 0.4, 0.4], ZEROS, utility="magnitude", criterion=criterion)

    count = 2 if criterion == "threshold" else 4
    assert (after == 0).sum(1).tolist() == [0, count, count] and not after[1:, :count].any()


@pytest.mark.parametrize("criterion", ["threshold", "fraction"])
def test_the_rows_of_an_embedding_that_the_batch_lacks_stay(criterion):
    params = {"embedding": jnp.ones((100, 4))}
    grad = {"embedding": jnp.zeros((100, 4)).at[:3, 1:].set(1)}

    after = methods.apply_selective_reinit(params, KEY, 0.9775, {"embedding": ZEROS}, grad=grad, criterion=criterion)

    assert np.all(after["embedding"][3:] == 1) and not after["embedding"][:3, 0].any()


def test_a_batch_that_overflows_or_has_no_gradient_replaces_nothing():
    batch, usage = (jnp.asarray(X).at[0, 0].set(jnp.nan),), methods.initial_usage(UNITS)

    for value in (jnp.inf, 0):
        grad = jax.tree.map(lambda w, value=value: jnp.zeros_like(w).at[0].set(value), PARAMS)
        chex.assert_trees_all_equal(methods.apply_selective_reinit(PARAMS, KEY, 1e-5, HE, grad=grad), PARAMS)
        chex.assert_trees_all_equal(methods.apply_regrama(PARAMS, KEY, UNITS, HE, grad=grad), PARAMS)
    chex.assert_trees_all_equal(methods.apply_redo(PARAMS, KEY, UNITS, HE, inputs=batch), PARAMS)
    chex.assert_tree_all_finite(methods.apply_continual_backprop(PARAMS, KEY, UNITS, HE, inputs=batch, usage=usage))


def recycled(params, fresh, units):
    params = jax.tree.map(np.array, params)
    params["body"]["kernel"][:, units] = np.array(fresh["body"]["kernel"])[:, units]
    params["body"]["bias"][units] = 0
    params["head"]["kernel"][units] = 0
    return params


def activations_of(params, x):
    return np.abs(np.tanh(x @ np.array(params["body"]["kernel"]) + np.array(params["body"]["bias"]))) * (
        np.arange(16) % 3
    )


def test_redo_recycles_the_units_at_or_below_tau():
    means = activations_of(PARAMS, X).mean(0)
    units = means / means.mean() <= 0.95

    after = methods.apply_redo(PARAMS, KEY, UNITS, HE, inputs=(X,), tau=0.95)

    chex.assert_trees_all_close(after, recycled(PARAMS, FRESH, units), atol=1e-7)
    assert 6 < units.sum() < 12


def test_regrama_recycles_the_units_with_little_gradient():
    grad = jax.grad(loss)(PARAMS)
    means = np.abs(grad["body"]["kernel"]).mean(0)
    units = means / means.mean() <= 0.8

    after = methods.apply_regrama(PARAMS, KEY, UNITS, HE, grad=grad, tau=0.8)

    chex.assert_trees_all_close(after, recycled(PARAMS, FRESH, units), atol=1e-7)
    assert 2 < units.sum() < 12


def test_a_calibrated_partial_reset_follows_a_plain_loop():
    def deep(p, x):
        return jnp.tanh(jnp.tanh(x @ p["a"] + p["bias"]) @ p["b"]) @ p["c"]

    def draw():
        shapes = {"a": (12, 6), "bias": (6,), "b": (6, 5), "c": (5, 2)}
        return {name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}

    random = np.random.default_rng(0)
    params, xi = draw(), draw()
    tx = methods.calibrated_partial_reset(
        wr.find_units(deep, params, X), wr.from_params(xi), decay=0.8, rng=KEY, steps_per_epoch=3, check=False
    )
    state, u, expected = tx.init(params), {"a": 1, "b": 1}, dict(params)

    for step in range(7):
        grad = draw()
        u = {x: 0.8 * u[x] + 0.2 * np.abs(grad[x]).mean(0) / np.abs(grad[x]).mean() for x in u}
        for layer, reader in ("ab", "bc") if step in (3, 6) else ():
            r, u[layer] = 0.015 * np.minimum(1, 2 / (1 + np.exp(16 * (u[layer] - 1)))), 1
            expected[layer] = (1 - r) * expected[layer] + r * xi[layer]
            expected[reader] = (1 - r[:, None]) * expected[reader]

        updates, state = tx.update(jax.tree.map(np.zeros_like, params), state, params, grad=grad)

        chex.assert_trees_all_close(params := jax.tree.map(np.add, params, updates), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["contribution", "adaptable_contribution"])
def test_continual_backprop_follows_a_plain_loop(kind):
    def biased(params, x):
        return predict(params, x)[0] + params["head"]["bias"]

    random, found = np.random.default_rng(0), wr.find_units(biased, PARAMS, X)
    options = {"utility": kind, "replacement_rate": 0.11, "decay": 0.9, "maturity": 3}
    params, usage, is_adaptable = PARAMS, methods.initial_usage(found, kind), kind != "contribution"
    utility, mean, age, owed, counts = np.zeros(16), np.zeros(16), np.zeros(16, int), 0.0, []

    for step in range(30):
        params = jax.tree.map(lambda w: w + 0.05 * random.normal(size=w.shape).astype("f4"), params)
        x, key = random.normal(size=(4, 12)).astype("f4"), jax.random.fold_in(KEY, step)
        incoming, outgoing = np.array(params["body"]["kernel"]), np.array(params["head"]["kernel"])
        a = np.tanh(x @ incoming + np.array(params["body"]["bias"])) * (np.arange(16) % 3)
        age, mean = age + 1, 0.9 * mean + 0.1 * a.mean(0)
        centre = mean / (1 - 0.9**age)
        worth = np.abs(a - centre).mean(0) / np.abs(incoming).mean(0) if is_adaptable else np.abs(a).mean(0)
        utility = 0.9 * utility + 0.1 * worth * np.abs(outgoing).mean(1)
        mature = np.flatnonzero(age > 3)
        count, owed = divmod(owed + 0.11 * len(mature), 1)
        units = mature[np.argsort((utility / (1 - 0.9**age))[mature], kind="stable")[: int(count)]]
        utility[units], age[units], mean[units] = 0, 0, 0
        expected = recycled(params, wr.reset(params, key, 1.0, HE), units)
        expected["head"]["bias"] += is_adaptable * centre[units] @ outgoing[units]
        counts.append(count)

        params, usage = methods.apply_continual_backprop(params, key, found, HE, inputs=(x,), usage=usage, **options)

        chex.assert_trees_all_close(params, expected, atol=1e-6)
        chex.assert_trees_all_close(tuple(usage["body"]), (utility, age, owed, mean)[: 3 + is_adaptable], atol=1e-5)
    assert set(counts) == {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "shape", "axes", "to_taps"),
    [
        ("kernel", (12, 5), {}, "io->oi"),
        ("kernel", (5, 12), {}, "io->oi"),
        ("conv/kernel", (3, 3, 4, 6), {}, "hwio->hwoi"),
        ("weight", (6, 4, 3, 2), {"in_axis": 1, "out_axis": 0}, "oihw->hwoi"),
        ("kernel", (2, 7, 4), {"batch_axis": 0}, "lio->loi"),
    ],
)
def test_fire_orthogonalises_each_tap(name, shape, axes, to_taps):
    w = np.random.default_rng(0).normal(size=shape).astype("f4")
    rest = {"norm": {"scale": np.ones(4, "f4")}, "embedding": np.ones((3, 4), "f4"), "other": np.ones((2, 2), "f4")}

    after, mask = methods.apply_fire({name: w} | rest, [name, "norm", "embedding"], steps=6, **axes, return_mask=True)

    x = np.einsum(to_taps, w).astype("f8")
    x /= np.linalg.norm(x, axis=(-2, -1), keepdims=True)
    for _ in range(6):
        x = 1.5 * x - 0.5 * x @ x.swapaxes(-1, -2) @ x
    x *= np.sqrt(x.shape[-2] / x.shape[-1]) / (np.prod(x.shape[:2]) if x.ndim == 4 else 1)
    np.testing.assert_allclose(np.einsum(to_taps, after.pop(name)), x, atol=1e-5)
    chex.assert_trees_all_equal(after, rest)
    assert mask.pop(name).all() and not any(map(np.any, jax.tree.leaves(mask)))


@several_devices
def test_fire_keeps_zeros_dtypes_and_shardings_under_jit():
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        params = jax.device_put({"zero": jnp.zeros((4, 8)), "w": jnp.eye(8, dtype=jnp.bfloat16) * 3}, jax.P("x"))
        after = jax.jit(methods.apply_fire)(params)

    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, params)
    assert not np.any(np.asarray(after["zero"])) and np.array_equal(after["w"], np.eye(8))


def redo(units=UNITS, params=PARAMS, **options):
    return methods.apply_redo(params, KEY, units, HE, **{"inputs": (X,)} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: methods.apply_shrink_and_perturb(PARAMS, KEY, 1.0, HE, shrink=2, perturb=0), "`shrink` is 2.0"),
        (lambda: methods.apply_shrink_and_perturb(PARAMS, KEY, 1.0, HE, shrink=1, perturb=np.nan), "`perturb` is nan"),
        (lambda: methods.apply_selective_reinit(PARAMS, KEY, 0.1, HE), "Pass `grad`"),
        (lambda: methods.apply_selective_reinit(PARAMS, KEY, 0.1, HE, grad=PARAMS["head"]), "structure of `params`"),
        (lambda: methods.apply_selective_reinit(PARAMS, KEY, 0.1, HE, criterion="lowest"), "`criterion` is 'lowest'"),
        (lambda: redo({"body": "head"}), "wr.find_units"),
        (lambda: methods.redo({"body": "head"}, HE, rng=KEY, steps_per_epoch=9), "wr.find_units"),
        (lambda: redo(wr.find_units(lambda p, x: x @ p["body"]["kernel"], PARAMS, X)), "no selected group"),
        (lambda: redo(inputs=X), r"`inputs=\(x,\)`"),
        (lambda: redo(tau=1.0), "`tau` is 1.0"),
        (lambda: methods.apply_fire(PARAMS, "*/bias"), "takes no kernel"),
        (lambda: methods.apply_fire({"fc.weight": jnp.ones((3, 4))}), "layout of 'fc.weight'.*`in_axis`"),
        (lambda: methods.apply_regrama(PARAMS, KEY, UNITS, HE, grad=PARAMS["head"]), "structure of `params`"),
        (lambda: methods.apply_calibrated_partial_reset(PARAMS, KEY, UNITS, HE, utility={}), "gradient_scores"),
        (lambda: methods.continual_backprop(UNITS, HE, utility="weight", rng=KEY), "`utility` is 'weight'"),
        (
            lambda: methods.apply_continual_backprop(PARAMS, KEY, UNITS, HE, inputs=(X,), usage=None),
            "initial_usage",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
