"""PPO on a cart and pole, under `vmap` over seeds, with resets before the rollout.

PPO compares the policy that it trains with the one that gathered the data. A reset between the two, where a
transformation would put it, makes them differ so much that most of the batch is clipped. So reset first, then roll out.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import wr_jax as wr

ENVIRONMENTS, STEPS, ROUNDS, RESET_EVERY = 16, 128, 80, 30


class Agent(nn.Module):
    @nn.compact
    def __call__(self, observation):
        actor, critic = (nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(observation)))) for _ in range(2))
        logits = nn.Dense(2, kernel_init=nn.initializers.orthogonal(0.01), name="policy")(actor)
        return nn.log_softmax(logits), nn.Dense(1, name="value")(critic)[..., 0]


fresh = wr.from_init(lambda key: Agent().init(key, jnp.zeros(4))["params"])
tx = wr.restartable(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3)), layers=["policy", "value"])


def agent(params, observation):
    return Agent().apply({"params": params}, observation)


def push(state, action, key):
    """The cart and pole of Barto, Sutton and Anderson (1983). An episode that ends starts again."""
    _, speed, angle, spin = state.T
    force = (20 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    torque = (9.8 * jnp.sin(angle) - force * jnp.cos(angle)) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    state += 0.02 * jnp.stack([speed, force - torque * jnp.cos(angle) / 22, spin, torque], 1)
    ended = (abs(state[:, 0]) > 2.4) | (abs(state[:, 2]) > 0.21)
    return jnp.where(ended[:, None], jax.random.uniform(key, state.shape, minval=-0.05, maxval=0.05), state), ended


def roll_out(params, state, key):
    def act(state, keys):
        log_policy, value = agent(params, state)
        action = jax.random.categorical(keys[0], log_policy)
        after, ended = push(state, action, keys[1])
        return after, (state, action, log_policy, value, ended)

    def advantage(later, now):
        (later_advantage, later_value), (value, ended) = later, now
        estimate = 0.1 + 0.99 * ~ended * (later_value + 0.95 * later_advantage) - value
        return (estimate, value), estimate

    state, (seen, actions, log_policy, values, ended) = jax.lax.scan(act, state, jax.random.split(key, (STEPS, 2)))
    last = jnp.zeros(ENVIRONMENTS), agent(params, state)[1]
    advantages = jax.lax.scan(advantage, last, (values, ended), reverse=True)[1]
    return state, (seen, actions, log_policy, advantages, advantages + values), ended.mean()


def loss(params, seen, actions, old_log_policy, advantages, returns):
    log_policy, values = agent(params, seen)
    ratio = jnp.exp(jnp.take_along_axis(log_policy - old_log_policy, actions[..., None], -1)[..., 0])
    advantages = jax.nn.standardize(advantages, axis=None)
    gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    return jnp.mean(0.5 * (values - returns) ** 2 - gain), jnp.mean(abs(ratio - 1) > 0.2)


def train(key):
    def one_round(carry, number):
        params, opt_state, state = carry
        reset_key, rollout_key = jax.random.split(jax.random.fold_in(key, number))

        def reset(carry):
            params, mask = wr.reset(carry[0], reset_key, {"policy": 1.0, "value": 1.0}, fresh, return_mask=True)
            return params, wr.restart(carry[1], mask)

        params, opt_state = wr.when((number > 0) & (number % RESET_EVERY == 0), reset, (params, opt_state))
        state, batch, ends = roll_out(params, state, rollout_key)

        def update(carry, part):
            grads, clipped = jax.grad(loss, has_aux=True)(
                carry[0], *(x.reshape(-1, 4, *x.shape[1:])[:, part] for x in batch)
            )
            updates, opt_state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), opt_state), clipped

        (params, opt_state), clipped = jax.lax.scan(update, (params, opt_state), jnp.arange(16) % 4)
        return (params, opt_state, state), (ends, clipped)

    params = fresh.fn(key)
    return jax.lax.scan(one_round, (params, tx.init(params), jnp.zeros((ENVIRONMENTS, 4))), jnp.arange(ROUNDS))[1]


ends, clipped = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 4))
print("Falls in 1,000 steps, by five rounds:", (1000 * ends.reshape(4, -1, 5).mean((0, 2))).round(1))
print(f"Clip fraction: {clipped.mean():.3f}, and {clipped[:, RESET_EVERY, 0].mean():.3f} right after a reset")
