"""The `Rectifier` of a model that was trained on scans: it makes a photo look like one."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from cutline.data.images import ImageSource, load_picture
from cutline.errors import PictureError, create_corrupt_file_error
from cutline.models.model_directory import RECTIFIER_FILE
from cutline.utils.parallel import catch_image_errors, parallel_map

type Floats = NDArray[np.floating[Any]]

_THUMBNAIL_SIZE, _SEARCH_SIZE = 64, 384  # a stored template depends on the first
_MIN_IMAGES, _PROBE_IMAGES, _MAX_IMAGES = 12, 32, 128
_MAX_SCAN_ASPECT_ERROR, _MAX_PHOTO_ASPECT_ERROR = 0.05, 0.3  # differences of logarithms
_MIN_SCAN_FRACTION, _MIN_SHARED_LINE_ENERGY = 0.8, 0.04
_SCAN_PERCENTILE, _MAX_PHOTO_FRACTION = 10, 0.05
_MAX_CANDIDATES, _ANTIALIASING_STD = 100, 1.3
_MIN_SUPPORT, _MIN_SCORE_RATIO, _MIN_SCORE_GAIN = 0.65, 0.45, 0.06
_SUPPORT_WEIGHT, _UPRIGHT_WEIGHT = 0.5, 0.08


@dataclass(frozen=True)
class Rectifier:
    """The field names are the stored tensor names."""

    templates: Floats
    """[4, features]: the scans' mean edge map as a unit vector, after 0 to 3 quarter turns."""
    aspect_ratio: Floats
    """[1]: the scans' width divided by their height."""
    scores: Floats
    """[2]: a low percentile, and the median, of the scans' correlations with the template."""

    @classmethod
    def fit(cls, sources: Sequence[ImageSource]) -> Self | None:
        """Return None unless `sources`, in random order, are nearly all scans of one format."""
        loaded = parallel_map(catch_image_errors(_load_thumbnail), sources[:_MAX_IMAGES])
        rows = (
            (source, *pair)
            for source, pair in zip(sources, loaded, strict=False)
            if not isinstance(pair, PictureError)
        )
        # A few images are enough to reject most datasets.
        first_rows = list(itertools.islice(rows, _PROBE_IMAGES))
        if len(first_rows) < _MIN_IMAGES or not _are_scans([row[1:] for row in first_rows]):
            return None
        sources, images, log_ratios = zip(*first_rows, *rows, strict=True)
        thumbnails = np.stack(images)
        turned = (np.rot90(thumbnails, -turns, (1, 2)) for turns in range(4))
        templates = np.stack([_compute_edges(images).mean(0) for images in turned])
        templates /= np.linalg.norm(templates, axis=1, keepdims=True)
        scores = _compute_edges(thumbnails) @ templates[0]
        rectifier = cls(
            templates,
            np.exp(np.median(log_ratios, keepdims=True)),
            np.percentile(scores, [_SCAN_PERCENTILE, 50]),
        )
        # A model that trains on photos too must see them as they are: framing may be its subject.
        outliers = scores.argsort()[: math.ceil(_MAX_PHOTO_FRACTION * len(scores))]
        has_photos = all(rectifier.rectify(sources[index], 1) for index in outliers[::-1])
        return None if has_photos else rectifier

    def rectify(self, source: ImageSource, min_size: int) -> Image.Image | None:
        """Return the item, upright and filling the frame. None if it does already, or is not found.

        `min_size` is the `at_least` of `load_picture`, for the item and not the photo.
        """
        if (corners := self.find_corners(load_picture(source, _SEARCH_SIZE))) is None:
            return None
        fraction = np.linalg.norm(corners - np.roll(corners, 1, 0), axis=1).min()
        pixels = np.asarray(load_picture(source, int(min_size / fraction)))
        corners = corners * pixels.shape[1::-1]
        height = np.linalg.norm(corners[:2] - corners[:1:-1], axis=1).max()
        width = round(height * self.aspect_ratio[0])
        return Image.fromarray(_warp_pixels(pixels, corners, max(1, width), round(height)))

    def find_corners(self, image: Image.Image) -> Floats | None:
        """Return [4, 2] as fractions of `image`, clockwise from the item's top left corner."""
        thumbnail, log_ratio = _load_thumbnail(image)
        whole_score = (_compute_edges(thumbnail[None]) @ self.templates[0])[0]
        expected_ratio = np.log(self.aspect_ratio[0])
        has_scan_shape = abs(log_ratio - expected_ratio) < _MAX_SCAN_ASPECT_ERROR
        if has_scan_shape and whole_score >= self.scores[0]:
            return None
        import cv2  # slow to import, and scans do not need it

        from cutline.features.rectification.quadrilaterals import find_quadrilaterals

        (image := image.copy()).thumbnail((_SEARCH_SIZE, _SEARCH_SIZE))
        corners, supports = find_quadrilaterals(
            pixels := np.asarray(image), float(self.aspect_ratio[0]), _MAX_CANDIDATES
        )
        corners, supports = corners[supports > _MIN_SUPPORT], supports[supports > _MIN_SUPPORT]
        if not len(corners):
            return None
        blurred = np.asarray(cv2.GaussianBlur(pixels, (0, 0), _ANTIALIASING_STD), np.uint8)
        thumbnails = [_warp_pixels(blurred, shape, *[_THUMBNAIL_SIZE] * 2) for shape in corners]
        scores = _compute_edges(np.stack(thumbnails)) @ self.templates.T  # [shapes, turns]
        # After `turns` quarter turns, the top is the side with that index.
        sides = np.roll(corners, -1, 1) - corners
        lengths = np.linalg.norm(sides, axis=2)
        extents = lengths + np.roll(lengths, 2, 1)
        aspect_errors = np.abs(np.log(extents / np.roll(extents, 1, 1)) - expected_ratio)
        ranks = scores + _SUPPORT_WEIGHT * supports[:, None]
        ranks += _UPRIGHT_WEIGHT * sides[..., 0] / lengths
        ranks[aspect_errors > _MAX_PHOTO_ASPECT_ERROR] = -np.inf
        shape, turns = np.unravel_index(ranks.argmax(), ranks.shape)
        min_score = max(_MIN_SCORE_RATIO * self.scores[1], whole_score + _MIN_SCORE_GAIN)
        if scores[shape, turns] < min_score:
            return None
        return np.asarray((np.roll(corners[shape], -turns, 0) + 0.5) / image.size)

    def save(self, directory: Path) -> None:
        (directory / RECTIFIER_FILE).write_bytes(save(vars(self)))

    @classmethod
    def load(cls, directory: Path) -> Self:
        path = directory / RECTIFIER_FILE
        try:
            return cls(**load_file(path))
        except (OSError, TypeError, SafetensorError) as error:
            raise create_corrupt_file_error(path, error) from None


