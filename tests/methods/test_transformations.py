"""What every method's transformation owes to optax, and to JAX's transformations."""

import itertools

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from support import (
    BY_RATE,
    HE,
    KEY,
    METHODS,
    RATES,
    UNTIMED,
    X,
    compilations,
    loss,
    method_forms,
    network,
    predict,
    several_devices,
    strict,
)

import wr_jax as wr

UNITS, BATCH = wr.find_units(predict, network(), X), (X,)
BY_GRADIENT = ["selective_reinit", "regrama", "calibrated_partial_reset"]
each_method = pytest.mark.parametrize("name", METHODS)


def transformation(name, **options):
    return method_forms(name, network(), RATES, UNITS, HE, **options)[0]


def step(tx, params, state, **extra):
    grads = jax.grad(loss)(params)
    updates, state = tx.update(grads, state, params, grad=grads, inputs=BATCH, **extra)
    return optax.apply_updates(params, updates), state


def run(tx, steps, params=None):
    tx = optax.with_extra_args_support(tx)
    params = network() if params is None else params
    state, jitted = tx.init(params), jax.jit(lambda *both: step(tx, *both))
    for _ in range(steps):
        params, state = jax.block_until_ready(jitted(params, state))
    return params, state


@pytest.mark.slow
@each_method
def test_with_restart_clears_the_history_of_replaced_weights_only(name):
    optimizer, pure = optax.sgd(0.05, momentum=0.9), method_forms(name, network(), RATES, UNITS, HE)[1]
    due = 1 if name in UNTIMED else 3
    history = [(network(), optimizer.init(network()))]
    for _ in range(due + 1):
        history.append(step(optax.with_extra_args_support(optimizer), *history[-1]))
    for count, ((params, _), (updated, _)) in enumerate(itertools.pairwise(history)):
        reset = pure(updated, count, grad=jax.grad(loss)(params), inputs=BATCH, before=params)

    _, state = run(wr.with_restart(optimizer, transformation(name, check=False)), due + 1)

    replaced = jax.tree.map(np.not_equal, reset, history[-1][0])
    assert replaced["head"]["kernel"].any()
    if name == "calibrated_partial_reset":  # It only nudges weights.
        replaced = jax.tree.map(np.zeros_like, replaced)
    expected = jax.tree.map(lambda mask, trace: np.where(mask, 0, trace), replaced, history[-1][1][0].trace)
    chex.assert_trees_all_close(state.optimizer_state[0].trace, expected, atol=1e-6)


@each_method
def test_a_reset_before_the_optimizer_is_refused(name):
    with pytest.raises(ValueError, match="Put the reset last"):
        run(optax.chain(transformation(name), optax.adam(1e-3)), 1)


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        *[(name, "grad") for name in BY_GRADIENT],
        ("redo", "inputs"),
        ("continual_backprop", "inputs"),
    ],
)
def test_a_missing_keyword_is_named(name, keyword):
    tx = transformation(name)

    with pytest.raises(ValueError, match=f"`{name}` needs `{keyword}`.*TrainState"):
        tx.update(network(), tx.init(network()), network())


@each_method
def test_the_state_serialises_and_passes_through_tree_map_params(name):
    tx = optax.chain(optax.adam(1e-3), transformation(name))
    state = tx.init(network())

    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    mapped = optax.tree_map_params(tx, lambda x: x + 1, state)

    chex.assert_trees_all_equal(restored[1], mapped[1], state[1])


@pytest.mark.slow
@each_method
def test_eager_updates_compile_once_and_keep_bfloat16(name):
    tx, params = optax.chain(optax.sgd(0.1), transformation(name)), network(jnp.bfloat16)
    both = params, tx.init(params)
    while both[1][1].resets == 0:
        both = step(tx, *both)

    with compilations() as compiled:
        for _ in range(6):
            both = step(tx, *both)

    assert not compiled and all(w.dtype == jnp.bfloat16 for w in jax.tree.leaves(both[0]))


@pytest.mark.slow
@each_method
def test_lanes_of_vmap_that_are_due_at_different_steps_do_not_disturb_each_other(name):
    tx = optax.chain(optax.sgd(0.1), transformation(name))
    single = jax.jit(lambda params, state, key: step(tx, params, state, rng=key))
    keys, start = jax.random.split(KEY), (network(), tx.init(network()))
    lanes = [start, single(*start, keys[1])]

    def steps(both, key):
        return jax.lax.scan(lambda both, _: (single(*both, key), None), both, length=7)[0]

    together = jax.jit(jax.vmap(steps))(jax.tree.map(lambda *x: jnp.stack(x), *lanes), keys)

    for at, both in enumerate(lanes):
        for _ in range(7):
            both = single(*both, keys[at])
        chex.assert_trees_all_close(jax.tree.map(lambda x, at=at: x[at], together[0]), both[0], atol=1e-5)


