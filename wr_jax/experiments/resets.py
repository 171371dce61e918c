"""Turns a run's options into resets.

The paper's method runs between epochs, as the authors' does. The other methods, and restarts, are transformations
that follow the optimizer.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

import wr_jax as wr
from wr_jax.experiments.config import Config
from wr_jax.experiments.model import INITIALIZERS, Network, make_optimizer


def reset_between_epochs(config: Config, params: Any, key: jax.Array, done: int, steps: int) -> Any:
    """The weights for the epoch that follows `done` completed ones, each of `steps` updates."""
    if config.in_optimizer:
        return params
    timing = {"step": done, "steps_per_epoch": 1, "every": config.every, "stop_epoch": config.stop_epoch}
    return wr.reset_if_due(params, key, _rates(config, steps), INITIALIZERS, **timing)


def with_resets(config: Config, network: Network, image_shape: Any, key: jax.Array, steps: int | None) -> Any:
    """The run's optimizer, and its transformation if it has one. `update` takes `epoch`, `grad` and `inputs`."""
    if not config.in_optimizer:
        return optax.with_extra_args_support(make_optimizer(config))
    reset = _transformation(config, lambda: hidden_units(network, image_shape), key, steps)
    return (wr.with_restart if config.restart else optax.chain)(make_optimizer(config), reset)


def hidden_units(network: Network, image_shape: Any) -> wr.Units:
    """The units of every layer but the last, measured with no noise."""
    plain = Network(network.classes, network.width, plain_products=True)
    images = jax.ShapeDtypeStruct((1, *image_shape), "u1")
    shapes = jax.eval_shape(plain.init, jax.random.key(0), images)["params"]
    return wr.find_units(lambda params, images: plain.apply({"params": params}, images), shapes, images)


def _transformation(config: Config, units: Callable[[], wr.Units], key: jax.Array, steps: int | None) -> Any:
    # The chain is our own, so there is nothing to check.
    common: dict[str, Any] = {"initializers": INITIALIZERS, "rng": key, "check": False}
    timed = common | {"steps_per_epoch": None, "every": config.every, "stop_epoch": config.stop_epoch}
    match config.method:
        case "weights_reset":
            return wr.weights_reset(_rates(config, steps), **timed)
        case "shrink_and_perturb":
            assert config.shrink is not None and config.perturb is not None
            return wr.methods.shrink_and_perturb(
                _rates(config, steps), shrink=config.shrink, perturb=config.perturb, **timed
            )
        case "knowledge_evolution":
            return wr.methods.knowledge_evolution(_rates(config, steps), **timed)
        case "selective_reinit":
            return wr.methods.selective_reinit(_rates(config, steps), **timed)
        case "redo":
            return wr.methods.redo(units(), tau=config.tau, **timed)
        case "continual_backprop":
            return wr.methods.continual_backprop(units(), replacement_rate=config.replacement_rate, **common)


def _rates(config: Config, steps: int | None) -> dict[str, Any]:
    if config.fade_over:
        return {
            layer: wr.fading_rate(config.fade_over, rate, steps_per_epoch=steps) for layer, rate in config.rates.items()
        }
    if config.fade_epoch is None or config.stop_epoch is None:
        return config.rates
    length = config.stop_epoch - config.fade_epoch
    return {layer: optax.linear_schedule(rate, 0.0, length, config.fade_epoch) for layer, rate in config.rates.items()}
