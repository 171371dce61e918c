"""One application of each relative of Weights Reset, against the obvious JAX."""

import jax
import jax.numpy as jnp

import wr_jax as wr
from benchmarks.resets import JAX_HE, KEY, compiled
from benchmarks.timing import Row, looped, race

SHAPES = {"hidden": (16384, 1024), "head": (1024, 100)}
HE, RATES = wr.he_normal(), {"hidden": 1.0}


def hidden(params, x):
    return jax.nn.relu(x @ params["hidden"]["kernel"])


def methods():
    params = {name: {"kernel": JAX_HE(KEY, shape)} for name, shape in SHAPES.items()}
    x = jax.random.normal(KEY, (4, 16384))
    units = wr.find_units(lambda params, x: hidden(params, x) @ params["head"]["kernel"], params, x)

    def by_hand(rule):
        def apply(params, key):
            w = params["hidden"]["kernel"]
            return params | {"hidden": {"kernel": rule(w, JAX_HE(key, w.shape))}}

        return apply

    def least_useful(w, xi):
        return jnp.where(jnp.abs(w) <= 1e-3 * jnp.abs(w).mean(), xi, w)

    def redo(params, key):
        scores = hidden(params, x).mean(0)
        dormant = scores <= 0.1 * scores.mean()
        head = {"kernel": jnp.where(dormant[:, None], 0, params["head"]["kernel"])}
        return by_hand(lambda w, xi: jnp.where(dormant, xi, w))(params, key) | {"head": head}

    contests = {
        "shrink_and_perturb": (
            lambda p, key: wr.methods.apply_shrink_and_perturb(p, key, RATES, HE, shrink=0.8, perturb=0.2),
            by_hand(lambda w, xi: 0.8 * w + 0.2 * xi),
        ),
        "knowledge_evolution": (
            lambda p, key: wr.methods.apply_knowledge_evolution(p, key, {"hidden": 0.5}, HE, mask_rng=KEY),
            by_hand(lambda w, xi: jnp.where(jax.random.bernoulli(KEY, 0.5, w.shape), xi, w)),
        ),
        "selective_reinit": (
            lambda p, key: wr.methods.apply_selective_reinit(p, key, {"hidden": 1e-3}, HE, utility="magnitude"),
            by_hand(least_useful),
        ),
        "redo": (lambda p, key: wr.methods.apply_redo(p, key, units, HE, inputs=(x,)), redo),
    }
    for name, sides in contests.items():
        times = race(*(looped(compiled(side, params)[0], jax.tree.map(jnp.copy, params), KEY) for side in sides))
        yield Row(f"17M weights, `apply_{name}`", "jitted JAX", *times, speedup=2)
