"""Weights Reset as the last link of an optax chain."""

import chex
import optax

from wr_jax._link import Method, always, link_clock, make_link
from wr_jax._rule import redraw
from wr_jax._settings import Initializers, Rates, Settings


def weights_reset(
    rates: Rates,
    initializers: Initializers,
    *,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Weights Reset for `optax.chain`. Put it last.

    In the first update after `e` completed epochs, a replaced weight gets `fresh - old` in place of its
    update, with the mask and values of `reset(params, jax.random.fold_in(rng, e), ...)`. So evaluation and
    checkpoints at the end of an epoch see trained weights.

    `update` needs `params`, and takes two optional keywords: `epoch` (see `steps_per_epoch`), and `rng`,
    which overrides the stored key. Under `vmap` over seeds, pass each lane's key that way.

    Args:
        rates: As for `reset`. A rate may also be an optax schedule of `e`.
        initializers: As for `reset`.
        rng: The key of all the resets.
        steps_per_epoch: The number of calls of `update` in an epoch. With None, each call takes the number
            of completed epochs as `epoch=`, and a reset can follow each increase.
        every: The number of epochs from one reset to the next.
        stop_epoch: No reset happens once this many epochs are complete.
        check: Stop the run if the rest of the chain cancels or distorts a reset, or freezes a selected
            layer. This uses a host callback, which `jax.export` refuses.

    Returns:
        A transformation whose state is a `WeightsResetState`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> link = weights_reset(1.0, jax.nn.initializers.zeros, rng=jax.random.key(0), steps_per_epoch=2)
        >>> tx, params = optax.chain(optax.sgd(1.0), link), jnp.ones(1)
        >>> state = tx.init(params)
        >>> for _ in range(4):
        ...     updates, state = tx.update(-jnp.ones(1), state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(params, state[1].epoch)
        [2.] 0
        [3.] 1
        [0.] 1
        [1.] 2
    """
    clock = link_clock(steps_per_epoch, every, stop_epoch)
    return make_link(Method(Settings(rates, initializers, scheduled=True).plan, always(redraw)), rng, clock, check)
