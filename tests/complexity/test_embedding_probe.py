import numpy as np
import pytest
from huggingface_hub import constants
from scipy.special import expit
from sklearn.linear_model import Ridge
from support import write_jsonl

import cutline
from cutline.complexity import embedding_probe
from cutline.complexity.embedding_probe import EmbeddedExamples, fit_probe

SIGLIP = "google/siglip2-base-patch16-224"


def draw_examples(seed, image_count=300):
    """Channel 0 has the signal. Each of an image's four captions adds its own noise."""
    rng, images = np.random.default_rng(seed), np.arange(image_count).repeat(4)
    shared = rng.normal(size=(image_count, 6))
    embeddings = shared[images] + rng.normal(size=(len(images), 6)) * [1, 2, 1, 0.5, 1, 1]
    order = rng.permutation(len(images))
    return EmbeddedExamples(embeddings[order], expit(2 * shared[images, 0])[order], images[order])


@pytest.mark.parametrize("within_image_weight", [0, 1])
def test_weights_are_those_of_ridge_on_images_or_on_captions(monkeypatch, within_image_weight):
    monkeypatch.setattr(embedding_probe, "_WITHIN_IMAGE_WEIGHTS", [within_image_weight])
    monkeypatch.setattr(embedding_probe, "_PENALTIES", [5])
    train = draw_examples(0)
    weight, _ = fit_probe(train, draw_examples(1), False)
    rows = train.embeddings
    means = np.array([rows[train.image_indices == image].mean(0) for image in train.image_indices])
    ridge = Ridge(5 * rows.var(0).sum()).fit(rows if within_image_weight else means, train.targets)
    np.testing.assert_allclose(weight / weight[0], ridge.coef_ / ridge.coef_[0], atol=1e-5)


def test_regression_is_calibrated_for_single_captions():
    weight, bias = fit_probe(draw_examples(0), draw_examples(1), False)
    test = draw_examples(2, 2000)
    slope, intercept = np.polyfit(expit(test.embeddings @ weight + bias), test.targets, 1)
    assert (slope, intercept) == pytest.approx((1, 0), abs=0.12)


def test_saved_probe_refers_to_its_tower_and_predicts(hub, deck, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub))
    rows = [
        {"id": index, "caption": ("a card", "basic basic")[index % 2], "count": index % 2 * 90}
        for index in range(120)
    ]
    table, options = write_jsonl(tmp_path / "rows.jsonl", rows), {"low": 0, "high": 90}
    options |= {"column": "count", "encoder": SIGLIP}
    assert cutline.complexity.learn(table, tmp_path / "model", **options).test.value == 1
    assert f"{SIGLIP}@" in (tmp_path / "model" / "complexity.json").read_text()
    predictions = cutline.complexity.predict(["a card", "basic basic"], tmp_path / "model")
    assert [round(row["probability"]) for row in predictions.predictions] == [0, 1]
    with pytest.raises(cutline.CutlineError, match="epochs=3 does not apply"):
        cutline.complexity.learn(table, tmp_path / "other", epochs=3, **options)
