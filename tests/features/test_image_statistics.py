import numpy as np
import pytest
from PIL import Image

from cutline.data.dataset import Sample
from cutline.data.images import hash_image_file
from cutline.features.image_statistics import (
    get_statistics_rows,
    is_greyscale,
    stack_statistics_rows,
)


@pytest.mark.parametrize(("red_offset", "expected"), [(0, True), (9, False)])
def test_greyscale_ignores_chroma_noise_but_not_a_tint(tmp_path, red_offset, expected):
    pixels = np.random.default_rng(0).integers(123, 133, (300, 400, 3), np.uint8)
    pixels[..., 0] += red_offset
    Image.fromarray(pixels).save(path := tmp_path / "image.png")
    statistics = stack_statistics_rows(
        get_statistics_rows([(Sample(path.name, path), hash_image_file(path))])
    )
    assert is_greyscale(pixels) == statistics.is_greyscale[0] == expected
    assert statistics.sizes.tolist() == [[300, 400]]
