"""Fine-tunes the last block of a pretrained ResNet-18 on noisy labels, with and without resets.

The data is Imagenette (the folder `imagenette2-320`), with those labels in its `noisy_imagenette.csv` of which half
are wrong. The checkpoint is downloaded, and used as it comes: a flat dict with PyTorch's names and layouts.

    python examples/fine_tune_resnet.py imagenette2-320 --out runs.json

Each seed trains on 600 images and validates on 600 others, both with noisy labels. The test labels are clean.
With `--tune` it tries every setting on another seed, and does not load the test images.
"""

import argparse
import csv
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import wr_jax as wr

SIZE, IMAGES, BATCH, EPOCHS = 128, 600, 40, 12
LAST = "layer4.1"
# Each is the rates, and whether the block goes back to its pretrained values or to fresh ones. They act each epoch.
RESETS = {
    "none": ({"fc": 0.0}, True),
    "a new head": ({"fc": 1.0}, True),
    "half of the block back to pretrained": ({LAST: 0.5}, True),
    "all of the block back to pretrained": ({LAST: 1.0}, True),
    "a tenth of the block redrawn": ({LAST: 0.1}, False),
}
# Without resets and with: the lowest validation loss under `--tune`, at the last epoch and at the best.
CHOSEN = [("none", 1e-4), ("none", 3e-4), *[("all of the block back to pretrained", x) for x in (3e-4, 3e-3)]]
fresh = wr.torch_layout(jax.nn.initializers.lecun_normal())


def conv_norm(weights, conv, norm, x, stride=1):
    """A convolution, and a batch norm with its stored statistics. `x` is (batch, height, width, channels)."""
    kernel, size = weights[f"{conv}.weight"], x.shape[1] // stride
    taps, padded = range(kernel.shape[-1]), jnp.pad(x, [(0, 0), *[(kernel.shape[-1] // 2,) * 2] * 2, (0, 0)])
    # On a CPU, a product with patches has a faster gradient than `lax.conv`.
    patches = jnp.stack([padded[:, i::stride, j::stride][:, :size, :size] for i in taps for j in taps], -1)
    x = patches.reshape(len(x), size, size, -1) @ kernel.reshape(len(kernel), -1).T
    mean, var, gain, bias = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
    return (x - mean) * jax.lax.rsqrt(var + 1e-5) * gain + bias


def block(weights, name, x):
    stride = 2 if f"{name}.downsample.0.weight" in weights else 1
    y = jax.nn.relu(conv_norm(weights, f"{name}.conv1", f"{name}.bn1", x, stride))
    skip = conv_norm(weights, f"{name}.downsample.0", f"{name}.downsample.1", x, stride) if stride == 2 else x
    return jax.nn.relu(skip + conv_norm(weights, f"{name}.conv2", f"{name}.bn2", y))


@jax.jit
def frozen_features(weights, pixels):
    x = (pixels / 255 - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])
    x = jax.nn.relu(conv_norm(weights, "conv1", "bn1", x, stride=2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for name in ("layer1.0", "layer1.1", "layer2.0", "layer2.1", "layer3.0", "layer3.1", "layer4.0"):
        x = block(weights, name, x)
    return x


def predict(params, statistics, x):
    return block(params | statistics, LAST, x).mean((1, 2)) @ params["fc.weight"].T + params["fc.bias"]


@jax.jit
def evaluate(params, statistics, x, y):
    logits = jax.lax.map(lambda x: predict(params, statistics, x), x.reshape(-1, 25, *x.shape[1:])).reshape(len(y), -1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), (logits.argmax(1) == y).mean()


@jax.jit
def step(params, state, statistics, learning_rate, x, y):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(predict(params, statistics, x), y).mean()

    updates, state = optax.adam(learning_rate).update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def fine_tune(checkpoint, resets, learning_rate, seed, train, validation):
    """Yields the weights and the validation loss after each epoch."""
    statistics = {name: w for name, w in checkpoint.items() if name.startswith(LAST) and "running" in name}
    params = {name: w for name, w in checkpoint.items() if name.startswith(LAST) and name.endswith(("weight", "bias"))}
    rates, is_pretrained = RESETS[resets]
    initializers = {"fc": fresh, LAST: wr.from_params(params) if is_pretrained else fresh}
    key, order = jax.random.key(seed), np.random.default_rng(seed)
    params = wr.reset(params | {"fc.weight": jnp.zeros((10, 512)), "fc.bias": jnp.zeros(10)}, key, {"fc": 1.0}, fresh)
    state = optax.adam(learning_rate).init(params)
    for epoch in range(EPOCHS):
        params = wr.reset_if_due(params, key, rates, initializers, step=epoch, steps_per_epoch=1)
        for rows in order.permutation(len(train[1])).reshape(-1, BATCH):
            params, state = step(params, state, statistics, learning_rate, train[0][rows], train[1][rows])
        yield (params, statistics), float(evaluate(params, statistics, *validation)[0])


def run(checkpoint, resets, learning_rate, seed, noisy, test=None):
    """The validation losses, and the test loss and accuracy after the best and the last epoch."""
    rows = np.random.default_rng(seed).permutation(len(noisy[1])).reshape(2, -1)
    train, validation = ([each[chosen] for each in noisy] for chosen in rows)
    weights, losses = zip(*fine_tune(checkpoint, resets, learning_rate, seed, train, validation), strict=True)
    result = {"resets": resets, "learning_rate": learning_rate, "seed": seed, "losses": np.round(losses, 4).tolist()}
    for name, epoch in (("best", np.argmin(losses)), ("last", -1)) if test else ():
        result[name] = [round(float(x), 4) for x in evaluate(*weights[epoch], *test)]
    return result


def load(checkpoint, folder, rows, column, classes):
    def pixels(row):
        return ImageOps.fit(Image.open(folder / row["path"]).convert("RGB"), (SIZE, SIZE))

    batches = (np.stack([pixels(row) for row in rows[at : at + 25]]) for at in range(0, len(rows), 25))
    features = np.concatenate([frozen_features(checkpoint, batch) for batch in batches])
    return features, np.array([classes.index(row[column]) for row in rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("imagenette", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    checkpoint = jax.device_put(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    rows = list(csv.DictReader((args.imagenette / "noisy_imagenette.csv").read_text().splitlines()))
    classes = sorted({row["noisy_labels_0"] for row in rows})
    pool = np.random.default_rng(0).permutation([row for row in rows if row["is_valid"] == "False"])[: 2 * IMAGES]
    noisy = load(checkpoint, args.imagenette, pool, "noisy_labels_50", classes)
    if args.tune:
        test, trials = None, itertools.product(RESETS, [1e-4, 3e-4, 1e-3, 3e-3], [3])
    else:
        held_out = [row for row in rows if row["is_valid"] == "True"]
        test = load(checkpoint, args.imagenette, held_out, "noisy_labels_0", classes)
        trials = [(*setting, seed) for setting in CHOSEN for seed in range(3)]
    runs = []
    for trial in trials:
        runs.append(run(checkpoint, *trial, noisy, test))
        print(runs[-1], flush=True)
        args.out.write_text(json.dumps(runs) + "\n")
