import contextlib
import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from support import HE, KEY, several_devices, transformation

import wr_jax as wr

COLLECTIVES = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
SPECS = {"a": {"kernel": jax.P("x", "y"), "bias": jax.P("y")}, "b": {"kernel": jax.P(None, ("x", "y"))}}


def model(key):
    a, b = (jax.nn.initializers.lecun_normal()(each, (512, 256)) for each in jax.random.split(key))
    return {"a": {"kernel": a, "bias": jnp.ones(256)}, "b": {"kernel": b}}


SOURCES = {"ours": HE, "jax": jax.nn.initializers.he_normal(), "from_init": wr.from_init(model)}


@pytest.fixture(params=[pytest.param(x, marks=several_devices) for x in ("automatic", "explicit", "explicit, not set")])
def shard(request):
    """Puts a tree on 8 devices."""
    kind = AxisType.Auto if request.param == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((4, 2), ("x", "y"), (kind,) * 2)
    place = functools.partial(jax.device_put, device=jax.tree.map(functools.partial(jax.NamedSharding, mesh), SPECS))
    return place, lambda: jax.set_mesh(mesh) if request.param == "explicit" else contextlib.nullcontext()


def assert_same_shardings(tree, like):
    for ours, theirs in zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "rate"), [("ours", 0.5), ("ours", 1.0), ("jax", 0.5), ("from_init", 1.0)])
def test_reset_stays_on_each_device(shard, source, rate):
    place, context = shard
    expected, params = wr.reset(model(KEY), KEY, rate, SOURCES[source]), place(model(KEY))
    with context():
        compiled = jax.jit(lambda p, key: wr.reset(p, key, rate, SOURCES[source])).lower(params, KEY).compile()
        results = compiled(params, KEY), wr.reset(params, KEY, rate, SOURCES[source])
        assert_same_shardings(wr.reset_mask(params, KEY, {"a": rate}), params)

    for after in results:
        assert_same_shardings(after, params)
        chex.assert_trees_all_equal(jax.device_get(after), jax.device_get(expected))
    assert not COLLECTIVES.search(compiled.as_text())
    assert "[512,256]" not in compiled.as_text()


@several_devices
def test_a_model_that_places_its_own_arrays():

    def init(key, **placement):
        return jax.nn.initializers.he_normal()(key, (64, 8), **placement)

    expected = wr.reset(init(KEY), KEY, 0.5, wr.from_init(init))
    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Explicit,))):
        placed = functools.partial(init, out_sharding=jax.P("x"))
        after = wr.reset(placed(KEY), KEY, 0.5, wr.from_init(placed))

    np.testing.assert_allclose(after, expected, atol=1e-7)
    assert after.sharding.spec[0] == "x"


def train(tx, params, before=lambda params, step: params):
    @jax.jit
    def step(params, state, count):
        params = before(params, count)
        updates, state = tx.update(jax.tree.map(jnp.cos, params), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for count in range(5):
        params, state = jax.block_until_ready(step(params, state, count))
    return params


@pytest.mark.slow
@pytest.mark.parametrize("form", ["reset_if_due", "chain", "with_restart"])
def test_the_scheduled_forms_match_one_device(shard, form):
    place, context = shard
    adam, rates = optax.adam(1e-2), {"a": 0.5, "b": 1.0}
    if form == "reset_if_due":
        fit = functools.partial(
            train, adam, before=lambda p, n: wr.reset_if_due(p, KEY, rates, HE, step=n, steps_per_epoch=3)
        )
    else:
        fit = functools.partial(
            train, (optax.chain if form == "chain" else wr.with_restart)(adam, transformation(rates))
        )

    expected, params = fit(model(KEY)), place(model(KEY))
    with context():
        after = fit(params)

    assert_same_shardings(after, params)
    chex.assert_trees_all_close(jax.device_get(after), jax.device_get(expected), atol=1e-6)


@pytest.mark.slow
def test_a_frozen_leaf_is_found_across_devices(shard):
    place, context = shard
    tx = optax.chain(
        optax.partition({"a": optax.adam(1e-2), "b": optax.set_to_zero()}, {"a": "a", "b": "b"}), transformation(1.0)
    )

    with context():
        after = jax.device_get(train(tx, place(model(KEY))))

    np.testing.assert_array_equal(after["b"]["kernel"], model(KEY)["b"]["kernel"])
    assert np.abs(after["a"]["bias"]).max() < 0.02


@pytest.mark.slow
def test_a_restart_by_hand_keeps_the_shardings(shard):
    place, context = shard
    tx, params = wr.restartable(optax.inject_hyperparams(optax.adam)(1e-2)), place(model(KEY))

    with context():
        state = tx.update(params, tx.init(params))[1]
        mask = wr.reset(params, KEY, {"a": 0.5}, HE, return_mask=True)[1]
        after = wr.restart(state, mask).optimizer_state.inner_state[0].mu

    assert_same_shardings(mask, params)
    assert_same_shardings(after, params)
    chex.assert_trees_all_equal(jax.tree.map(lambda mu: np.asarray(mu) == 0, after), jax.device_get(mask))


@several_devices
def test_shard_map_refuses_a_shard_and_takes_a_replica():
    mesh, params = jax.make_mesh((8,), ("x",), (AxisType.Auto,)), jnp.ones((16, 16))
    tx = optax.chain(optax.sgd(0.1), transformation(1.0))

    def mapped(fn, spec):
        return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec))(params)

    def four_updates(w):
        def step(carry, _):
            updates, state = tx.update(carry[0], carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (w, tx.init(w)), length=4)[0][0]

    with pytest.raises(ValueError, match=r"one shard.*outside `shard_map`"):
        mapped(lambda w: wr.reset(w, KEY, 1.0, HE), jax.P("x"))
    expected = wr.reset(params, jax.random.fold_in(KEY, 1), 1.0, HE)
    np.testing.assert_allclose(mapped(four_updates, jax.P()), expected, atol=1e-6)


@pytest.mark.slow
def test_two_processes_each_reset_their_own_shards():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, str(Path(__file__).with_name("distributed_worker.py")), address]

    workers = [
        subprocess.Popen([*command, str(n)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for n in (0, 1)
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()

    assert all("all checks passed" in output for output in outputs), outputs
