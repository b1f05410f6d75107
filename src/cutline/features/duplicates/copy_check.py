"""The check that two aligned images differ only by resampling and compression noise.

A changed digit can cover a few dozen pixels, so the comparison runs at the resolution of the
smaller image. Compression noise is spread over all edges, whereas a change of content is local.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cutline.data.images import ImageSource, load_picture
from cutline.features.duplicates.alignment import Warp

type Array = NDArray[Any]
type Size = tuple[int, ...]
"""(width, height)."""
type Region = NDArray[np.int64]
"""[[top, bottom], [left, right]], in pixels."""

_MIN_SIZE, _MAX_SIZE = 32, 2048
_MAX_CACHED_PIXELS, _MAX_CACHED_IMAGES = 150_000_000, 4096
_GAUSSIAN = cv2.getGaussianKernel(7, 1.0, cv2.CV_32F)
_WINDOW_RADIUS = 16
_MARGIN = 4
_SAMPLE_COUNT = 3000
_MAX_STEPS = 10
_MAX_WARP_CHANGE = 0.1
_MAX_EDGE_SHIFT = 0.4
_COLOR_STRIDE = 4
# In 8-bit levels: a constant, and a factor on the square root of the median residual at edges.
_LUMA_TOLERANCE = (8.0, 13.0)
_CHROMA_TOLERANCE = (5.0, 8.0)
_SHADE_TOLERANCE = 4.0


class CopyErrors(NamedTuple):
    """Each is a multiple of its tolerance, so a copy scores about 1 or less."""

    detail: float = math.inf
    """The largest local error in luma or chroma."""
    shade: float = math.inf
    """The largest offset that holds throughout a region, as between two tints of one product."""


class CopyChecker:
    """Compares images by their index in `sources`. None has more than `max_area` pixels."""

    def __init__(self, sources: Sequence[ImageSource], max_area: float) -> None:
        cache_size = min(_MAX_CACHED_IMAGES, int(_MAX_CACHED_PIXELS / min(max_area, _MAX_SIZE**2)))
        # RGB and float32 planes are large, so only those of the current few pairs are kept.
        cache_many, cache_few = functools.lru_cache(cache_size), functools.lru_cache(8)
        get_pixels = cache_few(lambda index: _load_pixels(sources[index]))
        self._get_luma = get_luma = cache_many(
            lambda index: cv2.cvtColor(get_pixels(index), cv2.COLOR_RGB2GRAY)
        )
        self._get_color = cache_many(lambda index: _downsample_color(get_pixels(index)))
        self._get_blurred_luma = cache_few(
            lambda index, size: _resize_and_blur(get_luma(index), size)
        )

    def measure_errors(self, target: int, source: int, warp: Warp, limit: float) -> CopyErrors:
        """Compare on the pixel grid of `target`. `warp` roughly maps it to `source`.

        The errors are infinite as soon as `detail` is known to exceed `limit`.
        """
        luma = self._get_luma(target)
        expected = self._get_blurred_luma(target, luma.shape[::-1])
        actual = self._get_blurred_luma(source, _compute_source_size(luma, warp))
        refined, kernel, noise, worst_point = _refine_warp(expected, actual, warp)
        if np.abs(refined - warp).max() > _MAX_WARP_CHANGE:
            return CopyErrors()
        overlap = _find_overlap(expected, refined, _MARGIN)
        # Distinct images nearly always fail around the largest residual, so that is tried first.
        window = np.add.outer(worst_point, (-_WINDOW_RADIUS, _WINDOW_RADIUS))
        for region in (window.clip(overlap[:, :1], overlap[:, 1:]), overlap):
            warped = _warp_region(actual, expected, refined, np.add(region, (-1, 1)))
            sharpened = cv2.filter2D(warped, -1, kernel)[1:-1, 1:-1]
            luma_error = _measure_luma_error(_crop_region(expected, region), sharpened, noise)
            if luma_error > limit:
                return CopyErrors()

        color = self._get_color(target)
        expected = _resize_and_blur(color, color.shape[1::-1])
        actual = _resize_and_blur(self._get_color(source), _compute_source_size(color, refined))
        if not np.diff(overlap := _find_overlap(expected, refined, 2)).all():
            return CopyErrors()
        errors = np.abs(
            _crop_region(expected, overlap) - _warp_region(actual, expected, refined, overlap)
        )
        chroma_error = float(errors[..., 1:].max()) / _compute_tolerance(_CHROMA_TOLERANCE, noise)
        shade = cv2.erode(errors, np.ones((5, 5), np.uint8), borderType=cv2.BORDER_REFLECT).max()
        return CopyErrors(max(luma_error, chroma_error), float(shade) / _SHADE_TOLERANCE)


def _load_pixels(source: ImageSource) -> Array:
    image = load_picture(source, _MAX_SIZE // 2)
    size = np.multiply(image.size, min(1, _MAX_SIZE / max(image.size))).clip(_MIN_SIZE)
    return _resize_pixels(np.asarray(image), _round_size(size))


def _downsample_color(pixels: Array) -> Array:
    size = _round_size(_get_size(pixels) / _COLOR_STRIDE)
    return cv2.cvtColor(_resize_pixels(pixels, size), cv2.COLOR_RGB2YCrCb)


def _compute_tolerance(coefficients: tuple[float, float], noise: float) -> float:
    return coefficients[0] + coefficients[1] * math.sqrt(noise)


def _measure_luma_error(expected: Array, actual: Array, noise: float) -> float:
    tolerance = _compute_tolerance(_LUMA_TOLERANCE, noise)
    errors = np.abs(expected - actual)
    rows, columns = np.array(np.nonzero(errors[1:-1, 1:-1] > tolerance / 2)) + 1
    # Resampling shifts an edge by a fraction of a pixel. Both images then have that edge.
    neighbors = (_sample_neighbors(plane, rows, columns) for plane in (expected, actual))
    gradients = [np.hypot(*(after - before) / 2) for before, after in neighbors]
    tolerances = tolerance + min(_MAX_EDGE_SHIFT, noise / 2) * np.minimum(*gradients)
    return float((errors[rows, columns] / tolerances).max(initial=0))


def _sample_neighbors(pixels: Array, rows: Array, columns: Array) -> Array:
    """Return [2, 2, points]: the values before and after each point, along y and x."""
    width = pixels.shape[1]
    return np.asarray(pixels.take(np.add.outer([[-width, -1], [width, 1]], rows * width + columns)))


def _refine_warp(target: Array, source: Array, warp: Warp) -> tuple[Warp, Array, float, Array]:
    """Fit the warp and a 3x3 sharpness kernel on edge pixels.

    Also return the median residual, and the (row, column) of the largest.
    """
    size = _get_size(target)
    stride = max(1, int(size.max()) // 256)
    edges = cv2.morphologyEx(
        target[::stride, ::stride], cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)
    )
    points = np.array(np.nonzero(edges >= edges.max() / 5)) * stride
    points = points[:, :: points.shape[1] // _SAMPLE_COUNT + 1].clip(
        1, size[::-1, None].astype(int) - 2
    )
    center = target[*points]
    positions = (points + 0.5) * 2 / size[::-1, None] - 1
    before, after = _sample_neighbors(target, *points)
    (dy, dx), (dyy, dxx) = (after - before) / 2, before + after - 2 * center
    jacobian = np.stack([dy * positions[0], dy, dx * positions[1], dx, dyy, dxx])
    source_size = _get_size(source)[::-1, None]
    warp = warp.copy()
    for _ in range(_MAX_STEPS):
        mapped = warp[:, :1] * positions + warp[:, 1:]
        y, x = ((mapped + 1) * source_size / 2 - 0.5).astype(np.float32)
        sampled = cv2.remap(
            source, x[None], y[None], cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        error = center - sampled[0]
        inside = (np.abs(mapped) < 1 - 4 / source_size).all(0)
        weighted = jacobian * (inside / (1 + np.abs(error) / (1 + 3 * np.abs(error).mean())))
        step = np.linalg.solve(weighted @ jacobian.T + 10 * np.eye(6), weighted @ error)
        warp += step[:4].reshape(2, 2) * warp[:, :1] * 2 / size[::-1, None]
        if np.abs(step[:4]).max() < 0.02:
            break
    vertical, horizontal = step[4:].clip(-0.6, 0.6)
    kernel = np.outer(
        [vertical, 1 - 2 * vertical, vertical], [horizontal, 1 - 2 * horizontal, horizontal]
    )
    residuals = np.abs(error - step @ jacobian) * inside
    noise = float(np.median(residuals[inside])) if inside.any() else 0.0
    return warp, kernel, noise, points[:, residuals.argmax()]


def _get_size(pixels: Array) -> Array:
    """Return [width, height]."""
    return np.array(pixels.shape[1::-1], float)


def _round_size(size: Array) -> Size:
    return tuple(max(1, round(value)) for value in size.tolist())


def _compute_source_size(target: Array, warp: Warp) -> Size:
    """Return the size at which a source pixel covers as much as a pixel of `target`."""
    return _round_size(_get_size(target) / warp[::-1, 0])


def _resize_pixels(pixels: Array, size: Size) -> Array:
    return (
        pixels
        if size == pixels.shape[1::-1]
        else cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    )


def _resize_and_blur(pixels: Array, size: Size) -> Array:
    return cv2.sepFilter2D(_resize_pixels(pixels, size), cv2.CV_32F, _GAUSSIAN, _GAUSSIAN)


def _warp_region(source: Array, target: Array, warp: Warp, region: Region) -> Array:
    """Resample `source` onto `region` of the pixel grid of `target`."""
    source_size, (scale, shift), (start, end) = _get_size(source), warp[::-1].T, region[::-1].T
    ratio = scale * source_size / _get_size(target)
    offset = (1 + shift - scale) * source_size / 2 + ratio * (start + 0.5) - 0.5
    return cv2.warpAffine(
        source,
        np.column_stack([np.diag(ratio), offset]),
        (end - start).tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def _find_overlap(pixels: Array, warp: Warp, margin: int) -> Region:
    """Return the region of `pixels` that both images cover, less `margin`. It may be empty."""
    bounds = ((np.array([-1, 1]) - warp[:, 1:]) / warp[:, :1]).clip(-1, 1)
    region = np.rint((bounds + 1) * _get_size(pixels)[::-1, None] / 2).astype(int)
    return np.maximum.accumulate(np.add(region, (margin, -margin)), axis=1)


def _crop_region(pixels: Array, region: Region) -> Array:
    return pixels[slice(*region[0]), slice(*region[1])]
