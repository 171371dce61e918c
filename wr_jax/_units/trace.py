"""Follows every axis through a jaxpr, with one rule for each kind of primitive.

A primitive with no rule is never guessed at. Its operands' axes are marked with the reason, and their units left out.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from wr_jax._units.axes import Axis, atoms, concatenated, cut, factored, has_view, mark, merged, tie

# Marks that are facts. Any other is a reason to leave an axis out.
READ, RESIDUAL, HEAD, VISIBLE = FACTS = "read", "residual", "head", "an input or output"
CHAINED = "it passes from one layer of a `scan` to the next, and their weights are changed or used outside it"

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex conj
    convert_element_type copy copy_p cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag
    integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul name ne neg nextafter not one_minus_square or
    pow pvary real reduce_precision rem reshard round rsqrt select_n sharding_constraint sign sin sinh sqrt square
    stop_gradient sub tan tanh xor
"""
_KEEPS_VALUE = "convert_element_type copy copy_p name pvary reduce_precision reshard sharding_constraint"
_CALLS = "checkpoint closed_call custom_jvp_call custom_vjp_call eval_jaxpr jit remat remat2"


class Value(NamedTuple):
    """What is known of an array.

    Attributes:
        axes: None for an axis along which it is constant or broadcast, and which therefore ties nothing.
        leaves: If it is computed from weights and constants alone, the positions of those weights.
        factors: The weights among those where a zero gives a zero here.
        is_active: Whether it depends on the inputs.
        reduced: Axes that it is a sum or maximum over. In a norm, it then meets an array that has them again.
        product: The read whose result it is, as yet without a bias.
        is_leaf: Whether it is one leaf of the weights, at most cast or rearranged.
        layers: If it is a stack whose layers must be followed one by one, each of them.
    """

    shape: tuple[int, ...]
    axes: tuple[Axis | None, ...]
    leaves: frozenset[int] = frozenset()
    factors: frozenset[int] = frozenset()
    is_active: bool = False
    reduced: tuple[Axis, ...] = ()
    product: "Read | None" = None
    is_leaf: bool = False
    layers: tuple["Value", ...] = ()

    @property
    def is_weight(self) -> bool:
        """Whether it depends on weights, but not on the inputs."""
        return bool(self.leaves) and not self.is_active

    def filled(self) -> list[Axis]:
        """Its axes, with a new one for each None."""
        return [axis or Axis(size) for axis, size in zip(self.axes, self.shape, strict=True)]


@dataclasses.dataclass(eq=False)
class Read:
    """A product of activations and weights.

    Attributes:
        place: The equation's number in each jaxpr on the way to it, and then the activations' number in it.
        scans: The leading axes of the scans around it.
        contracted: The axes that it sums over.
        batch: Those that both sides share.
        produced: The weights' other axes.
        is_dense: Whether it is a dot product with a leaf as it is.
        biases: The weights that are added straight to its result, perhaps scaled.
        plain_biases: Those that are not scaled.
    """

    place: tuple[int, ...]
    scans: tuple[Axis, ...]
    activations: Value
    weights: Value
    contracted: Sequence[Axis]
    batch: Sequence[Axis]
    produced: Sequence[Axis]
    is_dense: bool = False
    biases: frozenset[int] = frozenset()
    plain_biases: frozenset[int] = frozenset()


