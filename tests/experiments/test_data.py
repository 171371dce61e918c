import os
import re
import shutil
import struct
import tracemalloc
import unicodedata

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

from wr_jax.experiments.config import DataConfig
from wr_jax.experiments.data import images, load
from wr_jax.experiments.errors import UserError

SPLIT = {"train/cat": 3, "train/café au lait": 3, "test/cat": 1, "test/café au lait": 1}
PICTURE = np.random.default_rng(0).integers(0, 256, (6, 10, 3), "u1")


def read(folder, **options):
    return load(DataConfig(str(folder), **options))


def test_a_split_folder(make_folder):
    data = read(make_folder("clean", SPLIT))

    assert data.classes == ("café au lait", "cat")
    assert data.train.labels.tolist() == [0, 0, 0, 1, 1, 1] and data.test.labels.tolist() == [0, 1]
    assert data.test.images[data.test.rows][:, 0, 0, 0].tolist() == [26, 23]
    assert isinstance(data.train.images, np.memmap) and data.train.images.dtype == np.uint8


@pytest.mark.parametrize("test", ["val", "validation", "Test", "seg_test", "eval"])
def test_a_messy_folder_gives_the_same_data(make_folder, test):
    clean, messy = make_folder("clean", SPLIT), make_folder("my photos", SPLIT)
    for junk in (".DS_Store", "train/cat/._0.png", "train/cat/notes.txt", "train/Thumbs.db", "train/__MACOSX/cat/0.png",
                 "__MACOSX/train/cat/._0.png", "train/cat/.ipynb_checkpoints/0.png", "train/.git/x"):  # fmt: skip
        (messy / junk).parent.mkdir(parents=True, exist_ok=True)
        (messy / junk).write_text("junk")
    for number, (mode, suffix, size) in enumerate(
        [("L", ".JPG", (8, 8)), ("CMYK", ".jpeg", (8, 8)), ("RGBA", ".PNG", (20, 13))]
    ):
        with Image.open(path := messy / f"train/cat/{number}.png") as image:
            image.convert(mode).resize(size).save(path.with_name(f"{number} é{suffix}"), quality=100)
        path.unlink()
    (messy / "test/café au lait").rename(messy / unicodedata.normalize("NFD", "test/café au lait"))
    (messy / "test").rename(messy / test)

    assert read(messy).fingerprint == read(clean).fingerprint


def test_files_that_are_not_used_are_counted(make_folder, capsys):
    data = read(make_folder("data", {"test_set": 2, "test_set/a": 1, "training_set/a": 1, "training_set/b": 1}))

    assert data.classes == ("a", "b") and "Skipping 2 files" in capsys.readouterr().out


def test_a_class_may_be_missing_from_the_test_split(make_folder):
    data = read(make_folder("data", {"train/a": 1, "train/b": 1, "train/c": 1, "test/a": 0, "test/c": 1}))

    assert data.test.labels.tolist() == [2]


def test_val_beside_test_is_the_validation_split(make_folder):
    data = read(make_folder("data", SPLIT | {"val/cat": 3})).with_validation(0.5)

    assert (len(data.train), len(data.test), len(data.validation)) == (6, 2, 3)


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        (["train_val", "test"], (8, 10, 2)),
        (["train_val", "val", "test"], (8, 10, 2)),
        (["train", "train_valid", "valid", "test"], (10, 10, 10)),
        (["train", "val_test"], (8, 10, 2)),
        (["train_val"], (6, 2, 2)),
        (["train_val", "val"], (6, 2, 2)),
    ],
)
def test_no_image_is_in_two_splits(make_folder, names, sizes):
    data = read(make_folder("data", {f"{name}/{x}": 5 for name in names for x in "ab"})).with_validation(0.2)

    greys = [split.images[split.rows][:, 0, 0, 0] for split in (data.train, data.test, data.validation)]
    assert tuple(map(len, greys)) == sizes and len(np.unique(np.concatenate(greys))) == sum(sizes)


def test_a_split_that_links_to_another_is_refused(make_folder):
    folder = make_folder("data", {"train/a": 2, "train/b": 2})
    (folder / "test").symlink_to(folder / "train")

    with pytest.raises(UserError, match=r"train/a/0\.png and .*test/a/0\.png are one file"):
        read(folder)


