"""Text constraints, on Markov chains over tokens that spell one word in several ways."""

import itertools
import re

import numpy as np
import pytest

from cutline import Caption, CutlineError
from cutline.inference.caption_search import generate_captions, select_captions
from cutline.inference.generation import DecodingConstraints, GenerationConfig
from cutline.inference.prompt_template import PromptTemplate
from cutline.inference.text_constraints import add_prefix

TOKENS = ["", " cat", " Cat", " c", "at", " CAT,", "erpillar", " a", " dog", "."]
STRATEGIES = [{"beams": 1}, {"beams": 3}, {"temperature": 1.0}]


class ChainDecoder:
    """A `DecoderState` whose next token depends only on the last. Token 0 is BOS and EOS."""

    def __init__(self, probabilities):
        self.scores, self.step_count = np.log(np.array(probabilities, np.float32) + 1e-9), 0

    def compute_top_k(self, token_ids, k):
        self.step_count += 1
        best = np.argsort(-self.scores[token_ids], kind="stable")[..., :k]
        return np.take_along_axis(self.scores[token_ids], best, -1), best

    def reorder_cache(self, image_indices, beam_indices):
        pass


def create_chain(transitions):
    """Return the decoder and the tokens for a mapping of each token to its successors."""
    tokens = list(transitions)
    return ChainDecoder(
        [[row.get(token, 0) for token in tokens] for row in transitions.values()]
    ), tokens


def create_random_chain(seed):
    return ChainDecoder(
        np.random.default_rng(seed).dirichlet(np.ones(len(TOKENS)), len(TOKENS))
    ), TOKENS


def generate(decoder, tokens, length=8, image_count=1, **options):
    def decode(token_ids):
        return "".join(tokens[token_id] for token_id in token_ids).strip()

    constraints = DecodingConstraints(0, 0, len(tokens), length)
    seeds, config = range(image_count), GenerationConfig(**options)
    return generate_captions(decoder, seeds, [decode] * image_count, config, constraints)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_banned_word_is_never_written_in_any_spelling(strategy):
    unconstrained_count = 0
    for seed in range(25):
        chain = create_random_chain(seed)
        [plain] = generate(*chain, **strategy)
        unconstrained_count += bool(re.search(r"(?i)\bcat\b|\ba dog\b", plain))
        for best in generate(*chain, image_count=2, banned_words=("cAt", "a dog"), **strategy):
            assert best
            assert not re.search(r"(?i)\bcat\b|\ba dog\b", best)
        assert generate(*chain, banned_words=("horse",), **strategy) == [plain]
    assert unconstrained_count > 10


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(("suffix_probability", "expected"), [(0.9, "caterpillar"), (0.2, "dog")])
def test_banned_word_may_start_only_a_word_that_the_model_meant(
    beams, suffix_probability, expected
):
    chain = create_chain(
        {
            "": {" cat": 0.9, " dog": 0.1},
            " cat": {"erpillar": suffix_probability, "": 1 - suffix_probability},
            "erpillar": {"": 1},
            " dog": {"": 1},
        }
    )
    assert generate(*chain, beams=beams, banned_words=("cat",)) == [expected]


