"""Against Keras, and through TensorFlow Datasets."""

import jax
import numpy as np
import pytest
from PIL import Image

from wr_jax.experiments import steps
from wr_jax.experiments.config import LAYERS, Config, DataConfig
from wr_jax.experiments.data import Split, dataset, load, named
from wr_jax.experiments.errors import UserError
from wr_jax.experiments.model import make_network, make_optimizer, training_loss

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    import keras

    def use(name):
        keras.config.set_floatx(name)
        keras.config.set_dtype_policy(name)

    use(request.param)
    with jax.enable_x64(request.param == "float64"):
        yield request.param
    use("float32")


@pytest.mark.slow
@pytest.mark.parametrize("l1l2", [0.0, 0.001])
def test_loss_and_20_adam_steps_match_keras(l1l2, dtype):
    from benchmarks.keras_peer import keras_network

    random, config, key = np.random.default_rng(0), Config(l1l2=l1l2), jax.random.key(0)
    count = 19 * 32 + 5  # The last batch is short.
    data = Split(random.integers(0, 256, (count, 21, 18, 3), "u1"), np.arange(count), random.integers(0, 10, count))
    network, theirs = make_network(config, 10), keras_network((21, 18), 10, l1l2)
    first = jax.tree.map(lambda w: np.array(w, dtype), steps.initial_params(network, (21, 18, 3), key))
    for name in LAYERS:
        theirs.get_layer(name).set_weights([first[name]["kernel"], first[name]["bias"]])

    def start():
        return jax.tree.map(jax.numpy.array, first), make_optimizer(config).init(first)

    (params, state), loss = start(), jax.jit(training_loss, static_argnums=(0, 1))
    for at in range(0, count, 32):
        batch = data[at : at + 32]
        images = batch.images[batch.rows]
        ours = loss(network, l1l2, params, key, images, batch.labels, np.ones(len(batch), bool))
        theirs.reset_metrics()
        assert float(ours) == pytest.approx(float(theirs.train_on_batch(images, batch.labels)), abs=1e-4)
        params, state = steps.train_epoch(network, config, params, state, batch, key)

    # In float32, rounding can flip one ReLU, and Adam then moves a few weights by whole steps of 1e-4.
    if dtype == "float64":
        params = steps.train_epoch(network, config, *start(), data, key)[0]
        for name in LAYERS:
            for leaf, expected in zip(("kernel", "bias"), theirs.get_layer(name).get_weights(), strict=True):
                np.testing.assert_allclose(params[name][leaf], expected, atol=1e-5)
                assert np.abs(expected - first[name][leaf]).max() > 5e-4


def test_adam_has_its_epsilon_where_keras_has():
    import keras

    variable, theirs, ours = (
        keras.Variable([0.0]),
        keras.optimizers.Adam(1.0),
        make_optimizer(Config(learning_rate=1.0)),
    )
    tiny = np.float32([1e-6])

    theirs.apply([keras.ops.convert_to_tensor(tiny)], [variable])

    np.testing.assert_allclose(ours.update(tiny, ours.init(tiny))[0], variable.numpy(), rtol=1e-4)


@pytest.fixture
def tfds(tmp_path, monkeypatch):
    """TensorFlow Datasets, whose downloads are the folder `tmp_path`."""
    tfds = pytest.importorskip("tensorflow_datasets")

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda self, url: tmp_path)
    return tfds


@pytest.mark.slow
def test_caltech_101_has_one_split_and_older_runs_keep_theirs(tfds, tmp_path, monkeypatch):
    folder, greys = tmp_path / "download" / "101_ObjectCategories", iter(range(0, 255))
    monkeypatch.setattr(tfds.download.DownloadManager, "extract", lambda self, path: folder.parent)
    for name in ("ant", "BACKGROUND_Google", "Faces", "Faces_easy"):
        (folder / name).mkdir(parents=True)
        for number in np.random.default_rng(0).permutation(40):
            Image.new("L", (8, 8), next(greys)).save(folder / name / f"image_{number:04}.jpg", quality=100)

    def greys_of(data):
        return sorted(data.train.images[data.train.rows][:, 0, 0, 0])

    config = DataConfig("caltech101", image_size=(8, 8))
    assert greys_of(load(config)) == greys_of(load(DataConfig(str(folder), "caltech101", (8, 8))))
    source = named.read_tfds(config, (8, 8))
    earlier = dataset._split(config, source._replace(parts=source.earlier_parts))
    assert earlier.train.rows.tolist() == list(range(len(earlier.train)))
    assert greys_of(load(config, {earlier.fingerprint})) == greys_of(earlier) != greys_of(load(config))


def test_a_wrong_checksum_gets_the_advice_to_use_a_folder(tfds, monkeypatch):
    def download(self, url):
        raise tfds.core.download.download_manager.NonMatchingChecksumError("wrong")

    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", download)
    with pytest.raises(UserError, match="--data FOLDER --paper imagenette"):
        load(DataConfig("imagenette"))


def test_a_real_tfds_data_set_prepared_from_local_files(tfds, tmp_path):
    classes = tfds.builder("imagenette/320px-v2").info.features["label"].names
    for split, count in (("train", 2), ("val", 1)):
        for label, name in enumerate(classes):
            (folder := tmp_path / "imagenette2-320" / split / name).mkdir(parents=True)
            for number in range(count):
                Image.new("L", (40, 30), 20 * label).save(folder / f"{name}_{number}.JPEG", quality=100)

    data = load(DataConfig("imagenette"))

    assert (len(data.train), len(data.test), data.classes) == (20, 10, tuple(classes))
    assert data.train.images.shape[1:] == (300, 200, 3)
    for split in (data.train, data.test):
        np.testing.assert_allclose(split.images[split.rows].mean((1, 2, 3)), 20 * split.labels, atol=1)
