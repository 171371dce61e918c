"""`find_units`, and the `Units` that it returns."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax

from wr_jax._describe import text_table
from wr_jax._draw.program import Program, trace
from wr_jax._select.paths import ARRAY_TYPES, assign, is_weight, paths_of, with_leaves
from wr_jax._units.activations import as_matrix, run
from wr_jax._units.axes import Axis, mark
from wr_jax._units.groups import Group, find_groups
from wr_jax._units.trace import CHAINED, VISIBLE, Value, follow, settle, use_whole

_RUN = jax.jit(Program.__call__)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Units:
    """A model's hidden units, in groups. Prints as a table.

    Attributes:
        groups: The selected groups, by name. Each has a `shape`: the independent layers of a `vmap` or `scan`, if
            any, and then the number of units.
        left_out: For each layer whose units cannot be recycled safely, the reason.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"a": jnp.ones((3, 5)), "b": jnp.ones((5, 4)), "c": jnp.ones((4, 1))}
        >>> units = find_units(lambda p, x: jnp.tanh(jnp.tanh(x @ p["a"]) @ p["b"]) @ p["c"], params, jnp.ones(3))
        >>> {name: group.shape for name, group in units.select("b").groups.items()}
        {'b': (4,)}
    """

    groups: dict[str, Group]
    left_out: dict[str, str]
    _all: dict[str, Group]
    _apply_fn: Callable[..., Any]

    def select(self, *patterns: str) -> "Units":
        """The groups whose names these patterns take, as in `rates`. They may be residual streams too."""
        chosen = assign("select", patterns, list(self._all), "group of units")
        return dataclasses.replace(
            self, groups={x.name: x for x, hit in zip(self._all.values(), chosen, strict=True) if hit}
        )

    def measure(self, fn: Callable[[Group, jax.Array], Any], params: Any, inputs: Any) -> dict[str, Any]:
        """Runs the model, and gives `fn` each group with its activations, as (*layers, rows, units)."""
        arrays, treedefs = _arrays((params, inputs)), []

        def measured(*values: Any) -> list[Any]:
            # The batch need not be the size that the units were found with, so they are found anew.
            closed, groups, _ = _analyse(self._apply_fn, params, inputs)
            groups = {group.name: group for group in groups if group.name in self.groups}
            if {name: x.shape for name, x in groups.items()} != {name: x.shape for name, x in self.groups.items()}:
                raise ValueError("These parameters and inputs give other units than `find_units` found. Call it again.")
            kept = run(closed, values, {tap.place for group in groups.values() for tap in group.taps})[1]
            flat, treedef = jax.tree.flatten([fn(group, as_matrix(group, kept)) for group in groups.values()])
            treedefs.append((list(groups), treedef))
            return flat

        flat = _RUN(trace(measured, *arrays.values()), *jax.lax.stop_gradient(list(arrays.values())))
        return dict(zip(treedefs[0][0], treedefs[0][1].unflatten(flat), strict=True))

    def __repr__(self) -> str:
        def layers(parts: Any) -> str:
            names = list(dict.fromkeys(part.path.rpartition("/")[0] or part.path for part in parts))
            return ", ".join(names[:3] + [f"and {len(names) - 3} more"] * (len(names) > 3))

        rows = [("group", "size", "kind", "selected", "read by")]
        for name, group in self._all.items():
            size, selected = " x ".join(map(str, group.shape)), "yes" if name in self.groups else "no"
            rows.append((name, size, group.kind, selected, layers(group.outgoing)))
        total = sum(math.prod(group.shape) for group in self.groups.values())
        notes = [f"Left out {name}: {reason}." for name, reason in self.left_out.items()]
        return "\n".join([*text_table(rows), f"{total:,} units are selected.", *notes])


def find_units(apply_fn: Callable[..., Any], params: Any, *inputs: Any) -> Units:
    """Finds a model's hidden units by tracing it. It needs only shapes, and no change to the model.

    A group of units is an axis that some weights produce and others read, and that reaches neither the inputs nor
    the outputs. It is named by the path of the layer that first produces it. Residual streams are found too, but
    are not selected. An operation that we have no rule for is never guessed at: its units are left out.

    Args:
        apply_fn: The model, called as `apply_fn(params, *inputs)`.
        params: Its parameters, or their shapes from `jax.eval_shape`.
        *inputs: An example of its inputs, with any batch size.

    Returns:
        The units. Print them to check what was found, and what was left out and why.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"hidden": {"w": jnp.ones((3, 5))}, "head": {"w": jnp.ones((5, 2))}}
        >>> find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]["w"]) @ p["head"]["w"], params, jnp.ones((8, 3)))
        group   size  kind   selected  read by
        hidden  5     units  yes       head
        5 units are selected.
    """
    if not callable(apply_fn):
        raise TypeError(f"`apply_fn` is a {type(apply_fn).__name__}. The order is (apply_fn, params, *inputs).")
    _, groups, left_out = _analyse(apply_fn, params, inputs)
    named = {group.name: group for group in groups}
    return Units({name: group for name, group in named.items() if group.kind != "residual"}, left_out, named, apply_fn)


def _arrays(tree: Any) -> dict[int, Any]:
    return {at: leaf for at, leaf in enumerate(jax.tree.leaves(tree)) if isinstance(leaf, ARRAY_TYPES)}


def _analyse(apply_fn: Callable[..., Any], params: Any, inputs: Any) -> tuple[Any, list[Group], dict[str, str]]:
    """The model's jaxpr, from the arrays among `params` and `inputs`; its groups; and what was left out."""
    arrays, paths = _arrays((params, inputs)), paths_of(params)

    def model(*values: Any) -> list[Any]:
        own_params, own_inputs = with_leaves((params, inputs), dict(zip(arrays, values, strict=True)))
        return list(_arrays(apply_fn(own_params, *own_inputs)).values())

    closed = jax.make_jaxpr(model)(*arrays.values())
    leaves, reads = _follow_model(closed, arrays, paths, set())
    # That shows which leaves are the stacks of a scan that has no skip connection.
    if stacks := {at for at, (_, axes) in leaves.items() if axes and CHAINED in axes[0].root.marks}:
        scanned = {axis.root for read in reads for axis in read.scans}
        leaves, reads = _follow_model(closed, arrays, paths, {at for at in stacks if leaves[at][1][0].root in scanned})
    return closed, *find_groups(leaves, reads)


def _follow_model(closed: Any, arrays: dict[int, Any], paths: list[str], stacks: set[int]) -> Any:
    """Each weight's path and axes, and the model's reads. Each layer of `stacks` counts as a leaf too."""
    values, leaves, reads, numbers = [], {}, [], itertools.count(max(arrays) + 1)

    def leaf(number: int, path: str, shape: tuple[int, ...], *stack: Axis) -> Value:
        axes, own = tuple(map(Axis, shape)), frozenset([number])
        leaves[number] = path, (*stack, *axes)
        return Value(shape, axes, leaves=own, factors=own, is_leaf=True)

    for at, array in arrays.items():
        value = Value(shape := array.shape, tuple(map(Axis, shape)), is_active=at >= len(paths))
        if value.is_active:
            mark(value.axes, VISIBLE)
        elif is_weight(array):
            turns = [Axis(shape[0], only=turn) for turn in range(shape[0])] if at in stacks else []
            layers = tuple(leaf(next(numbers), paths[at], shape[1:], turn) for turn in turns)
            value = leaf(at, paths[at], shape)._replace(layers=layers)
        values.append(value)
    use_whole(outputs := follow(closed, values, reads))
    for output in outputs:
        mark(output.axes, VISIBLE)
        settle(output)
    return leaves, reads
