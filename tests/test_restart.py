"""A restarted weight steps as under a new optimizer."""

import functools
import inspect
import re
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import HE, KEY, ZEROS, network, run, transformation

import wr_jax as wr

MANUAL = (Path(__file__).parents[1] / "docs" / "restarts.md").read_text()
ROWS = re.findall(r"^\| (Exact|Exact for whole leaves|Within 1.2x|Refused) \| (.+) \|$", MANUAL, re.MULTILINE)
VERDICTS = {name: verdict for verdict, names in ROWS for name in re.findall(r"`(\w+)`", names)}
RESTART_AT, STEPS, LR = 5000, 200, 1e-3
PARAMS = network()
HALF = wr.reset_mask(PARAMS, KEY, {"head": 0.5})
ADAM = optax.adam(LR)

# An optimizer is whatever takes a learning rate, and these wrappers.
WRAPPERS = {
    "lookahead": lambda: optax.lookahead(ADAM, 5, 0.5),
    "mechanize": lambda: optax.contrib.mechanize(ADAM),
    "sam": lambda: optax.contrib.sam(ADAM, optax.sgd(LR)),
    "schedule_free": lambda: optax.contrib.schedule_free(optax.sgd(LR), LR),
    "split_real_and_imaginary": lambda: optax.contrib.split_real_and_imaginary(ADAM),
    "polyak_sgd": optax.polyak_sgd,
    "dpsgd": lambda: optax.contrib.dpsgd(LR, 1.0, 0.1, 0, momentum=0.9),
    "noisy_sgd": lambda: optax.noisy_sgd(LR, eta=0.0, key=0),
    "sgd": lambda: optax.sgd(LR, momentum=0.9),
    "adafactor": lambda: optax.adafactor(LR, min_dim_size_to_factor=8),
}
OPTIMIZERS = {
    name: functools.partial(factory, learning_rate=LR)
    for module in (optax, optax.contrib)
    for name, factory in vars(module).items()
    if isinstance(factory, types.FunctionType | functools.partial)
    and "learning_rate" in inspect.signature(factory).parameters
    if not name.startswith(("scale_by", "_"))
} | WRAPPERS


def scan(tx, state, grads):
    """The weights stay put, so that weight decay and trust ratios are alike in every run."""
    update = optax.with_extra_args_support(tx).update
    return jax.lax.scan(lambda state, g: update(g, state, PARAMS, value=1.0)[::-1], state, grads)


def steps_after_restart(optimizer, mask, scale=1.0, batch=()):
    """The head's steps after a restart: ours, a new optimizer's, and those with no restart."""
    random = np.random.default_rng(0)
    early, late = (
        jax.tree.map(lambda w, n=n: (scale * random.normal(0.5, 1, (n, *batch, *w.shape))).astype("f4"), PARAMS)
        for n in (RESTART_AT, STEPS)
    )
    tx = wr.restartable(optimizer)
    ours = jax.jit(functools.partial(scan, tx))

    def is_history(node):
        return hasattr(node, "_fields") and any(isinstance(field, dict) and "head" in field for field in node)

    state = ours(tx.init(PARAMS), early)[0]
    # A new optimizer has new moments and new counts for them. Its schedules go on.
    pair = state.optimizer_state, optimizer.init(PARAMS)
    new = jax.tree.map(lambda old, new: new if is_history(old) else old, *pair, is_leaf=is_history)
    runs = ours(wr.restart(state, mask), late), scan(optimizer, new, late), scan(optimizer, pair[0], late)
    return [np.asarray(updates["head"]["kernel"]) for _, updates in runs]


def lengths(steps):
    return np.linalg.norm(steps.reshape(len(steps), -1), axis=1)


