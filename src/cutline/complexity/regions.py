"""Distinct region counts (Lin, Yang and Ordóñez, 2022), their cache and greyscale correction."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cutline.complexity.color_difference import compute_ciede2000, convert_rgb_to_lab
from cutline.complexity.config import SegmentationConfig
from cutline.data.dataset import Sample, SkippedSample
from cutline.data.images import ImageSource, format_image_name, load_picture
from cutline.errors import PictureError
from cutline.features.cache import get_or_compute_image_rows
from cutline.features.encoded_dataset import EncodedDataset, build_encoded_dataset
from cutline.features.image_statistics import is_greyscale
from cutline.features.store import FeatureStore
from cutline.utils.hashing import hash_value

_MAX_NATIVE_PIXELS = 60_000_000
_COMPARISON_BATCH_SIZE = 64
# Increment it when a change alters any cached value of `COUNT_COLUMNS`.
COUNTS_VERSION = 2
# Increment it when the counts themselves change. Interrupted measurements then cannot resume.
_SEGMENTER_VERSION = 1
COUNT_COLUMNS = ("regions", "distinct_regions", "distinct_in_grey", "grey_safe_regions", "grey")


@dataclass(frozen=True)
class Regions:
    labels: NDArray[np.int32]
    """[height, width]: the region index of each pixel."""
    areas: NDArray[np.float64]
    """[regions]: fractions of the image's area."""
    colors: NDArray[np.float64]
    """[regions, 3]: mean RGB values, from 0 to 255."""


def measure_image(source: ImageSource, config: SegmentationConfig) -> dict[str, int]:
    """Return the value of each of `COUNT_COLUMNS`, in that order."""
    pixels = load_resized_pixels(source, config)
    regions = find_regions(pixels, config)
    grey_pixels = np.asarray(Image.fromarray(pixels).convert("L").convert("RGB"))
    grey_regions = (
        regions if np.array_equal(grey_pixels, pixels) else find_regions(grey_pixels, config)
    )
    return {
        "regions": len(regions.areas),
        "distinct_regions": count_distinct_regions(regions, config),
        "distinct_in_grey": count_distinct_regions(grey_regions, config),
        "grey_safe_regions": len(grey_regions.areas),
        "grey": is_greyscale(pixels),
    }


def load_resized_pixels(source: ImageSource, config: SegmentationConfig) -> NDArray[np.uint8]:
    """Load an image with its aspect ratio and an area of `size` squared. 0 is its native size."""
    image = load_picture(source, at_least=2 * config.size or None)
    if not config.size:
        if math.prod(image.size) > _MAX_NATIVE_PIXELS:
            reason = f"it has over {_MAX_NATIVE_PIXELS:,} pixels, the limit at native size"
            raise PictureError(format_image_name(source), reason)
        return np.asarray(image)
    scale = config.size / math.sqrt(math.prod(image.size))
    width, height = (max(1, round(length * scale)) for length in image.size)
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))


def find_regions(pixels: NDArray[np.uint8], config: SegmentationConfig) -> Regions:
    from cutline.complexity.mean_shift import segment_image  # Numba is slow to import

    # The published segmenter treats sRGB values as linear.
    luv = np.asarray(cv2.cvtColor(pixels * np.float32(1 / 255), cv2.COLOR_LRGB2Luv), np.float32)
    labels = segment_image(luv, config.spatial_radius, config.range_radius, config.min_region)
    flat_labels = labels.ravel().astype(np.intp)
    sizes = np.bincount(flat_labels)
    sums = [np.bincount(flat_labels, channel) for channel in pixels.reshape(-1, 3).T]
    return Regions(labels, sizes / labels.size, np.column_stack(sums) / sizes[:, None])


def count_distinct_regions(regions: Regions, config: SegmentationConfig) -> int:
    """In raster order, keep each region whose area or color differs from every kept region's."""
    lab, kept = convert_rgb_to_lab(regions.colors / 255), list[int]()
    for start in range(0, len(lab), _COMPARISON_BATCH_SIZE):
        batch = np.arange(start, min(start + _COMPARISON_BATCH_SIZE, len(lab)))
        candidates = np.array([*kept, *batch])
        is_kept = np.arange(len(candidates)) < len(kept)
        same_area = abs(regions.areas[batch, None] - regions.areas[candidates]) <= config.area_gap
        same_color = compute_ciede2000(lab[batch], lab[candidates]) <= config.colour_gap
        for row in range(len(batch)):
            is_redundant = (same_area[row] & is_kept).any() and (same_color[row] & is_kept).any()
            is_kept[len(kept) + row] = not is_redundant
        kept = candidates[is_kept].tolist()
    return len(kept)


def draw_regions(source: ImageSource, config: SegmentationConfig) -> Image.Image:
    """Fill each region with its mean color, and darken its border."""
    regions = find_regions(load_resized_pixels(source, config), config)
    pixels, labels = regions.colors.astype(np.uint8)[regions.labels], regions.labels
    dx, dy = (np.diff(labels, axis=axis, append=labels.take([-1], axis)) for axis in (1, 0))
    pixels[(dx != 0) | (dy != 0)] //= 4
    return Image.fromarray(pixels)


def hash_segmentation_config(config: SegmentationConfig) -> str:
    return hash_value([_SEGMENTER_VERSION, *astuple(config)])


def get_cached_region_counts(
    hashed_samples: Sequence[tuple[Sample, str]],
) -> tuple[EncodedDataset, list[SkippedSample]]:
    """Return the readable samples with `COUNT_COLUMNS` as their features, and the skipped ones."""
    config = SegmentationConfig()
    cache_key = f"counts{COUNTS_VERSION}x{hash_segmentation_config(config)}"
    rows = get_or_compute_image_rows(
        FeatureStore(cache_key, (len(COUNT_COLUMNS),), "<i4"),
        {content_hash: sample.path for sample, content_hash in hashed_samples},
        lambda path: np.array(list(measure_image(path, config).values()), np.int32),
        "Measuring",
    )
    return build_encoded_dataset(hashed_samples, rows)


def correct_greyscale_counts(
    distinct_regions: np.ndarray, grey_safe_regions: np.ndarray, is_greyscale: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return `distinct_regions`, with each greyscale image's count on the color images' scale.

    Without hue most regions are too similar to count as distinct. `grey_safe_regions` does not
    depend on hue, so it is quantile-mapped to the color images' `distinct_regions`.
    """
    counts = distinct_regions.astype(float)
    is_valid = (grey_safe_regions > 0) & ~np.isnan(counts)
    color_rows, greyscale_rows = is_valid & ~is_greyscale, is_valid & is_greyscale
    if color_rows.any():
        source, target = np.sort(grey_safe_regions[color_rows]), np.sort(counts[color_rows])
        # Interpolating the ratio, not the count, extrapolates beyond the color images' range.
        ratios = np.interp(grey_safe_regions[greyscale_rows], source, target / source)
        counts[greyscale_rows] = np.round(ratios * grey_safe_regions[greyscale_rows])
    return counts
