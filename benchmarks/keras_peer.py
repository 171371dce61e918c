"""The paper's network and its reset, in Keras on TensorFlow or on JAX."""

import functools

import jax
import keras

from benchmarks.resets import by_hand


def keras_network(image_size, classes, l1l2=0.0, **compile_options):
    """Table 1, compiled with the paper's Adam. It takes uint8 images."""
    kinds = ("kernel_regularizer", "bias_regularizer", "activity_regularizer")
    penalties = {kind: keras.regularizers.L1L2(l1l2, l1l2) for kind in kinds if l1l2}
    relu = {"activation": "relu", "kernel_initializer": "he_normal"}
    model = keras.Sequential(
        [
            keras.Input((*image_size, 3), dtype="uint8"),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(32, 5, 2, "same", name="conv2d", **relu),
            keras.layers.Conv2D(64, 3, 2, "same", name="conv2d_1", **relu),
            keras.layers.Conv2D(128, 3, 2, "same", name="conv2d_2", **relu),
            keras.layers.Conv2D(256, 3, 2, "same", name="conv2d_3", **relu),
            keras.layers.Flatten(),
            keras.layers.Dense(512, name="dense", **relu, **penalties),
            keras.layers.Dense(classes, "softmax", kernel_initializer="glorot_normal", name="dense_1", **penalties),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy", **compile_options)
    return model


class WeightsReset(keras.callbacks.Callback):
    """Equation 1 before each epoch but the first, in one compiled function for each variable."""

    def __init__(self, variables, rate, **compile_options):
        super().__init__()
        if keras.backend.backend() == "jax":
            self.resets = [self._on_jax(variable, rate) for variable in variables]
        else:
            self.resets = [self._on_tensorflow(variable, rate, compile_options) for variable in variables]

    @staticmethod
    def _on_jax(variable, rate):
        reset = jax.jit(functools.partial(by_hand, rate=rate))
        return lambda seed: variable.assign(reset(variable.value, jax.random.key(seed)))

    @staticmethod
    def _on_tensorflow(variable, rate, compile_options):
        import tensorflow as tf

        @tf.function(**compile_options)
        def reset(seed):
            # Not a Keras initializer, which gives the same values on every call.
            std = (2 / variable.shape[0]) ** 0.5 / 0.87962566
            fresh = tf.random.stateless_truncated_normal(variable.shape, (seed, 0), stddev=std)
            if rate < 1:
                fresh = tf.where(tf.random.stateless_uniform(variable.shape, (seed, 1)) < rate, fresh, variable)
            variable.assign(fresh)

        return lambda seed: reset(tf.constant(seed))

    def on_epoch_begin(self, epoch, logs=None):
        for number, reset in enumerate(self.resets if epoch else ()):
            reset(epoch * len(self.resets) + number)
