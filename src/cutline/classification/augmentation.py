"""Seeded image corruptions, and augmented views that simulate a phone photo of an image.

Every length is a fraction of the image size, so a thumbnail is altered like its original.
"""

import math
import zlib
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

type Pixels = np.ndarray
"""[height, width, 3] uint8."""

_CORRUPTED_PHOTO_PROBABILITY = 0.12
_RECTIFIED_PROBABILITY, _CORNER_ERROR = 0.8, 0.012
_SUBPIXEL_BITS = 4  # coordinates are in 1/16 pixel, so that thin strokes survive on thumbnails


def create_rng(*keys: object) -> Generator:
    """Return a generator that depends only on `keys`, not on the machine or the call order."""
    return np.random.default_rng([zlib.crc32(str(key).encode()) for key in keys])


def sample_color(rng: Generator) -> list[float]:
    return [float(channel) for channel in rng.uniform(0, 255, 3)]


def add_scribbles(pixels: Pixels, rng: Generator) -> Pixels:
    canvas, size = pixels.copy(), np.array(pixels.shape[1::-1])
    for _ in range(rng.integers(3, 8)):
        heading = rng.uniform(0, math.tau) + np.cumsum(rng.normal(0, 0.45, 40))
        steps = 0.035 * np.column_stack([np.cos(heading), np.sin(heading)])
        path = rng.uniform(0.15, 0.85, 2) + np.cumsum(steps, axis=0)
        path = 1 - np.abs(1 - np.abs(path))  # reflect at the borders
        width = max(1, round(size.min() * rng.uniform(0.008, 0.025)))
        points = [(path * size * 2**_SUBPIXEL_BITS).astype(np.int32)]
        cv2.polylines(canvas, points, False, sample_color(rng), width, cv2.LINE_AA, _SUBPIXEL_BITS)
    return canvas


def add_paint(pixels: Pixels, rng: Generator) -> Pixels:
    canvas, size = pixels.copy(), np.array(pixels.shape[1::-1])
    for _ in range(rng.integers(2, 6)):
        vertex_count = rng.choice([3, 4, 5, 24])
        angles = rng.uniform(0, math.tau) + np.arange(vertex_count) * math.tau / vertex_count
        outline = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.08, 0.22, 2)
        points = (outline * size.min() + rng.uniform(0.05, 0.95, 2) * size) * 2**_SUBPIXEL_BITS
        cv2.fillConvexPoly(
            canvas, points.astype(np.int32), sample_color(rng), cv2.LINE_AA, _SUBPIXEL_BITS
        )
    return canvas


def remove_half(pixels: Pixels, rng: Generator) -> Pixels:
    """Replace one half of the image with a uniform grey."""
    angle = rng.integers(4) * math.pi / 2 + rng.uniform(-0.2, 0.2)
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in pixels.shape[:2]), indexing="ij")
    is_removed = x * math.cos(angle) + y * math.sin(angle) > 0
    return np.where(is_removed[..., None], np.uint8(rng.uniform(0, 255)), pixels)


def apply_blur(pixels: Pixels, rng: Generator) -> Pixels:
    return cv2.GaussianBlur(pixels, (0, 0), min(pixels.shape[:2]) * rng.uniform(0.005, 0.015))


def simulate_poor_camera(pixels: Pixels, rng: Generator) -> Pixels:
    """Apply downsampling, dim and tinted light, sensor noise and strong JPEG compression."""
    size = np.array(pixels.shape[1::-1])
    low_resolution = np.clip(size * rng.uniform(90, 180) / size.min(), 1, size).astype(int)
    downsampled = cv2.resize(pixels, low_resolution.tolist(), interpolation=cv2.INTER_AREA)
    gain = rng.uniform(0.6, 1.05) * rng.uniform(0.88, 1.12, 3)
    noise = rng.normal(0, rng.uniform(3, 10), downsampled.shape)
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(15, 50))]
    jpeg = cv2.imencode(".jpg", clip_to_uint8(downsampled * gain + noise), quality)[1]
    return cv2.resize(np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR)), size.tolist())


def apply_rotation(pixels: Pixels, rng: Generator) -> Pixels:
    """Rotate by a random angle, expanding the canvas to contain the whole image."""
    size = np.array(pixels.shape[1::-1])
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), rng.uniform(10, 350), 1)
    canvas_size = np.ceil(np.abs(matrix[:, :2]) @ size).astype(int)
    matrix[:, 2] += (canvas_size - size) / 2
    return cv2.warpAffine(
        pixels, matrix, canvas_size.tolist(), borderValue=[rng.uniform(0, 255)] * 3
    )


def clip_to_uint8(values: np.ndarray) -> Pixels:
    return values.clip(0, 255).astype(np.uint8)


CORRUPTIONS: dict[str, Callable[[Pixels, Generator], Pixels]] = {
    "scribbled": add_scribbles,
    "painted": add_paint,
    "halved": remove_half,
    "blurred": apply_blur,
    "poor_camera": simulate_poor_camera,
    "rotated": apply_rotation,
}
HELD_OUT_CORRUPTIONS = ("scribbled", "halved")
"""Training never uses these, so they measure robustness to unseen corruptions."""
TRAINING_CORRUPTIONS = [
    corrupt for name, corrupt in CORRUPTIONS.items() if name not in HELD_OUT_CORRUPTIONS
]


