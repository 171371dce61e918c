"""A transformer, sharded over all devices, that resets its last two blocks from its own initialisation.

To simulate 8 devices on a CPU, set JAX_NUM_CPU_DEVICES=8.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import wr_jax as wr

VOCABULARY, WIDTH = 16, 32


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x)))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=4)
        x, _ = stack(name="blocks")(nn.Embed(VOCABULARY, WIDTH)(tokens), nn.make_causal_mask(tokens))
        return nn.Dense(VOCABULARY)(x)


# The task: count on from any number.
text = (jnp.arange(VOCABULARY)[:, None] + jnp.arange(9)) % VOCABULARY
tokens, targets = text[:, :-1], text[:, 1:]
model, adam = Transformer(), optax.adam(1e-2)


def init(key):
    return model.init(key, tokens)["params"]


# Split every array along its last axis.
mesh = jax.make_mesh((jax.device_count(),), ("model",), (jax.sharding.AxisType.Auto,))
shapes = jax.eval_shape(init, jax.random.key(0))
shardings = jax.tree.map(lambda w: jax.NamedSharding(mesh, jax.P(*[None] * (w.ndim - 1), "model")), shapes)
params = jax.jit(init, out_shardings=shardings)(jax.random.key(0))

# The blocks are stacked along the first axis, so each gets a rate.
rates, fresh = {"blocks": [0, 0, 1, 1]}, wr.from_init(init)


@functools.partial(jax.jit, out_shardings=(shardings, None))
def step(params, state):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply({"params": params}, tokens), targets).mean()

    updates, state = adam.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


state = adam.init(params)
for epoch in range(3):
    if epoch:
        params = wr.reset(params, jax.random.fold_in(jax.random.key(1), epoch), rates, fresh)
    for _ in range(10):
        params, state = jax.block_until_ready(step(params, state))

accuracy = (jax.jit(model.apply)({"params": params}, tokens).argmax(-1) == targets).mean()
print(f"Accuracy on {mesh.size} devices: {accuracy:.3f}")
