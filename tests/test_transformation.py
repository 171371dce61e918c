"""`weights_reset` among optax's other transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    HE,
    KEY,
    RATES,
    ZEROS,
    compilations,
    loss,
    make_step,
    network,
    resets_in,
    run,
    strict,
    transformation,
)

import wr_jax as wr

SGD, ADAM = optax.sgd(0.1), optax.adam(1e-2)
LABELS = {"body": "body", "head": "head"}


def test_timing_rules_and_epoch_count():
    history, state = run(optax.chain(SGD, transformation(1.0, ZEROS, steps_per_epoch=3, every=2, stop_epoch=6)), 20)

    # Zero weights give the head's kernel no gradient, so look at its bias.
    assert [at for at, params in enumerate(history[1:]) if not params["head"]["bias"].any()] == [6, 12]
    assert (state[1].epoch, state[1].step) == (6, 2)


def test_epochs_from_the_caller_fire_once_for_each_increase():
    epochs = [4, 4, 5, 5, 5, 6, 6, 8, 8]

    history, state = run(
        optax.chain(SGD, transformation(RATES, ZEROS, steps_per_epoch=None)), 9, extra=lambda n: {"epoch": epochs[n]}
    )

    assert resets_in(history) == [2, 5, 7] and state[1].epoch == 8


def test_an_epoch_count_that_begins_anew_resets_at_each_change_with_new_draws():
    tx, w = transformation(1.0, steps_per_epoch=None), jnp.zeros((4, 4))

    state, updates = jax.lax.scan(
        lambda state, epoch: tx.update(w, state, w, epoch=epoch)[::-1], tx.init(w), jnp.tile(jnp.arange(6) // 2, 2)
    )

    assert np.flatnonzero(updates.any((1, 2))).tolist() == [2, 4, 6, 8, 10] and state.epoch == state.resets == 5
    for epoch in range(1, 6):
        np.testing.assert_allclose(updates[2 * epoch], wr.reset(w, jax.random.fold_in(KEY, epoch), 1.0, HE), atol=1e-6)


def test_the_state_counts_resets_and_shares_in_each_lane():
    tx, w = wr.with_restart(ADAM, transformation(0.3, ZEROS, steps_per_epoch=None)), jnp.ones((20, 20))
    epochs, keys = np.arange(19)[None] // np.array([[3], [4], [3]]), jax.random.split(KEY, 3)

    def lane(epochs, key):
        return jax.lax.scan(lambda s, epoch: (tx.update(w, s, w, epoch=epoch, rng=key)[1], None), tx.init(w), epochs)[0]

    state = jax.jit(jax.vmap(lane))(epochs, keys).link_state

    assert state.resets.tolist() == [6, 4, 6]
    shares = [wr.reset_mask(w, jax.random.fold_in(*pair), 0.3).mean() for pair in zip(keys, state.resets, strict=True)]
    np.testing.assert_allclose(state.replaced[""], shares, rtol=1e-6)


@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_two_resets_act_in_order(join):
    head, factors = {"head": 1.0}, {"shrink": 0.5, "perturb": 0.1}
    shrink = wr.methods.shrink_and_perturb(1.0, HE, **factors, rng=jax.random.key(1), steps_per_epoch=3)

    history, _ = run(join(SGD, transformation(head), shrink), 4)

    keys = [jax.random.fold_in(jax.random.key(seed), 1) for seed in (0, 1)]
    expected = wr.reset(run(SGD, 4)[0][-1], keys[0], head, HE)
    expected = wr.methods.apply_shrink_and_perturb(expected, keys[1], 1.0, HE, **factors)
    chex.assert_trees_all_close(history[-1], expected, atol=1e-6)


def test_shrink_and_perturb_on_every_step_still_trains():
    shrink = wr.methods.shrink_and_perturb(1.0, HE, shrink=0.999, perturb=0.001, rng=KEY, steps_per_epoch=1)

    history, state = run(optax.chain(ADAM, shrink), 100)

    assert state[1].resets == 99 and loss(history[-1]) < 0.5 * loss(history[0])


def test_a_python_float_is_a_weight_in_every_form():
    params, ones = {"w": jnp.full(2, 5.0), "gain": 5.0}, {"w": jax.nn.initializers.ones, "gain": ZEROS}
    tx = optax.chain(SGD, transformation(1.0, ones, steps_per_epoch=2))
    trained, state = params, tx.init(params)
    for _ in range(3):
        updates, state = tx.update(params, state, trained)
        trained = optax.apply_updates(trained, updates)

    def reset(params):
        return wr.reset(params, KEY, 1.0, ones)

    assert reset(params)["gain"] == jax.jit(reset)(params)["gain"] == trained["gain"] == 0


def test_counting_goes_on_past_the_range_of_int32():
    tx, params = optax.chain(SGD, transformation(RATES, ZEROS, steps_per_epoch=2**30)), network()
    inner, ours = tx.init(params)
    step, state = make_step(tx), (inner, ours._replace(epoch=jnp.int32(7), step=jnp.int32(2**30 - 1)))

    params, state = step(*step(params, state))

    assert state[1].epoch == 8 and np.any(params["head"]["kernel"] == 0)


@pytest.mark.slow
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
        lambda ours: optax.chain(
            ADAM, ours, optax.masked(transformation({"body": 0.1}), {"body": True, "head": False})
        ),
        lambda ours: optax.chain(optax.chain(ADAM, ours), optax.chain(transformation({"body": 0.1}))),
    ],
    ids=[
        "clip and ema",
        "apply_if_finite",
        "inject",
        "plateau",
        "masked",
        "partition",
        "cocob elsewhere",
        "named",
        "then a masked reset",
        "nested",
    ],
)
def test_resets_land_in_honest_chains(build):
    history, _ = run(build(transformation(RATES, ZEROS)), 8, extra=lambda step: {"value": 1.0})

    assert resets_in(history) == [3, 6]


def test_after_multisteps_it_counts_every_batch():
    history, _ = run(
        optax.chain(
            optax.MultiSteps(ADAM, 2).gradient_transformation(), transformation(RATES, ZEROS, steps_per_epoch=4)
        ),
        10,
    )

    assert resets_in(history) == [4, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "resets"),
    [(lambda tx: optax.MultiSteps(tx, 2), [5, 6, 9]), (lambda tx: optax.apply_if_finite(tx, 3), [4, 8])],
)
@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_inside_a_wrapper_that_hides_updates_it_needs_the_epoch(wrap, resets, join):
    with pytest.raises(ValueError, match=r"inside `optax.(MultiSteps|apply_if_finite)`.*epoch=.*check=False"):
        run(wrap(join(ADAM, transformation())), 1)

    history, _ = run(
        wrap(join(ADAM, transformation(RATES, ZEROS, steps_per_epoch=None))), 10, extra=lambda n: {"epoch": n // 4}
    )

    assert resets_in(history) == resets


@pytest.mark.parametrize("wrap", [optax.conditionally_transform, optax.conditionally_mask])
def test_a_conditional_wrapper_hides_updates_too(wrap):
    def every_second(ours):
        return optax.chain(SGD, wrap(ours, lambda step: step % 2 == 0))

    with pytest.raises(ValueError, match=rf"inside `optax.{wrap.__name__}`.*epoch="):
        trace(every_second(transformation()))

    tx = every_second(transformation(RATES, ZEROS, steps_per_epoch=None))
    history, _ = run(tx, 5, network(jnp.bfloat16), extra=lambda n: {"epoch": n // 4})
    assert resets_in(history) == [4]


def trace(tx):
    """Traces an update, and runs nothing."""
    jax.eval_shape(lambda params: tx.update(params, tx.init(params), params), network())


@pytest.mark.parametrize(
    "after",
    [ADAM, SGD, optax.scale(0.5), optax.scale(0.9), optax.clip(0.2), optax.clip_by_global_norm(1.0), optax.ema(0.9)],
    ids=["adam", "learning rate", "half", "0.9", "clip", "global clip", "ema"],
)
@pytest.mark.parametrize(
    "build",
    [
        lambda after: optax.chain(SGD, transformation(), after),
        lambda after: optax.chain(transformation(), after),
        lambda after: optax.chain(optax.chain(SGD, transformation()), after),
        lambda after: optax.chain(SGD, transformation(), optax.chain(transformation(), after)),
        lambda after: optax.chain(wr.with_restart(SGD, transformation()), after),
        lambda after: optax.chain(transformation(), wr.with_restart(after, transformation())),
        lambda after: optax.chain(optax.partition({"body": SGD, "head": transformation()}, LABELS), after),
        lambda after: optax.chain(
            optax.GradientTransformation(transformation().init, jax.jit(transformation().update)), after
        ),
        lambda after: optax.named_chain(("z", transformation()), ("a", after)),
    ],
    ids=["after", "first", "outer", "inner", "restart", "in a restart", "partition", "jitted", "named"],
)
def test_anything_but_a_reset_after_a_reset_is_refused_while_tracing(build, after):
    with pytest.raises(ValueError, match=r"Put the reset last.*check=False"):
        trace(build(after))


def each_kernel(fn):
    return lambda params: jax.tree.map(lambda w: fn(w) if w.ndim == 2 else w, params)


@pytest.mark.slow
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
    _, state = run(optax.chain(ADAM, transformation()), 150, after=project)

    assert state[1].epoch == 50


@pytest.mark.slow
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
    _, state = run(optax.chain(optax.adam(1e-3), transformation({"head": rate}, init)), 150, after=each_kernel(project))

    assert state[1].epoch == 50


def test_inside_flatten_it_is_refused():
    with pytest.raises(ValueError, match=r"inside `optax.flatten`"):
        run(optax.flatten(optax.chain(SGD, transformation(1.0))), 1)


def test_mixed_precision():
    narrow = optax.stateless(lambda updates, _: optax.tree.cast(updates, jnp.bfloat16))
    guarded = optax.apply_if_finite(optax.chain(SGD, transformation(RATES, ZEROS, steps_per_epoch=None)), 3)

    before, after = (x["head"]["kernel"] for x in run(optax.chain(SGD, narrow, transformation(1.0, ZEROS)), 4)[0][-2:])
    assert np.all(np.abs(after) <= 2**-8 * np.abs(before))
    assert resets_in(run(guarded, 5, network(jnp.bfloat16), extra=lambda step: {"epoch": step // 3})[0]) == [3]


@pytest.mark.slow
@pytest.mark.parametrize("init", [HE, jax.nn.initializers.normal(), "from_init", "from_params"])
def test_strict_settings_of_jax_outside_jit(init):
    params, step = network(), jnp.int32(3)
    sgd = wr.restartable(optax.sgd(0.1, 0.9))
    inner = sgd.init(params)
    with strict():
        model = wr.from_init(lambda key: jax.tree.map(lambda w: jax.random.normal(key, w.shape), params))
        init = {"from_init": model, "from_params": wr.from_params(params)}.get(init, init)
        wr.describe(params, RATES, init)
        after, mask = wr.reset(params, KEY, {"head": [0.5]}, init, return_mask=True)
        wr.reset_if_due(params, KEY, optax.linear_schedule(1.0, 0.0, 9), init, step=step, steps_per_epoch=3)
        wr.restart(inner, wr.reset_mask(params, KEY, RATES))
        tx = transformation(RATES, init)
        state = tx.init(params)
        for _ in range(4):
            state = tx.update(after, state, params)[1]

    assert state.resets == 1 and mask["head"]["kernel"].any()


def test_check_false_lets_anything_through():
    history, _ = run(optax.chain(transformation(RATES, ZEROS, check=False), ADAM), 8)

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
        (optax.contrib.dadapt_adamw(), "dadapt_adamw"),
        (optax.scale_by_distance_over_gradients(), "scale_by_distance_over_gradients"),
        (optax.lbfgs(0.1, linesearch=None), "lbfgs"),
    ],
)
def test_an_optimizer_that_remembers_the_weights_is_refused(optimizer, name):
    with pytest.raises(ValueError, match=f"{name}.*check=False"):
        trace(optax.chain(optimizer, transformation()))
    with pytest.raises(ValueError, match=name):
        wr.with_restart(optimizer, transformation()).init(network())


@pytest.mark.parametrize("inside", [False, True])
def test_lookahead_is_refused(inside):
    tx = (
        optax.lookahead(optax.chain(SGD, transformation()), 5, 0.5)
        if inside
        else optax.chain(optax.lookahead(SGD, 5, 0.5), transformation(0.5))
    )
    params = optax.LookaheadParams.init_synced(network())

    with pytest.raises(ValueError, match="lookahead"):
        tx.update(network(), tx.init(params), params)


FROZEN_HEAD = optax.partition({"body": ADAM, "head": optax.set_to_zero()}, LABELS)


@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
@pytest.mark.parametrize("rates", [RATES, 0.5])
def test_a_frozen_layer_is_left_alone(rates, join):
    params = network()
    params["head"]["kernel"] *= np.arange(8) % 2  # Pruned, which leaves some -0.0.

    history, state = run(join(FROZEN_HEAD, transformation(rates)), 8, params)

    chex.assert_trees_all_equal(history[-1]["head"], params["head"])
    assert state[1].resets == 2
    assert all((share > 0) == path.startswith("body") for path, share in state[1].replaced.items())


def test_a_layer_is_reset_once_it_has_begun_to_train():
    thaw = optax.scale_by_schedule(lambda step: (step >= 4) * -0.1)

    history, _ = run(optax.chain(optax.partition({"body": SGD, "head": thaw}, LABELS), transformation(RATES, ZEROS)), 8)

    assert resets_in(history) == [6]


def test_weights_loaded_after_init_stay_frozen():
    tx, loaded = optax.chain(FROZEN_HEAD, transformation()), jax.tree.map(lambda w: w + 1, network())
    both = loaded, tx.init(network())

    for _ in range(4):
        both = make_step(tx)(*both)

    chex.assert_trees_all_equal(both[0]["head"], loaded["head"])


def test_a_warm_up_from_zero_does_not_thaw_a_layer():
    warm = optax.partition({"body": optax.adam(optax.linear_schedule(0, 0.01, 9)), "head": optax.set_to_zero()}, LABELS)
    shrink = wr.methods.shrink_and_perturb(1.0, HE, shrink=0.9, perturb=0.1, rng=KEY, steps_per_epoch=1)

    chex.assert_trees_all_equal(run(optax.chain(warm, shrink), 5)[0][-1]["head"], network()["head"])


def test_check_false_resets_a_frozen_layer():
    assert resets_in(run(optax.chain(FROZEN_HEAD, transformation(RATES, ZEROS, check=False)), 4)[0]) == [3]


def test_zero_gradients_everywhere_are_not_a_frozen_layer():
    history, _ = run(optax.chain(optax.set_to_zero(), transformation(RATES, ZEROS)), 5)

    assert resets_in(history) == [3, 4]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_updates_keep_their_dtype_and_land_within_one_rounding(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        params, init = jax.tree.map(lambda w: w + 1, network(dtype)), jax.nn.initializers.normal(0.02)
        tx = optax.chain(SGD, transformation({"head": 1.0}, init))

        history, state = run(tx, 4, params)

        chex.assert_trees_all_equal_dtypes(tx.update(params, state, params)[0], params)
        expected = wr.reset(params, jax.random.fold_in(KEY, 1), {"head": 1.0}, init)
        old, new, fresh = (np.asarray(x["head"]["kernel"], "f8") for x in (history[3], history[4], expected))
        assert np.all(np.abs(new - fresh) <= float(jnp.finfo(dtype).eps) / 2 * (np.abs(fresh - old) + np.abs(fresh)))


@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_optax_conventions(join):
    tx = join(ADAM, transformation(RATES, wr.from_params(network())))
    state = tx.init(network())

    _, state = tx.update(network(), state, params=network(), unrelated="ignored")
    mapped = optax.tree_map_params(tx, jnp.zeros_like, state)

    assert optax.tree.get(state, "count") == 1 and optax.tree.get(state, "key") is None
    chex.assert_trees_all_equal(mapped[1:], state[1:])
    assert not mapped[0][0].mu["head"]["kernel"].any()


def test_donating_the_state_spares_the_key_and_the_stored_weights():
    key, params = jax.random.PRNGKey(0), network()
    tx = optax.chain(ADAM, transformation(RATES, wr.from_params(params), rng=key))
    step = make_step(tx, donate_argnums=(0, 1))

    first, second = (step(start, tx.init(start))[0] for start in (params, network()))

    chex.assert_trees_all_equal(first, second)
    assert not key.is_deleted()


def test_stored_weights_are_not_compiled_in():
    params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=(500, 500)), jnp.float32)}
    tx = transformation(1.0, wr.from_params(params))

    program = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()

    assert len(program) < params["w"].nbytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("join", [optax.chain, wr.with_restart])
def test_a_scan_mapped_over_seeds_and_rates_compiles_once(join):
    def whole_run(key, rate):
        tx = join(ADAM, transformation({"head": rate}))
        step = make_step(tx)
        return jax.lax.scan(lambda c, _: (step(*c, rng=key), None), (params, tx.init(params)), length=7)[0][0]

    params, keys, rates = network(), jax.random.split(KEY, 3), np.array([0.5, 0.5, 0.1], "f4")
    join(ADAM, transformation()).init(params)  # The trial of a restart is a program of its own.
    with compilations() as seen:
        lanes = jax.jit(jax.vmap(whole_run))(keys, rates)

    assert len(seen) == 1
    assert not np.allclose(lanes["head"]["kernel"][0], lanes["head"]["kernel"][1])
    alone = run(join(ADAM, transformation({"head": 0.1}, rng=keys[2])), 7)[0][-1]
    chex.assert_trees_all_close(jax.tree.map(lambda w: w[2], lanes), alone, atol=1e-5)


def test_vmap_of_states_resets_only_the_due_lanes():
    tx = optax.chain(SGD, transformation(RATES, ZEROS, steps_per_epoch=None))
    params = jax.tree.map(lambda w: jnp.stack([w, w]), network())
    step, state = jax.jit(jax.vmap(make_step(tx))), jax.vmap(tx.init)(params)

    params, state = step(params, state, epoch=jnp.array([0, 0]))
    after, state = step(params, state, epoch=jnp.array([0, 1]))

    assert np.any(after["head"]["kernel"] == 0, axis=(1, 2)).tolist() == [False, True]


def test_gradient_through_training_matches_finite_differences():
    @jax.jit
    def final_loss(learning_rate):
        tx = optax.chain(optax.sgd(learning_rate), transformation())
        step = make_step(tx)
        return loss(jax.lax.scan(lambda c, _: (step(*c), None), (network(), tx.init(network())), length=6)[0][0])

    slope = (final_loss(0.11) - final_loss(0.09)) / 0.02
    assert float(jax.grad(final_loss)(0.1)) == pytest.approx(float(slope), rel=0.01)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_default_step_with_a_restart_is_pure_and_exports(platform):
    tx, structure = (
        wr.with_restart(ADAM, transformation()),
        jax.tree.structure((network(), wr.with_restart(ADAM, transformation()).init(network()))),
    )

    def step(*leaves):
        return jax.tree.leaves(make_step(tx)(*structure.unflatten(leaves)))

    exported = jax.export.export(jax.jit(step), platforms=[platform])(*jax.tree.leaves((network(), tx.init(network()))))

    assert "callback" not in jax.export.deserialize(exported.serialize()).mlir_module()
    assert not exported.ordered_effects and not exported.unordered_effects


@pytest.mark.parametrize("shape", [(), (7,), (64, 5), (3, 96), (0, 4), (2, 512)])
@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_replaced_is_the_exact_share_for_any_shape(shape, rate):
    w, tx = jnp.ones(shape), wr.weights_reset(rate, ZEROS, rng=KEY, steps_per_epoch=None)

    updates, state = tx.update(0 * w, tx.update(0 * w, tx.init(w), w, epoch=0)[1], w, epoch=1)

    assert state.replaced[""] == pytest.approx(np.count_nonzero(updates) / max(w.size, 1), rel=1e-6)


def test_an_update_stores_no_mask_or_checksum_as_large_as_the_weights():
    w, tx = jnp.ones((1024, 512)), wr.weights_reset(0.5, HE, rng=KEY, steps_per_epoch=10)

    compiled = jax.jit(tx.update, donate_argnums=0).lower(w, tx.init(w), w).compile()

    assert compiled.memory_analysis().temp_size_in_bytes < 0.05 * w.nbytes
