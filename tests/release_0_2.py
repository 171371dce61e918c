"""The set-ups behind `fixtures/release_0_2.zip`. To make it, run this file with release 0.2.1 (a9e507c) installed."""

import shutil
import tempfile
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from support import HE, X, loss, network

import wr_jax as wr

ARCHIVE = Path(__file__).parent / "fixtures" / "release_0_2.zip"
SAVED_AT, LAST = 4, 8  # Saved just after a reset. The weights at the last step are stored too.
ADAM, WIRING, SEEN = optax.adam(1e-2), {"body": "head"}, {"body": jnp.arange(16) % 3 * jnp.ones((8, 1))}
BATCH = {"activations": SEEN, "inputs": (X,)}  # Each release reads its own keyword.


def setups(seed, units=WIRING):
    timing = {"rng": jax.random.key(seed), "steps_per_epoch": 3}
    head = wr.weights_reset({"head": 0.5}, HE, **timing)
    rewind = wr.weights_reset(0.5, {"head": HE, "body": wr.from_params(network())}, **timing)
    frozen = optax.partition({"body": optax.set_to_zero(), "head": ADAM}, {"body": "body", "head": "head"})
    options = {"rng": timing["rng"], "replacement_rate": 0.1, "maturity": 1}
    return {
        "chain": optax.chain(ADAM, rewind),
        "frozen": optax.chain(frozen, wr.weights_reset({"head": 0.5, "body": lambda e: e > 2}, HE, **timing)),
        "knowledge_evolution": optax.chain(ADAM, wr.methods.knowledge_evolution(0.5, HE, **timing)),
        "continual_backprop": optax.chain(ADAM, wr.methods.continual_backprop(units, HE, **options)),
        "adam": wr.with_restart(ADAM, head),
        "adafactor": wr.with_restart(optax.adafactor(1e-2, clipping_threshold=None), head),
        "redo": wr.with_restart(optax.sgd(0.1, 0.9), wr.methods.redo(units, HE, **timing)),
        "nested": wr.with_restart(wr.with_restart(ADAM, head), wr.weights_reset({"body": 0.5}, HE, **timing)),
    }


def new_state(tx):
    return TrainState.create(apply_fn=None, params=network(), tx=tx).replace(step=jnp.int32(0))


@jax.jit
def step(state):
    updates, opt_state = state.tx.update(jax.grad(loss)(state.params), state.opt_state, state.params, **BATCH)
    return state.replace(step=state.step + 1, params=optax.apply_updates(state.params, updates), opt_state=opt_state)


def main(folder):
    for name, tx in setups(0).items():
        states = [new_state(tx)]
        for _ in range(LAST):
            states.append(step(states[-1]))
        saved = states[SAVED_AT]
        (folder / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(saved))
        eqx.tree_serialise_leaves(folder / f"{name}.eqx", saved)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"{name}.orbax", saved)
        (folder / f"{name}.orbax" / "commit_success.txt").write_text("")  # It holds a temporary path.
        np.savez(folder / f"{name}.npz", *jax.tree.leaves(states[LAST].params))
    stacked = jax.vmap(lambda _: step(step(step(step(new_state(setups(0)["adam"]))))))(jnp.arange(2))
    (folder / "stacked.msgpack").write_bytes(flax.serialization.to_bytes(stacked))

    from wr_jax.experiments import cli

    options = "--data digits --width 8 --optimizer sgd --learning-rate 0.05 --method redo --restart --epochs 2"
    cli.main(["train", *options.split(), "--out", str(folder / "run")])
    (folder / "run" / ".lock").unlink(missing_ok=True)
    # To keep the archive small, taps that see only the padding of these small images become zeros.
    arrays = dict(np.load(folder / "run" / "checkpoint.npz"))
    for name, used in (("conv2d_2", np.s_[:2, :2]), ("conv2d_3", np.s_[1, 1])):
        kernel = arrays[f"params/{name}/kernel"]
        arrays[f"params/{name}/kernel"] = np.zeros_like(kernel)
        arrays[f"params/{name}/kernel"][used] = kernel[used]
    np.savez(folder / "run" / "checkpoint.npz", **arrays)
    shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
