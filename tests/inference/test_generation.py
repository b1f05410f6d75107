"""Beam search and sampling, on Markov chains whose best sequences are known."""

import itertools
from collections import Counter

import numpy as np
import pytest

from cutline import CutlineError
from cutline.inference.generation import (
    DecodingConstraints,
    GenerationConfig,
    create_repetition_check,
    generate_tokens,
    sample_tokens,
)
from cutline.tokenization.words import has_repetition, split_words


class MarkovDecoder:
    """A `DecoderState` whose next token depends only on the last. Token 0 is BOS and EOS."""

    def __init__(self, probabilities):
        self.scores = np.log(np.array(probabilities, np.float32))

    def compute_top_k(self, token_ids, k):
        best = np.argsort(-self.scores[token_ids])[..., :k]
        return np.take_along_axis(self.scores[token_ids], best, -1), best

    def reorder_cache(self, image_indices, beam_indices):
        pass


def generate_hypotheses(decoder, seeds=(0,), length=5, no_repeat=0, **options):
    return generate_tokens(
        decoder,
        seeds,
        GenerationConfig(**options),
        DecodingConstraints(0, 0, len(decoder.scores), length, no_repeat),
    )


GREEDY_SUBOPTIMAL = MarkovDecoder([[0.01, 0.59, 0.4], [0.4, 0.3, 0.3], [0.98, 0.01, 0.01]])


def test_beam_search_outscores_greedy_decoding():
    assert generate_hypotheses(GREEDY_SUBOPTIMAL, beams=1)[0].token_ids == [1]
    [best] = generate_hypotheses(GREEDY_SUBOPTIMAL, beams=3, length_penalty=0)
    assert (best.token_ids, best.confidence) == ([2], pytest.approx((0.4 * 0.98) ** 0.5))


@pytest.mark.parametrize("length_penalty", [0, 1])
@pytest.mark.parametrize("seed", range(20))
def test_wide_beam_matches_exhaustive_search(seed, length_penalty):
    decoder = MarkovDecoder(np.random.default_rng(seed).dirichlet(np.ones(3), 3))

    def compute_score(token_ids):
        transitions = itertools.pairwise([0, *token_ids, 0])
        return (
            sum(decoder.scores[pair] for pair in transitions)
            / (len(token_ids) + 1) ** length_penalty
        )

    all_sequences = (
        token_ids for n in (1, 2, 3, 4) for token_ids in itertools.product((1, 2), repeat=n)
    )
    [actual] = generate_hypotheses(decoder, length=5, beams=64, length_penalty=length_penalty)
    assert compute_score(actual.token_ids) == pytest.approx(
        max(map(compute_score, all_sequences)), abs=1e-5
    )


def test_samples_follow_the_distribution_and_ignore_the_batch():
    actual = generate_hypotheses(GREEDY_SUBOPTIMAL, range(3000), temperature=1.0)
    assert Counter(sample.token_ids[0] for sample in actual)[1] / 3000 == pytest.approx(
        0.59 / 0.99, abs=0.03
    )
    assert generate_hypotheses(GREEDY_SUBOPTIMAL, range(40, 50), temperature=1.0) == actual[40:50]


def test_samples_of_one_image_are_independent_and_temperature_zero_is_greedy():
    samples = sample_tokens(
        GREEDY_SUBOPTIMAL,
        [[n] for n in range(1500)],
        [0.5, 0.5, 0],
        50,
        DecodingConstraints(0, 0, 3, 5),
    )
    probability = 0.59**2 / (0.59**2 + 0.4**2)
    first_tokens = Counter(
        (sample.token_ids[0], second.token_ids[0]) for sample, second, _ in samples
    )
    assert first_tokens[1, 2] / 1500 == pytest.approx(probability * (1 - probability), abs=0.03)
    assert all(
        greedy == generate_hypotheses(GREEDY_SUBOPTIMAL, beams=1)[0]
        for _, _, greedy in samples[:20]
    )


def test_bos_and_eos_may_differ():
    decoder = MarkovDecoder([[0.1, 0.1, 0.8], [0.9, 0.05, 0.05], [0.05, 0.9, 0.05]])
    for config in (GenerationConfig(), GenerationConfig(temperature=0.01)):
        assert generate_tokens(decoder, [0], config, DecodingConstraints(1, 2, 3, 5))[
            0
        ].token_ids == [0]


def test_no_repeat_ngram_size_breaks_a_loop():
    looping_decoder = MarkovDecoder([[0.01, 0.98, 0.01], [0.06, 0.04, 0.9], [0.06, 0.9, 0.04]])
    sequences = [
        generate_hypotheses(looping_decoder, length=9, beams=1, no_repeat=size)[0].token_ids
        for size in (0, 2, 3)
    ]
    assert sequences == [[1, 2, 1, 2, 1, 2, 1, 2, 1], [1, 2, 1], [1, 2, 1, 2]]


def test_hypothesis_at_max_length_is_not_finished():
    [actual] = generate_hypotheses(MarkovDecoder([[0.1, 0.9], [0.01, 0.99]]), beams=1)
    assert (actual.token_ids, actual.is_finished) == ([1] * 5, False)


@pytest.mark.parametrize(
    ("name", "value"), [("beams", 65), ("temperature", np.nan), ("top_k", 0), ("seed", -1)]
)
def test_invalid_config_names_the_parameter_and_its_value(name, value):
    with pytest.raises(CutlineError, match=f"^{name} must be .*, not {value}"):
        GenerationConfig(**{name: value})


@pytest.mark.parametrize("beams", [1, 3])
def test_no_caption_repeats_words_whatever_their_tokens(beams):
    """Tokens 1 and 2 spell one word, so no limit on token n-grams would find their repetition."""
    words = ["", "dog", "Dog,", "a", "runs", "far", "off"]

    def decode(token_ids):
        return " ".join(words[token_id] for token_id in token_ids)

    repetition_counts = Counter()
    for seed in range(30):
        probabilities = np.random.default_rng(seed).dirichlet([0.2] + [1] * 6, len(words)) + 1e-6
        for check in (None, create_repetition_check(decode)):
            constraints = DecodingConstraints(0, 0, len(words), 8, is_repetitive=check)
            decoder, config = MarkovDecoder(probabilities), GenerationConfig(beams)
            [best] = generate_tokens(decoder, [0], config, constraints)
            repetition_counts[bool(check)] += has_repetition(split_words(decode(best.token_ids)))
    assert repetition_counts[True] == 0
    assert repetition_counts[False] > 15
