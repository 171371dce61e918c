"""`find_units`, `diagnose`, `restart` and `when`, on the 6-layer transformer."""

import functools

import jax
import jax.numpy as jnp

import wr_jax as wr
from benchmarks.timing import Row, looped, race
from benchmarks.transformer import ADAM, KEY, TOKENS, Transformer


def tools():
    model, tokens = Transformer(), jax.random.randint(KEY, TOKENS, 0, 1024)
    params = jax.jit(model.init)(wr.fused_key(KEY), tokens)

    def anew():
        """A function whose trace JAX has not cached."""
        return lambda params, tokens: model.apply(params, tokens)

    times = race(lambda: wr.find_units(anew(), params, tokens), lambda: jax.make_jaxpr(anew())(params, tokens))
    yield Row("`find_units` on the transformer", "tracing it", *times)

    units = wr.find_units(model.apply, params, tokens)
    sides = jax.jit(lambda params, tokens: wr.diagnose(params, units, tokens)), jax.jit(model.apply)
    times = race(*(functools.partial(side, params, tokens) for side in sides))
    yield Row("`diagnose` on it, under `jit`", "a forward pass", *times)

    def clear_moments(state, mask):
        mu, nu = (jax.tree.map(lambda x, m: jnp.where(m, 0, x), each, mask) for each in (state[0].mu, state[0].nu))
        return state[0]._replace(mu=mu, nu=nu), *state[1:]

    mask = wr.reset_mask(params, KEY, 0.5)
    sides = (wr.restart, wr.restartable(ADAM)), (clear_moments, ADAM)
    times = race(*(looped(jax.jit(fn, donate_argnums=0), tx.init(params), mask, calls=8) for fn, tx in sides))
    yield Row("`restart` of half its weights, under `jit`", "clearing Adam's moments", *(each / 8 for each in times))

    def reset(params):
        return wr.reset(params, KEY, {"params/Dense_*": 0.5}, wr.he_normal())

    def mapped(when):
        step = jax.jit(jax.vmap(lambda params, flag: when(flag, reset, params)), donate_argnums=0)
        return looped(step, jax.tree.map(lambda w: jnp.stack([w] * 4), params), jnp.zeros(4, bool))

    times = race(mapped(wr.when), mapped(lambda flag, fn, x: jax.lax.cond(flag, fn, lambda x: x, x)))
    yield Row("`when` under `vmap` over 4 seeds, with no reset due", "`lax.cond`", *times)
