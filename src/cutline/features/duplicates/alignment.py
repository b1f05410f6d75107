"""Registration of two thumbnails under a light crop, and their difference once aligned.

Embeddings cannot tell copies apart from look-alikes: two cards with one frame are as close as two
copies of one card. So the thumbnails are aligned, and the most different block is measured.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Planes = NDArray[np.float32]
type Warp = NDArray[np.float64]
"""[2, 2]: for y and x, the scale and shift between two images' coordinates, which span -1 to 1."""

_IDENTITY_WARP = np.array([[1.0, 0.0], [1.0, 0.0]])
_PYRAMID_LEVELS = ((12, 8, 0.3), (24, 5, 0.75), (64, 4, 0.85))
"""Coarse to fine: the size in pixels, the maximum step count and the minimum correlation."""
_MAX_SCALE = 1.45
_MAX_FLAT_VARIANCE = 4
# JPEG damages chroma far more than luma, so its own channels are compared separately.
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32
)
_BLOCK_SIZE = 4
_NOISE_LEVEL = 7.0


class Alignment(NamedTuple):
    difference: float
    """The largest block error as a multiple of its tolerance. Infinite if alignment failed."""
    warp: Warp


def align_thumbnails(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> Alignment:
    """Warp `first` to `second`. Both are [size, size, 3], and are compared at half that size."""
    input_size, size = len(first), len(first) // (2 * _BLOCK_SIZE) * _BLOCK_SIZE
    target, source = _convert_to_ycbcr(first), _convert_to_ycbcr(second)
    if (warp := _estimate_warp(target[0], source[0], size)) is None:
        return Alignment(math.inf, _IDENTITY_WARP)
    # Both are resampled over their overlap, so that they are blurred equally.
    scale, shift = warp.T
    low, high = np.maximum(-1, (-1 - shift) / scale), np.minimum(1, (1 - shift) / scale)
    radius, center = (high - low) / 2 * 0.98, (high + low) / 2
    target = _resample_planes(target, _compute_weights(radius, center, input_size, size))
    source = _resample_planes(
        source, _compute_weights(scale * radius, scale * center + shift, input_size, size)
    )
    (target_mean, target_variance), (source_mean, source_variance) = map(
        _compute_moments, (target[0], source[0])
    )
    gain = min(max((target_variance**0.5 + 1) / (source_variance**0.5 + 1), 0.85), 1.18)
    source *= gain
    source[0] += min(max(target_mean - gain * source_mean, -10), 10)
    # An edge may be off by a fraction of a pixel, so the tolerance grows with the gradient.
    dy, dx = _compute_gradients(target + source)
    tolerances = _NOISE_LEVEL + _average_blocks(np.sqrt(dy * dy + dx * dx)) / 8
    return Alignment(float((_average_blocks(np.abs(target - source)) / tolerances).max()), warp)


def _convert_to_ycbcr(pixels: NDArray[np.uint8]) -> Planes:
    """Map [height, width, 3] to [3, height, width]."""
    channels = _RGB_TO_YCBCR @ pixels.reshape(-1, 3).astype(np.float32).T
    return channels.reshape(3, *pixels.shape[:2])


def _estimate_warp(first: Planes, second: Planes, max_size: int) -> Warp | None:
    """Run pyramidal Lucas-Kanade on two luma planes. Return None if they do not align."""
    warp = _IDENTITY_WARP.copy()
    scale, shift = warp.T  # views, which follow each update of `warp`
    if all(_compute_moments(plane)[1] < _MAX_FLAT_VARIANCE for plane in (first, second)):
        return warp
    extra_levels = [(max_size, 3, 0.7)] * (max_size > _PYRAMID_LEVELS[-1][0])
    for size, max_steps, min_correlation in (*_PYRAMID_LEVELS, *extra_levels):
        centers = _get_pixel_centers(size)
        target = _resample_planes(first, _get_identity_weights(len(first), size))
        for _ in range(max_steps):
            warped = _resample_planes(second, _compute_weights(scale, shift, len(second), size))
            # The overlap is the rectangle that maps to the interior of `second`.
            positions, limit = warp[:, :1] * centers + warp[:, 1:], 1 - 0.9 / size
            rows, columns = overlap = tuple(
                slice(axis.searchsorted(-limit, "right"), axis.searchsorted(limit))
                for axis in positions
            )
            if (error := (target - warped)[overlap]).size < size * size / 3:
                return None
            dy, dx = _compute_gradients((warped + target) * (size / 8))[:, rows, columns]
            jacobian = np.array(
                [dy * centers[rows, None], dy, dx * centers[columns], dx], float
            ).reshape(4, -1)
            error_mean, error_variance = _compute_moments(error)
            step = np.linalg.solve(
                jacobian @ jacobian.T + np.eye(4), jacobian @ (error - error_mean).ravel()
            )
            warp += step.reshape(2, 2) * warp[:, :1]
            if not all(1 / _MAX_SCALE < value < _MAX_SCALE for value in scale.tolist()):
                return None
            if max(map(abs, step.tolist())) < 0.05 / size:
                break
        total_variance = sum(_compute_moments(plane[overlap])[1] for plane in (target, warped))
        if 1 - error_variance / (total_variance + 1e-6) < min_correlation:
            return None
    return warp


# These arrays are small, so the call overhead of `np.var`, `np.gradient` and `np.mean` would
# dominate. The functions below replace them.


def _compute_moments(plane: Planes) -> tuple[float, float]:
    """Return the mean and the variance."""
    mean = float(plane.sum()) / plane.size
    deviations = (plane - mean).ravel()
    return mean, float(deviations @ deviations) / plane.size


def _compute_gradients(planes: Planes) -> Planes:
    """Return [2, ..., size, size]: twice `np.gradient` along y and along x."""
    operator = _get_difference_operator(planes.shape[-1])
    return np.array([operator @ planes, planes @ operator.T])


@functools.cache
def _get_difference_operator(size: int) -> Planes:
    return np.asarray(np.gradient(2 * np.eye(size), axis=0), np.float32)


def _average_blocks(planes: Planes) -> Planes:
    weights = np.eye(planes.shape[-1] // _BLOCK_SIZE, dtype=np.float32).repeat(_BLOCK_SIZE, 1)
    return np.asarray(weights @ planes @ weights.T / _BLOCK_SIZE**2, np.float32)


@functools.cache
def _get_pixel_centers(size: int) -> Planes:
    return ((np.arange(size) + 0.5) * 2 / size - 1).astype(np.float32)


@functools.lru_cache(16)
def _get_identity_weights(input_size: int, size: int) -> Planes:
    return _compute_weights(np.ones(2), np.zeros(2), input_size, size)


def _compute_weights(
    scale: NDArray[np.float64], shift: NDArray[np.float64], input_size: int, size: int
) -> Planes:
    """Return [2, input_size, size]: for y and x, Gaussian weights around each warped position."""
    positions = (scale[:, None] * _get_pixel_centers(size) + shift[:, None]).clip(-1, 1)
    weights = positions.astype(np.float32)[:, None] - _get_pixel_centers(input_size)[:, None]
    weights *= weights
    weights *= (-(size * size / 3) / (scale * scale)).astype(np.float32)[:, None, None]
    np.exp(np.maximum(weights, -30, out=weights), out=weights)
    weights /= (np.ones(input_size, np.float32) @ weights)[:, None]
    return weights


def _resample_planes(planes: Planes, weights: Planes) -> Planes:
    """Map [..., input_size, input_size] to [..., size, size]."""
    return np.asarray(weights[0].T @ planes @ weights[1])
