"""All three forms and the other methods, in every framework, against a plain loop of train, evaluate, reset."""

import collections
import functools
from typing import Any, NamedTuple

import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import HE, KEY, METHODS, X, Y, method_forms, transformation

import wr_jax as wr

STEPS, EPOCHS = 3, 3
TIMING = {"steps_per_epoch": STEPS}


def error(outputs):
    return jnp.mean((outputs.astype(jnp.float32) - Y) ** 2)


class Trainer(NamedTuple):
    """A framework's own training loop. `step` first passes the parameters through `before(params, count)`."""

    state: Any
    step: Any
    params_of: Any


class Framework(NamedTuple):
    init: Any
    start: Any  # (params, tx, before) -> Trainer
    rates: dict
    selected: int  # The number of leaves that `rates` selects.
    apply: Any  # (params, x) -> outputs
    hidden: str  # A group of its units.


def functional(init, loss, *facts):
    def start(params, tx, before):
        @functools.partial(jax.jit, donate_argnums=0)
        def step(state, count):
            params = before(state[0], count)
            updates, opt_state = tx.update(jax.grad(loss)(params), state[1], params)
            return optax.apply_updates(params, updates), opt_state

        return Trainer((params, tx.init(params)), step, lambda state: state[0])

    return Framework(init, start, *facts)


def containers():
    layer = collections.namedtuple("Layer", "w b")

    def init(key):
        keys = jax.random.split(key)
        return {"layers": [layer(HE(keys[0], (12, 6)), jnp.zeros(6)), layer(HE(keys[1], (6, 8)), jnp.zeros(8))]}

    def apply(params, x):
        return functools.reduce(lambda x, each: jnp.tanh(x) @ each.w + each.b, params["layers"], x)

    return functional(init, lambda params: error(apply(params, X)), {"layers": {1: 0.5}}, 2, apply, "layers/0")


def haiku():
    model = hk.without_apply_rng(hk.transform(lambda x=X: hk.LayerNorm(-1, True, True)(hk.nets.MLP([6, 8])(x))))
    rates = {"mlp/~/linear_1": 0.5, "layer_norm": 1.0}
    return functional(model.init, lambda params: error(model.apply(params)), rates, 4, model.apply, "mlp/~/linear_0")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(12)(x)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, use_bias=False)(x)
        x = x + nn.MultiHeadDotProductAttention(num_heads=2, name="attention")(x)
        x, _ = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)(name="stack")(x, None)
        x = jnp.tanh(nn.Dense(6, name="hidden")(x))
        return nn.Dense(8, kernel_init=nn.with_partitioning(HE, (None, "model")), name="head")(x)


def linen():
    class State(TrainState):
        batch_stats: Any

    model = LinenModel()
    statistics = jax.jit(model.init)(KEY, X)["batch_stats"]

    def start(params, tx, before):
        @jax.jit
        def step(state, _):
            def loss(params):
                variables = {"params": params, "batch_stats": state.batch_stats}
                outputs, changed = state.apply_fn(variables, X, mutable="batch_stats")
                return error(outputs), changed

            state = state.replace(params=before(state.params, state.step))
            grads, changed = jax.grad(loss, has_aux=True)(state.params)
            return state.apply_gradients(grads=grads, **changed)

        state = State.create(apply_fn=model.apply, params=params, tx=tx, batch_stats=statistics)
        return Trainer(state.replace(step=jnp.int32(0)), step, lambda state: state.params)

    def apply(params, x):
        return model.apply({"params": params, "batch_stats": statistics}, x, mutable="batch_stats")[0]

    rates = {"head/kernel": 1.0, "attention/value": 0.5, "attention/key": 0.5, "stack": [0, 0, 1], "BatchNorm_0": 0.5}
    return Framework(lambda key: model.init(key, X)["params"], start, rates, 8, apply, "hidden")


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(12, 12, rngs=rngs), nnx.Linear(12, 12, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.hidden, self.head = nnx.Linear(12, 6, rngs=rngs), nnx.Linear(6, 8, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.hidden(jnp.tanh(self.second(jnp.tanh(self.first(x)))))))


def flax_nnx():
    def start(params, tx, before):
        @nnx.jit
        def update(model, optimizer, count):
            nnx.update(model, before(nnx.state(model, nnx.Param), count))
            optimizer.update(model, nnx.grad(lambda model: error(model(X)))(model))

        def step(state, count):
            update(*state, count)
            assert state[0].first.kernel is state[0].second.kernel
            return state

        model = NnxModel(nnx.Rngs(0))
        nnx.update(model, params)
        return Trainer(
            (model, nnx.Optimizer(model, tx, wrt=nnx.Param)), step, lambda state: nnx.state(state[0], nnx.Param)
        )

    def apply(params, x):
        return nnx.merge(graph, params)(x)

    graph = nnx.graphdef(NnxModel(nnx.Rngs(0)))
    rates = {"first/kernel": 0.5, "head": 1.0}
    return Framework(lambda key: nnx.state(NnxModel(nnx.Rngs(key)), nnx.Param), start, rates, 3, apply, "hidden")


