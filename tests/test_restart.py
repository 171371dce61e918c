"""`with_restart`, over the table of optimizers in the docs."""

import functools
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HE, KEY, link, network, run

import wr_jax as wr

MANUAL = (Path(__file__).parents[1] / "docs" / "optimizers.md").read_text()
TABLE = dict(re.findall(r"^\| `(optax\..+)` \| (restarted|refused) \|", MANUAL, re.MULTILINE))
RESTARTED, REFUSED = ([code for code in TABLE if TABLE[code] == verdict] for verdict in ("restarted", "refused"))
RESET_AT = 5000


def build(code):
    return eval(code, {"optax": optax, "lr": 1e-3, "labels": {"body": "a", "head": "b"}})


def constant(seed, scale=1.0):
    """Gradients of either sign and of sizes from 0.5 to 2."""
    random = np.random.default_rng(seed)
    draw = lambda w: scale * random.choice([-1, 1], w.shape) * random.uniform(0.5, 2, w.shape)  # noqa: E731
    return jax.tree.map(lambda w: draw(w).astype("f4"), network())


def loop(tx):
    """Runs some updates from one constant gradient. Gives the state, the weights and the first 200 updates."""

    def step(grads, at, carry):
        state, params, seen = carry
        updates, state = tx.update(grads, state, params)
        seen = jax.tree.map(lambda row, u: row.at[at].set(u, mode="drop"), seen, updates["head"])
        # The weights stay put, so that weight decay and parameter scaling are alike in every run.
        return state, params, seen

    def run_steps(state, params, grads, steps):
        seen = jax.tree.map(lambda w: jnp.zeros((200, *w.shape)), params["head"])
        return jax.lax.fori_loop(0, steps, functools.partial(step, grads), (state, params, seen))[::2]

    return jax.jit(run_steps)


def test_the_table_covers_the_usual_optimizers():
    for name in ("sgd", "adam", "adamw", "rmsprop", "adagrad", "lion", "adafactor", "muon", "chain", "partition"):
        assert any(f".{name}(" in code for code in RESTARTED)
    assert REFUSED


@pytest.mark.parametrize("code", RESTARTED)
def test_restart(code):
    optimizer, params, grads = build(code), network(), constant(0)
    plain = loop(optimizer)
    new_steps = plain(optimizer.init(params), params, grads, 200)[1]

    @jax.jit
    def trial(rate, history):
        tx = wr.with_restart(optimizer, link({"head": rate}, steps_per_epoch=RESET_AT, check=False))
        state = loop(tx)(tx.init(params), params, history, RESET_AT + 1)[0]
        return state[0], loop(tx)(state, params, grads, 200)[1]

    for rate in (0.5, 1.0):
        masks = wr.reset_mask(params, jax.random.fold_in(KEY, 1), {"head": rate})
        # A history of small gradients is the hard case: it leaves a second moment too small.
        for history in (grads, constant(1, scale=0.01)):
            state, steps = trial(rate, history)

            untouched = trial(0.0, history)[0]
            chex.assert_trees_all_close(
                untouched, plain(optimizer.init(params), params, history, RESET_AT + 1)[0], rtol=1e-3
            )
            assert_restarted(state, untouched, optimizer.init(params), masks, rate)
            for name, mask in masks["head"].items():
                if "min_dim_size_to_factor" in code and name == "kernel" and rate < 1 and history is not grads:
                    continue  # Shared statistics stay, by design.
                ours, new = (np.abs(np.asarray(each[name]))[:, np.asarray(mask)] for each in (steps, new_steps))
                assert np.all(ours.max(1) <= 1.2 * new.max(1))
                assert ours.sum() > 0.25 * new.sum()


def assert_restarted(state, untouched, initial, masks, rate):
    """Whatever the history, replaced weights have the initial state, and all else is as without a reset."""
    for (path, ours), kept, first in zip(
        jax.tree.leaves_with_path(state), *map(jax.tree.leaves, (untouched, initial)), strict=True
    ):
        cleared = False
        if jax.tree_util.DictKey("head") in path:
            mask = masks["head"][path[-1].key]
            cleared = mask if mask.shape == ours.shape else rate == 1
        np.testing.assert_array_equal(ours, np.where(cleared, first, kept), jax.tree_util.keystr(path))


@pytest.mark.parametrize("code", REFUSED)
def test_refused_at_init(code):
    with pytest.raises(ValueError, match=r"with_restart|reset"):
        wr.with_restart(build(code), link()).init(network())


@pytest.mark.parametrize(("b2", "reset_at"), [(0.999, 5), (0.999, 300), (0.9, 300)])
def test_replaced_weights_step_as_under_a_new_adam_while_gradients_change(b2, reset_at):
    optimizer, params = optax.adam(1.0, b1=0.0, b2=b2), jnp.zeros((4, 4))
    tx = wr.with_restart(optimizer, link(1.0, HE, steps_per_epoch=reset_at, stop_epoch=2, check=False))
    grads = np.random.default_rng(0).lognormal(size=(reset_at + 50, 4, 4)).astype("f4")

    def updates(tx, grads):
        return jax.lax.scan(lambda state, g: tx.update(g, state, params)[::-1], tx.init(params), grads)[1]

    np.testing.assert_allclose(updates(tx, grads)[reset_at + 1 :], updates(optimizer, grads[reset_at + 1 :]), rtol=1e-3)


def test_until_the_first_reset_it_is_the_optimizer():
    optimizer = optax.chain(optax.adamw(optax.linear_schedule(1e-2, 0, 9)), optax.contrib.reduce_on_plateau())

    ours, plain = (
        run(tx, 3, extra=lambda _: {"value": 1.0})[0] for tx in (wr.with_restart(optimizer, link()), optimizer)
    )

    chex.assert_trees_all_close(ours, plain, atol=1e-7)


def test_state_is_matched_to_leaves_whatever_their_names_and_dtypes():
    params = {"b2": jnp.ones(3), "w": jnp.ones((3, 3), jnp.float16), "inner": {"w": jnp.ones((3, 3), jnp.bfloat16)}}
    by_dtype = {
        "float32": optax.inject_hyperparams(optax.adam)(0.1),
        "float16": optax.lion(0.1),
        "bfloat16": optax.sm3(0.1),
    }
    optimizer = optax.partition(by_dtype, lambda tree: jax.tree.map(lambda w: w.dtype.name, tree))
    ours = link({"b2": 1.0, "w": 1.0}, wr.from_params(params), steps_per_epoch=2, check=False)
    tx = wr.with_restart(optimizer, ours)

    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(3):
        state = update(params, state, params)[1]

    assert not any(
        mu.any()
        for _, tree in optax.tree.get_all_with_path(state[0].inner_states["float32"], "mu")
        for mu in jax.tree.leaves(tree)
    )
    assert not optax.tree.get(state[0].inner_states["float16"], "mu")["w"].any()
