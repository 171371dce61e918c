import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def make_folder(tmp_path):
    """Makes class folders of 8 x 8 images, each of its own flat grey."""

    def make(name, layout):
        greys = iter(range(5, 255, 3))
        for folder, count in layout.items():
            (tmp_path / name / folder).mkdir(parents=True)
            for number in range(count):
                Image.fromarray(np.full((8, 8, 3), next(greys), "u1")).save(tmp_path / name / folder / f"{number}.png")
        return tmp_path / name

    return make
