"""Public checkpoints, loaded as flat dicts. These download about 900 MB: run them with `pytest -m download`."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from support import HE, KEY

import wr_jax as wr

pytestmark = [pytest.mark.download, pytest.mark.slow]


def checkpoint(name):
    return load_file(hf_hub_download(name, "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "block", "kept", "fans_in"),
    [
        (
            "distilbert/distilbert-base-uncased",
            "distilbert.transformer.layer.5",
            [],
            {"_lin": 768, "lin1": 768, "lin2": 3072},
        ),
        ("openai-community/gpt2", "h.11", ["h.11.attn.bias"], {"attn.c_": 768, "c_fc": 768, "mlp.c_proj": 3072}),
        ("timm/resnet18.a1_in1k", "layer4.1", [], {"conv": 512 * 9}),
    ],
)
def test_one_call_redraws_the_last_block(name, block, kept, fans_in):
    before = checkpoint(name)

    after = wr.reset(before, KEY, {block: 1.0} | dict.fromkeys(kept, 0), wr.torch_layout(HE))

    expected = {path for path, w in before.items() if path.startswith(f"{block}.") and w.dtype.kind == "f"} - {*kept}
    assert {path for path, w in before.items() if not np.array_equal(w, after[path])} == expected
    for path in expected:
        if (w := np.asarray(after[path])).ndim > 1:
            (fan_in,) = [size for part, size in fans_in.items() if part in path]
            assert w.std() == pytest.approx(math.sqrt(2 / fan_in), rel=5 / math.sqrt(2 * w.size))
        else:
            assert np.all(w == path.endswith(("weight", "running_var")))


def test_the_example_fine_tunes_resnet_18():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fine_tune_resnet.py"))
    weights, labels = checkpoint("timm/resnet18.a1_in1k"), np.arange(400) % 10
    images = np.random.default_rng(0).integers(0, 255, (10, 8, 8, 3), "u1").repeat(4, 1).repeat(4, 2)
    data = np.asarray(example["frozen_features"](weights, images))[labels], labels

    result = example["run"](weights, "half of the block back to pretrained", 3e-3, 0, data, data)

    assert result["last"][1] > 0.9
