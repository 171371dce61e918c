"""What a leaf is, as far as its name, its shape and its neighbours tell."""

import re
from collections.abc import Mapping
from typing import Literal

Shape = tuple[int, ...]
# A "gain" and a "variance" start at one. A "scale" may start at one, at zero or at anything else.
Role = Literal["kernel", "bias", "adapter", "gain", "scale", "mean", "variance", "embedding", "unknown"]

_BIASES = ("bias", "b", "offset")
_KERNEL = re.compile(r"kernel|[wW]|(\w+_)?weight|weight_(v|orig|(ih|hh|hr)\w*)")
_EMBEDDING = re.compile(r"embed|emb[sd]?(?![a-z])[^./]*([./]weight)?$|\bw[tp]e\b|(\bshared|_bias)[./]weight$")
_ADAPTER = re.compile(r"(lora|adapter)[_./]?(b|up)(?![a-z])")


def split_name(path: str) -> tuple[str, str]:
    """A path's layer, with the separator that ends it, and its last segment."""
    at = max(path.rfind("/"), path.rfind(".")) + 1
    return path[:at], path[at:]


def is_kernel_name(path: str) -> bool:
    """Whether a leaf has one of the names that frameworks give to kernels. PyTorch gives them to much else too."""
    return _KERNEL.fullmatch(split_name(path)[1]) is not None


def is_embedding(path: str) -> bool:
    """Whether this leaf is named as a table of embeddings."""
    return split_name(path)[1] not in ("kernel", "w") and _EMBEDDING.search(path.lower()) is not None


def bias_beside(path: str, shapes: Mapping[str, Shape]) -> Shape | None:
    """The shape of the bias in this leaf's layer."""
    layer, name = split_name(path)
    paths = [layer + bias for bias in (name.replace("weight", "bias"), *_BIASES, "beta") if bias != name]
    return next((shapes[x] for x in paths if x in shapes and _is_bias(x, shapes)), None)


def role_of(path: str, shapes: Mapping[str, Shape]) -> Role:
    """`shapes` has every weight of the tree."""
    (layer, name), shape = split_name(path), shapes[path]
    if name in ("mean", "running_mean", "moving_mean"):
        return "mean"
    if name in ("var", "running_var", "moving_variance"):
        return "variance"
    if _is_bias(path, shapes):
        return "bias"
    if _ADAPTER.search(path.lower()):
        return "adapter"
    bias = bias_beside(path, shapes)
    if (name in ("weight", "gamma") and bias == shape) or (name == "weight" and len(shape) == 1):
        return "gain"
    is_norm = name == "weight" and bias is None and "norm" in split_name(layer[:-1])[1].lower()
    if is_norm or name in ("scale", "gamma", "weight_g"):
        return "scale"
    if "batch_stats" in path.split("/") or len(shape) < 2 or name in ("bias", "offset"):
        return "unknown"
    if is_embedding(path) and (name != "weight" or (bias is None and len(shape) == 2)):
        return "embedding"
    return "kernel" if len(shape) == 2 or is_kernel_name(path) or bias is not None else "unknown"


def _is_bias(path: str, shapes: Mapping[str, Shape]) -> bool:
    (layer, name), shape = split_name(path), shapes[path]
    if name not in _BIASES:
        partner = "gamma" if name == "beta" else name.replace("bias", "weight")
        return partner != name and layer + partner in shapes
    if len(shape) < 2:
        return True
    # The biases of a stack, of attention heads or of a convolution have several axes. So has a matrix named `b`.
    others = {path: other for path, other in shapes.items() if split_name(path)[0] == layer and path != layer + name}
    is_vector = sum(size > 1 for size in shape) < 2
    return any(
        len(other) > len(shape)
        or (is_vector and is_kernel_name(path))
        or (other == shape and split_name(path)[1] in ("scale", "weight", "gamma"))
        for path, other in others.items()
    )
