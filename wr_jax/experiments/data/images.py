"""From an image file to RGB pixels of one size."""

import collections
import concurrent.futures
import contextlib
import os
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image

from wr_jax.experiments.config import LARGE_SIZE
from wr_jax.experiments.errors import UserError

Size = tuple[int, int]  # Height, width.

MAX_PIXELS = 64_000_000
# HEIC is listed, though Pillow cannot read it, so that such a photo is refused and not skipped.
SUFFIXES = tuple(f".{s}" for s in "jpg jpeg jpe jfif jp2 png bmp gif webp avif tif tiff ppm pgm pnm heic heif".split())  # noqa: SIM905
# What makes an image upright, for each value of its EXIF orientation.
_TURNS = "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
_UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, 2)}


def decode_all(paths: Sequence[str], size: Size) -> Iterator[np.ndarray]:
    """`decode` of each file. If some are bad, it raises at the end, and names them all."""
    faults: list[str] = []
    with concurrent.futures.ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), 256):  # In blocks, so that decoding never runs far ahead.
            for job in [pool.submit(decode, path, size) for path in paths[start : start + 256]]:
                if isinstance(error := job.exception(), UserError):
                    faults.append(str(error))
                elif not faults:
                    yield job.result()
    if faults:
        raise UserError("\n".join([f"{len(faults):,} of the images cannot be used:", *faults]))


def decode(path: str, size: Size) -> np.ndarray:
    """The picture as a viewer shows it: upright, and on white where it is transparent."""
    with _opened(path) as image:
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
            image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise UserError(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return resize(image, size)


def resize(image: Image.Image, size: Size) -> np.ndarray:
    """Bilinear without antialiasing, as in the paper. `Image.resize` would antialias."""
    image = image if image.mode == "RGB" else image.convert("RGB")
    height, width = size
    if image.size != (width, height):
        image = image.transform((width, height), Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
    return np.asarray(image)


def usual_size(paths: Sequence[str]) -> Size:
    """The size that most of a sample of the images share, unless it is larger than the paper's."""
    sizes: collections.Counter[Size] = collections.Counter()
    for path in paths[:: len(paths) // 100 + 1]:
        with contextlib.suppress(UserError), _opened(path) as image:  # `decode_all` names the bad ones.
            sizes[image.height, image.width] += 1
    ((height, width), count), *_ = sizes.most_common(1) or [(LARGE_SIZE, 0)]
    fits = height * width <= LARGE_SIZE[0] * LARGE_SIZE[1]
    return (height, width) if fits and 2 * count > sizes.total() else LARGE_SIZE


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    too_large = UserError(f"{path} has more than {MAX_PIXELS:,} pixels, the limit. Shrink or remove it.")
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
            # `ImageOps.exif_transpose` also writes the tags back, which fails on those that some cameras leave.
            turn = None
            with contextlib.suppress(SyntaxError, struct.error):  # No viewer minds tags that it cannot read.
                turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            yield image if turn is None else image.transpose(turn)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UserError:
        raise
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise UserError(f"{path} cannot be read as an image ({error}). Convert or remove it.") from None