class Step(NamedTuple):
    """An equation, as a rule sees it."""

    name: str
    params: dict[str, Any]
    inputs: list[Value]
    shapes: list[tuple[int, ...]]
    place: tuple[int, ...]
    scans: tuple[Axis, ...]
    reads: list[Read]

    def result(self, axes: Sequence[Axis | None], number: int = 0, **facts: Any) -> Value:
        """An output with these axes, which depends on all the inputs."""
        is_active = any(x.is_active for x in self.inputs)
        leaves = frozenset() if is_active else frozenset().union(*[x.leaves for x in self.inputs])
        reduced = tuple(dict.fromkeys(axis for x in self.inputs for axis in x.reduced))
        return Value(self.shapes[number], tuple(axes), leaves, frozenset(), is_active, reduced)._replace(**facts)

    def moved(self, axes: Sequence[Axis | None], number: int = 0) -> Value:
        """An output that only rearranges the first input."""
        x = self.inputs[0]
        return self.result(axes, number, factors=x.factors, product=x.product, is_leaf=x.is_leaf)

    def block(self, axes: Sequence[Axis | None], verb: str = "mixes") -> None:
        """Leaves out the units along these axes."""
        mark(axes, f"`{self.name}` {verb} its units")

    def tied(self, axes: Sequence[Axis | None]) -> Axis | None:
        """One axis for several of the same size."""
        first, *rest = [axis for axis in axes if axis is not None] or [None]
        for axis in rest:
            if first is not None and axis is not None and not tie(first, axis):
                self.block([first, axis], "cannot line up")
        return first


def follow(jaxpr: Any, inputs: Sequence[Value], reads: list[Read], place: Any = (), scans: Any = ()) -> list[Value]:
    """The outputs of a jaxpr. Appends each product with weights to `reads`."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def value(var: Any) -> Value:
        return constant(var) if type(var) is Literal or var not in known else known[var]

    for number, equation in enumerate(jaxpr.eqns):
        name, shapes = equation.primitive.name, [constant(var).shape for var in equation.outvars]
        step = Step(name, equation.params, list(map(value, equation.invars)), shapes, (*place, number), scans, reads)
        if (rule := _RULES.get(name, _no_rule)) not in (_call, _scan):
            use_whole(step.inputs)
        known.update(zip(equation.outvars, rule(step), strict=True))
    return list(map(value, jaxpr.outvars))


def constant(var: Any) -> Value:
    """An array that depends on neither weights nor inputs."""
    shape = getattr(var.aval, "shape", ())
    return Value(shape, (None,) * len(shape))


def settle(value: Value) -> None:
    """A reduction that has come this far is no norm: through it, every unit reaches what follows."""
    mark(value.reduced, "its units are summed or pooled together")


def use_whole(values: Sequence[Value]) -> None:
    """A stack that is used as one array cannot be followed layer by layer as well."""
    mark([axis for x in values for layer in x.layers for axis in layer.axes], CHAINED)


def body_of(params: dict[str, Any]) -> Any:
    """The jaxpr that a call or a scan runs."""
    return params["call_jaxpr"] if "call_jaxpr" in params else params["jaxpr"]


def scan_layout(body: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, int]:
    """Where a scan's carry starts and ends among its inputs, given their shapes and those of its outputs."""
    end = sum(len(shape) == len(constant(var).shape) for shape, var in zip(inputs, body.invars, strict=True))
    carries = sum(len(shape) == len(constant(var).shape) for shape, var in zip(outputs, body.outvars, strict=True))
    return end - carries, end


def _no_rule(step: Step) -> list[Value]:
    for x in step.inputs:
        mark([*x.axes, *x.reduced], f"there is no rule for `{step.name}`")
    return [step.result((None,) * len(shape), at) for at, shape in enumerate(step.shapes)]


def _elementwise(step: Step) -> list[Value]:
    operands = [x for x in step.inputs if x.shape]
    is_sum, axes = step.name in ("add", "add_any", "sub"), []
    for at, size in enumerate(step.shapes[0]):
        along = [x.axes[at] if x.shape[at] == size else None for x in operands]
        if is_sum and len(operands) == 2 and all(x.is_active and not x.reduced for x in operands) and all(along):
            # A skip connection adds, to units that some layer has read, others that are new.
            apart = set(atoms(along[:1])) ^ set(atoms(along[1:]))
            mark([atom for atom in apart if READ in atom.marks], RESIDUAL)
        axes.append(step.tied(along))
    result = step.result(axes)
    if result.reduced:
        present = set(atoms(axes))
        result = result._replace(reduced=tuple(x for x in result.reduced if not present.issuperset(atoms([x]))))
    if step.name in [*_KEEPS_VALUE.split(), "mul", "neg", "div"]:
        factors = [x.factors for x in step.inputs[: 1 if step.name == "div" else None]]
        result = result._replace(factors=frozenset().union(*factors) if result.is_weight else frozenset())
    if step.name in _KEEPS_VALUE.split():
        result = result._replace(product=step.inputs[0].product, is_leaf=step.inputs[0].is_leaf)
    for x, other in zip(step.inputs, step.inputs[::-1], strict=True):
        if x.product and step.name == "add" and other.is_weight:
            x.product.biases |= other.factors
            x.product.plain_biases |= other.leaves if other.is_leaf else set()
    return [result]