@pytest.mark.slow
@each_method
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@several_devices
def test_sharded_weights_get_the_same_result_and_stay_sharded(name, axis_type):
    def apply(params, x):  # With explicit axes, a model says how its products are sharded.
        sharded = jax.typeof(x).sharding.mesh.explicit_axes
        return (jax.sharding.auto_axes(predict, out_sharding=jax.P()) if sharded else predict)(params, x)

    def updated(params, seen):
        def update(params, state):
            updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params, grad=params, inputs=seen)
            return optax.apply_updates(params, updates), state

        state, jitted = tx.init(params), jax.jit(update)
        for _ in range(4):
            params, state = jax.block_until_ready(jitted(params, state))
        return params

    reset = method_forms(name, network(), RATES, wr.find_units(apply, network(), X), HE)[0]
    tx, mesh = optax.chain(optax.sgd(0.1), reset), jax.make_mesh((4,), ("x",), (axis_type,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    expected = updated(network(), BATCH)

    with jax.set_mesh(mesh):
        params = updated(*jax.device_put((network(), BATCH), sharding))

    chex.assert_trees_all_close(jax.device_get(params), expected, atol=1e-5)
    assert all(w.sharding.is_equivalent_to(sharding, w.ndim) for w in jax.tree.leaves(params))


@pytest.mark.parametrize("name", ["redo", "continual_backprop"])
def test_the_state_reports_the_dormant_share(name):
    _, state = run(optax.chain(optax.sgd(0.1), transformation(name)), 4)

    assert state[1].dormant == {"body": 6 / 16}


@pytest.mark.slow
@each_method
def test_a_head_whose_task_has_not_begun_is_left_alone(name):
    params = network() | {"later": {"kernel": jnp.ones((16, 2))}}
    ours = method_forms(name, params, 0.5, wr.find_units(predict, params, X), HE)[0]

    params, state = run(optax.chain(optax.adam(1e-3), ours), 5, params)

    assert np.all(params["later"]["kernel"] == 1)
    assert state[1].replaced["later/kernel"] == 0 < state[1].replaced["head/kernel"]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["body", "head"])
@pytest.mark.parametrize("name", [name for name in METHODS if name not in BY_RATE])
def test_a_unit_is_not_recycled_by_half(name, frozen):
    optimizer = optax.selective_transform(optax.adam(1e-3), freeze_mask={x: x == frozen for x in ("body", "head")})

    params, _ = run(optax.chain(optimizer, transformation(name)), 5)

    chex.assert_trees_all_close(params, run(optimizer, 5)[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_GRADIENT)
def test_a_stock_train_state_needs_no_keyword_under_with_restart(name):
    tx = wr.with_restart(optax.sgd(0.1), transformation(name))
    state, apply = TrainState.create(apply_fn=None, params=network(), tx=tx), jax.jit(TrainState.apply_gradients)

    for _ in range(4):
        state = apply(state, grads=jax.grad(loss)(state.params))

    chex.assert_trees_all_close(state.params, run(optax.chain(optax.sgd(0.1), transformation(name)), 4)[0], atol=1e-6)


def test_knowledge_evolution_keeps_its_mask_whatever_keys_it_is_given():
    tx, w = wr.methods.knowledge_evolution(0.5, HE, rng=KEY, steps_per_epoch=2), jnp.zeros((30, 30))
    state, keys = tx.init(w), jax.random.split(KEY, 9)

    updates = jax.lax.scan(lambda state, key: tx.update(w, state, w, rng=key)[::-1], state, keys)[1][2::2]

    assert np.all((updates != 0) == wr.reset_mask(w, keys[2], 0.5)) and np.any(updates[0] != updates[1])


@pytest.mark.parametrize("name", METHODS[:-1])
def test_the_mask_of_a_pure_form_is_what_it_replaced(name):
    params = jax.tree.map(lambda w: w + 1, network())
    options = {
        "shrink_and_perturb": {"shrink": 0.5, "perturb": 0.1},
        "knowledge_evolution": {"mask_rng": jax.random.key(1)},
        "selective_reinit": {"grad": jax.grad(loss)(params)},
        "redo": {"inputs": BATCH},
        "regrama": {"grad": jax.grad(loss)(params), "tau": 0.9},
        "calibrated_partial_reset": {"utility": {"body": jnp.arange(16.0)}},
        "continual_backprop": {"inputs": BATCH, "usage": wr.methods.initial_usage(UNITS)}
        | {"replacement_rate": 0.2, "maturity": 0},
    }[name]
    apply, where = getattr(wr.methods, f"apply_{name}"), RATES if name in BY_RATE else UNITS

    after, *_, mask = apply(params, KEY, where, HE, **options, return_mask=True)

    assert mask["head"]["kernel"].any()
    chex.assert_trees_all_equal(mask, jax.tree.map(np.not_equal, after, params))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@each_method
def test_strict_settings_of_jax(name, dtype):
    params, seen = network(dtype), (jnp.asarray(X, dtype),)
    adam = optax.adam(1e-3)  # Its own bias correction needs the standard promotion.
    adam = adam._replace(update=jax.numpy_dtype_promotion("standard")(adam.update))
    with strict():
        reset, pure = method_forms(name, params, RATES, UNITS, HE)
        tx = wr.with_restart(adam, reset)
        state = jax.jit(tx.init)(params)
        update = jax.jit(lambda state, params, seen: tx.update(params, state, params, inputs=seen)[1])
        for count in range(4):
            state = update(state, params, seen)
            after = pure(params, count, grad=params, inputs=seen)

    assert state.link_state.resets > 0 and np.any(after["head"]["kernel"] != params["head"]["kernel"])


@each_method
def test_a_transformation_lowers_for_accelerators(name):
    tx = transformation(name)

    exported = jax.export.export(jax.jit(lambda p: step(tx, p, tx.init(p))[0]), platforms=["cuda", "tpu"])(network())

    assert exported.platforms == ("cuda", "tpu")
