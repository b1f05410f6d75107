import io
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from product_shots import draw_bottle

from cutline.data.images import load_picture, load_square_pixels
from cutline.data.synthetic import Card
from cutline.features.duplicates.detection import (
    ImageComparer,
    collect_groups,
    find_look_alikes,
    limit_links,
    link_copies,
)


def find_copies(images, captions=None):
    """Use constant embeddings, so that only the pixels decide."""
    thumbnails = np.array([load_square_pixels(image, 6).ravel() for image in images], np.float32)
    comparer = ImageComparer(images, np.array([image.size for image in images], np.float32))
    embeddings = np.ones((len(images), 4), np.float32)
    look_alikes = find_look_alikes(embeddings, thumbnails, comparer.measure_difference)
    return link_copies(look_alikes, comparer, captions or [None] * len(images))


def reencode_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return load_picture(file.getvalue())


@pytest.mark.parametrize("captions", [None, ["same", "same"], ["750 ml", "250 ml"]])
@pytest.mark.parametrize(
    "options",
    [
        {"size": 96, "font_size": 7},
        {"font_size": 12, "ink": "#999"},
        {"size": 1200, "font_size": 12},
    ],
)
def test_one_changed_digit_is_a_distinct_image(captions, options):
    original, other = (draw_bottle(0, volume, **options) for volume in ("750 ml", "250 ml"))
    assert find_copies([reencode_jpeg(original, 85), reencode_jpeg(other, 85)], captions) == []
    assert find_copies([original, reencode_jpeg(original, 50)], captions) == [(0, 1)]


def test_similar_products_at_low_resolution_are_distinct_images():
    images = [reencode_jpeg(draw_bottle(seed, "750 ml", 128, 8), 90) for seed in (9, 75)]
    assert find_copies(images, ["first brand", "second brand"]) == []


@pytest.mark.parametrize(("volume", "is_copy"), [("750 ml", True), ("250 ml", False)])
def test_the_early_exit_agrees_with_the_full_comparison(volume, is_copy):
    images = [draw_bottle(0, "750 ml", 300), reencode_jpeg(draw_bottle(0, volume, 300), 70)]
    comparer = ImageComparer(images, np.full((2, 2), 300, np.float32))
    full_error = comparer.measure_errors((0, 1), math.inf).detail
    assert (full_error <= 1.25, math.isfinite(full_error)) == (is_copy, True)
    assert comparer.measure_errors((0, 1), 1.25).detail == (full_error if is_copy else math.inf)


def test_a_tint_is_a_distinct_image():
    original = draw_bottle(0, "750 ml", 300)
    tinted = original.point(lambda level: level + 8 * (level < 200))
    assert find_copies([original, tinted], ["same", "same"]) == []


def test_an_illegible_thumbnail_does_not_join_distinct_images():
    large, small = draw_bottle(0, "750 ml", font_size=10), draw_bottle(0, "250 ml", font_size=10)
    images = [large, small, small.resize((64, 64))]
    assert find_copies(images, ["750 ml", "250 ml", "250 ml"]) == [(1, 2)]
    assert find_copies(images) == []


def test_a_copy_is_found_among_many_look_alikes():
    images = [draw_bottle(0, f"{volume} ml", 200, 9) for volume in range(100, 130)]
    assert find_copies([*images, reencode_jpeg(images[17], 60)]) == [(17, 30)]


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (20, 20)])
def test_degenerate_sizes_are_compared(size):
    red, blue = (Image.new("RGB", size, color) for color in ("red", "blue"))
    assert find_copies([red, blue, red.copy()]) == [(0, 2)]


def test_a_shared_template_is_cut_at_its_weakest_links():
    differences = {(index, index + 1): 1.0 if index % 3 == 2 else 0.1 for index in range(29)}
    groups = collect_groups(30, limit_links(30, differences))
    assert groups == [[index, index + 1, index + 2] for index in range(0, 30, 3)]
    assert len(limit_links(90, differences)) == 29


def test_copies_are_linked_and_look_alikes_are_not():
    for seed in range(6):
        card = Card.from_rng(random.Random(seed))
        for copy in (
            card.draw().resize((150, 210)),
            card.draw().crop((8, 5, 232, 325)),
            reencode_jpeg(card.draw(), 40),
        ):
            assert find_copies([card.draw(), copy]) == [(0, 1)]
        recolored = Image.merge("RGB", card.draw().split()[::-1])
        for other in (replace(card, name="Other").draw(), replace(card, seed=1).draw(), recolored):
            assert find_copies([card.draw(), other]) == []
