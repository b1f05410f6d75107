import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats
from skimage.color import deltaE_ciede2000, rgb2lab

import cutline
from cutline.complexity.config import SegmentationConfig
from cutline.complexity.regions import Regions, count_distinct_regions, find_regions, measure_image

DEFAULT_CONFIG = SegmentationConfig()


def create_tiles(seed, tile_size=40, noise=0):
    """Return a checkerboard of bordered tiles that alternate in lightness, and their colors."""
    rng = np.random.default_rng(seed)
    tile_colors = rng.integers(10, 60, (3, 4, 3)) + 170 * (np.indices((3, 4)).sum(0) % 2)[..., None]
    tile_mask = np.pad(np.ones((tile_size - 8, tile_size - 8, 1)), [(4, 4), (4, 4), (0, 0)])
    pixels = np.kron(tile_colors - 115, tile_mask) + 115
    return (pixels + rng.normal(0, noise, pixels.shape)).clip(0, 255).astype(np.uint8), tile_colors


def test_noisy_tiles_are_segmented_with_their_true_colors():
    pixels, tile_colors = create_tiles(0, noise=2)
    regions = find_regions(pixels, DEFAULT_CONFIG)
    assert len(regions.areas) == 13
    assert np.abs(regions.colors[1:] - tile_colors.reshape(-1, 3)).max() < 2
    assert len(find_regions(pixels, SegmentationConfig(min_region=1100)).areas) == 1


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 50), st.integers(1, 50), st.integers(0, 400))
def test_regions_are_connected_large_enough_and_in_raster_order(seed, height, width, min_region):
    coarse = np.random.default_rng(seed).integers(256, size=(7, 7, 3), dtype=np.uint8)
    pixels = np.asarray(Image.fromarray(coarse).resize((width, height)))
    regions = find_regions(pixels, SegmentationConfig(min_region=min_region))
    assert (np.diff(np.unique(regions.labels, return_index=True)[1]) > 0).all()
    for region, color in enumerate(regions.colors):
        mask = regions.labels == region
        assert ndimage.label(mask, np.ones((3, 3)))[1] == 1
        assert mask.sum() >= min(min_region, height * width)
        assert color == pytest.approx(pixels[mask].mean(0))


@pytest.mark.parametrize("seed", range(3))
def test_distinct_regions_follow_the_published_rule(seed):
    rng, kept = np.random.default_rng(seed), []
    regions = Regions(None, rng.random(200) ** 30 / 2, rng.uniform(100, 160, (200, 3)))
    for area, color in zip(regions.areas, rgb2lab(regions.colors / 255), strict=True):
        if all(abs(area - other) > 0.05 for other, _ in kept) or all(
            deltaE_ciede2000(color, other) > 4 for _, other in kept
        ):
            kept.append((area, color))
    assert 20 < count_distinct_regions(regions, DEFAULT_CONFIG) == len(kept) < 180


def test_counts_are_invariant_to_size_and_grey_safe_count_to_hue():
    image = Image.fromarray(create_tiles(1)[0])
    small, large = (
        measure_image(image.resize((160 * scale, 120 * scale), 0), DEFAULT_CONFIG)
        for scale in (4, 16)
    )
    grey = measure_image(image.resize((640, 480), 0).convert("L"), DEFAULT_CONFIG)
    assert small["regions"] == large["regions"] == grey["grey_safe_regions"] == 13
    assert (small["grey"], grey["grey"]) == (False, True)
    assert small["distinct_in_grey"] == grey["distinct_regions"] < small["distinct_regions"]


def test_counts_on_photos_correlate_with_pymeanshift(real_data_directory):
    scenes = cutline.read_dataset(real_data_directory / "savoias-scenes")
    samples = scenes.items[::5]
    rows = cutline.complexity.measure([sample.path for sample in samples], native=True).pictures
    expected = list(map(int, scenes.get_column("pymeanshift_regions", samples)))
    assert stats.spearmanr([row.regions for row in rows], expected)[0] > 0.95
