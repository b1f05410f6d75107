"""Per-image pixel statistics, cached like features, and the definition of greyscale."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cutline.data.dataset import Sample
from cutline.data.images import load_square_pixels, read_image_size
from cutline.errors import PictureError
from cutline.features.cache import RowOrError, get_or_compute_rows
from cutline.features.extractor import FEATURES_VERSION
from cutline.features.store import FeatureStore
from cutline.utils.process_pool import map_image_files

MAX_GREYSCALE_COLORFULNESS = 6
"""In 8-bit levels, at `_ANALYSIS_SIZE`, where downsampling has averaged out most chroma noise."""

_ANALYSIS_SIZE = 96
_THUMBNAIL_SIZE = 6
_ROW_SIZE = 4 + _THUMBNAIL_SIZE**2 * 3  # two side lengths, colorfulness, contrast, thumbnail


class ImageStatistics(NamedTuple):
    sizes: NDArray[np.float32]
    """[images, 2] in pixels, the shorter side first."""
    is_greyscale: NDArray[np.bool_]
    contrast: NDArray[np.float32]
    """The widest range of any channel, from 0 to 255."""
    thumbnails: NDArray[np.float32]
    """[images, 6 * 6 * 3]."""


def is_greyscale(pixels: NDArray[np.uint8]) -> bool:
    """Return whether the [height, width, 3] `pixels` have no color beyond compression noise."""
    resized = load_square_pixels(Image.fromarray(pixels), _ANALYSIS_SIZE)
    return _measure_colorfulness(resized.reshape(-1, 3).T.copy()) <= MAX_GREYSCALE_COLORFULNESS


def get_statistics_rows(hashed_samples: Sequence[tuple[Sample, str]]) -> list[RowOrError]:
    """Return each image's cached row, or its load error."""
    store = FeatureStore(f"looks{FEATURES_VERSION}", (_ROW_SIZE,))
    paths = {content_hash: sample.path for sample, content_hash in hashed_samples}
    rows = get_or_compute_rows(
        store,
        paths,
        lambda missing: map_image_files(_compute_row, missing, len(missing)),
        "Image statistics",
    )
    return [rows[content_hash] for _, content_hash in hashed_samples]


def stack_statistics_rows(rows: Sequence[RowOrError]) -> ImageStatistics:
    """Unpack `rows`, or raise the first error among them."""
    if errors := [row for row in rows if isinstance(row, PictureError)]:
        raise errors[0]
    table = np.array(rows, np.float32).reshape(-1, _ROW_SIZE)
    return ImageStatistics(
        table[:, :2], table[:, 2] <= MAX_GREYSCALE_COLORFULNESS, table[:, 3], table[:, 4:]
    )


def _measure_colorfulness(channels: NDArray[np.uint8]) -> int:
    """Return the 99.8th percentile of the range across the [3, pixels] `channels`."""
    return int(np.sort(np.ptp(channels, axis=0))[-channels.shape[1] // 500])


def _compute_row(path: Path) -> NDArray[np.float16]:
    pixels = load_square_pixels(path, _ANALYSIS_SIZE)
    channels = pixels.reshape(-1, 3).T.copy()
    thumbnail = Image.fromarray(pixels).resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR)
    scalars = [
        *sorted(read_image_size(path)),
        _measure_colorfulness(channels),
        np.ptp(channels, axis=1).max(),
    ]
    row = np.append(scalars, np.asarray(thumbnail))
    return np.asarray(row.clip(max=np.finfo(np.float16).max), np.float16)