def _product(
    step: Step, contracted: list[Any], batch: list[Any], free: list[list[Any]], axes: list[Any]
) -> list[Value]:
    """What a dot product and a convolution share. `free` has each side's own axes."""
    for x in step.inputs:
        settle(x)
    sides = [at for at, x in enumerate(step.inputs) if x.is_weight]
    if len(sides) != 1:
        mark(contracted, "a product that has no weights of `params` on just one side sums over its units")
        mark(batch if all(x.is_active for x in step.inputs) else [], HEAD)
        return [step.result(axes, reduced=())]
    weights, activations = step.inputs[sides[0]], step.inputs[1 - sides[0]]
    place, is_dense = (*step.place, 1 - sides[0]), step.name == "dot_general" and weights.is_leaf
    step.reads.append(Read(place, step.scans, activations, weights, contracted, batch, free[sides[0]], is_dense))
    mark(contracted, READ)
    return [Value(step.shapes[0], tuple(axes), is_active=True, product=step.reads[-1])]


def _dot(step: Step) -> list[Value]:
    sides = [x.filled() for x in step.inputs]
    summed, shared = step.params["dimension_numbers"]
    contracted, batch = (
        [step.tied([sides[0][i], sides[1][j]]) for i, j in zip(*x, strict=True)] for x in (summed, shared)
    )
    free = [[x for at, x in enumerate(sides[side]) if at not in (*summed[side], *shared[side])] for side in (0, 1)]
    return _product(step, contracted, batch, free, batch + free[0] + free[1])


def _convolution(step: Step) -> list[Value]:
    if step.params["batch_group_count"] > 1:
        return _no_rule(step)
    # Each in the order (examples or outputs, features, *space).
    *orders, out_order = step.params["dimension_numbers"]
    image, kernel = ([x.filled()[at] for at in order] for x, order in zip(step.inputs, orders, strict=True))
    step.block(image[2:] + kernel[2:], "slides over")
    (group, inputs), (kernel_group, outputs) = (
        factored(x, step.params["feature_group_count"]) for x in (image[1], kernel[0])
    )
    if inputs.size == outputs.size == 1:  # Depthwise, which is as a scale for each channel.
        group = kernel_group = step.tied([image[1], kernel[0]]) or group
    axes = {out_order[0]: image[0], out_order[1]: kernel[0]}
    contracted, batch = [step.tied([inputs, kernel[1]])], [step.tied([group, kernel_group])]
    return _product(step, contracted, batch, [[image[0]], [outputs]], [axes.get(at) for at in range(len(image))])


def _broadcast(step: Step) -> list[Value]:
    x, shape = step.inputs[0], step.shapes[0]
    kept = {to: axis for to, axis, n in zip(step.params["broadcast_dimensions"], x.axes, x.shape, strict=True) if n > 1}
    return [step.moved([kept.get(at) for at in range(len(shape))])]


def _transpose(step: Step) -> list[Value]:
    return [step.moved([step.inputs[0].axes[at] for at in step.params["permutation"]])]


def _reshape(step: Step) -> list[Value]:
    x, axes = step.inputs[0], []
    if 0 in x.shape:
        return [step.moved([None] * len(step.shapes[0]))]
    order = (step.params.get("dimensions") if step.name == "reshape" else None) or range(len(x.shape))
    rest, waiting = Axis(1), [x.filled()[at] for at in order]
    for size in step.shapes[0]:
        while rest.size % size:
            rest = merged(rest, waiting.pop(0))
        axis, rest = factored(rest, size)
        axes.append(axis)
    known = set(atoms(x.axes))
    return [step.moved([None if known.isdisjoint(atoms([axis])) else axis for axis in axes])]


