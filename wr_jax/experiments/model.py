"""The paper's network (Table 1) and its regularisers (Table 3), as Keras defines them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import wr_jax as wr
from wr_jax.experiments.config import LAYERS, Config
from wr_jax.experiments.products import convolve, convolve_in_bfloat16, multiply

KERNEL_INITIALIZERS = {layer: wr.glorot_normal() if layer == "dense_1" else wr.he_normal() for layer in LAYERS}
# The authors' code redraws a bias from its kernel's initializer. Naming the leaves does the same.
INITIALIZERS = {layer: {"kernel": init, "bias": init} for layer, init in KERNEL_INITIALIZERS.items()}


class Network(nn.Module):
    """Four convolutions of stride 2 and two dense layers. Maps uint8 images (batch, height, width, 3) to logits."""

    classes: int
    width: int = 512
    bfloat16: bool = False
    dropout_dense: float = 0.0
    dropout: float = 0.0
    gaussian_dropout: float = 0.0
    gaussian_noise: float = 0.0
    plain_products: bool = False  # JAX's own, which `wr.find_units` can follow.

    def setup(self) -> None:
        product = None if self.plain_products else convolve_in_bfloat16 if self.bfloat16 else convolve
        for name, features, size in zip(LAYERS, (32, 64, 128, 256), (5, 3, 3, 3), strict=False):
            init: Any = KERNEL_INITIALIZERS[name]
            setattr(self, name, nn.Conv(features, (size, size), 2, kernel_init=init, conv_general_dilated=product))
        product = None if self.plain_products else multiply
        self.dense = nn.Dense(self.width, kernel_init=KERNEL_INITIALIZERS["dense"], dot_general=product)
        self.dense_1 = nn.Dense(self.classes, kernel_init=KERNEL_INITIALIZERS["dense_1"])

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.features(images))[1]

    def features(self, images: jax.Array) -> jax.Array:
        """The convolutions, flattened."""
        if jnp.issubdtype(images.dtype, jnp.floating):  # Scaled to [0, 1] already, they would all look black.
            raise TypeError(f"The network takes uint8 pixels from 0 to 255 and scales them itself, not {images.dtype}.")
        x = images.astype(jnp.float32) / 255
        for name in LAYERS[:4]:
            x = nn.relu(getattr(self, name)(x))
        return x.reshape(len(images), -1)

    @nn.compact
    def head(self, features: jax.Array, *, train: bool = False) -> tuple[jax.Array, jax.Array]:
        """The activations of `dense`, and the logits. Training needs a key for the stream `dropout`."""
        hidden = nn.relu(self.dense(nn.Dropout(self.dropout_dense, deterministic=not train)(features)))
        x = nn.Dropout(self.dropout, deterministic=not train)(hidden)
        if train and self.gaussian_dropout:
            x *= 1 + (self.gaussian_dropout / (1 - self.gaussian_dropout)) ** 0.5 * self._noise(x)
        if train and self.gaussian_noise:
            x += self.gaussian_noise * self._noise(x)
        return hidden, self.dense_1(x)

    def _noise(self, like: jax.Array) -> jax.Array:
        return jax.random.normal(self.make_rng("dropout"), like.shape, like.dtype)


def make_network(config: Config, classes: int) -> Network:
    """The network that `config` trains."""
    noise = config.dropout_dense, config.dropout, config.gaussian_dropout, config.gaussian_noise
    return Network(classes, config.width, config.bfloat16, *noise)


def training_loss(
    network: Network, l1l2: float, params: Any, key: jax.Array, images: Any, labels: Any, counted: Any
) -> jax.Array:
    """The mean cross-entropy of a batch's `counted` examples, plus the L1+L2 penalty."""
    bound = network.bind({"params": params}, rngs={"dropout": key})
    hidden, logits = bound.head(bound.features(images), train=True)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    if not l1l2:
        return jnp.mean(losses, where=counted)
    losses += l1l2 * (_penalty(hidden).sum(1) + _penalty(nn.softmax(logits)).sum(1))
    weights = jax.tree.leaves((params["dense"], params["dense_1"]))
    return jnp.mean(losses, where=counted) + l1l2 * sum(_penalty(w).sum() for w in weights)


def make_optimizer(config: Config) -> optax.GradientTransformation:
    """Keras's Adam or SGD."""
    decay = optax.add_decayed_weights(config.weight_decay) if config.weight_decay else optax.identity()
    direction = optax.identity()
    if config.optimizer == "adam":
        # Keras adds its epsilon before the bias correction, optax after it.
        adam = optax.inject_hyperparams(optax.scale_by_adam, static_args=("b1", "b2", "eps_root"))
        direction = adam(eps=lambda count: 1e-7 / jnp.sqrt(1 - 0.999 ** (count + 1)))
    return optax.chain(direction, decay, optax.scale_by_learning_rate(config.learning_rate))


def _penalty(x: jax.Array) -> jax.Array:
    # As in TensorFlow, |x| has slope 0 at 0, where the biases start. `jnp.abs` has slope 1.
    return x * jnp.sign(x) + x * x
