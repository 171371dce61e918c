"""Decides what an initializer that sees only a shape means for a leaf, and refuses where the scale is in doubt.

Each refusal ends with an entry for `initializers` or `rates` that gives the right result.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, NoReturn

from wr_jax._select.roles import Role, Shape, bias_beside, is_kernel_name, role_of, split_name

Axes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
DEFAULT_AXES: Axes = (-2,), (-1,), ()
_ZEROS, _ONES, _SMALL = (f"jax.nn.initializers.{name}" for name in ("zeros", "ones", "normal(0.02)"))


class Kind(NamedTuple):
    """What is known of an initializer.

    Attributes:
        scale: What decides its values: a whole "tree" of them, a "constant", a "spread" that it was given, the "fans"
            of the shape, or a "function" of the user's.
        axes: For "fans", its `in_axis`, `out_axis` and `batch_axis`.
        is_torch: Whether it is inside `torch_layout`.
    """

    scale: Literal["tree", "constant", "spread", "fans", "function"]
    axes: Axes = DEFAULT_AXES
    is_torch: bool = False


# The initializer as it is; a constant in its place; or the initializer on a kernel whose outputs are this axis, and
# whose inputs are the other of the first two.
Use = Literal["as it is", "zeros", "ones", 0, 1]

_DOUBTS: dict[Role, tuple[str, str]] = {
    "gain": ("it is a norm's gain", _ONES),
    "scale": ("it is a norm's scale, which may start at one or at zero", _ONES),
    "mean": ("it holds batch statistics", _ZEROS),
    "variance": ("it holds batch statistics", _ONES),
    "embedding": ("it is an embedding, whose spread does not follow from its shape", _SMALL),
    "unknown": ("it is a vector or buffer whose name does not say what it is for", "initializer"),
}


def use_of(kind: Kind, patterns: Sequence[str], path: str, shapes: Mapping[str, Shape]) -> Use:
    """How the initializer under these equal `patterns` serves the leaf at `path`."""
    if kind.scale == "tree" or not path:
        return 0 if kind.is_torch and len(shapes[path]) > 1 else "as it is"
    role, name = role_of(path, shapes), split_name(path)[1]
    is_exact = any(re.split("[./]", pattern) == re.split("[./]", path) for pattern in patterns)
    is_named = any(split_name(pattern)[1] == name for pattern in patterns)
    # `**/scale` takes only scales, but `**/weight` takes kernels, gains and embeddings alike.
    is_meant = is_exact or (is_named and not is_kernel_name(path))
    if role == "kernel" or (kind.is_torch and is_exact and role in ("embedding", "unknown") and len(shapes[path]) > 1):
        return (_torch_kernel if kind.is_torch else _kernel)(kind, path, shapes, is_exact)
    if role in ("bias", "adapter"):
        return "as it is" if is_meant and not kind.is_torch else "zeros"
    if kind.is_torch and role in ("gain", "variance", "mean"):
        return "zeros" if role == "mean" else "ones"
    if role == "embedding":
        is_stated = kind.scale in ("constant", "spread") or (is_meant and kind != Kind("fans", is_torch=kind.is_torch))
    elif role == "unknown":
        is_stated = is_meant
    else:
        is_stated = (is_named and kind.scale == "constant") or (is_meant and kind.scale == "function")
    if (is_stated or is_exact) and (role == "embedding" or not kind.is_torch):
        return "as it is"
    reason, initializer = _DOUBTS[role]
    is_torch_name = name in ("weight", "running_mean", "running_var") and role in ("gain", "mean", "variance")
    torch = "For PyTorch's names, wrap the initializer in `wr.torch_layout`. " * is_torch_name
    keep = f"To keep the leaf, add `{{{path!r}: 0}}` to `rates`. "
    _refuse(path, shapes, reason, f"{keep}{torch}To reset it, add {_entry(path, initializer)} or the like")


def _kernel(kind: Kind, path: str, shapes: Mapping[str, Shape], is_exact: bool) -> Use:
    is_stated = is_exact and (kind.axes != DEFAULT_AXES or kind.scale == "function")
    if kind.scale in ("constant", "spread") or is_stated:
        return "as it is"
    if reason := doubt_about_axes(kind.axes, path, shapes, is_exact):
        _refuse(path, shapes, reason, _layouts(path, shapes))
    return "as it is"


def doubt_about_axes(axes: Axes, path: str, shapes: Mapping[str, Shape], is_exact: bool = False) -> str | None:
    """Why these may not be the axes of this kernel. `is_exact` says that the user named it by its whole path."""
    shape, bias = shapes[path], bias_beside(path, shapes) if is_kernel_name(path) or len(shapes[path]) > 2 else None
    every = [at for group in axes for at in group]
    if len({at % len(shape) for at in every if -len(shape) <= at < len(shape)}) < len(every):
        return "the axes that were given do not fit it"
    fits = bias is not None and math.prod(bias) == math.prod(shape[at] for at in axes[1] + axes[2])
    if bias is not None and not fits and (len(shape) > 2 or math.prod(bias) in shape):
        return f"its bias, of shape {bias}, shows another layout"
    if axes != DEFAULT_AXES:
        return None
    if "weight" in split_name(path)[1]:
        is_clear = len(shape) == 2 and (is_exact if shape[0] == shape[1] else fits)
        return None if is_clear else "a leaf named `weight` is usually laid out (out, in), the reverse of JAX's default"
    if is_exact or len(shape) == 2 or (len(shape) > 3 and (bias == shape[-1:] or _is_convolution(path, shape, bias))):
        return None
    if len(shape) == 3:
        return "a rank-3 kernel may be a convolution, an attention projection or a stack of layers"
    return f"with no bias of shape {shape[-1:]} beside it, it may be a convolution or a stack of layers"


def _is_convolution(path: str, shape: Shape, bias: Shape | None) -> bool:
    layer = split_name(split_name(path)[0][:-1])[1].lower()
    is_named = "conv" in layer and "transpose" not in layer and (bias is None or math.prod(bias) == shape[-1])
    return is_named and len(shape) == 4 and shape[0] == shape[1] <= shape[3]


def _torch_kernel(kind: Kind, path: str, shapes: Mapping[str, Shape], is_exact: bool) -> Use:
    shape, bias = shapes[path], bias_beside(path, shapes)
    if not (is_exact or is_kernel_name(path)):
        advice = f"To keep the leaf, add `{{{path!r}: 0}}` to `rates`. If it is a kernel, add {_torch_entry(path)}"
        _refuse(path, shapes, "its name is not that of a kernel", advice)
    if kind.scale in ("constant", "spread"):
        return "as it is"
    if split_name(path)[1] == "kernel" and not is_exact:
        _refuse(path, shapes, "a leaf named `kernel` is usually in JAX's layout", _layouts(path, shapes))
    # GPT-2's `Conv1D` and transposed convolutions are (in, out, ...).
    for axis in (0, 1):
        if bias is None or bias[:1] == (math.prod(bias),) == (shape[axis],):
            return axis
    _refuse(path, shapes, f"its bias, of shape {bias}, shows another layout", _layouts(path, shapes))


def _layouts(path: str, shapes: Mapping[str, Shape]) -> str:
    """Advice: an entry for each layout that the leaf and its bias allow."""
    shape, n, bias = shapes[path], len(shapes[path]), bias_beside(path, shapes)
    first, stack = "weight" in split_name(path)[1], tuple(range(n - 3))
    layouts: dict[str, tuple[tuple[int, ...], ...]] = {"(..., in, out)": ((n - 2,), (n - 1,), ())}
    if n > 2:
        layouts["a stack of those"] = (n - 2,), (n - 1,), (0,)
        layouts["(in, heads, size)"] = (n - 3,), (n - 2, n - 1), stack
        layouts["(heads, size, out)"] = (n - 3, n - 2), (n - 1,), stack
        layouts["(..., out, in)"] = (n - 1,), (n - 2,), ()
        layouts["a stack of (out, in, ...)"] = (2,), (1,), (0,)
    sizes = {name: math.prod(shape[at] for at in axes[1] + axes[2]) for name, axes in layouts.items()}
    entries = {name: _entry(path, f"wr.he_normal({_keywords(axes)})") for name, axes in layouts.items()}
    torch = {"PyTorch's (out, in, ...)": _torch_entry(path)}
    entries, sizes = torch | entries if first else entries | torch, sizes | dict.fromkeys(torch, shape[0])
    allowed = [name for name in entries if bias is not None and sizes[name] == math.prod(bias)] or list(entries)
    if first and bias is None:  # Without a bias to say otherwise, these are the two in use.
        allowed = allowed[:2]
    choices = "; ".join(f"for {name}, {entries[name]}" for name in allowed)
    return f"Say which layout it has, here or under a pattern for all such leaves: {choices}"


def _keywords(axes: Sequence[tuple[int, ...]]) -> str:
    named = zip(("in_axis", "out_axis", "batch_axis"), axes, strict=True)
    return ", ".join(f"{name}={group[0] if len(group) == 1 else group}" for name, group in named if group)


def _entry(path: str, initializer: str) -> str:
    return f"`{{{path!r}: {initializer}}}`"


def _torch_entry(path: str) -> str:
    return _entry(path, "wr.torch_layout(wr.he_normal())")


def _refuse(path: str, shapes: Mapping[str, Shape], reason: str, advice: str) -> NoReturn:
    raise ValueError(
        f"`initializers` covers {path!r}, of shape {shapes[path]}, but using it there would be a guess: {reason}. "
        f"If you have the model's own initialisation, use `wr.from_init`. {advice}."
    )


def check_weight_norms(selected: Sequence[str], ignored: Sequence[str]) -> None:
    """Linen's `WeightNorm` keeps a layer's gain outside the layer, where a pattern for the layer does not reach."""
    for path in ignored:
        segments = path.removesuffix("/scale").split("/") if path.endswith("/kernel/scale") else []
        for at in range(len(segments) - 2):
            if (kernel := "/".join(segments[:at] + segments[at + 1 :])) in selected:
                raise ValueError(
                    f"`rates` takes {kernel!r}, but not its gain {path!r}, which decides its size. Add "
                    f"`{{{path!r}: 1.0}}` to `rates`, with the rate of the kernel, or with 0 to keep the gain."
                )
