"""A small network, and loops to train it with."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import wr_jax as wr

KEY = jax.random.key(0)
HE = wr.he_normal()
ZEROS = jax.nn.initializers.zeros
RATES = {"head": 0.5}
several_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(32, 12)).astype("f4"), _random.normal(size=(32, 8)).astype("f4")


def network(dtype=jnp.float32):
    random = np.random.default_rng(1)
    shapes = {"body": (12, 16), "head": (16, 8)}
    return {
        name: {"kernel": jnp.asarray(0.3 * random.normal(size=shape), dtype), "bias": jnp.zeros(shape[1], dtype)}
        for name, shape in shapes.items()
    }


def loss(params):
    hidden = jnp.tanh(X @ params["body"]["kernel"] + params["body"]["bias"])
    return jnp.mean((hidden @ params["head"]["kernel"] + params["head"]["bias"] - Y) ** 2)


def predict(params, x):
    """As in `loss`, but every third hidden unit is silent. Any layer but the body is a head."""
    hidden = jnp.tanh(x @ params["body"]["kernel"] + params["body"]["bias"][None])
    hidden *= (np.arange(16) % 3).astype(hidden.dtype)[None]
    return [hidden @ layer["kernel"] for name, layer in params.items() if name != "body"]


def transformation(rates=RATES, initializers=HE, **options):
    return wr.weights_reset(rates, initializers, **{"rng": KEY, "steps_per_epoch": 3, **options})


def make_step(tx, after=lambda params: params, **jit_options):
    def step(params, state, **extra):
        updates, state = tx.update(jax.grad(loss)(params), state, params, **extra)
        return after(optax.apply_updates(params, updates)), state

    return jax.jit(step, **jit_options)


def run(tx, steps, params=None, after=lambda params: params, extra=lambda step: {}):
    """The parameters before the first update and after each, and the last state."""
    history = [network() if params is None else params]
    step, state = make_step(tx, after), tx.init(history[0])
    for number in range(steps):
        params, state = jax.block_until_ready(step(history[-1], state, **extra(number)))
        history.append(params)
    return history, state


def resets_in(history):
    """The updates, counted from 0, that set part of the head's kernel to zero."""
    return [at for at, params in enumerate(history[1:]) if np.any(params["head"]["kernel"] == 0)]


@contextlib.contextmanager
def compilations():
    """Collects an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def strict():
    """JAX refuses implicit promotions, broadcasts and transfers."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.transfer_guard("disallow"):
        yield


BY_RATE = ["shrink_and_perturb", "knowledge_evolution", "selective_reinit"]
UNTIMED = ["continual_backprop", "continual_backprop, adaptable"]
METHODS = [*BY_RATE, "redo", "regrama", "calibrated_partial_reset", *UNTIMED]


def key_after(epochs):
    return jax.random.fold_in(KEY, jax.device_put(np.uint32(epochs)))


@jax.jit
def _running_mean(old, scores):
    return {name: 0.99 * (old[name] if old else 1) + 0.01 * score for name, score in scores.items()}


def method_forms(name, params, rates, units, init, tau=0.1, **extra_options):
    """A method's transformation with 3 steps an epoch, and `pure(params, count, grad=, inputs=)`, which is what
    it should do after each update in turn."""
    timed, utility = name not in UNTIMED, "adaptable_contribution" if "adaptable" in name else "contribution"
    name = name.partition(",")[0]
    options = {
        "shrink_and_perturb": {"shrink": 0.6, "perturb": 0.3},
        "redo": {"tau": tau},
        "regrama": {"tau": 0.95},
        "calibrated_partial_reset": {"replacement_rate": 0.3},
        "continual_backprop": {"replacement_rate": 0.1, "maturity": 1, "utility": utility},
    }.get(name, {})
    where, apply = rates if name in BY_RATE else units, getattr(wr.methods, f"apply_{name}")
    usage = [None if timed else wr.methods.initial_usage(units, utility)]

    def pure(params, count, *, grad, inputs, before=None):
        if not timed:
            key = key_after(count)
            params, usage[0] = apply(params, key, where, init, inputs=inputs, usage=usage[0], before=before, **options)
            return params
        if name == "calibrated_partial_reset":
            usage[0] = _running_mean(usage[0], wr.methods.gradient_scores(grad, units))
        if count == 0 or count % 3:
            return params
        extra = {
            "knowledge_evolution": {"mask_rng": KEY},
            "selective_reinit": {"grad": grad},
            "redo": {"inputs": inputs},
            "regrama": {"grad": grad},
            "calibrated_partial_reset": {"utility": usage[0]},
        }.get(name, {})
        usage[0] = None
        return apply(params, key_after(count // 3), where, init, **options, **extra)

    timing = {"steps_per_epoch": 3} if timed else {}
    return getattr(wr.methods, name)(where, init, rng=KEY, **options, **timing, **extra_options), pure
