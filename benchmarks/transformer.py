"""A step of a 6-layer transformer between resets."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import wr_jax as wr
from benchmarks.timing import ON_CPU, Row, looped, race, warm_together

KEY, ADAM, NEVER = jax.random.key(0), optax.adam(3e-4), 10**6
WIDTH, TOKENS = (128, (4, 64)) if ON_CPU else (512, (16, 256))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(1024, WIDTH)(tokens), nn.make_causal_mask(tokens)
        for _ in range(6):
            x += nn.MultiHeadDotProductAttention(num_heads=8)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(1024)(x)


def transformer():
    """The dense layers are reset, which hold two thirds of the weights."""
    model, tokens = Transformer(), jax.random.randint(KEY, TOKENS, 0, 1024)
    first, rates, he = jax.jit(model.init)(wr.fused_key(KEY), tokens)["params"], {"Dense_*": 0.5}, wr.he_normal()

    def loss(params, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply({"params": params}, tokens), tokens).mean()

    def stepper(tx, pure=False):
        def step(carry, tokens):
            params, state, count = carry
            if pure:
                params = wr.reset_if_due(params, KEY, rates, he, step=count, steps_per_epoch=NEVER)
            updates, state = tx.update(jax.grad(loss)(params, tokens), state, params)
            return optax.apply_updates(params, updates), state, count + 1

        carry = jax.tree.map(jnp.copy, first), tx.init(first), jnp.int32(0)
        return looped(jax.jit(step, donate_argnums=0), carry, tokens, calls=8)

    reset = wr.weights_reset(rates, he, rng=KEY, steps_per_epoch=NEVER)
    forms = {
        "`reset_if_due`": (stepper(ADAM, pure=True), 1.02),
        "`weights_reset`": (stepper(optax.chain(ADAM, reset)), 1.02),
        "`weights_reset` and a restart": (stepper(wr.with_restart(ADAM, reset)), 1.03),
    }
    plain, *times = race(*warm_together(stepper(ADAM), *(side for side, _ in forms.values())), rounds=15)
    for (name, (_, cost)), each in zip(forms.items(), times, strict=True):
        work = f"A step of a 6-layer transformer of width {WIDTH}, with {name}"
        yield Row(work, "the step without", each / 8, plain / 8, cost=cost)
