import pytest
from PIL import Image

import cutline
from cutline import CutlineError
from cutline.complexity import rating_model
from cutline.features.extractor import load_default_extractor


def test_ratings_are_learned_and_do_not_depend_on_hue(mosaics, tiny_encoder, tmp_path, monkeypatch):
    extractor = load_default_extractor(str(tiny_encoder))
    monkeypatch.setattr(rating_model, "load_default_extractor", lambda: extractor)
    result = cutline.complexity.learn(mosaics, tmp_path / "model", ratings="Rated")
    assert result.pearson > 0.85
    Image.open(mosaics / "48.png").convert("L").save(tmp_path / "grey.png")
    paths = [mosaics / "01.png", mosaics / "48.png", tmp_path / "grey.png"]
    rows = cutline.complexity.predict(paths, result.model).predictions
    low, high, high_in_grey = (row["rating"] for row in rows)
    assert [low, high] == pytest.approx([1.5, 13.5], abs=2)
    assert high_in_grey == pytest.approx(high, abs=0.75)


def test_caption_model_parameter_is_rejected_with_ratings(mosaics, tmp_path):
    with pytest.raises(CutlineError, match=r"layers applies only to .* ratings='rated'"):
        cutline.complexity.learn(mosaics, tmp_path / "model", ratings="rated", layers=2)