def test_a_hidden_class_is_counted_as_skipped(make_folder, capsys):
    assert read(make_folder("data", {".net": 2, "go": 2, "java": 2})).classes == ("go", "java")
    assert re.search(r"Skipping 1 .*/\.net", capsys.readouterr().out)


def test_parts_of_a_download_are_not_classes(make_folder):
    parts, classes = (
        make_folder("a", {"images_part_1": 2, "images_part_2": 2}),
        make_folder("b", {"class_1": 2, "class_2": 2}),
    )
    for folder in (parts, classes):
        (folder / "metadata.csv").write_text("image,label\n0,cat\n")

    with pytest.raises(UserError, match=r"labels in .*metadata\.csv"):
        read(parts)
    assert read(classes).classes == ("class_1", "class_2")


@pytest.mark.parametrize("orientation", range(10))
def test_odd_tags_do_not_keep_a_photo_from_loading_upright(orientation, tmp_path):
    exif, picture = Image.Exif(), Image.fromarray(PICTURE)
    exif[0x0112] = orientation
    picture.save(tmp_path / "clean.jpg", exif=exif)
    tags = struct.pack("<HHHII HHI4s I", 2, 0x0112, 3, 1, orientation, 0x011A, 2, 3, b"72", 0)  # XResolution as text.
    picture.save(tmp_path / "odd.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    picture.save(tmp_path / "broken.png", exif=b"Exif\0\0not a TIFF header")

    with Image.open(tmp_path / "clean.jpg") as clean:
        expected = np.asarray(ImageOps.exif_transpose(clean))
    np.testing.assert_array_equal(images.decode(str(tmp_path / "odd.jpg"), expected.shape[:2]), expected)
    np.testing.assert_array_equal(images.decode(str(tmp_path / "broken.png"), (6, 10)), PICTURE)


def test_all_bad_images_are_named_at_once(make_folder):
    folder = make_folder("data", SPLIT)
    for path in folder.glob("train/cat/*"):
        path.write_bytes(path.read_bytes()[:45])

    with pytest.raises(UserError, match=r"(?s)3 of the images.*0\.png.*1\.png.*2\.png"):
        read(folder)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [("pixels.uint8", lambda x: bytes(len(x))), ("index.json", lambda x: b""), ("index.json", lambda x: b"[]")],
)
def test_a_damaged_cache_is_rebuilt(name, spoil, make_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = make_folder("data", SPLIT)
    pixels = np.array(read(folder).train.images)
    (path,) = tmp_path.glob(f"wr-jax/*/{name}")
    path.write_bytes(spoil(path.read_bytes()))

    np.testing.assert_array_equal(read(folder).train.images, pixels)


def test_a_class_called_train_is_a_class(make_folder):
    assert read(make_folder("data", {"bus": 2, "test_tube": 2, "tram": 2, "train": 2})).classes[-2] == "train"


def test_pixel_formats(tmp_path):
    def decoded(image, name="x.png", **options):
        image.save(tmp_path / name, **options)
        return images.decode(str(tmp_path / name), (6, 10))

    picture, grey, exif = Image.fromarray(PICTURE), PICTURE[..., :1], Image.Exif()
    exif[0x0112] = 6
    indexed = Image.frombytes("P", picture.size, bytes(range(60)))
    indexed.putpalette(PICTURE.tobytes())
    np.testing.assert_array_equal(decoded(indexed), PICTURE)
    np.testing.assert_array_equal(decoded(picture.rotate(90, expand=True), exif=exif), PICTURE)
    for name in ("x.png", "x.tif", "x.pgm"):
        np.testing.assert_array_equal(
            decoded(Image.fromarray(grey[..., 0].astype("u2") * 257), name), grey.repeat(3, 2)
        )
    assert np.all(decoded(Image.new("RGBA", (10, 6), (9, 9, 9, 0))) == 255)
    with pytest.raises(UserError, match=r"x\.tif has 32-bit pixels"):
        decoded(Image.new("F", (10, 6)), "x.tif")


@pytest.mark.parametrize("size", [(2, 3), (15, 7)])
def test_resize_is_bilinear_without_antialiasing(size):
    expected = jax.image.resize(PICTURE.astype("f4"), (*size, 3), "bilinear", antialias=False)

    np.testing.assert_allclose(images.resize(Image.fromarray(PICTURE), size), expected, atol=1.001)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (SPLIT | {"train/empty": 0}, {}, "train/empty holds no images"),
        (SPLIT | {"test/dog": 1}, {}, "test/dog is not in .*train"),
        ({"train/a": 1, "train/b": 1, "test": 2}, {}, "test holds no class folders"),
        ({"train": 2, "test": 2}, {}, "train holds no class folders"),
        ({"bus": 2, "train/steam": 1, "train/diesel": 1}, {}, "a class or the training split"),
        ({"only": 2}, {}, "at least two"),
        (SPLIT, {"test_share": 0.5}, "already split"),
        ({"a": 2, "b": 5}, {"train_per_class": 3}, "class 'a' has only 2"),
        ({"a": 1, "b": 1}, {}, "no image to test on"),
        ({"a": 2, "b": 2}, {"paper": "caltech101"}, "not Caltech-101"),
    ],
)
def test_bad_folders(make_folder, layout, options, message):
    with pytest.raises(UserError, match=message):
        read(make_folder("data", layout), **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:45]), "cannot be read"),
        (lambda path: Image.new("1", (8001, 8000)).save(path), "has more than 64,000,000 pixels"),
        (lambda path: Image.new("1", (10000, 10000)).save(path), "has more than 64,000,000 pixels"),
    ],
)
def test_bad_images_are_named(make_folder, spoil, message):
    folder = make_folder("data", SPLIT)
    spoil(folder / "train/cat/1.png")

    with pytest.raises(UserError, match=rf"train/cat/1\.png {message}"):
        read(folder)


