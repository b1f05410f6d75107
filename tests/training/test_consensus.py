import random

import numpy as np
import pytest

from cutline.training.objectives.consensus import assign_languages, compute_consensus_weights

SUBJECTS = [
    ("dog", "Hund", "狗"),
    ("man", "Mann", "人"),
    ("bird", "Vogel", "鸟"),
    ("bear", "Bär", "熊"),
]
SCENES = [("snow", "Schnee", "雪"), ("forest", "Wald", "林"), ("river", "Fluss", "河")]
TEMPLATES = {
    "en": ["a {} is in the {}", "a small {} in the {}", "the {} stands in a {}"],
    "de": ["ein {} steht in dem {}", "ein kleiner {} ist in dem {}"],
    "zh": ["一个{}在{}里"],
}


def generate_captions(languages, image_count=40):
    rng, captions = random.Random(0), []
    for _ in range(image_count):
        subject, scene = (
            dict(zip(TEMPLATES, rng.choice(words), strict=True)) for words in (SUBJECTS, SCENES)
        )
        captions.append(
            [rng.choice(TEMPLATES[code]).format(subject[code], scene[code]) for code in languages]
        )
    return captions


@pytest.mark.parametrize("other_languages", [["de"], ["zh"], ["de", "de"], ["de", "zh"]])
def test_each_language_keeps_its_fraction_of_the_weight(other_languages):
    languages = np.array(["en"] * 4 + other_languages)
    weights = compute_consensus_weights(generate_captions(languages), 1).reshape(-1, len(languages))
    for code in set(languages):
        assert weights[:, languages == code].mean(1) == pytest.approx(1)


def test_outlier_in_the_same_language_is_downweighted():
    captions = generate_captions(["en"] * 4 + ["de"])
    captions[0][:4] = ["a dog is in the snow"] * 3 + ["the man stands near a river"]
    weights = compute_consensus_weights(captions, 1)
    assert weights[3] < 0.2
    assert weights[4] == pytest.approx(1)


def test_topics_are_not_languages():
    assert len(set(assign_languages(generate_captions(["en"] * 4)))) == 1


def test_single_caption_in_another_script_keeps_its_weight():
    captions = [["a brown dog runs", "a brown dog plays", "собака бежит"], ["a cat"], ["sea"]]
    assert compute_consensus_weights(captions, 1)[2] == pytest.approx(1)


def test_caption_that_agrees_with_the_others_has_a_higher_weight():
    captions = [["a brown dog runs", "a brown dog plays", "my holiday"], ["a cat"], ["sea", "sky"]]
    weights = compute_consensus_weights(captions, 0.5)
    assert weights == pytest.approx([1.25, 1.25, 0.5, 1, 1, 1], abs=0.01)