def create_augmented_view(
    pixels: Pixels,
    rng: Generator,
    size: int,
    photo_probability: float = 0.65,
    rectify: bool = False,
) -> tuple[Pixels, float]:
    """Simulate a photo, apply a corruption, or do both.

    With `rectify`, most photos are as a `Rectifier` returns them.
    Returns the view resized to [size, size, 3], and its aspect ratio before resizing.
    """
    is_photo = rng.random() < photo_probability
    if not is_photo or rng.random() < _CORRUPTED_PHOTO_PROBABILITY:
        pixels = TRAINING_CORRUPTIONS[rng.integers(len(TRAINING_CORRUPTIONS))](pixels, rng)
    aspect_ratio = pixels.shape[1] / pixels.shape[0]
    if not is_photo:
        return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA), aspect_ratio
    if rectify and rng.random() < _RECTIFIED_PROBABILITY:
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) + rng.normal(0, _CORNER_ERROR, (4, 2))
        return _simulate_photo(pixels, corners * size, rng, size), aspect_ratio
    is_portrait = rng.random() < (0.85 if aspect_ratio < 1 else 0.3)
    frame = np.array([rng.uniform(0.56, 0.85), 1.0])[:: 1 if is_portrait else -1]
    corners = _sample_corners(aspect_ratio, frame, rng) * size
    return _simulate_photo(pixels, corners, rng, size), frame[0] / frame[1]


def _simulate_photo(pixels: Pixels, corners: np.ndarray, rng: Generator, size: int) -> Pixels:
    # The warp does not antialias, so the image is first downsampled to about its final size.
    width, height = (max(2, round(math.dist(corners[0], corners[index]))) for index in (1, 3))
    foreground = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    source_corners = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    scene = _create_background(foreground, rng, size)
    homography = cv2.getPerspectiveTransform(source_corners, corners.astype(np.float32))
    cv2.warpPerspective(
        foreground, homography, (size, size), scene, borderMode=cv2.BORDER_TRANSPARENT
    )
    return cv2.GaussianBlur(_apply_lighting(scene, rng), (0, 0), size * rng.uniform(0.0005, 0.004))


def _sample_corners(aspect_ratio: float, frame: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the positions [4, 2] of the image's corners, as fractions of the frame."""
    half_size = np.array([aspect_ratio, 1.0]) / 2
    half_size *= (frame / half_size / 2).min() * rng.triangular(0.4, 0.85, 1.05)
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * half_size
    tilt = rng.normal(0, 0.09, 2) / half_size.max()
    corners /= 1 + (corners @ tilt).clip(-0.35, 0.35)[:, None]
    angle = rng.normal(0, 0.05 if rng.random() < 0.8 else 0.5)
    cos, sin = math.cos(angle), math.sin(angle)
    margin = (frame / 2 - half_size).clip(0.02)
    positions = corners @ np.array([[cos, sin], [-sin, cos]]) + margin * rng.triangular(-1, 0, 1, 2)
    return np.asarray(positions / frame + 0.5)


def _create_background(foreground: Pixels, rng: Generator, size: int) -> Pixels:
    """Return a plain, textured or patterned background, with random rectangles as clutter."""
    if rng.random() < 0.25:
        # A crop of the image itself, with its colors randomized so that they carry no label.
        top, left = (rng.integers(length // 2 + 1) for length in foreground.shape[:2])
        crop = foreground[top : top + len(foreground) // 2, left : left + foreground.shape[1] // 2]
        crop = np.rot90(crop, int(rng.integers(4)))[..., rng.permutation(3)]
        values: np.ndarray = cv2.resize(crop, (size, size)).astype(np.float32)
        values = (255 - values if rng.random() < 0.5 else values) * rng.uniform(0.4, 1)
    else:
        values = rng.uniform(10, 235) + rng.normal(0, rng.choice([8, 40]), 3)
        values = values + _sample_smooth_noise(rng, (4, 4, 3), size) * rng.uniform(0, 30)
        texture_shape = (*(int(size ** rng.uniform(0.3, 1)) for _ in range(2)), 1)
        values += _sample_smooth_noise(rng, texture_shape, size) * rng.uniform(0, 18)
    scene = clip_to_uint8(values)
    for _ in range(rng.choice([0, 0, 2, 5])):
        rectangle = rng.uniform(0, size, 2).tolist(), rng.uniform(0, size / 2, 2).tolist()
        outline = cv2.boxPoints((*rectangle, float(rng.choice([0, rng.uniform(0, 90)]))))
        cv2.fillConvexPoly(scene, outline.astype(np.int32), sample_color(rng), cv2.LINE_AA)
    return scene


def _apply_lighting(scene: Pixels, rng: Generator) -> Pixels:
    """Apply random saturation, gamma, color cast, uneven illumination, glare and haze."""
    size, values = len(scene), scene.astype(np.float32) / 255
    grey = cv2.cvtColor(values, cv2.COLOR_RGB2GRAY)[..., None]
    values = (grey + (values - grey) * rng.uniform(0.6, 1.3)).clip(0)
    color_cast = np.exp(rng.normal(0.04, 0.08) * np.array([1, 0, -1]) + rng.normal(0, 0.025, 3))
    gain = np.exp(_sample_smooth_noise(rng, (3, 3, 1), size) * 0.12) * (
        color_cast * rng.uniform(0.6, 1.15)
    )
    values = cv2.pow(values, rng.uniform(0.75, 1.45)) * gain
    glare = (_sample_smooth_noise(rng, (4, 4, 1), size) - 0.5).clip(0) * rng.choice([0, 0.15, 0.4])
    haze = (glare + rng.choice([0, rng.uniform(0, 0.2)])).clip(0, 0.9)
    return clip_to_uint8(255 * (values + (1 - values) * haze))


def _sample_smooth_noise(rng: Generator, shape: tuple[int, ...], size: int) -> np.ndarray:
    coarse = rng.standard_normal(shape, np.float32)
    smooth = cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)
    return np.asarray(smooth, np.float32).reshape(size, size, -1)
