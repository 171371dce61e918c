"""One reset."""

import functools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp

import wr_jax as wr
from benchmarks.timing import ON_CPU, Row, looped, race

KEY, KERNEL = jax.random.key(0), (63232, 512)
JAX_HE = jax.nn.initializers.he_normal()


def by_hand(params, key, rate, init=None):
    """The obvious JAX. At rate 1 it skips the mask. Without `init`, kernels are He's and vectors zero."""
    leaves, treedef = jax.tree.flatten(params)
    keys = jax.random.split(key, 2 * len(leaves) + 1)
    if init:
        fresh = jax.tree.leaves(init(keys[-1]))
    else:
        fresh = [
            JAX_HE(keys[2 * n], w.shape, w.dtype) if w.ndim > 1 else jnp.zeros_like(w) for n, w in enumerate(leaves)
        ]
    if rate < 1:
        fresh = [
            jnp.where(jax.random.bernoulli(keys[2 * n + 1], rate, w.shape), fresh[n], w) for n, w in enumerate(leaves)
        ]
    return treedef.unflatten(fresh)


def compiled(fn, params):
    """The donating program, and the time to trace and compile it."""
    start = time.perf_counter()
    program = jax.jit(fn, donate_argnums=0, keep_unused=True).lower(params, KEY).compile()
    return program, time.perf_counter() - start


def contest(work, params, rate, initializers, target, init=None, rounds=7, compiling=None):
    ours, our_compiling = compiled(lambda p, key: wr.reset(p, key, rate, initializers), params)
    theirs, their_compiling = compiled(lambda p, key: by_hand(p, key, rate, init), params)
    times = race(*(looped(side, jax.tree.map(jnp.copy, params), KEY) for side in (ours, theirs)), rounds=rounds)
    temporaries = ours.memory_analysis().temp_size_in_bytes / sum(w.nbytes for w in jax.tree.leaves(params))
    yield Row(work, "jitted JAX", *times, speedup=target if ON_CPU else 2, note=f"temporaries {temporaries:.2%}")
    if compiling:
        yield Row("Compiling that", "jitted JAX", our_compiling, their_compiling, speedup=compiling)


def kernel():
    """The paper's largest layer, 63232 x 512."""
    w, he = jnp.ones(KERNEL), wr.he_normal()
    yield from contest("32M weights, `wr.he_normal()`, rate 0.5", w, 0.5, he, 20)
    yield from contest("The same, rate 1", w, 1.0, he, 12)
    yield from contest("32M weights, JAX's `he_normal()`, rate 0.5", w, 0.5, JAX_HE, 4)

    def init(key):
        return nn.Dense(KERNEL[1], kernel_init=JAX_HE).init(key, jnp.zeros(KERNEL[0]))

    yield from contest("32M weights, `from_init` on Flax, rate 0.5", init(KEY), 0.5, wr.from_init(init), 4, init)
    sides = (lambda w, key: wr.reset(w, key, 0.5, he)), (lambda w, key: -w)
    times = race(*(looped(compiled(side, w)[0], jnp.copy(w), KEY) for side in sides), rounds=21)
    yield Row("32M weights, `wr.he_normal()`, rate 0.5", "one read and write", *times, cost=5 if ON_CPU else 1.5)
    yield from _chained(w, he)
    for rate, target in ((0.5, 25), (1.0, 15)) if ON_CPU else ((0.5, 2), (1.0, 2)):
        ours, theirs = (
            functools.partial(wr.reset, rates=rate, initializers=he, donate=True),
            functools.partial(by_hand, rate=rate),
        )
        times = race(*(looped(side, jnp.copy(w), KEY) for side in (ours, compiled(theirs, w)[0])))
        yield Row(f"32M weights outside `jit`, rate {rate:g}, `donate=True`", "jitted JAX", *times, speedup=target)


def _chained(w, he):
    """An update in which a reset is due, as it is in each one here."""
    tx = wr.weights_reset(0.5, he, rng=KEY, steps_per_epoch=1)

    def ours(carry, key):
        return carry[0], *tx.update(carry[1], carry[2], carry[0])

    def theirs(carry, key):
        w, update, state = carry
        return w, by_hand(w + update, key, 0.5) - w, state

    carry = w, w / 10, tx.init(w)
    programs = [compiled(side, carry)[0] for side in (ours, theirs)]
    times = race(*(looped(program, jax.tree.map(jnp.copy, carry), KEY) for program in programs))
    note = f"temporaries {programs[0].memory_analysis().temp_size_in_bytes / w.nbytes:.2%}"
    yield Row("32M weights, an update of `weights_reset` that resets, rate 0.5", "jitted JAX", *times, note=note)


def shapes():
    """Shapes and dtypes that nothing was tuned on."""
    for shape, dtype in [((4099, 1021), "float32"), ((3, 3, 512, 512), "float32"), ((8192, 2048), "bfloat16")]:
        yield from contest(f"{shape} in {dtype}, rate 0.3", jnp.ones(shape, dtype), 0.3, wr.he_normal(), None)


class Gpt2(nn.Module):
    """Only the parameters of GPT-2 small: 124M weights in 148 leaves."""

    @nn.compact
    def __call__(self):
        for name, rows in (("wte", 50257), ("wpe", 1024)):
            self.param(name, JAX_HE, (rows, 768))
        for _ in range(12):
            for inputs, outputs in ((768, 2304), (768, 768), (768, 3072), (3072, 768)):
                nn.Dense(outputs, kernel_init=JAX_HE)(jnp.zeros(inputs))
        for _ in range(25):
            nn.LayerNorm()(jnp.zeros(768))


def trees():
    def init(key):
        return Gpt2().init(key)["params"]

    params = jax.tree.map(lambda w: jnp.ones(w.shape), jax.eval_shape(init, KEY))
    he, options = wr.he_normal(), {"rounds": 3}
    by_pattern = {
        "Dense_*": he,
        "wte": he,
        "wpe": he,
        "LayerNorm_*/scale": jax.nn.initializers.zeros,
        "LayerNorm_*": he,
    }
    yield from contest("GPT-2 small, by pattern, rate 0.5", params, 0.5, by_pattern, 10, compiling=2, **options)
    yield from contest(
        "GPT-2 small, `from_init`, rate 0.5", params, 0.5, wr.from_init(init), 4, init, compiling=4, **options
    )


def small():
    he, leaf = wr.he_normal(), jnp.ones((64, 10))
    many = {f"w{number}": jnp.ones((16, 8 + number % 10)) for number in range(1000)}
    yield from contest("1,000 small leaves, rate 0.5", many, 0.5, he, 1, compiling=20)

    theirs, bare = jax.jit(lambda w, key: by_hand(w, key, 0.5)), jax.jit(lambda w, key: -w, keep_unused=True)
    sides = (lambda w, key: wr.reset(w, key, 0.5, he)), theirs, bare
    ours, theirs, bare = (
        total / 1000 for total in race(*(looped(side, leaf, KEY, calls=1000) for side in sides), rounds=15)
    )
    yield Row("One 64 x 10 leaf, outside `jit`", "jitted JAX", ours, theirs, speedup=1)
    yield Row("The same", "a bare jitted call", ours, bare, cost=3)