def assert_exact(optimizer, mask, **options):
    ours, new, plain = steps_after_restart(optimizer, mask, **options)
    replaced = np.ones((16, 8), bool) if mask is None else np.asarray(mask["head"]["kernel"])

    assert np.all(lengths((ours - new)[:, replaced]) <= 1e-4 * lengths(new[:, replaced]))
    if mask is not None:
        assert np.all(lengths((ours - plain)[:, ~replaced]) <= 1e-6 * lengths(plain[:, ~replaced]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", sorted(OPTIMIZERS))
def test_every_optimizer_of_optax_does_what_the_manual_says(name):
    optimizer, options = OPTIMIZERS[name](), {"batch": (2,)} if name == "dpsgd" else {}

    match VERDICTS[name]:
        case "Exact":
            assert_exact(optimizer, HALF, **options)
        case "Exact for whole leaves":
            assert_exact(optimizer, None)
        case "Within 1.2x":
            for mask in (HALF, None):
                ours, new, _ = (x[:, HALF["head"]["kernel"]] for x in steps_after_restart(optimizer, mask))
                assert np.all(lengths(ours) <= 1.2 * lengths(new)) and np.all(lengths(ours) >= 0.25 * lengths(new))
        case "Refused":
            with pytest.raises(ValueError, match=r"cannot be restarted|Use another optimizer"):
                wr.restartable(optimizer).init(optax.LookaheadParams(PARAMS, PARAMS) if name == "lookahead" else PARAMS)


def test_the_manual_lists_no_other_optimizer():
    assert VERDICTS.keys() == OPTIMIZERS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "scale"),
    [
        (optax.adam(LR, eps=1.5e-4), 1e-4),
        (optax.adam(LR, b1=0.0, b2=0.9), 1.0),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(LR, 9000))), 1.0),
        (optax.adamw(optax.warmup_constant_schedule(0, LR, 100), weight_decay=0.1), 1.0),
        (optax.inject_hyperparams(optax.adam)(LR), 1.0),
        (optax.inject_hyperparams(optax.adam)(LR, b1=optax.linear_schedule(0.95, 0.85, 9000)), 1.0),
        (optax.apply_if_finite(ADAM, 3), 1.0),
        (optax.chain(ADAM, optax.ema(0.9)), 1.0),
        (optax.chain(ADAM, optax.ema(0.9, debias=False)), 1.0),
        (optax.chain(optax.scale_by_amsgrad(bias_correction_nu=False), optax.scale(-LR)), 1.0),
        (optax.rmsprop(LR, bias_correction=True, momentum=0.9), 1.0),
        (optax.adafactor(LR, clipping_threshold=None, momentum=0.9), 1.0),
        (optax.partition({"a": optax.adamax(LR), "b": ADAM}, {"body": "a", "head": "b"}), 1.0),
    ],
    ids=lambda value: "" if isinstance(value, float) else "optimizer",
)
def test_options_and_chains_are_exact(optimizer, scale):
    assert_exact(optimizer, HALF, scale=scale)


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        (optax.flatten(ADAM), "reshaped"),
        (optax.rmsprop(LR, centered=True, bias_correction=True), "do not know"),
        (optax.MultiSteps(ADAM, 2), "inside that wrapper"),
        (optax.conditionally_transform(ADAM, lambda step: step > 0), "inside that wrapper"),
        (optax.chain(optax.clip(1.0), wr.restartable(ADAM)), "twice over"),
        (optax.radam(optax.linear_schedule(0, LR, 1000)), "times as far"),
        (optax.partition({"a": ADAM, "b": optax.contrib.acprop(LR)}, {"body": "a", "head": "b"}), "times as far"),
    ],
)
def test_refused_at_init(optimizer, cause):
    with pytest.raises(ValueError, match=cause):
        wr.with_restart(optimizer, transformation()).init(PARAMS)


def test_hyperparameters_may_be_traced():
    def first_step(rate, b2, make=optax.adam):
        tx, w = wr.restartable(make(rate, b2=b2)), jnp.ones(3)
        state = jax.lax.fori_loop(0, 50, lambda _, state: tx.update(w, state)[1], tx.init(w))
        return tx.update(5 * w, wr.restart(state))[0][0]

    rates, b2 = jnp.array([0.1, 0.2]), jnp.array([0.99, 0.999])

    np.testing.assert_allclose(jax.jit(jax.vmap(first_step))(rates, b2), -rates, rtol=1e-4)
    with pytest.raises(ValueError, match="times as far"):
        jax.vmap(lambda rate: first_step(rate, 0.999, optax.radam))(rates)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
def test_other_dtypes(dtype):
    tx, w = wr.restartable(optax.adam(1.0, eps=1e-4)), jnp.ones(3, dtype)
    state = jax.lax.fori_loop(0, 500, lambda _, state: tx.update(w, state)[1], tx.init(w))

    updates, after = tx.update(3 * w, wr.restart(state))

    chex.assert_trees_all_equal_dtypes((updates, after), (w, state))
    np.testing.assert_allclose(jnp.real(updates).astype("f4"), -1, rtol=0.02)


@pytest.mark.slow
def test_until_a_restart_it_is_the_optimizer():
    optimizer = optax.chain(optax.adamw(optax.linear_schedule(1e-2, 0, 9)), optax.contrib.reduce_on_plateau())
    plain = run(optimizer, 3, extra=lambda _: {"value": 1.0})[0]

    for tx in (wr.with_restart(optimizer, transformation()), wr.restartable(optimizer)):
        chex.assert_trees_all_close(run(tx, 3, extra=lambda _: {"value": 1.0})[0], plain, atol=1e-7)


def zeros_in(state):
    return jax.tree.map(lambda mu: np.asarray(mu == 0), optax.tree.get(state, "mu"))


