import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HE, KEY, RATES, ZEROS, compilations, loss, network, transformation

import wr_jax as wr


def test_kept_weights_are_bit_identical_and_replaced_nans_are_gone():
    old = np.resize(np.array([np.nan, -0.0, np.inf, 0.1], "f4"), (40, 40))

    new, mask = np.asarray(wr.reset(old, KEY, 0.5, HE)), np.asarray(wr.reset_mask(old, KEY, 0.5))

    np.testing.assert_array_equal(new.view("u4")[~mask], old.view("u4")[~mask])
    assert np.isfinite(new[mask]).all() and (new[mask] != old[mask]).all()


@pytest.mark.parametrize("init", [HE, jax.nn.initializers.he_normal()])
def test_the_default_device_draws_what_a_cpu_draws(init):
    def draw():
        params, key = {"large": jnp.ones((1000, 300)), "a": jnp.ones((7, 9)), "b": jnp.ones((7, 9))}, jax.random.key(0)
        return jax.device_get((wr.reset_mask(params, key, 0.3), wr.reset(params, key, 0.3, init)))

    masks, values = draw()
    with jax.default_device(jax.devices("cpu")[0]):
        cpu_masks, cpu_values = draw()

    assert {name: mask.sum() for name, mask in masks.items()} == {"a": 15, "b": 18, "large": 89882}
    chex.assert_trees_all_equal(masks, cpu_masks)
    chex.assert_trees_all_close(values, cpu_values, rtol=1e-5, atol=1e-6)


def test_other_leaves_come_back_untouched_and_need_no_initializer():
    params = {"w": jnp.ones((3, 3)), "off": jnp.ones(3), "n": jnp.arange(3), "ok": jnp.array(True), "key": KEY}
    params |= {"name": "relu", "fn": jax.nn.relu, "size": 3, "none": None}

    after = wr.reset(params, KEY, {"**": 1.0, "off": 0}, {"w": ZEROS})
    masks = wr.reset_mask(params, KEY, {"**": 1.0, "off": 0})

    assert not after["w"].any() and masks["w"].all()
    assert all(after[name] is params[name] and not np.any(masks[name]) for name in params if name != "w")


def test_adding_a_layer_changes_no_other_draw():
    params = network()

    more = wr.reset({"a": jax.tree.map(jnp.copy, params["body"]), **params}, KEY, 0.5, HE)

    chex.assert_trees_all_equal(more["head"], wr.reset(params, KEY, RATES, HE)["head"])


def test_array_of_rates_lines_up_with_the_leading_axes():
    after = wr.reset(jnp.ones((3, 3, 3)), KEY, [0, 0, 1], ZEROS)

    np.testing.assert_array_equal(after.mean((1, 2)), [1, 1, 0])


def test_traced_rates_act_as_if_clipped():
    kept = jax.jit(jax.vmap(lambda rate: wr.reset(jnp.ones(99), KEY, rate, ZEROS).mean()))

    np.testing.assert_array_equal(kept(jnp.array([-1, 0, 1, 7, jnp.inf, jnp.nan])), [1, 1, 0, 0, 0, 1])


def test_orthogonal_initializer_gives_an_orthogonal_matrix():
    after = wr.reset(jnp.ones((16, 16)), KEY, 1.0, jax.nn.initializers.orthogonal())

    np.testing.assert_allclose(after.T @ after, np.eye(16), atol=1e-5)


def test_complex_weights_get_both_parts():
    after = wr.reset(jnp.zeros((200, 200), jnp.complex64), KEY, 1.0, HE)

    np.testing.assert_allclose([after.real.var(), after.imag.var()], 1 / 200, rtol=0.05)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")])
def test_each_lane_of_a_vmap_uses_its_own_key(make):
    keys = jnp.stack([make(0), make(1)])

    lanes = jax.vmap(lambda key: wr.reset(jnp.ones((8, 8)), key, 1.0, HE))(keys)

    np.testing.assert_allclose(lanes[1], wr.reset(jnp.ones((8, 8)), make(1), 1.0, HE), atol=1e-6)
    assert np.all(lanes[0] != lanes[1])


def test_eager_calls_compile_once_and_consume_nothing():
    params, grads, step = network(), network(), jnp.int32(4)
    state = transformation().init(params)

    def calls(rate):
        for init in (wr.he_normal(), jax.nn.initializers.lecun_normal(), wr.from_params(params)):
            wr.reset(params, KEY, {"head": rate}, init)
        wr.reset_mask(params, KEY, {"head": rate})
        wr.reset_if_due(params, KEY, optax.linear_schedule(1, 0, 9), HE, step=step, steps_per_epoch=2)
        transformation({"head": rate}).update(grads, state, params)

    with compilations() as first:
        calls(0.5)
    with compilations() as second:
        calls(0.25)

    assert first and not second
    chex.assert_trees_all_equal(params, network())


def test_initializers_are_arguments_of_jit():
    params, reset = network(), jax.jit(wr.reset)
    sources = [
        {"head": wr.he_normal(), "body": wr.from_params(jax.tree.map(lambda w, n=n: w * 0 + n, params))} for n in (1, 2)
    ]
    reset(params, KEY, 1.0, sources[0])

    with compilations() as seen:
        after = reset(params, KEY, 1.0, sources[1])

    assert not seen and np.all(after["body"]["kernel"] == 2)


def test_from_params_survives_donation_of_the_original():
    params = network()
    initial = wr.from_params(params)

    doubled = jax.jit(lambda tree: jax.tree.map(lambda w: 2 * w, tree), donate_argnums=0)(params)

    chex.assert_trees_all_equal(wr.reset(doubled, KEY, 1.0, initial), network())


