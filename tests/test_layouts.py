"""Trees from other frameworks: each leaf gets the right spread, or a refusal whose advice leads to it."""

import ast
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import HE, KEY, ZEROS, transformation

import wr_jax as wr

TORCH, SMALL = wr.torch_layout(HE), jax.nn.initializers.normal(0.02)


def filled(shapes):
    return {path: np.full(shape, 7, "f4") for path, shape in shapes.items()}


def he(fan_in):
    return math.sqrt(2 / fan_in)


def assert_drawn(array, expected):
    """`expected` is a spread, or the string of a constant."""
    if isinstance(expected, str):
        assert np.all(array == float(expected))
    else:
        assert np.sqrt(np.mean(np.square(array))) == pytest.approx(expected, rel=5 / math.sqrt(2 * array.size))


PYTORCH = {
    "fc.weight": ((10, 800), he(800)),
    "fc.bias": ((10,), "0"),
    "conv.weight": ((32, 16, 3, 3), he(144)),
    "conv1d.weight": ((32, 50, 5), he(250)),
    "bn.weight": ((32,), "1"),
    "bn.bias": ((32,), "0"),
    "bn.running_mean": ((32,), "0"),
    "bn.running_var": ((32,), "1"),
    "LayerNorm.gamma": ((32,), "1"),
    "LayerNorm.beta": ((32,), "0"),
    "image_norm.weight": ((4, 5), "1"),
    "image_norm.bias": ((4, 5), "0"),
    "c_fc.weight": ((40, 160), he(40)),
    "c_fc.bias": ((160,), "0"),
    "attention.in_proj_weight": ((120, 40), he(40)),
    "attention.in_proj_bias": ((120,), "0"),
    "lstm.weight_ih_l0": ((120, 40), he(40)),
    "lstm.bias_ih_l0": ((120,), "0"),
    "patch_embed.proj.weight": ((32, 3, 8, 8), he(192)),
    "time_embed.0.weight": ((160, 40), he(40)),
    "time_embed.0.bias": ((160,), "0"),
    "q.lora_A.default.weight": ((8, 400), he(400)),
    "q.lora_B.default.weight": ((400, 8), "0"),
    "equinox/weight": ((32, 16, 3, 3), he(144)),
    "equinox/bias": ((32, 1, 1), "0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("init", [HE, jax.nn.initializers.he_uniform(), lambda *arguments: HE(*arguments)])
@pytest.mark.parametrize("pattern", ["**", "**/*weight*"])
def test_torch_layout_gives_each_leaf_its_own_start(init, pattern):
    params = filled({path: shape for path, (shape, _) in PYTORCH.items()}) | {"bn.num_batches_tracked": np.int64(9)}

    after = wr.reset(params, KEY, 1.0, dict.fromkeys(["**", pattern], wr.torch_layout(init)))

    for path, (_, expected) in PYTORCH.items():
        assert_drawn(after[path], expected)
    assert after["bn.num_batches_tracked"] == 9


def test_torch_layout_serves_a_transformation_and_a_restart_by_layer():
    params = filled({"body.0.weight": (4, 4), "fc.weight": (10, 800)})
    tx = wr.with_restart(optax.sgd(0.0, 0.9), transformation({"fc": 1.0}, TORCH, steps_per_epoch=2))
    state = tx.init(params)

    for _ in range(3):
        updates, state = jax.jit(tx.update)(params, state, params)

    assert_drawn(optax.apply_updates(params, updates)["fc.weight"], he(800))
    assert not wr.restart(tx.update(params, state, params)[1], {"fc": True}).optimizer_state[0].trace["fc.weight"].any()


@pytest.mark.parametrize(
    ("shapes", "init", "expected"),
    [
        ({"a": (80, 50), "b": (50, 80)}, HE, {"a": he(80), "b": he(50)}),
        ({"a": (80, 900), "b": (900, 1)}, HE, {"b": he(900)}),
        ({"ensemble": (80, 50), "member": (50, 80)}, HE, {"ensemble": he(80), "member": he(50)}),
        ({"w": (3, 80, 50), "b": (3, 50)}, wr.he_normal(batch_axis=0), {"w": he(80), "b": "0"}),
        ({"lora/a": (500, 8), "lora/b": (8, 500)}, HE, {"lora/a": he(500), "lora/b": "0"}),
        ({"Conv_0/kernel": (3, 3, 16, 32)}, HE, {"Conv_0/kernel": he(144)}),
        ({"c_fc.weight": (40, 160), "c_fc.bias": (160,)}, HE, {"c_fc.weight": he(40), "c_fc.bias": "0"}),
        ({"wte.weight": (90, 40), "fc.weight": (90, 40)}, SMALL, {"wte.weight": 0.02, "fc.weight": 0.02}),
        ({"wte.weight": (90, 40), "ln.weight": (40,)}, wr.torch_layout(SMALL), {"wte.weight": 0.02, "ln.weight": "1"}),
        ({"a/scale": (4,), "a/bias": (4000,)}, {"**/scale": ZEROS, "**/bias": SMALL}, {"a/scale": "0", "a/bias": 0.02}),
    ],
)
def test_what_is_clear_is_not_refused(shapes, init, expected):
    after = wr.reset(filled(shapes), KEY, 1.0, init)

    for path, each in expected.items():
        assert_drawn(after[path], each)


def entries(error):
    """Each mapping that an error advises, with the words before it."""
    found = re.findall(r"([^`]*)`(\{.*?\})`", str(error.value))
    return [(words, eval(code, {"wr": wr, "jax": jax, "initializer": SMALL})) for words, code in found]


@pytest.mark.slow
@pytest.mark.parametrize("reach", ["layer", "wildcard"])
@pytest.mark.parametrize(
    ("shapes", "init", "reason", "choice", "expected"),
    [
        ({"classifier.weight": (2, 768)}, HE, "out, in", "PyTorch", he(768)),
        ({"layer4.1.conv2.weight": (64, 64, 3, 3)}, HE, "out, in", "PyTorch", he(576)),
        ({"a.weight": (40, 160)}, lambda *x: HE(*x), "out, in", "(..., in, out)", he(40)),
        ({"a/w": (10, 1000), "a/b": (10,)}, HE, "its bias", "PyTorch", he(1000)),
        ({"a/w": (3, 3, 16, 32), "a/b": (16,)}, HE, "its bias", "(..., out, in)", he(288)),
        ({"a.weight": (40, 160), "a.bias": (160,)}, wr.he_normal(1, 0), "its bias", "(..., in, out)", he(40)),
        ({"a/kernel": (40, 160)}, wr.he_normal(batch_axis=0), "do not fit", "(..., in, out)", he(40)),
        ({"a/kernel": (5, 40, 30)}, HE, "rank-3", "(..., in, out)", he(200)),
        ({"a/kernel": (5, 40, 30)}, HE, "rank-3", "a stack of those", he(40)),
        ({"a/kernel": (64, 4, 16), "a/bias": (4, 16)}, HE, "its bias", "(in, heads, size)", he(64)),
        ({"a/kernel": (4, 16, 64), "a/bias": (64,)}, HE, "rank-3", "(heads, size, out)", he(64)),
        ({"a/kernel": (3, 64, 4, 16)}, HE, "no bias", "(in, heads, size)", he(64)),
        ({"a/kernel": (3, 3, 16, 32)}, TORCH, "JAX's layout", "(..., in, out)", he(144)),
        ({"a/weight": (3, 20, 90), "a/bias": (3, 20)}, TORCH, "its bias", "a stack of (out", he(90)),
        ({"a.LayerNorm.weight": (40,)}, SMALL, "gain", "To reset", "1"),
        ({"a/scale": (3, 40)}, SMALL, "norm's scale", "To reset", "1"),
        ({"a/norm/weight": (3, 40)}, TORCH, "norm's scale", "To reset", "1"),
        ({"a.weight_g": (40, 1, 1)}, TORCH, "norm's scale", "To reset", "1"),
        ({"bn.running_var": (40,)}, HE, "statistics", "To reset", "1"),
        ({"batch_stats/a/mean": (40,)}, HE, "statistics", "To reset", "0"),
        ({"a/embedding": (90, 40)}, HE, "embedding", "To reset", 0.02),
        ({"wte.weight": (90, 40)}, TORCH, "embedding", "To reset", 0.02),
        ({"a.tok_emb.weight": (90, 40)}, TORCH, "embedding", "To reset", 0.02),
        ({"a.cls_token": (1, 1, 4000)}, TORCH, "does not say", "To reset", 0.02),
        ({"a.A": (10, 800)}, TORCH, "not that of a kernel", "If it is a kernel", he(800)),
    ],
)
def test_a_guess_is_refused_and_the_advice_leads_to_the_right_spread(shapes, init, reason, choice, expected, reach):
    params, path = filled(shapes), next(iter(shapes))
    initializers = {"**": init} | ({f"**/{re.split('[./]', path)[-1]}": init} if reach == "wildcard" else {})

    with pytest.raises(ValueError, match=f"{re.escape(path)}.*{reason}.*from_init") as error:
        wr.reset(params, KEY, 1.0, initializers)

    (advised,) = [entry for words, entry in entries(error) if choice in words]
    assert_drawn(wr.reset(params, KEY, 1.0, initializers | advised)[path], expected)


def test_naming_a_weight_does_not_settle_its_layout():
    with pytest.raises(ValueError, match="torch_layout"):
        wr.reset(filled({"conv2.weight": (8, 8, 3, 3)}), KEY, 1.0, {"conv2.weight": HE})


def test_the_causal_mask_of_gpt2_is_not_a_bias():
    params = filled({"attn.bias": (1, 1, 8, 8), "attn.c_proj.weight": (8, 8)})

    with pytest.raises(ValueError, match="To keep the leaf") as error:
        wr.reset(params, KEY, {"attn": 1.0}, TORCH)

    assert_drawn(wr.reset(params, KEY, {"attn": 1.0} | entries(error)[0][1], TORCH)["attn.bias"], "7")


def test_an_adapter_starts_with_no_effect():
    model = nnx.LoRALinear(500, 20, lora_rank=8, rngs=nnx.Rngs(0))

    after = wr.reset(jax.tree.map(lambda w: w + 1, nnx.state(model)), KEY, {"lora": 1.0}, HE)["lora"]

    assert_drawn(after["lora_a"][...], he(500))
    assert_drawn(after["lora_b"][...], "0")


def test_the_gain_of_a_weight_norm_is_not_left_behind():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.WeightNorm(nn.Dense(3, name="head"))(x)

    fresh = wr.from_init(lambda key: Model().init(key, jnp.ones(4)))
    params, rates = jax.tree.map(lambda w: w + 1, fresh.fn(KEY)), {"params/head": 1.0}

    with pytest.raises(ValueError, match="WeightNorm_0/head/kernel/scale") as error:
        wr.reset(params, KEY, rates, fresh)

    after = wr.reset(params, KEY, rates | ast.literal_eval(re.findall("`({.*})`", str(error.value))[0]), fresh)
    assert_drawn(after["params"]["WeightNorm_0"]["head/kernel/scale"], "1")


def test_tied_weights_are_refused_or_stay_tied():
    rngs, zeros = nnx.Rngs(0), jnp.zeros(4)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
    model.layers[1].kernel = model.layers[0].kernel
    before = model.layers[0].kernel[...]

    for tied in (model, {"a": before, "b": before}):
        with pytest.raises(ValueError, match=r"one array.*nnx.state"):
            wr.reset(tied, KEY, 1.0, HE)
    nnx.update(model, wr.reset(nnx.state(model, nnx.Param), KEY, 1.0, HE))

    assert model.layers[1].kernel is model.layers[0].kernel and np.all(model.layers[1].kernel[...] != before)
    assert not wr.reset([{"bias": zeros}, {"bias": zeros}], KEY, 1.0, HE)[1]["bias"].any()


def test_describe_shows_a_wrong_scale():
    params = {"fc.weight": 0.02 * np.random.default_rng(0).normal(size=(50, 200)), "body.weight": jnp.ones(3)}

    table, abstract = (wr.describe(tree, {"fc": 1.0}, TORCH) for tree in (params, jax.eval_shape(lambda: params)))

    assert table.rows[1][3:] == ("torch_layout(he_normal())", 0.1, pytest.approx(0.02, rel=0.04))
    assert "present std" in repr(table) and "present" not in repr(abstract)


def test_torch_layout_takes_one_initializer_with_default_axes():
    with pytest.raises(ValueError, match="default axes"):
        wr.torch_layout(jax.nn.initializers.he_normal(in_axis=1, out_axis=0))
    with pytest.raises(TypeError, match="not a FromInit"):
        wr.torch_layout(wr.from_init(lambda key: {}))
    with pytest.raises(TypeError, match="Call it"):
        wr.reset(filled({"weight": (2, 2)}), KEY, 1.0, wr.torch_layout(wr.he_normal))