def test_splits_are_stratified_and_seeded(make_folder):
    folder = make_folder("data", {"a": 10, "b": 30})

    by_share, again, other = (read(folder, split_seed=seed) for seed in (0, 0, 1))
    validated = by_share.with_validation(0.25)

    assert np.bincount(by_share.test.labels).tolist() == [2, 6]
    assert by_share.test.rows.tolist() == again.test.rows.tolist() != other.test.rows.tolist()
    assert np.bincount(read(folder, train_per_class=4).train.labels).tolist() == [4, 4]
    assert np.bincount(validated.validation.labels).tolist() == [2, 6]
    assert sorted([*validated.train.rows, *validated.validation.rows, *validated.test.rows]) == list(range(40))


def test_list_of_training_files(make_folder, tmp_path):
    folder, listing = make_folder("data", {"a": 3, "b": 3}), tmp_path / "train.txt"

    listing.write_bytes(b"\xef\xbb\xbfa\\2.png \r\n\r\n./b/0.png\r\n")
    assert read(folder, train_list=str(listing)).train.rows.tolist() == [2, 3]
    for text, message in [("a/0.png\nb/9.png", "line 2: 'b/9.png'"), ("a/0.png", "no image of class 'b'")]:
        listing.write_text(text)
        with pytest.raises(UserError, match=message):
            read(folder, train_list=str(listing))


@pytest.mark.slow
def test_label_noise_spares_the_test_labels():
    clean, noisy = read("digits"), read("digits", label_noise=0.3)

    assert np.mean(clean.train.labels != noisy.train.labels) == pytest.approx(0.27, abs=0.06)
    np.testing.assert_array_equal(clean.test.labels, noisy.test.labels)


def test_cache_decodes_once_and_notices_changes(make_folder, monkeypatch):
    folder = make_folder("data", SPLIT)
    first = read(folder)
    with monkeypatch.context() as patch:
        patch.delattr(images, "decode")
        assert read(folder).fingerprint == first.fingerprint

    target = folder / "test/cat/0.png"
    before = target.stat()
    shutil.copyfile(folder / "train/cat/0.png", target)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert read(folder).test.images[-1, 0, 0, 0] == 5 and first.test.images[-1, 0, 0, 0] == 23
    assert read(folder, image_size=(4, 6)).train.images.shape[1:] == (4, 6, 3)


def test_decoding_does_not_hold_the_data_set(make_folder):
    folder = make_folder("data", {"a": 1, "b": 1})
    for number in range(1, 1500):
        shutil.copyfile(folder / "a/0.png", folder / f"a/{number}.png")

    tracemalloc.start()
    data = read(folder, image_size=(128, 128))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < data.train.images.nbytes / 3
