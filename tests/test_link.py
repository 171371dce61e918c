"""`weights_reset` among optax's other transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HE, KEY, RATES, ZEROS, compilations, link, loss, make_step, network, resets_in, run

import wr_jax as wr

SGD, ADAM = optax.sgd(0.1), optax.adam(1e-2)
LABELS = {"body": "body", "head": "head"}


def test_timing_rules_and_epoch_count():
    history, state = run(optax.chain(SGD, link(1.0, ZEROS, steps_per_epoch=3, every=2, stop_epoch=6)), 20)

    # Zero weights give the head's kernel no gradient, so look at its bias.
    assert [at for at, params in enumerate(history[1:]) if not params["head"]["bias"].any()] == [6, 12]
    assert (state[1].epoch, state[1].step) == (6, 2)


def test_epochs_from_the_caller_fire_once_for_each_increase():
    epochs = [4, 4, 5, 5, 5, 6, 6, 8, 8]

    history, state = run(
        optax.chain(SGD, link(RATES, ZEROS, steps_per_epoch=None)), 9, extra=lambda n: {"epoch": epochs[n]}
    )

    assert resets_in(history) == [2, 5, 7] and state[1].epoch == 8


def test_counting_goes_on_past_the_range_of_int32():
    tx, params = optax.chain(SGD, link(RATES, ZEROS, steps_per_epoch=2**30)), network()
    inner, ours = tx.init(params)
    step, state = make_step(tx), (inner, ours._replace(epoch=jnp.int32(7), step=jnp.int32(2**30 - 1)))

    params, state = step(*step(params, state))

    assert state[1].epoch == 8 and np.any(params["head"]["kernel"] == 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda ours: optax.chain(optax.clip_by_global_norm(0.1), ADAM, optax.ema(0.9), ours),
        lambda ours: optax.chain(optax.apply_if_finite(ADAM, 3), ours),
        lambda ours: optax.chain(optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.01, 0, 20)), ours),
        lambda ours: optax.chain(ADAM, optax.contrib.reduce_on_plateau(patience=1), ours),
        lambda ours: optax.chain(ADAM, optax.masked(ours, {"body": False, "head": True})),
        lambda ours: optax.partition({"body": optax.set_to_zero(), "head": optax.chain(ADAM, ours)}, LABELS),
        lambda ours: optax.chain(optax.partition({"body": optax.contrib.cocob(), "head": ADAM}, LABELS), ours),
        lambda ours: optax.named_chain(("adam", ADAM), ("reset", ours)),
    ],
    ids=["clip and ema", "apply_if_finite", "inject", "plateau", "masked", "partition", "cocob elsewhere", "named"],
)
def test_resets_land_in_honest_chains(build):
    history, _ = run(build(link(RATES, ZEROS)), 8, extra=lambda step: {"value": 1.0})

    assert resets_in(history) == [3, 6]


def test_after_multisteps_it_counts_every_batch():
    history, _ = run(
        optax.chain(optax.MultiSteps(ADAM, 2).gradient_transformation(), link(RATES, ZEROS, steps_per_epoch=4)), 10
    )

    assert resets_in(history) == [4, 8]


@pytest.mark.parametrize(
    ("wrap", "resets"),
    [(lambda tx: optax.MultiSteps(tx, 2), [5, 6, 9]), (lambda tx: optax.apply_if_finite(tx, 3), [4, 8])],
)
@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_inside_a_wrapper_that_hides_updates_it_needs_the_epoch(wrap, resets, join):
    with pytest.raises(ValueError, match=r"inside `optax.(MultiSteps|apply_if_finite)`.*epoch=.*check=False"):
        run(wrap(join(ADAM, link())), 1)

    history, _ = run(wrap(join(ADAM, link(RATES, ZEROS, steps_per_epoch=None))), 10, extra=lambda n: {"epoch": n // 4})

    assert resets_in(history) == resets


@pytest.mark.parametrize(
    "after",
    [ADAM, SGD, optax.scale(0.5), optax.scale(0.9), optax.clip(0.2), optax.clip_by_global_norm(1.0), optax.ema(0.9)],
    ids=["adam", "learning rate", "half", "0.9", "clip", "global clip", "ema"],
)
def test_a_later_link_that_spoils_the_reset_stops_the_next_update(after):
    tx = optax.chain(SGD, link(), after)
    history, state = run(tx, 4)

    with pytest.raises(Exception, match=r"Put the link last.*check=False"):
        jax.block_until_ready(make_step(tx)(history[-1], state))


@pytest.mark.parametrize(
    ("shape", "rate", "init"),
    [((3, 3), 1.0, ZEROS), ((8, 8), 0.5, HE), ((2000, 1000), 1e-4, HE), ((9, 500, 500), [0] * 8 + [1], HE)],
)
def test_wrong_order_is_found_on_uniform_weights_and_at_sparse_rates(shape, rate, init):
    tx, params = optax.chain(link(rate, init, steps_per_epoch=2), ADAM), jnp.ones(shape)
    state = tx.init(params)

    with pytest.raises(Exception, match="Put the link last"):
        for _ in range(4):
            updates, state = jax.block_until_ready(jax.jit(tx.update)(jnp.ones(shape), state, params))
            params = optax.apply_updates(params, updates)


def each_kernel(fn):
    return lambda params: jax.tree.map(lambda w: fn(w) if w.ndim == 2 else w, params)


@pytest.mark.parametrize(
    "project",
    [
        lambda params: jax.tree.map(lambda w: w.clip(-0.01, 0.01), params),
        lambda params: jax.tree.map(lambda w: w.clip(0.1, 1), params),
        optax.projections.projection_non_negative,
        optax.projections.projection_l2_ball,
        optax.projections.projection_simplex,
        each_kernel(lambda w: w / jnp.linalg.norm(w, axis=0)),
        each_kernel(lambda w: jnp.linalg.qr(w)[0] if len(w) > w.shape[1] else w),
        each_kernel(lambda w: w * (np.arange(w.size).reshape(w.shape) % 3 == 0)),
    ],
    ids=["tight box", "box off zero", "non-negative", "ball", "simplex", "unit columns", "orthogonal", "pruning"],
)
def test_a_projection_is_not_taken_for_a_fault(project):
    _, state = run(optax.chain(ADAM, link()), 150, after=project)

    assert state[1].epoch == 50


@pytest.mark.parametrize(
    "project",
    [
        lambda w: w * (np.arange(w.size).reshape(w.shape) % 3 == 0),
        lambda w: w - w.mean(0),
        lambda w: w / jnp.linalg.norm(w, axis=0),
    ],
    ids=["pruning", "centring", "unit columns"],
)
@pytest.mark.parametrize(("rate", "init"), [(1.0, wr.from_params(network())), (0.04, HE)], ids=["rewinding", "sparse"])
def test_nor_is_one_that_takes_stored_values_back_or_meets_few_probes(project, rate, init):
    _, state = run(optax.chain(optax.adam(1e-3), link({"head": rate}, init)), 150, after=each_kernel(project))

    assert state[1].epoch == 50


def test_the_check_survives_a_scan_whose_state_is_thrown_away():
    tx = optax.chain(link(), ADAM)
    step = make_step(tx)

    @jax.jit
    def whole_run(params):
        return jax.lax.scan(lambda carry, _: (step(*carry), None), (params, tx.init(params)), length=5)[0][0]

    with pytest.raises(Exception, match="Put the link last"):
        jax.block_until_ready(whole_run(network()))


def test_scaling_the_updates_by_hand_is_caught():
    tx, params = link(), network()
    state = tx.init(params)

    with pytest.raises(Exception, match="did not reach the weights"):
        for _ in range(5):
            updates, state = jax.block_until_ready(tx.update(network(), state, params))
            params = jax.tree.map(lambda w, u: w - 0.1 * u, params, updates)


def test_inside_flatten_it_is_refused():
    with pytest.raises(ValueError, match=r"inside `optax.flatten`"):
        run(optax.flatten(optax.chain(SGD, link(1.0))), 1)


def test_an_epoch_of_one_update_is_caught():
    with pytest.raises(Exception, match="never train"):
        run(optax.chain(SGD, link(steps_per_epoch=None)), 3, extra=lambda step: {"epoch": step})


def test_a_layer_may_be_frozen_while_its_rate_is_zero():
    frozen = optax.partition({"body": ADAM, "head": optax.set_to_zero()}, LABELS)
    tx = optax.chain(frozen, link({"head": lambda epoch: 0.5 * (epoch >= 3)}))
    history, state = run(tx, 9)

    with pytest.raises(Exception, match="frozen"):
        jax.block_until_ready(make_step(tx)(history[-1], state))


def test_mixed_precision():
    narrow = optax.stateless(lambda updates, _: optax.tree.cast(updates, jnp.bfloat16))
    guarded = optax.apply_if_finite(optax.chain(SGD, link(RATES, ZEROS, steps_per_epoch=None)), 3)

    assert resets_in(run(optax.chain(SGD, narrow, link(RATES, ZEROS)), 5)[0]) == [3]
    assert resets_in(run(guarded, 5, network(jnp.bfloat16), extra=lambda step: {"epoch": step // 3})[0]) == [3]


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert resets_in(run(optax.chain(SGD, link(RATES, ZEROS)), 5)[0]) == [3]


def test_check_false_lets_anything_through():
    history, _ = run(optax.chain(link(RATES, ZEROS, check=False), ADAM), 8)

    assert resets_in(history) == []


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.contrib.schedule_free_adamw(1e-2), "schedule-free"),
        (optax.contrib.cocob(), "cocob"),
        (optax.contrib.mechanize(ADAM), "mechanize"),
        (optax.contrib.madgrad(1e-3), "madgrad"),
        (optax.contrib.sam(SGD, SGD, sync_period=5), "sam"),
        (optax.flatten(optax.contrib.cocob()), "cocob"),
        (optax.contrib.dog(), "dog"),
        (optax.contrib.dowg(), "dowg"),
        (optax.contrib.prodigy(), "prodigy"),
        (optax.lbfgs(0.1, linesearch=None), "lbfgs"),
    ],
)
def test_an_optimizer_that_remembers_the_weights_is_refused(optimizer, name):
    with pytest.raises(ValueError, match=f"{name}.*check=False"):
        run(optax.chain(optimizer, link()), 1)
    with pytest.raises(ValueError, match=name):
        wr.with_restart(optimizer, link()).init(network())


@pytest.mark.parametrize("inside", [False, True])
def test_lookahead_is_refused(inside):
    tx = (
        optax.lookahead(optax.chain(SGD, link()), 5, 0.5)
        if inside
        else optax.chain(optax.lookahead(SGD, 5, 0.5), link(0.5))
    )
    params = optax.LookaheadParams.init_synced(network())

    with pytest.raises(ValueError, match="lookahead"):
        tx.update(network(), tx.init(params), params)


def test_an_unknown_optimizer_that_pulls_the_weights_back_is_caught():
    def update(grads, own, params):
        own = jax.tree.map(lambda w, g: w - 0.01 * g, own, grads)
        return jax.tree.map(jnp.subtract, own, params), own

    with pytest.raises(Exception, match=r"undid the last reset.*check=False"):
        run(optax.chain(optax.GradientTransformation(lambda params: params, update), link()), 5)


@pytest.mark.parametrize("rates", [RATES, 0.5])
def test_a_frozen_layer_is_refused_before_it_is_redrawn(rates):
    frozen = optax.partition({"body": ADAM, "head": optax.set_to_zero()}, LABELS)

    with pytest.raises(Exception, match=r"'head/bias' is selected.*frozen"):
        run(optax.chain(frozen, link(rates)), 4)


def test_zero_gradients_everywhere_are_not_a_frozen_layer():
    history, _ = run(optax.chain(optax.set_to_zero(), link(RATES, ZEROS)), 5)

    assert resets_in(history) == [3, 4]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_reset_lands_exactly_on_large_old_weights(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        params, init = jax.tree.map(lambda w: w + 1, network(dtype)), jax.nn.initializers.normal(0.02)

        history, _ = run(optax.chain(SGD, link({"head": 1.0}, init)), 6, params)

        expected = wr.reset(params, jax.random.fold_in(KEY, 1), {"head": 1.0}, init)
        chex.assert_trees_all_equal_dtypes(history[-1], params)
        chex.assert_trees_all_close(history[4]["head"], expected["head"], rtol=0, atol=1e-7)


def test_adding_updates_without_casting_back_is_caught():
    tx, params = optax.chain(SGD, link()), network(jnp.bfloat16)
    updates, state = tx.update(params, tx.init(params), params)
    params = jax.tree.map(jnp.add, params, updates)

    with pytest.raises(Exception, match=r"promoted.*apply_updates"):
        jax.block_until_ready(tx.update(params, state, params))


@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_optax_conventions(join):
    tx = join(ADAM, link(RATES, wr.from_params(network())))
    state = tx.init(network())

    _, state = tx.update(network(), state, params=network(), unrelated="ignored")
    mapped = optax.tree_map_params(tx, jnp.zeros_like, state)

    assert optax.tree.get(state, "count") == 1 and optax.tree.get(state, "key") is None
    chex.assert_trees_all_equal(mapped[1:], state[1:])
    assert not mapped[0][0].mu["head"]["kernel"].any()


def test_donating_the_state_spares_the_key_and_the_stored_weights():
    key, params = jax.random.PRNGKey(0), network()
    tx = optax.chain(ADAM, link(RATES, wr.from_params(params), rng=key))
    step = make_step(tx, donate_argnums=(0, 1))

    first, second = (step(start, tx.init(start))[0] for start in (params, network()))

    chex.assert_trees_all_equal(first, second)
    assert not key.is_deleted()


def test_stored_weights_are_not_compiled_in():
    params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=(500, 500)), jnp.float32)}
    tx = link(1.0, wr.from_params(params))

    program = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()

    assert len(program) < params["w"].nbytes / 2


@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_a_scan_mapped_over_seeds_and_rates_compiles_once(join):
    def whole_run(key, rate):
        tx = join(ADAM, link({"head": rate}))
        step = make_step(tx)
        return jax.lax.scan(lambda c, _: (step(*c, rng=key), None), (params, tx.init(params)), length=7)[0][0]

    params, keys, rates = network(), jax.random.split(KEY, 3), np.array([0.5, 0.5, 0.1], "f4")
    with compilations() as seen:
        lanes = jax.jit(jax.vmap(whole_run))(keys, rates)

    assert len(seen) == 1
    assert not np.allclose(lanes["head"]["kernel"][0], lanes["head"]["kernel"][1])
    alone = run(join(ADAM, link({"head": 0.1}, rng=keys[2])), 7)[0][-1]
    chex.assert_trees_all_close(jax.tree.map(lambda w: w[2], lanes), alone, atol=1e-5)


def test_vmap_of_states_resets_only_the_due_lanes_and_still_checks():
    tx = optax.chain(SGD, link(RATES, ZEROS, steps_per_epoch=None))
    params = jax.tree.map(lambda w: jnp.stack([w, w]), network())
    step, state = jax.jit(jax.vmap(make_step(tx))), jax.vmap(tx.init)(params)

    params, state = step(params, state, epoch=jnp.array([0, 0]))
    after, state = step(params, state, epoch=jnp.array([0, 1]))

    assert np.any(after["head"]["kernel"] == 0, axis=(1, 2)).tolist() == [False, True]
    with pytest.raises(Exception, match="did not reach the weights"):
        jax.block_until_ready(step(params, state, epoch=jnp.array([0, 1])))


def test_gradient_through_training_matches_finite_differences():
    @jax.jit
    def final_loss(learning_rate):
        tx = optax.chain(optax.sgd(learning_rate), link())
        step = make_step(tx)
        return loss(jax.lax.scan(lambda c, _: (step(*c), None), (network(), tx.init(network())), length=6)[0][0])

    slope = (final_loss(0.11) - final_loss(0.09)) / 0.02
    assert float(jax.grad(final_loss)(0.1)) == pytest.approx(float(slope), rel=0.01)


def test_only_an_unchecked_step_can_be_exported():
    """The docs state this cost of the host callback. If JAX lifts it, say so there."""

    def export(tx):
        return jax.export.export(make_step(tx))(network(), tx.init(network()))

    assert export(link(check=False)).mlir_module()
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        export(link())