@pytest.mark.parametrize(
    "init",
    [HE, jax.nn.initializers.he_normal(), jax.nn.initializers.uniform(), "from_init"],
    ids=["ours", "jax", "uniform", "from_init"],
)
@pytest.mark.parametrize("scheduled", [False, True])
def test_no_temporary_arrays(init, scheduled):
    def model(key):
        unselected, w = (jax.nn.initializers.he_normal()(k, (2048, 512)) for k in jax.random.split(key))
        return {"w": w, "unselected": jnp.linalg.qr(unselected)[0]}

    def fn(params, step):
        args = params, KEY, 0.5, wr.from_init(model) if init == "from_init" else init
        return wr.reset_if_due(*args, step=step, steps_per_epoch=9) if scheduled else wr.reset(*args)

    params = {"w": jnp.ones((2048, 512))}
    compiled = jax.jit(fn, donate_argnums=0).lower(params, 0).compile()

    assert compiled.memory_analysis().temp_size_in_bytes < 0.01 * params["w"].nbytes


def test_gradient_flows_through_kept_weights_only():
    params = network()

    grads = jax.grad(lambda p: loss(wr.reset_if_due(p, KEY, RATES, HE, step=jnp.int32(3), steps_per_epoch=3)))(params)

    chex.assert_trees_all_equal(
        jax.tree.map(lambda g: g == 0, grads), wr.reset_mask(params, jax.random.fold_in(KEY, 1), RATES)
    )


def test_vmap_over_steps_keeps_the_branch_and_resets_only_the_due_lanes():
    lanes = jax.vmap(lambda step: wr.reset_if_due(jnp.ones(()), KEY, 1.0, ZEROS, step=step, steps_per_epoch=2))

    np.testing.assert_array_equal(lanes(jnp.arange(5)), [1, 1, 0, 1, 0])
    assert "stablehlo.case" in jax.jit(lanes).lower(jnp.arange(5)).as_text()


@pytest.mark.parametrize("kind", [int, np.int64, jnp.int32, jnp.int16])
def test_timing_rules(kind):
    def is_reset(step):
        timing = {"steps_per_epoch": 2, "every": 2, "stop_epoch": 6}
        return wr.reset_if_due(jnp.ones(()), KEY, 1.0, ZEROS, step=kind(step), **timing) == 0

    assert [step for step in range(20) if is_reset(step)] == [4, 8]


def test_schedule_is_read_at_the_completed_epochs():
    schedule = optax.piecewise_constant_schedule(1.0, {2: 0.0})

    after = [wr.reset_if_due(jnp.ones(()), KEY, schedule, ZEROS, step=step, steps_per_epoch=5) for step in (5, 10)]

    assert after == [0, 1]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_all_forms_lower_for_accelerators(platform):
    tx = wr.with_restart(optax.adam(1e-3), transformation())

    def step(params, state, count):
        params = wr.reset(params, KEY, RATES, HE)
        params = wr.reset_if_due(params, KEY, RATES, HE, step=count, steps_per_epoch=3)
        return tx.update(params, state, params)[0]

    exported = jax.export.export(jax.jit(step), platforms=[platform])(network(), tx.init(network()), 0)

    assert exported.platforms == (platform,)


def test_describe_takes_abstract_arrays_and_tells_the_spread():
    def init(key):
        return {"<b>": jax.random.normal(key, (300, 300)) * 3, "w": jnp.ones((10**5, 10**5)), "kept": jnp.ones(2)}

    sources = {"<b>": wr.from_init(init), "w": jax.nn.initializers.normal(0.02)}
    description = wr.describe(jax.eval_shape(init, KEY), {"<b>": optax.linear_schedule(1, 0, 2), "w": 1.0}, sources)

    assert description.rows == (
        ("<b>", (300, 300), 0.5, "from_init", pytest.approx(3, rel=0.02), None),
        ("kept", (2,), 0, None, None, None),
        ("w", (10**5, 10**5), 1, "normal", pytest.approx(0.02, rel=0.02), None),
    )
    assert "&lt;b&gt;" in description._repr_html_() and "<b>" not in description._repr_html_()


def test_donating_overwrites_only_the_selected_arrays():
    zeros = jnp.zeros(8)
    params = {"a": {"w": jnp.ones((8, 8)), "b": zeros}, "kept": {"w": jnp.ones((8, 8)), "b": zeros}}
    expected, place = wr.reset(params, KEY, {"a": 0.5}, HE), params["a"]["w"].unsafe_buffer_pointer()
    inside = jax.jit(lambda: wr.reset(params, KEY, {"a": 0.5}, HE, donate=True))()

    after = wr.reset(params, KEY, {"a": 0.5}, HE, donate=True)

    chex.assert_trees_all_close(after, inside, expected, rtol=1e-6)
    assert params["a"]["w"].is_deleted() and after["a"]["w"].unsafe_buffer_pointer() == place


@pytest.mark.parametrize("init", [HE, jax.nn.initializers.he_uniform(), jax.nn.initializers.orthogonal()])
def test_small_leaves_that_are_drawn_together_get_their_own_draws(init):
    params = {name: jnp.full((6, 10), 7.0) for name in "xyz"}

    together = wr.reset(params, KEY, 0.5, init)

    for name, w in params.items():
        chex.assert_trees_all_close(together[name], wr.reset({name: w}, KEY, 0.5, init)[name], atol=1e-6)


def test_a_fused_key_folds_in_as_jax_does():
    def folded(key):
        return jax.vmap(lambda n: jax.random.key_data(jax.random.fold_in(key, n)))(np.array([0, 7, 2**32 - 1], "u4"))

    np.testing.assert_array_equal(jax.jit(folded)(wr.fused_key(KEY)), folded(KEY))