def rectify_source(source: ImageSource, rectifier: Rectifier | None, min_size: int) -> ImageSource:
    """Return the item in `source`, or else `source` itself."""
    return (rectifier and rectifier.rectify(source, min_size)) or source


def route_photos[T, R](
    rectifier: Rectifier | None,
    inputs: Sequence[T],
    get_source: Callable[[T], ImageSource],
    process_scans: Callable[[list[T]], Iterator[R]],
    process_photos: Callable[[list[T]], Iterator[R]],
) -> Iterator[R]:
    """Yield a result for each input. Cached features are of whole files, so only scans use them."""
    if rectifier is None:
        return process_scans(list(inputs))
    rectify = catch_image_errors(functools.partial(rectifier.rectify, min_size=1))
    results = parallel_map(rectify, map(get_source, inputs))
    are_photos = [isinstance(result, Image.Image) for result in results]
    photos = process_photos(list(itertools.compress(inputs, are_photos)))
    scans = process_scans(
        [value for value, is_photo in zip(inputs, are_photos, strict=True) if not is_photo]
    )
    return (next(photos if is_photo else scans) for is_photo in are_photos)


def _are_scans(pairs: Sequence[tuple[NDArray[np.uint8], float]]) -> bool:
    """Whether results of `_load_thumbnail` share a shape, and sharp edges in the same positions."""
    thumbnails, log_ratios = map(np.array, zip(*pairs, strict=True))
    is_typical = np.abs(log_ratios - np.median(log_ratios)) < _MAX_SCAN_ASPECT_ERROR
    return bool(is_typical.mean() >= _MIN_SCAN_FRACTION) and (
        _measure_shared_lines(_compute_edges(thumbnails)) >= _MIN_SHARED_LINE_ENERGY
    )


def _load_thumbnail(source: ImageSource) -> tuple[NDArray[np.uint8], float]:
    """Return the stretched pixels, and the logarithm of the aspect ratio."""
    image = source if isinstance(source, Image.Image) else load_picture(source, _SEARCH_SIZE)
    thumbnail = image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BOX)
    return np.asarray(thumbnail), float(np.log(image.width / image.height))


def _compute_edges(thumbnails: NDArray[np.uint8]) -> Floats:
    """Return [images, features]: centered unit vectors that ignore color and contrast."""
    planes = np.moveaxis(thumbnails, 3, 0).astype(np.int16, order="C")
    gradients = [np.abs(np.diff(planes, axis=axis)).sum(0, np.int16) for axis in (2, 3)]
    edges = np.hstack([rows.reshape(len(thumbnails), -1) for rows in gradients], dtype=np.float32)
    edges = np.log(1 + edges / (edges.mean(1, keepdims=True) / 2 + 1))
    edges -= edges.mean(1, keepdims=True)
    return np.asarray(edges / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6))


def _measure_shared_lines(edges: Floats) -> float:
    """Return the energy of the thin lines that two halves of the images have in common.

    Centered product photos share only a blurred outline, which has none.
    """
    halves = np.stack([edges[::2].mean(0), edges[1::2].mean(0)]).reshape(2, 2, -1)
    across_rows = halves[:, 0].reshape(2, -1, _THUMBNAIL_SIZE)
    across_columns = halves[:, 1].reshape(2, _THUMBNAIL_SIZE, -1).transpose(0, 2, 1)
    first, second = np.diff(np.concatenate([across_rows, across_columns], 2), axis=1)
    return float((first * second).sum() / 2)


def _warp_pixels(
    pixels: NDArray[np.uint8], corners: Floats, width: int, height: int
) -> NDArray[np.uint8]:
    import cv2

    frame = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32) - 0.5
    homography = cv2.getPerspectiveTransform(frame, corners.astype(np.float32))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(
        cv2.warpPerspective(pixels, homography, (width, height), None, flags, cv2.BORDER_REPLICATE)
    )
