"""Outside `jit`, a call gives what uncached code would give, and holds on to nothing."""

import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HE, KEY, ZEROS, compilations, transformation

import wr_jax as wr

W = jnp.zeros((100, 100))


def reset_by_transformation(tx):
    state = tx.init(W)
    for _ in range(4):
        updates, state = tx.update(W, state, W)
    return updates


@pytest.mark.parametrize("source", ["initializer", "from_init", "new from_init", "array", "transformation"])
def test_a_function_is_read_as_it_is_now(source):
    scope = {"std": 1.0, "array": np.ones((100, 100), "f4")}

    def model(key):
        return jax.random.normal(key, W.shape) * (scope["array"] if source == "array" else scope["std"])

    def initializer(key, shape, dtype):
        return model(key)

    fresh = wr.from_init(model)
    tx = transformation(1.0, fresh)
    reset = {
        "initializer": lambda: wr.reset(W, KEY, 1.0, initializer),
        "new from_init": lambda: wr.reset(W, KEY, 1.0, wr.from_init(model)),
        "transformation": lambda: reset_by_transformation(tx),
    }.get(source, lambda: wr.reset(W, KEY, 1.0, fresh))

    for scope["std"] in (1.0, 0.01):
        scope["array"] = np.full(W.shape, scope["std"], "f4")
        assert reset().std() == pytest.approx(scope["std"], rel=0.04)


def test_a_schedule_is_read_as_it_is_now():
    rate = [0.0]

    def schedule(epoch):
        return rate[0]

    for rate[0] in (0.0, 1.0):
        assert wr.reset_if_due(W + 1, KEY, schedule, ZEROS, step=2, steps_per_epoch=2).mean() == 1 - rate[0]


def test_jitted_models_that_differ_only_in_their_constants_are_told_apart():
    for value in (1.0, 2.0):
        constant = jnp.full(W.shape, value)
        assert wr.reset(W, KEY, 1.0, wr.from_init(jax.jit(lambda key, c=constant: c * 1))).mean() == value


def test_constants_that_are_made_anew_in_each_trace_are_not_taken_for_draws():
    def model(key):
        return jax.jit(lambda: jnp.asarray(np.arange(3.0, dtype="f4")))()

    wr.reset(jnp.zeros(3), KEY, 1.0, wr.from_init(model))
    with compilations() as seen:
        after = wr.reset(np.zeros(3, "f4"), KEY, 1.0, wr.from_init(model))

    assert after.tolist() == [0, 1, 2] and not seen


def test_a_new_function_for_the_same_model_compiles_nothing():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.relu(nn.Dense(4)(x)), None

    model = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    params = model.init(KEY, jnp.ones(4), None)

    def reset():
        # The example input comes from NumPy, but has no part in the weights.
        return wr.reset(params, KEY, 1.0, wr.from_init(lambda key: model.init(key, np.random.normal(size=4), None)))

    reset()
    with compilations() as seen:
        reset()

    assert not seen


def test_no_cache_keeps_a_users_objects_alive():
    class Model:
        def __init__(self):
            self.scale = jnp.ones(W.shape)

        def __call__(self, key, *_):
            return jax.random.normal(key, W.shape) * self.scale

        def schedule(self, count):
            return self.scale[0, 0]

    model = Model()
    references = [weakref.ref(model), weakref.ref(model.scale)]
    for init in (model, wr.from_init(model)):
        wr.reset(W, KEY, 0.5, init)
        reset_by_transformation(wr.with_restart(optax.adam(model.schedule), transformation(model.schedule, init)))

    del model, init
    gc.collect()

    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda init: init, lambda init: wr.from_init(lambda key: init(key, W.shape))])
def test_a_traced_spread_does_not_leak(wrap):
    def spreads(std):
        init = wrap(jax.nn.initializers.normal(std))
        tx = wr.with_restart(optax.adam(std * 0, b1=std / 10), transformation(1.0, init))
        return jnp.stack([wr.reset(W, KEY, 1.0, init).std(), reset_by_transformation(tx).std()])

    with jax.checking_leaks():
        lanes = jax.jit(jax.vmap(spreads))(jnp.array([1.0, 3.0]))

    np.testing.assert_allclose(lanes, [[1, 1], [3, 3]], rtol=0.04)


@pytest.mark.parametrize(
    "init",
    [
        lambda key, shape, dtype: jax.random.poisson(key, 3.0, shape).astype(dtype),
        wr.from_init(lambda key: jax.random.poisson(key, 3.0, W.shape) * 1.0),
        wr.from_init(lambda key: 3 + HE(jnp.where(True, key, KEY), W.shape)),
    ],
)
def test_a_function_that_needs_a_key_of_jax_gets_one(init):
    assert wr.reset(W, KEY, 1.0, init).mean() == pytest.approx(3, abs=0.1)
