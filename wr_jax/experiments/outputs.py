"""Reports and plots, which are written again and again, but never over a file of the user's.

Each leaves an empty file, named by a hash of its contents, in the folder `.wr-jax` beside it. Unlike one list of
hashes, those need no lock, and survive when the folders of shards are copied into one.
"""

import hashlib
import io
from pathlib import Path

from matplotlib.figure import Figure

from wr_jax.experiments.errors import UserError
from wr_jax.files import atomic


def write_output(path: Path, contents: str | bytes) -> None:
    """Writes a file, unless one is there that we did not write, or that was edited since."""
    data = contents.encode(errors="replace") if isinstance(contents, str) else contents
    if path.exists() and (old := path.read_bytes()) != data and not _receipt(path, old).exists():
        raise UserError(
            f"{path} was edited, or not written by this release of wr-jax, so it is left as it is. Move it away, and "
            "repeat the command."
        )
    _receipt(path, data).parent.mkdir(parents=True, exist_ok=True)
    _receipt(path, data).touch()
    with atomic(path) as file:
        file.write(data)


def write_figure(path: Path, figure: Figure) -> bytes:
    """`write_output` of a figure as a PNG file, whose bytes it returns."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    write_output(path, png.getvalue())
    return png.getvalue()


def _receipt(path: Path, data: bytes) -> Path:
    return path.parent / ".wr-jax" / hashlib.sha256(data).hexdigest()