def _reduce(step: Step) -> list[Value]:
    x, over = step.inputs[0], step.params["axes"]
    reduced = (*x.reduced, *[axis for at, axis in enumerate(x.axes) if at in over and axis])
    # A group norm's statistics may straddle the parts of a concatenation, and then say nothing of them.
    axes = [None if axis and has_view(axis) else axis for at, axis in enumerate(x.axes) if at not in over]
    return [step.result(axes, reduced=reduced)]


def _keeping(is_kept: Callable[[Step, int], bool]) -> Callable[[Step], list[Value]]:
    """The rule of a primitive that leaves some axes of its first input as they are, and mixes along the rest."""

    def rule(step: Step) -> list[Value]:
        axes = step.inputs[0].axes
        step.block([axis for at, axis in enumerate(axes) if not is_kept(step, at)])
        kept = [axis if is_kept(step, at) else None for at, axis in enumerate(axes)]
        return [step.moved(kept) if step.name == "rev" else step.result(kept)]  # A transposed convolution flips.

    return rule


def _is_whole(step: Step, at: int) -> bool:
    return step.inputs[0].shape[at] == step.shapes[0][at]


def _is_not_pooled(step: Step, at: int) -> bool:
    return _is_whole(step, at) and step.params["window_dimensions"][at] == 1 and not any(step.params["padding"][at])


def _piece(step: Step, axis: Axis | None, start: int, stop: int) -> Axis | None:
    head = axis and cut(axis, stop)
    if piece := head and cut(head[0], start):
        return piece[1]
    return step.block([axis], "cuts across")


def _slice(step: Step) -> list[Value]:
    x, params = step.inputs[0], step.params
    columns = zip(
        x.axes, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(x.axes), strict=True
    )
    axes = [_piece(step, x, a, b) if stride == 1 else step.block([x], "skips some of") for x, a, b, stride in columns]
    return [step.moved(axes)]


def _split(step: Step) -> list[Value]:
    axes, at, outputs, start = list(step.inputs[0].axes), step.params["axis"], [], 0
    for number, shape in enumerate(step.shapes):
        size = shape[at] if step.name == "split" else 1
        piece = _piece(step, axes[at], start, start := start + size)
        outputs.append(step.moved(axes[:at] + [piece] * (step.name == "split") + axes[at + 1 :], number))
    return outputs


def _concatenate(step: Step) -> list[Value]:
    along = step.params["dimension" if step.name == "concatenate" else "axis"]
    axes = [
        step.tied(each) if at != along or step.name == "stack" else None
        for at, each in enumerate(zip(*[x.axes for x in step.inputs], strict=True))
    ]
    if step.name == "stack":
        axes.insert(along, None)
    else:
        axes[along] = concatenated(x.filled()[along] for x in step.inputs)
    return [step.result(axes, factors=frozenset().union(*[x.factors for x in step.inputs]))]


def _pad(step: Step) -> list[Value]:
    def padded(axis: Axis | None, low: int, high: int, interior: int) -> Axis | None:
        if interior or min(low, high) < 0:
            return step.block([axis])
        return axis and concatenated([Axis(low), axis, Axis(high)])

    return [
        step.result(
            [padded(x, *each) for x, each in zip(step.inputs[0].axes, step.params["padding_config"], strict=True)]
        )
    ]


def _tile(step: Step) -> list[Value]:
    pairs = zip(step.inputs[0].axes, step.params["reps"], strict=True)
    return [step.moved([axis and merged(Axis(count), axis) for axis, count in pairs])]


