import random
from pathlib import Path

import numpy as np

from cutline.auditing.caption_checks import (
    find_class_imbalances,
    find_outlying_captions,
    find_repeated_captions,
)
from cutline.auditing.caption_fit import score_captions
from cutline.auditing.placeholders import find_placeholder_groups
from cutline.data.dataset import Dataset, Sample

WORDS = [f"word{index}" for index in range(60)]


def generate_captions(count):
    rng = random.Random(0)
    return [" ".join(["a card of", *rng.sample(WORDS, 5)]) for _ in range(count)]


def create_samples(captions):
    return [Sample(str(index), Path(), (caption,)) for index, caption in enumerate(captions)]


def test_swapped_captions_are_flagged_even_with_random_word_embeddings():
    rng, captions = np.random.default_rng(0), generate_captions(600)
    word_directions = dict(zip(WORDS, rng.normal(size=(60, 48)), strict=True))
    image_embeddings = np.array(
        [sum(word_directions[word] for word in caption.split()[3:]) for caption in captions],
        np.float32,
    )
    captions[:20] = captions[:20][::-1]

    def embed_randomly(words):
        return rng.normal(size=(len(words), 48)).astype(np.float32)

    scores, is_mismatch = score_captions(
        image_embeddings, [[caption] for caption in captions], embed_randomly
    )
    assert (scores[:20, None] < scores[20:]).mean() > 0.98
    assert is_mismatch[:20].sum() >= 14
    assert is_mismatch[20:].sum() <= 6


def test_a_placeholder_repeats_under_unrelated_captions():
    captions = [[caption] for caption in generate_captions(100)]
    captions[10:13] = [[captions[10][0] + size] for size in (" small", " medium", " large")]
    captions[50] = generate_captions(120)[100:]
    assert find_placeholder_groups([[0, 1, 2, 3], [10, 11, 12], [20, 21]], captions) == [
        [0, 1, 2, 3],
        [50],
    ]


def test_a_placeholder_is_rare():
    captions = [[caption] for caption in generate_captions(120)]
    triples = [[index, index + 1, index + 2] for index in range(0, 90, 3)]
    assert find_placeholder_groups(triples, captions) == []
    placeholder = list(range(90, 120))
    assert find_placeholder_groups([*triples, placeholder], captions) == [placeholder]


def test_outlying_and_repeated_captions():
    outliers = ["N/A", "IMG_0042.JPG", "a card of cafÃ© word1 word2 word3", "x", "word " * 200]
    assert [
        finding.caption
        for finding in find_outlying_captions(create_samples(generate_captions(50) + outliers))
    ] == outliers
    [finding] = find_repeated_captions(
        create_samples([*generate_captions(5), generate_captions(1)[0].upper()])
    )
    assert (finding.file_name, finding.other) == ("5", "0")


def test_imbalance_names_the_rare_values():
    rows = [
        {"kind": "common" if index else "rare", "group": "ab"[index % 2], "key": f"k{index}"}
        for index in range(30)
    ]
    [finding] = find_class_imbalances(
        Dataset(Path(), tuple(Sample("", Path(), (), row) for row in rows))
    )
    assert finding.detail == "kind: common has 29 images, against rare (1)"
