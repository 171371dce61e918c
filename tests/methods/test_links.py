"""What every method's link owes to optax, and to JAX's transformations."""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HE, KEY, METHODS, RATES, compilations, loss, method_forms, network

import wr_jax as wr

WIRING = {"body": "head"}
SEEN = {"body": jnp.arange(16) % 3 * jnp.ones((8, 1))}
each_method = pytest.mark.parametrize("name", METHODS)


def link(name, **options):
    return method_forms(name, network(), RATES, WIRING, HE, **options)[0]


def step(tx, params, state, **extra):
    grads = jax.grad(loss)(params)
    updates, state = tx.update(grads, state, params, grad=grads, activations=SEEN, **extra)
    return optax.apply_updates(params, updates), state


def run(tx, steps, params=None):
    params = network() if params is None else params
    state, jitted = tx.init(params), jax.jit(lambda *both: step(tx, *both))
    for _ in range(steps):
        params, state = jax.block_until_ready(jitted(params, state))
    return params, state


@each_method
def test_with_restart_clears_the_history_of_replaced_weights_only(name):
    optimizer, pure = optax.sgd(0.05, momentum=0.9), method_forms(name, network(), RATES, WIRING, HE)[1]
    due = 1 if name == "continual_backprop" else 3
    history = [(network(), optimizer.init(network()))]
    for _ in range(due + 1):
        history.append(step(optax.with_extra_args_support(optimizer), *history[-1]))
    for count, (params, _) in enumerate(history[:-1]):
        reset = pure(params, count, grad=jax.grad(loss)(params), activations=SEEN)

    _, state = run(wr.with_restart(optimizer, link(name, check=False)), due + 1)

    replaced = jax.tree.map(np.not_equal, reset, history[due][0])
    expected = jax.tree.map(lambda mask, trace: np.where(mask, 0, trace), replaced, history[-1][1][0].trace)
    assert replaced["head"]["kernel"].any()
    chex.assert_trees_all_close(state.optimizer_state[0].trace, expected, atol=1e-6)


@pytest.mark.slow
@each_method
def test_a_link_before_the_optimizer_stops_the_run(name):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="Put the link last"):
        run(optax.chain(link(name), optax.adam(1e-3)), 6)


@pytest.mark.parametrize(
    ("name", "keyword"), [("selective_reinit", "grad"), ("redo", "activations"), ("continual_backprop", "activations")]
)
def test_a_missing_keyword_is_named(name, keyword):
    tx = link(name)

    with pytest.raises(ValueError, match=f"`{name}` needs `{keyword}`.*TrainState"):
        tx.update(network(), tx.init(network()), network())


@each_method
def test_the_state_serialises_and_passes_through_tree_map_params(name):
    tx = optax.chain(optax.adam(1e-3), link(name))
    state = tx.init(network())

    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    mapped = optax.tree_map_params(tx, lambda x: x + 1, state)

    chex.assert_trees_all_equal(restored[1], mapped[1], state[1])


@pytest.mark.slow
@each_method
def test_eager_updates_compile_once_and_keep_bfloat16(name):
    tx, params = optax.chain(optax.sgd(0.1), link(name)), network(jnp.bfloat16)
    both = step(tx, *step(tx, params, tx.init(params)))

    with compilations() as compiled:
        for _ in range(6):
            both = step(tx, *both)

    assert not compiled and all(w.dtype == jnp.bfloat16 for w in jax.tree.leaves(both[0]))


@pytest.mark.slow
@each_method
def test_lanes_of_vmap_that_are_due_at_different_steps_do_not_disturb_each_other(name):
    tx = optax.chain(optax.sgd(0.1), link(name))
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
def test_sharded_weights_get_the_same_result_and_stay_sharded(name, axis_type):
    def updated(params, seen):
        def update(params, state):
            updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params, grad=params, activations=seen)
            return optax.apply_updates(params, updates), state

        state, jitted = tx.init(params), jax.jit(update)
        for _ in range(4):
            params, state = jax.block_until_ready(jitted(params, state))
        return params

    tx, mesh = optax.chain(optax.sgd(0.1), link(name)), jax.make_mesh((4,), ("x",), (axis_type,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    expected = updated(network(), SEEN)

    with jax.set_mesh(mesh):
        params = updated(*jax.device_put((network(), SEEN), sharding))

    chex.assert_trees_all_close(jax.device_get(params), expected, atol=1e-5)
    assert all(w.sharding.is_equivalent_to(sharding, w.ndim) for w in jax.tree.leaves(params))


@pytest.mark.parametrize("name", ["redo", "continual_backprop"])
def test_the_state_reports_the_dormant_share(name):
    _, state = run(optax.chain(optax.sgd(0.1), link(name)), 4)

    assert state[1].dormant == {"body": 6 / 16}


@pytest.mark.parametrize("name", ["redo", "continual_backprop"])
def test_a_head_that_is_not_in_use_yet_does_not_stop_the_run(name):
    params = network() | {"later": {"kernel": jnp.ones((16, 2))}}
    ours = method_forms(name, params, RATES, {"body": ["head", "later"]}, HE)[0]

    params, _ = run(optax.chain(optax.adam(1e-3), ours), 5, params)

    assert 0 < params["later"]["kernel"].mean() < 1


@each_method
def test_a_link_lowers_for_accelerators(name):
    tx = link(name, check=False)

    exported = jax.export.export(jax.jit(lambda p: step(tx, p, tx.init(p))[0]), platforms=["cuda", "tpu"])(network())

    assert exported.platforms == ("cuda", "tpu")
