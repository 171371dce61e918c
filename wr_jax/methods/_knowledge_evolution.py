"""Knowledge evolution, with weight-level splitting (WELS)."""

from typing import Any

import chex
import jax
import optax

from wr_jax._arguments import as_key
from wr_jax._link import Method, always, link_clock, make_link
from wr_jax._rule import Draw, Outcome, apply_rule
from wr_jax._settings import Initializers, Rates, Settings


def apply_knowledge_evolution(
    params: Any, rng: chex.PRNGKey, rates: Rates, initializers: Initializers, *, mask_rng: chex.PRNGKey
) -> Any:
    """Redraws the same weights every time, with new values. The rest are never reset.

    The first four arguments are those of `wr.reset`. Rates in use are 0.5 and 0.2.

    Args:
        mask_rng: The same key on every call. The weights redrawn are `wr.reset_mask(params, mask_rng, rates)`.

    Examples:
        >>> w, init, keys = jax.numpy.zeros(50), jax.nn.initializers.normal(), jax.random.split(jax.random.key(0), 3)
        >>> first, second = (apply_knowledge_evolution(w, key, 0.5, init, mask_rng=keys[0]) for key in keys[1:])
        >>> print(((first == second) == (first == 0)).all())
        True

    References:
        Taha, Shrivastava and Davis, "Knowledge Evolution in Neural Networks", 2021.
    """
    key, root, rule = as_key(rng), as_key(mask_rng), jax.tree_util.Partial(_evolve)
    plan, values, flat = Settings(rates, initializers, scheduled=False).plan(params)
    return plan.merge(flat, apply_rule(plan, rule, values, plan.pick(flat), key, root=root)[0])


def knowledge_evolution(
    rates: Rates,
    initializers: Initializers,
    *,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_knowledge_evolution` as a link, with `rng` for its `mask_rng`. Otherwise as `wr.weights_reset`.

    If you pass `update` an `rng=`, pass the same one every time: another key is another mask.
    """
    method = Method(Settings(rates, initializers, scheduled=True).plan, always(_evolve))
    return make_link(method, rng, link_clock(steps_per_epoch, every, stop_epoch), check)


def _evolve(draw: Draw) -> Outcome:
    return Outcome(draw._replace(key=draw.root).masks(), draw.fresh())
