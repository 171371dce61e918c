"""Random small networks, made of blocks that each exercise a rule of `find_units`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class Block(nn.Module):
    """Maps (batch, height, width, 8) to the same shape. `HIDDEN` says which groups it should have."""

    kind: str

    @nn.compact
    def __call__(self, x):
        dense, conv, relu = nn.Dense, nn.Conv, nn.relu
        match self.kind:
            case "mlp":
                return dense(8)(relu(dense(12)(x)))
            case "gated":
                return dense(8)(nn.silu(dense(12)(x)) * dense(12)(x))
            case "fused gate":
                gate, value = jnp.split(dense(24)(x), 2, -1)
                return dense(8)(nn.gelu(gate) * value)
            case "einsum":
                hidden = nn.Einsum((3, 8, 4), "...i,aib->...ab")(x)
                return nn.DenseGeneral(8, (-2, -1))(jnp.tanh(hidden))
            case "concatenation":
                return dense(8)(jnp.concatenate([relu(dense(5)(x)), relu(dense(7)(x))], -1))
            case "concatenated relu":
                hidden = dense(6)(x)
                return dense(8)(relu(jnp.concatenate([hidden, -hidden], -1)))
            case "depthwise":
                hidden = conv(12, (3, 3), feature_group_count=12)(relu(conv(12, (1, 1))(x)))
                return conv(8, (1, 1))(nn.relu6(hidden))
            case "grouped":
                hidden = conv(6, (3, 3), feature_group_count=3)(relu(conv(12, (1, 1))(x)))
                return conv(8, (1, 1))(relu(hidden))
            case "transposed":
                hidden = nn.max_pool(relu(conv(6, (3, 3))(x)), (2, 2), (2, 2))
                hidden = nn.ConvTranspose(6, (2, 2), (2, 2), transpose_kernel=True)(hidden)
                return conv(8, (1, 1))(relu(hidden))
            case "skip":
                down = relu(conv(6, (3, 3))(x))
                low = relu(conv(10, (3, 3), 2)(down))
                up = jax.image.resize(low, (*x.shape[:3], 10), "nearest")
                return conv(8, (3, 3))(jnp.concatenate([down, up], -1))
            case "squeeze and excite":
                hidden = relu(conv(12, (1, 1))(x))
                gate = nn.sigmoid(dense(12)(relu(dense(3)(hidden.mean((1, 2), keepdims=True)))))
                return conv(8, (1, 1))(hidden * gate)
            case "instance norm":
                return conv(8, (3, 3))(relu(nn.GroupNorm(None, 1)(conv(6, (3, 3), use_bias=False)(x))))
            case "flatten" | "flatten, channels first":
                hidden = relu(conv(4, (3, 3))(x))
                hidden = hidden if self.kind == "flatten" else hidden.transpose(0, 3, 1, 2)
                return x * dense(8)(hidden.reshape(len(x), -1))[:, None, None]
            case "attention":
                return nn.MultiHeadDotProductAttention(4, qkv_features=12)(x)
            case "fused attention" | "interleaved attention":
                fused = dense(36)(x).reshape(*x.shape[:-1], *((3, 4, 3) if self.kind == "fused attention" else (4, 9)))
                parts = jnp.unstack(fused, axis=-3) if self.kind == "fused attention" else jnp.split(fused, 3, -1)
                return dense(8)(nn.dot_product_attention(*parts).reshape(*x.shape[:-1], 12))
            case "grouped queries":
                q, k, v = (dense(2 * heads)(x).reshape(*x.shape[:-1], heads, 2) for heads in (6, 3, 3))
                k, v = (jnp.repeat(each, 2, -2) for each in (k, v))
                return dense(8)(nn.dot_product_attention(q, k, v).reshape(*x.shape[:-1], 12))
            case "remat":
                return nn.remat(Block)("mlp")(x)
            case "scan":
                lifted = nn.scan(Residual, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
                return lifted()(x, None)[0]
            case "ensemble":
                lifted = nn.vmap(
                    Block, in_axes=None, axis_size=2, variable_axes={"params": 0}, split_rngs={"params": True}
                )
                return lifted("mlp")(x).min(0)
        raise AssertionError(self.kind)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + Block("gated")(x), None


HIDDEN = {
    "mlp": [(12,)],
    "gated": [(12,)],
    "fused gate": [(12,)],
    "einsum": [(12,)],
    "concatenation": [(5,), (7,)],
    "concatenated relu": [(6,)],
    "depthwise": [(12,)],
    "grouped": [(12,), (6,)],
    "transposed": [(6,), (6,)],
    "skip": [(6,), (10,)],
    "squeeze and excite": [(12,), (3,)],
    "instance norm": [(6,)],
    "flatten": [(4,)],
    "flatten, channels first": [(4,)],
    "attention": [(4,)],
    "fused attention": [(4,)],
    "interleaved attention": [(4,)],
    "grouped queries": [(6,)],
    "remat": [(12,)],
    "scan": [(3, 12)],
    "ensemble": [(2, 12)],
}


class Network(nn.Module):
    kinds: tuple[str, ...]
    skips: tuple[bool, ...]

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(x)
        for kind, skip in zip(self.kinds, self.skips, strict=True):
            x = jnp.tanh(Block(kind)(x) + skip * x if skip else Block(kind)(x))
        return nn.Dense(3)(x.mean((1, 2)))


def random_network(seed):
    random = np.random.default_rng(seed)
    return Network(tuple(map(str, random.choice(list(HIDDEN), 3))), tuple(map(bool, random.random(3) < 0.5)))