def equinox(dtype=jnp.float32):
    def start(model, tx, before):
        @eqx.filter_jit
        def step(state, count):
            model = before(state[0], count)
            grads = eqx.filter_grad(lambda model: error(jax.vmap(model)(X.astype(dtype))))(model)
            updates, opt_state = tx.update(grads, state[1], eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), opt_state

        return Trainer((model, tx.init(eqx.filter(model, eqx.is_array))), step, lambda state: state[0])

    def apply(model, x):
        return jax.vmap(eqx.combine(model, eqx.filter(template, eqx.is_array, inverse=True)))(x)

    template = eqx.nn.MLP(12, 8, 6, 1, key=KEY)
    facts = {"layers/1": 0.5}, 2, apply, "layers/0"
    return Framework(lambda key: eqx.nn.MLP(12, 8, 6, 1, dtype=dtype, key=key), start, *facts)


def arrays(tree):
    return [np.array(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def train(framework, tx, before=lambda params, count: params):
    """The arrays after each update."""
    trainer = framework.start(eqx.filter_jit(framework.init)(KEY), tx, before)
    state, history = trainer.state, []
    for count in range(STEPS * EPOCHS):
        state = trainer.step(state, jnp.int32(count))
        history.append(arrays(trainer.params_of(state)))
    return history


def plain_loop(framework, optimizer, init, *, late):
    """The paper's algorithm, with Equation 1 in NumPy. `late` resets after an epoch's first batch, not before."""
    first = eqx.filter_jit(framework.init)(KEY)
    leaves, treedef = jax.tree.flatten(first)

    def with_arrays(values):
        values = iter(values)
        return treedef.unflatten(next(values) if isinstance(leaf, jax.Array) else leaf for leaf in leaves)

    def reset(weights, epoch):
        key = jax.random.fold_in(KEY, epoch)
        masks = arrays(wr.reset_mask(first, key, framework.rates))
        assert sum(mask.any() for mask in masks) == framework.selected
        fresh = arrays(wr.reset(first, key, 1.0, init))
        return [w * (1 - m) + xi * m for w, m, xi in zip(weights, masks, fresh, strict=True)]

    weights, history = arrays(first), []
    trainer = framework.start(with_arrays(map(jnp.array, weights)), optimizer, lambda params, count: params)
    state = trainer.state
    for count in range(STEPS * EPOCHS):
        epoch, due = count // STEPS, count > 0 and count % STEPS == 0
        if due and not late:
            weights = reset(weights, epoch)
        state = put(state, with_arrays(jnp.array(w, jnp.float32) for w in weights))
        state = trainer.step(state, jnp.int32(count))
        weights = arrays(trainer.params_of(state))
        if due and late:
            weights = reset(weights, epoch)
        history.append(weights)
    return history


def put(state, params):
    if isinstance(state, TrainState):
        return state.replace(params=params)
    if isinstance(state[0], nnx.Module):
        nnx.update(state[0], params)
        return state
    return params, state[1]


@pytest.mark.slow
@pytest.mark.parametrize("make", [containers, haiku, linen, flax_nnx, equinox])
def test_the_three_forms_agree_with_a_plain_loop(make):
    framework, optimizer = make(), optax.sgd(0.05, momentum=0.9)
    settings = framework.rates, wr.from_init(framework.init)
    on_time, late = (plain_loop(framework, optimizer, settings[1], late=late) for late in (False, True))

    trainer = framework.start(eqx.filter_jit(framework.init)(KEY), optimizer, lambda params, count: params)
    state, by_hand = trainer.state, []
    for epoch in range(EPOCHS):
        if epoch:
            state = put(state, wr.reset(trainer.params_of(state), jax.random.fold_in(KEY, epoch), *settings))
        for count in range(STEPS):
            state = trainer.step(state, jnp.int32(count))
            by_hand.append(arrays(trainer.params_of(state)))
    in_step = train(
        framework, optimizer, lambda params, step: wr.reset_if_due(params, KEY, *settings, step=step, **TIMING)
    )
    chained = train(framework, optax.chain(optimizer, transformation(*settings, **TIMING)))

    chex.assert_trees_all_close(by_hand, on_time, atol=1e-5)
    chex.assert_trees_all_close(in_step, on_time, atol=1e-5)
    chex.assert_trees_all_close(chained, late, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make", [containers, haiku, linen, flax_nnx, equinox])
def test_with_restart_returns_to_stored_weights(make):
    framework = make()
    first = eqx.filter_jit(framework.init)(KEY)

    history = train(
        framework, wr.with_restart(optax.adam(1e-2), transformation(framework.rates, wr.from_params(first), **TIMING))
    )

    masks = arrays(wr.reset_mask(first, jax.random.fold_in(KEY, 2), framework.rates))
    for weights, initial, mask in zip(history[2 * STEPS], arrays(first), masks, strict=True):
        np.testing.assert_allclose(weights[mask], initial[mask], atol=1e-6)
    assert all(np.isfinite(weights).all() for weights in history[-1])


@pytest.mark.slow
@pytest.mark.parametrize("make", [containers, haiku, linen, flax_nnx, equinox])
@pytest.mark.parametrize("name", METHODS)
def test_each_methods_transformation_agrees_with_its_pure_form(name, make):
    framework, optimizer = make(), optax.sgd(0.05, momentum=0.9)
    first = eqx.filter_jit(framework.init)(KEY)
    units = wr.find_units(framework.apply, first, X).select(framework.hidden)
    ours, pure = method_forms(name, first, framework.rates, units, wr.from_init(framework.init), tau=0.99, check=False)

    def run(reset):
        """The parameters, gradients and updates of each step, inside the framework's own loop."""

        def update(grads, state, params):
            updates, state = tx.update(grads, state, params, grad=grads, inputs=(X,))
            jax.debug.callback(lambda *trees: seen.append(trees), params, grads, ordered=True)
            return updates, state

        tx, seen = optax.chain(optimizer, reset), []
        return train(framework, optax.GradientTransformation(tx.init, update)), seen

    history, seen = run(ours)

    state, changed = optimizer.init(seen[0][0]), []
    for count, ((params, grads), after) in enumerate(zip(seen, history, strict=True)):
        updates, state = optimizer.update(grads, state)
        updated = optax.apply_updates(params, updates)
        before, whole = (eqx.combine(tree, first) if make is equinox else tree for tree in (params, updated))
        reset = arrays(pure(whole, count, grad=grads, inputs=(X,), before=before))
        chex.assert_trees_all_close(after, reset, atol=1e-5)
        changed += [np.any(new != old) for old, new in zip(arrays(updated), reset, strict=True)]
    assert sum(changed) >= 4


@pytest.mark.slow
def test_a_bfloat16_equinox_model_stays_bfloat16():
    framework = equinox(jnp.bfloat16)
    init = wr.from_init(framework.init)

    history = train(framework, optax.chain(optax.sgd(0.05), transformation(1.0, init, **TIMING)))

    expected = arrays(wr.reset(framework.init(KEY), jax.random.fold_in(KEY, 1), 1.0, init))
    assert all(weights.dtype == jnp.bfloat16 for weights in history[-1])
    chex.assert_trees_all_close(history[STEPS], expected, atol=2**-8)


def test_an_equinox_model_is_not_mistaken_for_a_function():
    model = equinox().init(KEY)

    with pytest.raises(TypeError, match="from_params"):
        wr.reset(model, KEY, 1.0, model)
    with pytest.raises(TypeError, match="`rates` must be a number"):
        transformation(model)
    with pytest.raises(ValueError, match=r"'layers/0/weight'.*\(out, in.*torch_layout"):
        wr.reset(model, KEY, 1.0, HE)


def test_a_leaf_that_equinox_filters_from_the_gradient_is_frozen():
    model = eqx.filter(equinox().init(KEY), eqx.is_array)
    tx = transformation(1.0, wr.from_params(model))

    state, grads = tx.init(model), eqx.tree_at(lambda m: m.layers[0].weight, model, None)
    for _ in range(STEPS + 1):
        updates, state = tx.update(grads, state, model)

    assert updates.layers[0].weight is None
    assert state.replaced == {"layers/0/weight": 0, "layers/0/bias": 1, "layers/1/weight": 1, "layers/1/bias": 1}


def test_a_float_in_an_equinox_module_is_a_setting():
    def init(key):
        return eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=key), eqx.nn.Dropout(0.25), eqx.nn.Lambda(jax.nn.relu)])

    def reset(model):
        return wr.reset(model, jax.random.key(1), 1.0, wr.from_init(init))

    model = init(KEY)
    for after in (reset(model), eqx.filter_jit(wr.when)(jnp.bool_(True), reset, model)):
        assert type(after[1].p) is float and np.all(after[0].weight != model[0].weight)
