"""The mark network's inputs: a crop around the spot, sharp enough to show a symbol's shape.

The encoder sees such a mark in less than one patch, and the spot classifier only its color.
"""

import numpy as np

from cutline.classification.inputs import Arrays, resize_pixels
from cutline.models.config import THUMBNAIL_SIZE

MARK_PREFIX, MARK_CORNER = "mark", "mark-corner"  # of the stored array names
MARK_SIZE = 40
MARK_SOURCE_SIZE = 160
"""The size of an image whose crop has `MARK_SIZE` pixels."""

_CROP_FRACTION = MARK_SIZE / MARK_SOURCE_SIZE


def locate_mark(spot_arrays: Arrays) -> np.ndarray:
    """Return the top and left of the crop around the best spot, as fractions of the image."""
    center = (
        np.array(divmod(spot_arrays["spots.places"][0], THUMBNAIL_SIZE)) + 0.5
    ) / THUMBNAIL_SIZE
    return np.asarray((center - _CROP_FRACTION / 2).clip(0, 1 - _CROP_FRACTION))


def crop_mark(pixels: np.ndarray, corner: np.ndarray) -> np.ndarray:
    """Return [MARK_SIZE, MARK_SIZE, 3] from the square `pixels`."""
    (top, left), size = (corner * len(pixels)).astype(int), int(len(pixels) * _CROP_FRACTION)
    return resize_pixels(pixels[top : top + size, left : left + size], MARK_SIZE, MARK_SIZE)