def _gather(step: Step) -> list[Value]:
    (table, indices), numbers = step.inputs, step.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    whole = [
        at not in numbers.start_index_map and n == table.shape[at] for at, n in enumerate(step.params["slice_sizes"])
    ]
    step.block([x for at, x in enumerate(table.axes) if not whole[at] and at not in numbers.operand_batching_dims])
    step.block(indices.axes[-1:])
    kept, examples = (
        [x if whole[at] else None for at, x in enumerate(table.axes) if at not in dropped],
        list(indices.axes),
    )
    for i, j in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        examples[j] = step.tied([table.axes[i], examples[j]])
    if table.is_weight and indices.is_active:  # An embedding.
        step.reads.append(Read((*step.place, 1), step.scans, indices, table, [], [], [x for x in kept if x]))
    return [
        step.result([(kept if at in numbers.offset_dims else examples).pop(0) for at in range(len(step.shapes[0]))])
    ]


def _call(step: Step) -> list[Value]:
    return follow(body_of(step.params), step.inputs, step.reads, step.place, step.scans)


def _scan(step: Step) -> list[Value]:
    start, end = scan_layout(body := body_of(step.params), [x.shape for x in step.inputs], step.shapes)
    stacked = step.inputs[end:]
    if {bool(x.layers) for x in stacked if x.is_weight} == {True}:
        return _layer_by_layer(step, start, end)
    use_whole(step.inputs[start:])
    layers = step.tied([x.axes[0] for x in stacked]) or Axis(step.params["length"])
    # A carry may depend on the inputs from the second turn on.
    carry = [Value(x.shape, tuple(x.filled()), is_active=True, reduced=x.reduced) for x in step.inputs[start:end]]
    inputs = [*step.inputs[:start], *carry, *map(_any_layer, stacked)]
    outputs = follow(body, inputs, step.reads, step.place, (*step.scans, layers))
    use_whole(outputs)
    for before, after in zip(carry, outputs, strict=False):
        settle(after)
        for a, b in zip(before.axes, after.axes, strict=True):
            if any(x.is_weight for x in stacked) and (apart := set(atoms([a])) ^ set(atoms([b]))):
                mark([*apart, layers], CHAINED)
            step.tied([a, b])
    ys = [
        y._replace(shape=(layers.size, *y.shape), axes=(layers, *y.axes), product=None) for y in outputs[len(carry) :]
    ]
    return carry + ys


def _any_layer(stack: Value) -> Value:
    return stack._replace(shape=stack.shape[1:], axes=stack.axes[1:], layers=())


def _layer_by_layer(step: Step, start: int, end: int) -> list[Value]:
    """With no skip connection, each layer of a scan has units of its own, which the next one reads."""
    length, carry, stacked, ys = step.params["length"], step.inputs[start:end], step.inputs[end:], []
    mark([axis for x in stacked if x.layers for axis in x.axes], CHAINED)
    step.block([x.axes[0] for x in stacked])
    for at in range(length)[:: -1 if step.params["reverse"] else 1]:
        inputs = [*step.inputs[:start], *carry, *[x.layers[at] if x.layers else _any_layer(x) for x in stacked]]
        outputs = follow(body_of(step.params), inputs, step.reads, step.place, (*step.scans, Axis(length, only=at)))
        use_whole(outputs)
        carry, ys = outputs[: end - start], [*ys, outputs[end - start :]]
    for y in [y for turn in ys for y in turn]:
        step.block([*y.axes, *y.reduced], "stacks")
    return carry + [step.result((None,) * len(x), at) for at, x in enumerate(step.shapes) if at >= len(carry)]


def _for(names: str, rule: Callable[[Step], list[Value]]) -> dict[str, Callable[[Step], list[Value]]]:
    return dict.fromkeys(names.split(), rule)


_RULES = {
    **_for(_ELEMENTWISE, _elementwise),
    **_for(_CALLS, _call),
    **_for("reshape squeeze", _reshape),
    **_for("reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin", _reduce),
    **_for("reduce_window_sum reduce_window_max reduce_window_min", _keeping(_is_not_pooled)),
    **_for("cumsum cumprod cummax cummin cumlogsumexp", _keeping(lambda step, at: at != step.params["axis"])),
    **_for("split unstack", _split),
    **_for("concatenate stack", _concatenate),
    "rev": _keeping(lambda step, at: at not in step.params["dimensions"]),
    "dynamic_slice": _keeping(_is_whole),
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "tile": _tile,
    "gather": _gather,
    "scan": _scan,
}
