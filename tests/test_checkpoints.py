import functools
import shutil

import chex
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import release_0_2
from support import HE, X, make_step, network, predict, transformation

import wr_jax as wr
from wr_jax.experiments.config import DataConfig
from wr_jax.experiments.data import load
from wr_jax.experiments.steps import evaluate
from wr_jax.experiments.store import Run
from wr_jax.experiments.train import load_model, train

setups = functools.partial(release_0_2.setups, units=wr.find_units(predict, network(), X))


def through_flax(state, like, path):
    return flax.serialization.from_bytes(like, flax.serialization.to_bytes(state))


def through_equinox(state, like, path):
    eqx.tree_serialise_leaves(path, state)
    return eqx.tree_deserialise_leaves(path, like)


def through_orbax(state, like, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


@pytest.mark.slow
@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_a_checkpoint_on_either_side_of_a_reset_resumes_bit_identically(join, tmp_path):
    def make(seed):
        initializers = {"head": HE, "body": wr.from_params(network())}
        return join(optax.adam(1e-2), transformation(0.5, initializers, rng=jax.random.key(seed)))

    step, states = make_step(make(0)), [(network(), make(0).init(network()))]
    for _ in range(8):
        states.append(step(*states[-1]))

    for through in (through_flax, through_equinox, through_orbax):
        for saved_at in (3, 4):
            like = network(), make(1).init(network())
            state = through(states[saved_at], like, tmp_path / f"{through.__name__}{saved_at}")
            for _ in range(saved_at, 8):
                state = step(*state)
            chex.assert_trees_all_equal(state, states[-1])


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    shutil.unpack_archive(release_0_2.ARCHIVE, folder := tmp_path_factory.mktemp("released"))
    return folder


def load_with_flax(path):
    return lambda like: flax.serialization.from_bytes(like, path.with_suffix(".msgpack").read_bytes())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("name", setups(1))
def test_a_checkpoint_of_release_0_2_opens_and_trains_on(name, released):
    tx, path = setups(1)[name], released / name
    like = release_0_2.new_state(tx)

    state = wr.upgrade_state(load_with_flax(path), like)
    others = [
        wr.upgrade_state(functools.partial(eqx.tree_deserialise_leaves, path.with_suffix(".eqx")), like),
        wr.upgrade_state(functools.partial(ocp.StandardCheckpointer().restore, path.with_suffix(".orbax")), like),
        wr.upgrade_state(load_with_flax(path), jax.eval_shape(lambda: like)),
    ]

    chex.assert_trees_all_equal(state, *others)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, like)
    # Up to the checkpoint, both releases take the same steps. So it must go on as a run of this release does.
    ours = release_0_2.new_state(setups(0)[name])
    for _ in range(release_0_2.SAVED_AT):
        ours = release_0_2.step(ours)
    if name == "continual_backprop":  # The stored run made up its activations.
        ours = ours.replace(params=state.params, opt_state=jax.tree.map(jnp.copy, state.opt_state))
        assert state.opt_state[1].usage["body"].age.max() == release_0_2.SAVED_AT == state.opt_state[1].epoch
    for _ in range(release_0_2.SAVED_AT, release_0_2.LAST):
        state, ours = release_0_2.step(state), release_0_2.step(ours)
    chex.assert_trees_all_close(state.params, ours.params, atol=1e-5)
    if name in ("chain", "frozen", "knowledge_evolution", "redo"):  # These have not changed at all.
        with np.load(path.with_suffix(".npz")) as last:
            chex.assert_trees_all_close(jax.tree.leaves(state.params), list(last.values()), atol=1e-5)


def test_states_of_release_0_2_that_were_stacked_by_vmap(released):
    like = release_0_2.new_state(setups(1)["adam"])

    stacked = wr.upgrade_state(load_with_flax(released / "stacked"), jax.vmap(lambda _: like)(jnp.arange(2)))

    single = wr.upgrade_state(load_with_flax(released / "adam"), like)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], stacked), single, atol=1e-5)


@pytest.mark.slow
def test_a_run_folder_of_release_0_2_resumes_by_itself(released):
    run, digits = Run(released / "run"), load(DataConfig("digits"))
    stored = run.history()
    network, variables = load_model(run.folder)

    train(run.config, digits, run.folder, 3)
    resumed = train(run.config, digits, run.folder, 4)

    assert evaluate(network, variables["params"], digits.test)[0] == pytest.approx(stored[-1]["test_loss"], rel=1e-4)
    assert resumed[:2] == stored and resumed[-1]["test_loss"] < stored[-1]["test_loss"]
    with np.load(run.folder / "checkpoint.npz") as saved:
        assert saved["optimizer/link_state/resets"] == 2 and saved["optimizer/link_state/epoch"] == 3


@pytest.mark.parametrize("through", [through_flax, through_equinox, through_orbax])
@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(0.1)])
def test_the_state_of_a_bare_array_and_several_resets_is_stored_too(through, optimizer, tmp_path):
    evolution = wr.methods.knowledge_evolution(0.5, HE, rng=jax.random.key(0), steps_per_epoch=3)
    state = wr.with_restart(optimizer, transformation(0.5), evolution).init(jnp.ones((2, 2)))

    chex.assert_trees_all_equal(through(state, jax.tree.map(jnp.ones_like, state), tmp_path / "saved"), state)
