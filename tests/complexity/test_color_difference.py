import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from cutline.complexity.color_difference import compute_ciede2000, convert_rgb_to_lab


def test_lab_and_ciede2000_match_scikit_image():
    rng = np.random.default_rng(0)
    greys = np.linspace(0, 1, 20)[:, None].repeat(3, 1)
    rgb = np.vstack([rng.random((200, 3)), rng.random((30, 3)) / 20, greys, np.eye(3)])
    assert convert_rgb_to_lab(rgb) == pytest.approx(rgb2lab(rgb), abs=1e-9)
    lab = np.vstack([rgb2lab(rgb), [50, 0, 0]])  # the last color has no hue
    expected = deltaE_ciede2000(*np.broadcast_arrays(lab[:, None], lab))
    np.testing.assert_allclose(compute_ciede2000(lab, lab), expected, atol=1e-9)
