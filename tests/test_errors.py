"""Bad input names the argument, the leaf and the fix, before any training."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HE, KEY, RATES, ZEROS, network, transformation

import wr_jax as wr

FORMS = {
    "reset": lambda rates, init: wr.reset(network(), KEY, rates, init),
    "reset_if_due": lambda rates, init: wr.reset_if_due(network(), KEY, rates, init, step=0, steps_per_epoch=9),
    "weights_reset": lambda rates, init: transformation(rates, init).init(network()),
    "describe": lambda rates, init: wr.describe(network(), rates, init),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("rates", "init", "message"),
    [
        ({"Head": 1.0}, HE, "`rates` pattern 'Head' matches no parameter. The closest paths are 'head/bias', 'head/k"),
        ({"kernel": 1.0}, HE, "'kernel' matches no parameter. The closest paths are 'body/kernel'"),
        (RATES, {"head": HE, "tail": HE}, "`initializers` pattern 'tail' matches no parameter"),
        ({"head": 1.5}, HE, "'head' is 1.5.*from 0 to 1"),
        ({"head": -0.1}, HE, "'head' is -0.1"),
        ({"head": float("nan")}, HE, "'head' is nan"),
        ({"head": jnp.array([0.5, 2.0])}, HE, "from 0 to 1"),
        ({"head": "0.5"}, HE, "must be a number"),
        ({"head/kernel": jnp.ones(8)}, HE, r"shape \(8,\).*leading axes of 'head/kernel'"),
        ({"head/bias": jnp.ones((8, 1))}, HE, "leading axes of 'head/bias'"),
        ({"h*": 0.5, "*d": 1.0}, HE, "equally well"),
        (RATES, {"h*": HE, "*d": ZEROS}, "`initializers` patterns.*equally well"),
        (RATES, {"body": HE}, "'head/bias' is selected, but `initializers` has no pattern"),
        (RATES, lambda key, shape, dtype: jnp.ones(shape[-1:]), r"shape \(8,\) for 'head/kernel'"),
        (RATES, wr.from_init(lambda key: {"params": network()}), "no array at 'head/bias'.*'params/head/bias'"),
        (RATES, wr.from_init(lambda key: jax.tree.map(jnp.transpose, network())), "from_init.*'head/kernel'"),
        (RATES, wr.from_params({"head": network()["body"]}), r"from_params.*\(16,\) for 'head/bias'"),
        (RATES, wr.from_init(lambda key: wr.reset(network(), KEY, 1.0, HE)), "ignores its key"),
        (RATES, lambda key, shape, dtype: jax.random.normal(KEY, shape), "ignores its key"),
        (RATES, lambda key, shape, dtype: np.random.normal(size=shape), "ignores its key.*NumPy"),
        (RATES, lambda key, shape, dtype: HE(key, shape) + np.random.normal(size=shape), "NumPy"),
        (RATES, lambda key, shape, dtype: jnp.full(shape, random.random()), "NumPy"),
        (RATES, wr.from_init(lambda key: jax.tree.map(lambda w: np.random.normal(size=w.shape), network())), "NumPy"),
        (RATES, wr.he_normal, "Call it"),
        (RATES, jax.nn.initializers.normal, "Call it"),
        (RATES, lambda key: network(), "wrap it in `wr.from_init`"),
        (RATES, network(), "from_params"),
        (RATES, None, "`initializers` must be an initializer"),
        (HE, RATES, r"not an initializer. The order is \(params, rng, rates, initializers\)"),
        ({"head": ZEROS}, RATES, "The order is"),
    ],
)
def test_bad_settings(form, rates, init, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FORMS[form](rates, init)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wr.reset(KEY, network(), RATES, HE), "`rng` must be one key.*order"),
        (lambda: wr.reset(network(), 0, RATES, HE), "`rng` must be one key"),
        (lambda: wr.reset(network(), jax.random.split(KEY), RATES, HE), "vmap"),
        (lambda: wr.reset(object(), KEY, 1.0, HE), "`params` holds no floating-point array"),
        (lambda: wr.reset(network(), KEY, optax.constant_schedule(1.0), HE), "schedule"),
        (lambda: wr.reset({"a/w": jnp.ones(1), "a": {"w": jnp.ones(1)}}, KEY, 1.0, HE), "Two leaves"),
        (lambda: wr.reset_if_due(network(), KEY, 1.0, HE, step=1.0, steps_per_epoch=2), "`step` must be one integer"),
        (lambda: wr.reset_if_due(network(), KEY, 1.0, HE, step=1, steps_per_epoch=None), "`steps_per_epoch`"),
        (
            lambda: transformation(steps_per_epoch=50000 / 32),
            "`steps_per_epoch` must be a whole number, not 1562.5.*ceil",
        ),
        (lambda: transformation(steps_per_epoch=0), "`steps_per_epoch` must be from 1"),
        (lambda: transformation(steps_per_epoch=True), "whole number"),
        (lambda: transformation(1.0, steps_per_epoch=1), "could never train"),
        (lambda: transformation(every=0), "`every`"),
        (lambda: transformation(stop_epoch=2.5), "`stop_epoch`"),
        (lambda: jax.jit(lambda n: transformation(steps_per_epoch=n))(3), "traced"),
        (lambda: transformation().update(network(), transformation().init(network())), "needs `params`"),
        (
            lambda: transformation(steps_per_epoch=None).update(network(), transformation().init(network()), network()),
            "completed epochs.*epoch=.*TrainState",
        ),
        (lambda: wr.reset({"q": jnp.ones((2, 2), "i1"), "w": jnp.ones((2, 2))}, KEY, {"q": 1.0}, HE), "'q'.*floating"),
        (lambda: wr.when(jnp.ones(2, bool), abs, 1), "`flag` must be one boolean"),
        (lambda: wr.methods.knowledge_evolution(0.5, HE, rng=KEY, steps_per_epoch=1), "could never train"),
        (lambda: wr.from_init(network()), "from_params"),
        (lambda: wr.from_params(network), "from_init"),
        (lambda: wr.with_restart(transformation(), optax.adam(1.0)), r"The order is \(optimizer, resets\)"),
        (
            lambda: optax.inject_hyperparams(wr.weights_reset)(0.5, HE, rng=KEY, steps_per_epoch=3).init(network()),
            "takes any callable for a schedule",
        ),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
