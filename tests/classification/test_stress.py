import pytest
from support import read_directory_contents

import cutline
from cutline import CutlineError
from cutline.classification.augmentation import CORRUPTIONS


def test_stress_uses_only_held_out_images_and_is_deterministic(
    head_result, stress_result, stress_directory, deck, tmp_path
):
    assert stress_result.pictures == head_result.pictures["test"] > 10
    assert list(stress_result.grades) == ["clean", "damaged", *CORRUPTIONS]
    assert stress_result.unseen_damage == ["scribbled", "halved"]
    accuracies = [stress_result.grades[name].accuracy for name in ("clean", "damaged")]
    error_count = sum(round((1 - accuracy.value) * accuracy.count) for accuracy in accuracies)
    assert len(stress_result.errors) == error_count
    assert len(cutline.read_dataset(stress_directory)) == 6 * stress_result.pictures
    cutline.classify.stress(deck, head_result.model, output=tmp_path / "repeat")
    first, second = map(read_directory_contents, (stress_directory, tmp_path / "repeat"))
    assert sorted(first.values()) == sorted(second.values())


def test_corruption_lowers_a_captioners_score(model, deck, tmp_path):
    result = cutline.classify.stress(deck, model, damage=["halved"], output=tmp_path / "output")
    assert result.scores["halved"]["cider"] < result.scores["clean"]["cider"]
    assert "the model trained on them" in result.warnings[0]


def test_unknown_corruption_is_rejected(head_result, deck):
    with pytest.raises(CutlineError, match=r"damage must be one of scribbled, .*, not 'torn'"):
        cutline.classify.stress(deck, head_result.model, damage=["blurred", "torn"])
