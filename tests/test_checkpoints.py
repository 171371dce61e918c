import chex
import equinox as eqx
import flax.serialization
import jax
import optax
import orbax.checkpoint as ocp
import pytest
from support import HE, link, make_step, network

import wr_jax as wr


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


@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_a_checkpoint_on_either_side_of_a_reset_resumes_bit_identically(join, tmp_path):
    def make(seed):
        initializers = {"head": HE, "body": wr.from_params(network())}
        return join(optax.adam(1e-2), link(0.5, initializers, rng=jax.random.key(seed)))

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
