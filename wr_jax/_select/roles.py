"""What a leaf is, as far as its name and shape tell."""

from collections.abc import Mapping

_BIASES = ("bias", "b", "offset")


def is_bias(path: str) -> bool:
    """Whether one initializer for a whole layer leaves this leaf zero."""
    return path.rpartition("/")[2] in _BIASES


def is_embedding(path: str) -> bool:
    """Whether this leaf is named as a table of embeddings."""
    layer, _, name = path.rpartition("/")
    return name not in ("kernel", "w") and ("emb" in name.lower() or "embed" in layer.lower() or name in ("wte", "wpe"))


def why_not_a_kernel(path: str, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    """Why a layer's initializer would be a guess for this leaf, or None if it is a kernel in JAX's layout."""
    layer, slash, name = path.rpartition("/")
    shape = shapes[path]
    if "batch_stats" in path.split("/") or name in ("mean", "var"):
        return "it holds batch statistics"
    if name in ("scale", "gamma"):
        return "it is a norm's scale, which may start at one or at zero"
    if is_embedding(path):
        return "it is an embedding, whose spread does not follow from its shape"
    if name == "weight" or name.startswith("weight_"):
        return "a leaf named `weight` is usually laid out (out, in), the reverse of JAX's default"
    if len(shape) < 2:
        return "it is a vector whose name does not say what it is for"
    if len(shape) == 3:
        return "a rank-3 kernel may be a convolution, an attention projection or a stack of layers"
    if len(shape) > 3 and not any(shapes.get(layer + slash + bias) == shape[-1:] for bias in _BIASES):
        return f"with no bias of shape {shape[-1:]} beside it, it may be a convolution or a stack of layers"
    return None
