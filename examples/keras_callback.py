"""Weights Reset as a Keras 3 callback. Run it with `KERAS_BACKEND=jax`."""

import jax
import keras
from sklearn.datasets import load_digits

import wr_jax as wr


class WeightsReset(keras.callbacks.Callback):
    """At the start of each epoch but the first, redraws a share of the layers that `rates` names."""

    def __init__(self, rates, initializers, seed=0):
        super().__init__()
        self.rates, self.initializers, self.rng = rates, initializers, jax.random.key(seed)

    def on_epoch_begin(self, epoch, logs=None):
        variables = {variable.path: variable for variable in self.model.trainable_variables}
        params = {path: variable.value for path, variable in variables.items()}
        after = wr.reset_if_due(params, self.rng, self.rates, self.initializers, step=epoch, steps_per_epoch=1)
        for path, variable in variables.items():
            variable.assign(after[path])


images, labels = load_digits(return_X_y=True)
keras.utils.set_random_seed(0)
pixels = keras.Input((64,))
hidden = keras.layers.Dense(128, "relu", name="body")(pixels)
model = keras.Model(pixels, keras.layers.Dense(10, "softmax", kernel_initializer="he_normal", name="head")(hidden))
model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy", metrics=["accuracy"])
reset = WeightsReset({"head": 0.5}, wr.he_normal())
model.fit(images[:1280] / 16, labels[:1280], epochs=10, callbacks=[reset], verbose=0)

accuracy = model.evaluate(images[1280:] / 16, labels[1280:], verbose=0)[1]
print(f"Test accuracy: {accuracy:.3f}")
