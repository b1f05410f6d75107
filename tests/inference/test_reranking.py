"""Reranking, with CIDEr itself as the reference for its sketches."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cutline.data.dataset import Sample
from cutline.evaluation.metrics.references import References
from cutline.features.store import FeatureRows
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.generation import GenerationConfig, Hypothesis
from cutline.inference.model import Caption
from cutline.inference.reranking import captioner as reranking
from cutline.inference.reranking.ngram_sketcher import NgramSketcher
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.compact.reranking import create_reranker
from cutline.training.training_module import DatasetSplit

SUBJECTS = ["a brown dog runs on grass", "two children play in snow", "the surfer rides one wave"]
SHOPS = ["north", "south"]


def test_sketch_products_follow_cider():
    rng = np.random.default_rng(0)
    sentences = rng.zipf(1.3, (200, 10)) % 300
    edited = np.where(
        rng.random(sentences.shape) < rng.random((200, 1)), 300 + sentences, sentences
    )
    references, captions = (
        [" ".join(f"w{word}" for word in row) for row in rows] for rows in (sentences, edited)
    )
    sketcher = NgramSketcher.fit([[text] for text in references])
    products = (sketcher.sketch_captions(captions) * sketcher.sketch_captions(references)).sum(1)
    cider = References([[text] for text in references]).score(captions, metrics=["cider"])["cider"]
    assert np.corrcoef(products, cider)[0, 1] > 0.98
    assert not sketcher.sketch_captions(["", "..."]).any()


def create_split(count, seed):
    """The subject follows from the image, and the last words from the column."""
    rng = np.random.default_rng(seed)
    features = np.eye(3, 16)[np.arange(count) % 3, None] + 0.1 * rng.normal(size=(count, 5, 16))
    rows = [{"shop": SHOPS[index % 2], "noise": str(rng.integers(3))} for index in range(count)]
    samples = [
        Sample(
            "",
            Path(),
            (f"{SUBJECTS[index % 3]} {('at dawn today', 'by night only')[index % 2]}",),
            row,
        )
        for index, row in enumerate(rows)
    ]
    inputs = CaptionerInputs(
        FeatureRows(list(features.astype(np.float16))), None, rows, ["shop", "noise"]
    )
    return DatasetSplit(samples, inputs)


@pytest.fixture(scope="module")
def reranker():
    return create_reranker(
        create_split(90, 0), SimpleNamespace(list_templates=lambda s: s.captions)
    )


def test_neighbors_choose_among_equally_common_samples(reranker, tmp_path):
    split = create_split(6, 1)
    texts = [sample.captions[0] for sample in split.samples]
    overlaps = reranker.compute_overlaps(split.inputs, [texts] * 6)
    assert np.argmax(overlaps, 1).tolist() == list(range(6))
    shop_weight, noise_weight = reranker.similarity_weights[2:]
    assert shop_weight > noise_weight
    reranker.save(tmp_path)
    assert b"dog" not in next(tmp_path.iterdir()).read_bytes()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [SUBJECTS[1]]),
        ({"num_captions": 2, "banned_words": ("dog",)}, [SUBJECTS[1], SUBJECTS[2]]),
        ({"banned_words": ("snow", "dog")}, [SUBJECTS[2]]),
        ({"banned_words": ("snow", "dog", "wave")}, ["searched"]),
        ({"num_captions": 4}, ["searched"]),
        ({"beams": 5}, ["searched"]),
    ],
)
def test_search_runs_where_no_sample_will_do(reranker, monkeypatch, options, expected):
    tokenizer = CaptionTokenizer.train(SUBJECTS, 100, 1)
    samples = [Hypothesis(token_ids, -1.0, True) for token_ids in tokenizer.encode(SUBJECTS)]
    monkeypatch.setattr(reranking, "draw_samples", lambda *_: [samples])
    search = SimpleNamespace(
        tokenizer=tokenizer, generate_captions=lambda *_: [Caption("searched")]
    )
    inputs = create_split(2, 1).inputs.select([1])
    [caption] = reranking.RerankingCaptioner(search, reranker).generate_captions(
        inputs, GenerationConfig(**options), 1
    )
    assert [caption, *caption.alternatives] == expected
