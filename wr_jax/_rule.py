"""What Weights Reset and its relatives share: a rule says which weights to replace, and by what."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from wr_jax._branch import when
from wr_jax._draw import draw_fresh, draw_masks
from wr_jax._plan import Plan
from wr_jax._settings import Values


class Draw(NamedTuple):
    """One reset, as a rule sees it.

    Attributes:
        old: The selected leaves.
        key: New at every reset.
        root: A key that all the resets share.
        epoch: The number of completed epochs, where there is a clock.
    """

    plan: Plan
    values: Values
    old: Sequence[Any]
    key: Any
    root: Any = None
    epoch: Any = None

    def masks(self) -> list[Any]:
        """Each weight, with the probability of its rate."""
        return draw_masks(self.plan, self.values, self.old, self.key, self.epoch)

    def fresh(self) -> list[Any]:
        """A value from the initializer for each weight."""
        return draw_fresh(self.plan, self.values, self.old, self.key)


class Outcome(NamedTuple):
    """For each selected leaf, which weights change and their new values; and new values for fields of the state."""

    masks: Sequence[Any]
    new: Sequence[Any]
    notes: Mapping[str, Any] = {}


# To be an argument of a jitted function, a rule is wrapped in `jax.tree_util.Partial`, with its arrays.
Rule = Callable[[Draw], Outcome]


def redraw(draw: Draw) -> Outcome:
    """Weights Reset."""
    return Outcome(draw.masks(), draw.fresh())


def gated(rule: Rule, draw: Draw, due: Any, notes: Mapping[str, Any]) -> Outcome:
    """The outcome of `rule`, with `notes` brought up to date. Under `vmap`, lanes that are not `due` see no change."""
    masks, new, noted = rule(draw)
    notes = jax.tree.map(
        functools.partial(jnp.where, due), {name: noted.get(name, notes[name]) for name in notes}, notes
    )
    return Outcome([mask & due for mask in masks], new, notes)


def replaced(rule: Rule, draw: Draw, due: Any = True, notes: Any = None) -> tuple[list[Any], Any]:
    """The selected leaves and `notes`, after `rule`."""
    masks, new, notes = gated(rule, draw, due, notes or {})
    return [jnp.where(mask, xi.astype(w.dtype), w) for mask, xi, w in zip(masks, new, draw.old, strict=True)], notes


@functools.partial(jax.jit, static_argnums=0)
def apply_rule(
    plan: Plan,
    rule: Rule,
    values: Values,
    old: Sequence[Any],
    key: Any,
    *,
    root: Any = None,
    due: Any = None,
    notes: Any = None,
) -> tuple[list[Any], Any]:
    """`replaced`, compiled. If `due` is not None, it is a branch that costs nothing when not taken."""
    draw = Draw(plan, values, old, key, root)
    if due is None:
        return replaced(rule, draw, notes=notes)
    return when(due, lambda before: replaced(rule, draw._replace(old=before[0]), due, before[1]), (old, notes))