def test_each_image_is_judged_by_its_own_text():
    decoder, _ = create_chain({"": {"copy": 0.9, "shoe": 0.1}, "copy": {"": 1}, "shoe": {"": 1}})
    decoders = [
        lambda token_ids, brand=brand: " ".join(["", brand, "shoe"][index] for index in token_ids)
        for brand in ("Nike", "Puma")
    ]
    config, constraints = GenerationConfig(banned_words=("nike",)), DecodingConstraints(0, 0, 3, 4)
    assert generate_captions(decoder, [0, 1], decoders, config, constraints) == ["shoe", "Puma"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_several_captions_are_distinct_and_best_first(strategy):
    for seed in range(10):
        decoder, tokens = create_random_chain(seed)
        [best] = generate(decoder, tokens, length=40, num_captions=4, **strategy)
        captions = [best, *best.alternatives]
        assert len({tuple(re.findall(r"\w+", caption.lower())) for caption in captions}) == 4
        assert captions == sorted(captions, key=lambda text: (text.truncated, -text.confidence))
        assert decoder.step_count <= 40


@pytest.mark.parametrize("seed", range(5))
def test_several_captions_match_exhaustive_search(seed):
    decoder = ChainDecoder(np.random.default_rng(seed).dirichlet(np.ones(3), 3))
    scores = {
        " ".join(map(str, ids)): sum(
            decoder.scores[pair] for pair in itertools.pairwise([0, *ids, 0])
        )
        for length in (1, 2, 3, 4)
        for ids in itertools.product((1, 2), repeat=length)
    }
    [best] = generate(decoder, ["", " 1", " 2"], 5, beams=64, num_captions=5, length_penalty=0)
    actual = [caption.log_probability for caption in (best, *best.alternatives)]
    assert actual == pytest.approx(sorted(scores.values(), reverse=True)[:5], abs=1e-4)


def test_length_limit_takes_an_earlier_ending_and_stops_the_search():
    decoder, tokens = create_chain(
        {
            "": {" A dog": 1},
            " A dog": {" runs": 1},
            " runs": {" on": 0.8, ".": 0.2},
            " on": {" and": 1},
            " and": {" on": 1},
            ".": {"": 1},
        }
    )
    [caption] = generate(decoder, tokens, length=50, beams=1, max_words=4)
    assert (caption, caption.truncated, decoder.step_count) == ("A dog runs.", False, 4)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("A dog runs. It is brown. It barks.", {"max_words": 7}, "A dog runs. It is brown."),
        ("A dog runs. It is brown.", {"max_characters": 24}, "A dog runs. It is brown."),
        ("A dog runs. It is brown.", {"max_characters": 24, "prefix": "x"}, "A dog runs."),
        ("It is 3.5 m. Dr. J. Smith of St. Ives is in.", {"max_words": 9}, "It is 3.5 m."),
        ('He says "Go!" She stays here.', {"max_words": 5}, 'He says "Go!"'),
        ("a dog runs . a cat sits .", {"max_characters": 20}, "a dog runs ."),
        ("一只狗在跑。它是棕色的。", {"max_words": 8}, "一只狗在跑。"),
        ("Собака бежит. Она рыжая.", {"max_words": 3}, "Собака бежит."),
    ],
)
def test_caption_ends_on_a_whole_sentence(text, options, expected):
    caption = select_captions([Caption(text)], GenerationConfig(**options))
    assert (caption, caption.truncated) == (expected, False)


def test_sentence_that_cannot_fit_is_cut_off_and_is_the_last_choice():
    long, config = Caption("A man sits down with a very big dog."), GenerationConfig(max_words=6)
    caption = select_captions([long], config)
    assert (caption, caption.truncated) == ("A man sits down", True)
    assert select_captions([long, Caption("A man sits.")], config) == "A man sits."


@pytest.mark.parametrize(
    ("word", "text", "expected"),
    [
        ("man", "A woman and many men", False),
        ("man", "The MAN's hat", True),
        ("t-shirt", "A red T shirt", True),
        ("straße", "DIE STRASSE", True),
        ("café", "cafe\u0301", True),
        ("男人", "一个男人在跑", True),
    ],
)
def test_banned_words_match_whole_words(word, text, expected):
    assert GenerationConfig(banned_words=(word,)).has_banned_word(text) == expected


@pytest.mark.parametrize(
    ("prefix", "text", "expected"),
    [
        ("ohwx", "a dog", "ohwx a dog"),
        ("ohwx, ", "a dog", "ohwx, a dog"),
        ("ohwx,", "ohwx, a dog", "ohwx, a dog"),
        ("a", "an owl", "a an owl"),
        ("照片，", "一只狗", "照片，一只狗"),
    ],
)
def test_prefix_is_added_once(prefix, text, expected):
    assert add_prefix(text, prefix) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_captions": 0}, "num_captions must be from 1 to 32, not 0"),
        ({"max_words": 0}, "max_words must be 1 or more"),
        ({"banned_words": ("!",)}, "has no letter or digit"),
        ({"prefix": "a b", "max_words": 2}, "leaves no room"),
    ],
)
def test_invalid_constraint_is_named(options, message):
    with pytest.raises(CutlineError, match=message):
        GenerationConfig(**options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A {brand} { Size (EU) }, {brand}.", "A {Size (EU)} 42, {Size (EU)}."),
        ('As {"by": "{brand}", "tags": {"a": 1}}', 'As {"by": "{Size (EU)}", "tags": {"a": 1}}'),
        ("{{brand}} {} {0} {a, b} {...} {a: b} %s", "{brand} {} {0} {a, b} {...} {a: b} %s"),
    ],
)
def test_prompt_template_replaces_only_placeholders(text, expected):
    template, values = PromptTemplate(text), {"brand": "{Size (EU)}", "Size (EU)": "42"}
    assert template.fill(values) == expected
    assert set(template.columns) <= set(values)
