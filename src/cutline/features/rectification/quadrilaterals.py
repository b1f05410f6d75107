"""Quadrilaterals that the straight edges of an image outline."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]

_MIN_SEGMENT_FRACTION = 0.03
_MAX_SEGMENTS, _MAX_LINES = 400, 56
_COLLINEAR_PIXELS, _COLLINEAR_SINE = 1.5, 0.1
_MIN_OPPOSITE_COSINE, _MAX_ADJACENT_COSINE = 0.9, 0.5
_MIN_AREA_FRACTION, _MAX_OVERHANG_FRACTION = 0.05, 0.04
_MAX_LOG_ASPECT_ERROR = 0.3


def find_quadrilaterals(
    pixels: NDArray[np.uint8], aspect_ratio: float, max_count: int
) -> tuple[Floats, Floats]:
    """Return the best-outlined shapes of about `aspect_ratio`, in either orientation.

    The result is their corners [shapes, 4, 2], clockwise, and the fraction of each outline that
    lies on an edge.
    """
    size = np.array(pixels.shape[1::-1])
    normals, offsets, coverage = _find_lines(pixels)
    cosines = normals @ normals.T
    gaps = offsets - normals @ size / 2
    gaps = np.abs(gaps[:, None] - gaps * np.sign(cosines))
    is_opposite = (np.abs(cosines) > _MIN_OPPOSITE_COSINE) & (gaps > size.min() / 6)
    pairs = np.argwhere(np.triu(is_opposite))
    is_adjacent = np.abs(cosines[np.ix_(pairs[:, 0], pairs[:, 0])]) < _MAX_ADJACENT_COSINE
    first, second = np.nonzero(np.triu(is_adjacent))
    # [shapes, 4]: the lines of the sides, in order around the shape
    sides = np.stack([pairs[first], pairs[second]], 2).reshape(-1, 4)

    lines = np.column_stack([normals, -offsets])
    crossings = np.cross(lines[:, None], lines)
    crossings = crossings[..., :2] / np.where(crossings[..., 2:] == 0, 1e-9, crossings[..., 2:])
    is_inside = (np.abs(crossings / size - 0.5) < 0.5 + _MAX_OVERHANG_FRACTION).all(-1)
    sides = sides[is_inside[sides, np.roll(sides, 1, 1)].all(1)]
    # [lines, lines]: the position of each crossing along the first line
    positions = (crossings * _get_directions(normals)[:, None]).sum(-1)
    starts, ends = (positions[sides, np.roll(sides, shift, 1)] for shift in (1, -1))
    lengths = np.abs(ends - starts)
    width, height = lengths[:, ::2].mean(1), lengths[:, 1::2].mean(1)
    is_plausible = (width * height > _MIN_AREA_FRACTION * size.prod()) & (
        np.abs(np.abs(np.log((width + 1) / (height + 1))) - abs(np.log(aspect_ratio)))
        < _MAX_LOG_ASPECT_ERROR
    )
    sides, starts, ends, lengths = (row[is_plausible] for row in (sides, starts, ends, lengths))

    start_bins, end_bins = (
        (values + coverage.shape[1] // 2).astype(int) for values in (starts, ends)
    )
    covered = np.abs(coverage[sides, end_bins] - coverage[sides, start_bins])
    fractions = (covered / (lengths + 1)).clip(max=1)
    supports = (fractions.mean(1) * 3 + fractions.min(1)) / 4
    # An outline has many smaller variants, made of the lines inside it.
    best = np.argsort(-supports * np.sqrt(lengths.sum(1)))[:max_count]
    corners = crossings[sides[best], np.roll(sides[best], 1, 1)]
    diagonals = corners[:, 2:] - corners[:, :2]
    is_clockwise = np.linalg.det(diagonals) > 0
    return np.where(is_clockwise[:, None, None], corners, corners[:, ::-1]), supports[best]


def _get_directions(normals: Floats) -> Floats:
    return np.asarray(normals[:, ::-1] * (1, -1))


def _find_lines(pixels: NDArray[np.uint8]) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """Merge collinear segments into lines, and return those with the most edge pixels.

    A line is `normal @ point == offset`. The third result is the cumulative count of its edge
    pixels by position along it, where position 0 has the middle index.
    """
    segments = _detect_segments(pixels)
    vectors = segments[:, 1] - segments[:, 0]
    lengths = np.linalg.norm(vectors, axis=1)
    directions = vectors / lengths[:, None]
    normals = _get_directions(directions)
    offsets = (normals * segments[:, 0]).sum(1)
    # Each segment's line is refitted to the segments that lie on it, by weighted least squares.
    for tolerance in (2 * _COLLINEAR_PIXELS, _COLLINEAR_PIXELS):
        distances = (np.abs(normals @ segments[:, end].T - offsets[:, None]) for end in (0, 1))
        is_member = np.maximum(*distances) < tolerance  # [lines, segments]
        is_member &= np.abs(normals @ directions.T) < _COLLINEAR_SINE
        np.fill_diagonal(is_member, True)
        weights = is_member * lengths**2
        weights /= weights.sum(1, keepdims=True)
        centers = weights @ segments.mean(1)
        moments = np.tensordot(weights, segments.transpose(0, 2, 1) @ segments / 2, 1)
        normals = np.linalg.eigh(moments - centers[:, :, None] * centers[:, None])[1][..., 0]
        offsets = (normals * centers).sum(1)

    is_unused, indices, coverage = np.ones(len(segments), bool), list[int](), []
    bins = np.arange(-2 * max(pixels.shape), 2 * max(pixels.shape))
    for index, direction in enumerate(_get_directions(normals)):
        if is_unused[index] and len(indices) < 2 * _MAX_LINES:
            is_unused &= ~is_member[index]
            ranges = np.sort(segments[is_member[index]] @ direction, 1)
            coverage.append(((bins >= ranges[:, :1]) & (bins <= ranges[:, 1:])).any(0))
            indices.append(index)
    cumulative = np.reshape(coverage, (-1, len(bins))).cumsum(1, np.int64)
    best = np.argsort(-cumulative[:, -1])[:_MAX_LINES]
    return normals[indices][best], offsets[indices][best], cumulative[best]


def _detect_segments(pixels: NDArray[np.uint8]) -> Floats:
    """Return [segments, 2 ends, 2], longest first. An edge may be in hue alone."""
    detector = cv2.createLineSegmentDetector()
    lightness, *chroma = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB))
    channels = [lightness, *(cv2.convertScaleAbs(plane, None, 2, -128) for plane in chroma)]
    found = [detector.detect(channel)[0] for channel in channels]
    segments = np.concatenate(
        [np.zeros((0, 2, 2))] + [rows.reshape(-1, 2, 2) for rows in found if rows is not None]
    )
    lengths = np.linalg.norm(segments[:, 1] - segments[:, 0], axis=1)
    count = np.count_nonzero(lengths > _MIN_SEGMENT_FRACTION * max(pixels.shape))
    return np.asarray(segments[np.argsort(-lengths)[: min(count, _MAX_SEGMENTS)]])
