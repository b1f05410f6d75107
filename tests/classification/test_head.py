import numpy as np

from cutline.classification.head import compute_spot_logits, fit_spots


def test_spots_classify_a_small_mark_only_in_aligned_images():
    rng, labels = np.random.default_rng(0), np.arange(240) % 3
    thumbnails = rng.integers(90, 110, (240, 64, 64, 3), dtype=np.uint8)
    assert fit_spots(thumbnails, labels) == {}
    thumbnails[:, 10:40, 8:56] += 100
    thumbnails[:, 2:4, 58:60] = 200 * np.eye(3)[labels][:, None, None]
    arrays = fit_spots(thumbnails[:180], labels[:180])
    assert (
        compute_spot_logits(arrays, thumbnails[180:], 3).argmax(1) == labels[180:]
    ).mean() > 0.95
    thumbnails[:, 10:] = np.roll(thumbnails[:, 10:], (13, 5), (1, 2))
    assert not compute_spot_logits(arrays, thumbnails[180:], 3).any()