def test_with_restart_is_restart_with_the_mask_of_the_reset():
    state = run(wr.with_restart(ADAM, transformation()), 4)[1]

    by_hand = wr.restart(
        run(wr.restartable(ADAM, "head"), 4)[1], wr.reset_mask(PARAMS, jax.random.fold_in(KEY, 1), {"head": 0.5})
    )

    chex.assert_trees_all_close(state._replace(link_state=()), by_hand, atol=1e-7)
    assert zeros_in(state)["head"]["kernel"].any()


def test_restart_finds_the_state_anywhere_and_broadcasts_the_mask():
    state = run(optax.chain(optax.clip(1.0), optax.apply_if_finite(wr.restartable(ADAM), 3)), 2)[1]
    columns = np.arange(16) < 3

    zeros = zeros_in(wr.restart({"agent": state}, {"head": True, "body": {"kernel": columns}}))

    assert zeros["head"]["kernel"].all() and zeros["head"]["bias"].all() and not zeros["body"]["bias"].any()
    assert np.all(zeros["body"]["kernel"] == columns)


def test_the_state_of_an_nnx_optimizer_keeps_its_structure():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, wr.restartable(ADAM), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model, nnx.Param))

    state = jax.jit(lambda flag, state: wr.when(flag, wr.restart, state))(True, optimizer.opt_state)

    assert jax.tree.structure(state) == jax.tree.structure(optimizer.opt_state)
    assert not any(mu.any() for mu in jax.tree.leaves(state.optimizer_state[0].mu))


def test_only_the_named_layers_pay():
    state = run(wr.restartable(ADAM, ["head"]), 2)[1]

    zeros = zeros_in(wr.restart(state))

    assert list(state.born) == ["head/bias", "head/kernel"]
    assert zeros["head"]["kernel"].all() and not zeros["body"]["kernel"].any()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"head": True, "body": True}, "'body', which is not among"),
        ({"params": HALF}, "'params/body/bias', which is not among"),
        ({"head": 0.5}, "booleans"),
        ({"head/kernel": np.ones(16, bool)}, r"shape \(16,\) for 'head/kernel'"),
        ({"head/bias": np.ones((1, 8), bool)}, r"shape \(1, 8\) for 'head/bias'"),
    ],
)
def test_bad_masks(mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wr.restart(wr.restartable(ADAM, "head").init(PARAMS), mask)


def test_bad_calls():
    with pytest.raises(TypeError, match=r"wr\.restartable"):
        wr.restart(ADAM.init(PARAMS))
    with pytest.raises(ValueError, match="`layers` pattern 'Head' matches no"):
        wr.restartable(ADAM, "Head").init(PARAMS)


@pytest.mark.parametrize("nested", [True, False])
def test_each_of_several_resets_restarts_its_weights(nested):
    fresh = wr.from_init(lambda key: wr.reset(PARAMS, key, 1.0, HE))
    head, body = transformation({"head": 1.0}, fresh), transformation({"body/kernel": 1.0}, fresh)
    tx = wr.with_restart(wr.with_restart(ADAM, head), body) if nested else wr.with_restart(ADAM, head, body)

    history, state = run(tx, 5)

    for name in PARAMS:  # A new Adam's first step has the length of its learning rate.
        np.testing.assert_allclose(np.abs(history[5][name]["kernel"] - history[4][name]["kernel"]), LR, rtol=2e-3)
    assert [each.resets for each in state.link_state] == [1, 1]


def test_a_reset_inside_the_optimizer_restarts_nothing():
    fresh = wr.from_init(lambda key: wr.reset(PARAMS, key, 1.0, HE))

    history, state = run(
        wr.with_restart(optax.chain(ADAM, transformation({"body": 1.0}, fresh)), transformation({"head": 1.0}, ZEROS)),
        4,
    )

    assert zeros_in(state)["head"]["kernel"].all() and not zeros_in(state)["body"]["kernel"].any()
    assert not history[-1]["body"]["bias"].any()


def test_state_is_matched_to_leaves_whatever_their_names_and_dtypes():
    params = {"b2": jnp.ones(3), "w": jnp.ones((3, 3), jnp.float16), "inner": {"w": jnp.ones((3, 3), jnp.bfloat16)}}
    by_dtype = {
        "float32": optax.inject_hyperparams(optax.adam)(0.1),
        "float16": optax.lion(0.1),
        "bfloat16": optax.sm3(0.1),
    }
    optimizer = optax.partition(by_dtype, lambda tree: jax.tree.map(lambda w: w.dtype.name, tree))
    ours = transformation({"b2": 1.0, "w": 1.0}, wr.from_params(params), steps_per_epoch=2, check=False)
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
