import numpy as np
import pytest
from support import write_random_image

import cutline
from cutline.classification.augmentation import (
    CORRUPTIONS,
    HELD_OUT_CORRUPTIONS,
    TRAINING_CORRUPTIONS,
    create_augmented_view,
    create_rng,
)


@pytest.mark.parametrize("size", [(80, 64), (1, 1), (3, 300)])
def test_corruptions_are_seeded_and_accept_any_size(tmp_path, size):
    pixels = np.asarray(cutline.load_picture(write_random_image(tmp_path / "image.png", 0, size)))
    for corrupt in CORRUPTIONS.values():
        first, repeat, reseeded = (corrupt(pixels, create_rng("a", seed)) for seed in (0, 0, 1))
        assert (first.dtype, first.shape[2], first.tobytes()) == (np.uint8, 3, repeat.tobytes())
        assert min(size) < 9 or len({image.tobytes() for image in (first, reseeded, pixels)}) == 3
    shapes = {create_augmented_view(pixels, create_rng(seed), 24)[0].shape for seed in range(60)}
    assert shapes == {(24, 24, 3)}


def test_augmentation_excludes_the_held_out_corruptions():
    held_out = {CORRUPTIONS[name] for name in HELD_OUT_CORRUPTIONS}
    assert len(held_out) == 2
    assert held_out.isdisjoint(TRAINING_CORRUPTIONS)
