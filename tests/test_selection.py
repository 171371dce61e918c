import collections
import fnmatch
import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from support import HE, KEY, ZEROS

import wr_jax as wr

SEEDED = hypothesis.settings(derandomize=True, database=None, deadline=None)
PATHS = ["dense/kernel", "dense/bias", "dense_1/kernel", "block_1/dense/kernel", "block_11/dense/kernel"]


def tree(shapes):
    return traverse_util.unflatten_dict({path: np.ones(shape, "f4") for path, shape in shapes.items()}, sep="/")


def rates_of(params, rates):
    return {row.path: row.rate for row in wr.describe(params, rates, wr.from_params(params)).rows}


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        (0.5, [0.5] * 5),
        ({"dense": 1}, [1, 1, 0, 0, 0]),
        ({"dense*": 1}, [1, 1, 1, 0, 0]),
        ({"**/dense": 1}, [1, 1, 0, 1, 1]),
        ({"*/kernel": 1}, [1, 0, 1, 0, 0]),
        ({"dense": 1.0, "**/bias": 0.0}, [1, 0, 0, 0, 0]),
        ({"**": 0.1, "dense": 1.0}, [1, 1, 0.1, 0.1, 0.1]),
        ({"block_*": 0.2, "block_11": 1.0}, [0, 0, 0, 0.2, 1]),
        ({"block_1": {"dense": {"kernel": 0.3}}}, [0, 0, 0, 0.3, 0]),
        ({"d*": 0.5, "*e": 0.5}, [0.5, 0.5, 0.5, 0, 0]),
    ],
)
def test_patterns(rates, expected):
    assert rates_of(tree(dict.fromkeys(PATHS, 2)), rates) == dict(zip(PATHS, expected, strict=True))


def test_value_is_dropped_only_from_a_box():
    box, attention = collections.namedtuple("Box", "value"), collections.namedtuple("Attention", "key value")
    w = jnp.ones(2)

    paths = rates_of({"a": box(w), "b": {"value": w}, "c": attention(w, box(w)), "d": [w]}, 0.0)

    assert list(paths) == ["a", "b/value", "c/key", "c/value", "d/0"]


@pytest.mark.parametrize("kernel", ["kernel", "w", "w1", "0"])
@pytest.mark.parametrize("bias", ["bias", "b", "offset"])
def test_one_initializer_draws_kernels_and_zeroes_biases(kernel, bias):
    params = tree({f"dense/{kernel}": (2, 3), f"dense/{bias}": 3, "conv/kernel": (1, 1, 2, 3), f"conv/{bias}": 3})

    rows = wr.describe(params, 1.0, HE).rows

    assert all(row.initializer == ("zeros" if row.path.endswith(bias) else "he_normal()") for row in rows)


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({"layer.5": 1}, [0, 1, 1, 0]),
        ({"layer/5/ffn": 1}, [0, 1, 1, 0]),
        ({"layer.*": 0.2, "layer.5.*": 1.0}, [0.2, 1, 1, 0.2]),
        ({"*.bias": 1}, [0, 0, 1, 0]),
        ({"layer": 1, "**/bias": 0}, [1, 1, 0, 1]),
    ],
)
def test_a_dot_separates_segments(rates, expected):
    paths = ["layer.4.ffn.weight", "layer.5.ffn.weight", "layer.5.ffn.bias", "layer.50.ffn.weight"]

    assert rates_of({path: np.ones(2) for path in paths}, rates) == dict(zip(paths, expected, strict=True))


def matches(pattern, path):
    """`path` is a list of segments, each with the separator that follows it. A `*` may cross dots."""
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(matches(pattern[1:], path[start:]) for start in range(len(path) + 1))
    texts = {end: "".join(path[:end])[:-1] for end in range(1, len(path) + 1)}
    ends = [end for end, text in texts.items() if "/" not in text and fnmatch.fnmatchcase(text, pattern[0])]
    return any(matches(pattern[1:], path[end:]) for end in ends)


def rank(pattern, path):
    pattern, path = re.split("[./]", pattern), re.findall("[^./]*[./]", path + "/")
    depths = [depth for depth in range(len(path) + 1) if matches(pattern, path[:depth])]
    return (depths[0], sum("*" not in segment for segment in pattern)) if depths else None


names = st.sampled_from(["a", "b", "ab", "a.b"])
leaves = st.lists(st.integers(0, 5), max_size=3).map(lambda shape: np.ones(shape, "f4"))
trees = st.dictionaries(
    names, st.recursive(leaves, lambda x: st.dictionaries(names, x, min_size=1), max_leaves=3), min_size=1
)
patterns = st.lists(names | st.sampled_from(["*", "**", "a*", "*b"]), min_size=1, max_size=3).map("/".join)


@hypothesis.settings(SEEDED, max_examples=150)
@hypothesis.given(trees, st.dictionaries(patterns, st.sampled_from([0.0, 0.25, 1.0]), min_size=1, max_size=3))
def test_selection_agrees_with_the_rules_written_plainly(params, rates):
    paths = list(traverse_util.flatten_dict(params, sep="/"))
    ranks = {path: {p: r for p in rates if (r := rank(p, path))} for path in paths}
    winners = {path: {rates[p] for p in found if found[p] == max(found.values())} for path, found in ranks.items()}
    unmatched = set(rates) - {pattern for found in ranks.values() for pattern in found}

    for ordered in (rates, dict(reversed(rates.items()))):
        if unmatched or any(len(values) > 1 for values in winners.values()):
            with pytest.raises(ValueError, match="matches no parameter" if unmatched else "equally well"):
                wr.reset_mask(params, KEY, ordered)
        else:
            scalars = jax.tree.map(lambda _: np.float32(1), params)
            assert rates_of(scalars, ordered) == {path: max(values, default=0) for path, values in winners.items()}


@pytest.mark.slow
@hypothesis.settings(SEEDED, max_examples=15)
@hypothesis.given(trees, st.floats(0, 1), st.floats(0, 1), st.integers(0, 2**31 - 1))
def test_reset_replaces_exactly_its_mask_and_a_higher_rate_replaces_more(params, rate, other, seed):
    key, (low, high) = jax.random.key(seed), sorted([rate, other])

    after = wr.reset(params, key, low, dict.fromkeys(traverse_util.flatten_dict(params, sep="/"), ZEROS))

    masks = [wr.reset_mask(params, key, rate) for rate in (low, high)]
    for new, mask, wider in zip(*map(jax.tree.leaves, (after, *masks)), strict=True):
        np.testing.assert_array_equal(np.asarray(new) == 0, mask, strict=True)
        assert np.all(np.asarray(wider) >= np.asarray(mask))
