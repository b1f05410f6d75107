import numpy as np
import pytest
from PIL import Image
from scans import PHOTO_SIZE, create_photo

import cutline
from cutline.errors import CutlineError
from cutline.features.rectification.rectifier import Rectifier
from cutline.inference.generation import GenerationConfig
from cutline.models.model_directory import RECTIFIER_FILE


@pytest.fixture(scope="module")
def scans(deck):
    return [sample.path for sample in cutline.read_dataset(deck).items]


@pytest.fixture(scope="module")
def rectifier(scans):
    return Rectifier.fit(scans[:40])


@pytest.mark.parametrize("degrees", [0, 35, 90, 180, 270])
def test_corners_are_found_in_order_at_any_rotation(rectifier, scans, degrees):
    for seed in range(3):
        photo, expected = create_photo(scans[50 + seed], seed + degrees, degrees)
        assert np.abs(rectifier.find_corners(photo) * PHOTO_SIZE - expected).max() < 16


def test_scans_and_other_subjects_are_unchanged(rectifier, scans):
    noise = np.random.default_rng(0).integers(256, size=(300, 200, 3), dtype=np.uint8)
    others = [noise, Image.new("RGB", (200, 300)), Image.new("RGB", (1, 1)), noise[:2]]
    assert not any(rectifier.rectify(source, 224) for source in [*scans[40:80], *others])


def test_only_a_dataset_of_scans_gets_a_rectifier(scans):
    photos = [create_photo(path, seed)[0] for seed, path in enumerate(scans[:16])]
    assert Rectifier.fit(photos) is None
    assert Rectifier.fit([*scans[20:60], *photos[:6]]) is None
    assert Rectifier.fit(scans[:5]) is None
    assert Rectifier.fit([*scans[:20], scans[0].with_name("missing.jpg")])


def test_captioner_treats_a_photo_as_its_crop_with_and_without_the_cache(model, scans, tmp_path):
    create_photo(scans[0], 0, 90)[0].save(photo := tmp_path / "photo.png")
    loaded = cutline.load(model, device="cpu")
    expected = loaded.caption([scans[1], loaded.rectifier.rectify(photo, 224), scans[2]])
    paths = [scans[1], photo, scans[2]]
    for actual in (loaded.caption(paths), loaded.stream_cached_captions(paths, GenerationConfig())):
        assert [(caption, pytest.approx(caption.confidence, 1e-4)) for caption in actual] == [
            (caption, caption.confidence) for caption in expected
        ]
    loaded.rectifier = None
    assert loaded.caption(photo).confidence != pytest.approx(expected[1].confidence, 1e-4)


def test_classifier_is_accurate_on_photos_only_with_rectification(deck, tmp_path):
    samples, accuracies = cutline.read_dataset(deck).items[:12], {}
    photos = [create_photo(sample.path, seed, 90)[0] for seed, sample in enumerate(samples)]
    for rectify in (True, False):
        options = {"label": "type", "kind": "pixels", "augment": False, "rectify": rectify}
        model = cutline.classify.train(deck, tmp_path / str(rectify), **options).model
        labels = [result.label for result in cutline.classify.load(model).predict(photos)]
        accuracies[rectify] = np.mean(np.equal(labels, [row.columns["type"] for row in samples]))
    assert accuracies[True] > 0.9 > 0.7 > accuracies[False]
    (tmp_path / "True" / RECTIFIER_FILE).write_bytes(b"")
    with pytest.raises(CutlineError, match=f"{RECTIFIER_FILE} is damaged"):
        cutline.classify.load(tmp_path / "True")


def test_real_photos_of_cards_are_found(real_data_directory):
    def list_images(name):
        return sorted((real_data_directory / name / "images").iterdir())

    rectifier = Rectifier.fit(list_images("cards")[::40])
    assert all(rectifier.rectify(path, 224) for path in list_images("card-photos")[:60:6])
    assert Rectifier.fit(list_images("footwear")) is None
